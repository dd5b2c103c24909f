"""Read Cassandra's text format for POMDPs and MDPs."""

import bisect
import re

import numpy as np

from efevi.errors import LARGEST, listing
from efevi.formats.entries import ANY, Entries, LineError
from efevi.formats.network import (
    FileTable,
    Network,
    Slot,
    check_choices,
    declared,
    is_count,
    read_discount,
    read_numbers,
)
from efevi.model.structure import Variable

PREAMBLE = ("discount", "values", "states", "actions", "observations")
STARTS = ("start", "start include", "start exclude")
TABLES = ("T", "O", "R")
_COMMENT = re.compile(r"#[^\n]*")


def read_cassandra(text: str) -> tuple[Network, float]:
    words = _Words(text)
    given: dict[str, tuple[list[str], int]] = {}
    while not words.is_done and words.peek() not in TABLES:
        keyword, line = words.keyword((*PREAMBLE, *STARTS)), words.line
        if any(keyword.split()[0] == earlier.split()[0] for earlier in given):
            raise LineError(line, f"{keyword} is given twice.")
        given[keyword] = (words.rest_of_statement(), line)
    for keyword in ("discount", "states", "actions"):
        if keyword not in given:
            raise LineError(words.line, f'The line "{keyword}:" is missing, or comes too late.')
    discount = read_discount(*given["discount"])
    values, line = given.get("values", (["reward"], 0))
    if values not in (["reward"], ["cost"]):
        raise LineError(line, f"values must be reward or cost, not {listing(values)}.")
    body = _Body(given, words, sign=1 if values == ["reward"] else -1)
    while not words.is_done:
        body.read_statement()
    return body.network, discount


class _Words:
    """The file's words, a colon being one. Line breaks mean no more than spaces do."""

    def __init__(self, text: str) -> None:
        self._words: list[str] = []
        self._line_ends, self._next = [], 0
        for line in _COMMENT.sub("", text).replace(":", " : ").split("\n"):
            self._words += line.split()
            self._line_ends.append(len(self._words))
        self._count = len(self._words)
        self._words += ["", "", ""]  # So that looking ahead needs no test.

    @property
    def is_done(self) -> bool:
        return self._next >= self._count

    @property
    def line(self) -> int:
        """That of the last word taken."""
        return 1 + bisect.bisect_left(self._line_ends, min(max(1, self._next), self._count))

    @property
    def last_line(self) -> int:
        return 1 + bisect.bisect_left(self._line_ends, self._count)

    def peek(self) -> str:
        return self._words[self._next]

    def take(self) -> str:
        if self._next >= self._count:
            raise LineError(self.line, "The file ends in the middle of a statement.")
        self._next += 1
        return self._words[self._next - 1]

    def keyword(self, allowed: tuple[str, ...]) -> str:
        keyword = self.take()
        if keyword == "start" and self.peek() != ":":
            keyword += " " + self.take()
        if keyword not in allowed or self.take() != ":":
            raise LineError(
                self.line,
                f"One of {listing(allowed)} and a colon should come here, not {keyword[:40]!r}.",
            )
        return keyword

    def rest_of_statement(self) -> list[str]:
        """The words up to the next keyword, which is known by its colon."""
        try:
            end = max(self._next, self._words.index(":", self._next) - 1)
            end -= end > self._next and " ".join(self._words[end - 1 : end + 1]) in STARTS
        except ValueError:
            end = self._count
        taken, self._next = self._words[self._next : end], end
        return taken


class _Axis:
    """A variable whose values are given by name, by number or by a wildcard."""

    def __init__(self, name: str, words: list[str], line: int) -> None:
        if len(words) == 1 and is_count(words[0]):
            self.variable = declared(name, int(words[0]), None, line)
        elif wrong := [word for word in words if is_count(word) or "\ufffd" in word]:
            raise LineError(line, f"{wrong[0]!r} cannot be a name: it is a number, or not UTF-8.")
        else:
            self.variable = declared(name, len(words), words, line)
        self._known = {label: i for i, label in enumerate(self.variable.labels or ())} | {"*": ANY}

    def index(self, word: str, line: int) -> int:
        if (known := self._known.get(word)) is not None:
            return known
        if not is_count(word) or int(word) >= self.variable.size:
            names = f", or {listing(self.variable.labels)}" if self.variable.labels else ""
            raise LineError(
                line,
                f"There is no {self.variable.name} {word[:40]!r}. "
                f"Use 0 to {self.variable.size - 1}{names}.",
            )
        return self._known.setdefault(word, int(word))


class _Body:
    """The tables, as the statements after the preamble fill them."""

    def __init__(self, given: dict[str, tuple[list[str], int]], words: _Words, sign: int) -> None:
        self.words, self.sign = words, sign
        state, action = _Axis("state", *given["states"]), _Axis("action", *given["actions"])
        check_choices([state.variable], [action.variable], given["states"][1])
        axes = {"action": action, "before": state, "after": state}
        layouts = {"start": ["before"], "T": ["action", "before", "after"]}
        if is_hidden := "observations" in given:
            axes["outcome"] = _Axis("observation", *given["observations"])
            layouts["O"] = ["action", "after", "outcome"]
        layouts["R"] = list(axes)
        self.axes = {name: [axes[when] for when in layout] for name, layout in layouts.items()}
        self.tables = {}
        for name, layout in layouts.items():
            slots = [Slot(when, axes[when].variable) for when in layout]  # type: ignore[arg-type]
            variables = [slot.variable for slot in slots]
            self.tables[name] = FileTable(slots, Entries(name, variables, words.last_line))
        keyword = next((keyword for keyword in STARTS if keyword in given), "start")
        start_words, line = given.get(keyword, (["uniform"], 0))
        self.start = _start(keyword, start_words, state, line)
        self.tables["start"].entries.add_table([ANY], [0], self.start, line)
        self.network = Network(
            states=[state.variable],
            controls=[action.variable],
            seen=[] if is_hidden else [state.variable],
            start=[self.tables["start"]],
            transitions=[self.tables["T"]],
            sensors=[self.tables["O"]] if is_hidden else [],
            rewards=[self.tables["R"]],
        )

    def read_statement(self) -> None:
        words = self.words
        name, line = words.keyword(TABLES), words.line
        if name not in self.tables:
            raise LineError(line, 'O needs the line "observations:" before it.')
        axes, entries = self.axes[name], self.tables[name].entries
        index = [axes[0].index(words.take(), line)]
        while words.peek() == ":" and len(index) < len(axes):
            words.take()
            index.append(axes[len(index)].index(words.take(), line))
        open_axes, values = list(range(len(index), len(axes))), words.rest_of_statement()
        index += [ANY] * len(open_axes)
        sign, count = self.sign if name == "R" else 1, 1
        for axis in open_axes:
            count *= entries.shape[axis]
        if open_axes and name != "R" and values == ["uniform"]:
            entries.add(index, 1 / entries.shape[-1], line)
        elif name != "R" and values == ["identity"]:
            entries.add_identity(index, open_axes, line)
        elif open_axes and name == "T" and values == ["reset"]:
            entries.add_table(index, [2], self.start, line)
        elif len(values) != count:
            raise LineError(
                line,
                f"This {name} needs {count:,} number{'s' * (count > 1)}, but is followed by "
                f"{len(values):,}: {listing(values, 4)}.",
            )
        elif open_axes:
            entries.add_table(index, open_axes, sign * read_numbers(values, line), line)
        else:
            entries.add(index, sign * _number(values[0], line), line)


def _number(word: str, line: int) -> float:
    """`read_numbers` of one word. Most lines have one, and NumPy would double their time."""
    try:
        if abs(number := float(word)) < LARGEST:
            return number
    except ValueError:
        pass
    return float(read_numbers([word], line)[0])


def _start(keyword: str, words: list[str], state: _Axis, line: int) -> np.ndarray:
    """The first belief, from its probabilities or from the states that it is spread evenly on."""
    variable: Variable = state.variable
    if keyword == "start":
        if words == ["uniform"]:
            return np.full(variable.size, 1 / variable.size)
        are_names = set(words) <= set(variable.labels or ())
        if len(words) == variable.size and not are_names and words != ["0"]:
            return read_numbers(words, line)
        if len(words) != 1 and not are_names:
            raise LineError(
                line,
                f"start needs one state or {variable.size:,} probabilities, not {len(words):,}.",
            )
    is_listed = np.zeros(variable.size, bool)
    for word in words:
        is_listed[slice(None) if word == "*" else state.index(word, line)] = True
    is_possible = ~is_listed if keyword == "start exclude" else is_listed
    if not is_possible.any():
        raise LineError(line, f"{keyword} leaves no state to start in.")
    return is_possible / is_possible.sum()
