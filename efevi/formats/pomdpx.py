"""Read POMDPX, the XML format of the APPL solvers, with its parameters given as tables."""

import math
from typing import Any
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from efevi.errors import listing
from efevi.formats.entries import ANY, Entries, LineError
from efevi.formats.network import (
    MOST_VALUES,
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

SECTIONS = {
    "InitialStateBelief": ("before", ()),
    "StateTransitionFunction": ("after", ("action", "before")),
    "ObsFunction": ("outcome", ("action", "after")),
}
"""What each section draws, and what its tables may read besides variables that are seen."""
TAGS = ("Description", "Discount", "Variable", *SECTIONS, "RewardFunction")


def read_pomdpx(document: bytes) -> tuple[Network, float]:
    root = _parsed(document)
    if root.tag != "pomdpx":
        raise LineError(_line(root), f"The document must be a <pomdpx>, not a <{root.tag}>.")
    _children(root, *TAGS)
    discount = _only(root, "Discount")
    reader = _Reader(_only(root, "Variable"))
    start, transitions, sensors = (reader.section(root, tag) for tag in SECTIONS)
    functions = [f for part in root.findall("RewardFunction") for f in _children(part, "Func")]
    network = Network(
        reader.variables("before"),
        reader.variables("action"),
        reader.seen,
        start,
        transitions,
        sensors,
        rewards=[
            reader.table(function, reader.named(function, "Parent")) for function in functions
        ],
    )
    return network, read_discount(_words(discount), _line(discount))


def _parsed(document: bytes) -> Element:
    """The tree of elements, each with its line. ElementTree's own parser keeps no lines."""
    parser, builder = expat.ParserCreate(), TreeBuilder()

    def start(tag: str, attributes: dict[str, Any]) -> None:
        builder.start(tag, attributes | {"line": parser.CurrentLineNumber})

    def refuse_entity(name: str, *_: object) -> None:
        raise LineError(parser.CurrentLineNumber, f"The XML entity {name!r} is not allowed.")

    parser.StartElementHandler, parser.EndElementHandler = start, builder.end
    parser.CharacterDataHandler = builder.data
    parser.EntityDeclHandler = parser.SkippedEntityHandler = refuse_entity
    try:
        parser.Parse(document, True)
    except (expat.ExpatError, LookupError) as error:
        raise LineError(parser.ErrorLineNumber, f"This is not valid XML: {error}.") from None
    return builder.close()


def _line(element: Element) -> int:
    return int(element.attrib["line"])


def _words(element: Element) -> list[str]:
    return (element.text or "").split()


def _children(parent: Element, *tags: str) -> list[Element]:
    """An unknown one is refused, since a misspelt tag would silently lose its numbers."""
    for child in parent:
        if child.tag not in tags:
            raise LineError(
                _line(child), f"<{parent.tag}> may hold {listing(tags)}, but not <{child.tag}>."
            )
    return list(parent)


def _only(parent: Element, *tags: str) -> Element:
    found = [child for child in parent if child.tag in tags]
    if len(found) != 1:
        wanted = " or ".join(f"<{tag}>" for tag in tags)
        raise LineError(_line(parent), f"<{parent.tag}> needs one {wanted}, not {len(found)}.")
    return found[0]


def _attribute(element: Element, name: str) -> str:
    if not (value := element.get(name, "").strip()):
        raise LineError(_line(element), f"<{element.tag}> needs the attribute {name}.")
    return value


def _variable(element: Element, name: str, prefix: str) -> Variable:
    """Values that are only counted are named s0, s1 and so on, with the prefix of their kind."""
    values = _only(element, "ValueEnum", "NumValues")
    words, line = _words(values), _line(values)
    if values.tag == "NumValues":
        if len(words) != 1 or not is_count(words[0]):
            raise LineError(line, f"<NumValues> must be 1 to {MOST_VALUES:,}, not {words}.")
        size = declared(name, int(words[0]), None, line).size
        words = [f"{prefix}{number}" for number in range(size)]
    return declared(name, len(words), words, line)


class _Reader:
    def __init__(self, declarations: Element) -> None:
        self.slots: dict[str, Slot] = {}
        self.seen: list[Variable] = []
        for element in _children(declarations, "StateVar", "ActionVar", "ObsVar", "RewardVar"):
            if element.tag == "StateVar":
                self._declare_state(element)
            elif element.tag != "RewardVar":
                name, is_action = _attribute(element, "vname"), element.tag == "ActionVar"
                variable = _variable(element, name, "a" if is_action else "o")
                self._declare(element, name, Slot("action" if is_action else "outcome", variable))
        states, controls = self.variables("before"), self.variables("action")
        if not states or not controls:
            raise LineError(
                _line(declarations), "<Variable> needs a <StateVar> and an <ActionVar>."
            )
        check_choices(states, controls, _line(declarations))

    def _declare_state(self, element: Element) -> None:
        """The variable with the names rock_0 and rock_1 is called rock."""
        before, after = _attribute(element, "vnamePrev"), _attribute(element, "vnameCurr")
        stem = before.rpartition("_")[0]
        name = stem if stem and stem == after.rpartition("_")[0] else before
        if any(name == slot.variable.name for slot in self.slots.values()):
            name = before
        variable = _variable(element, name, "s")
        self._declare(element, before, Slot("before", variable))
        self._declare(element, after, Slot("after", variable))
        is_seen = element.get("fullyObs", "false").strip().lower()
        if is_seen not in ("true", "false", "1", "0"):
            raise LineError(_line(element), f"fullyObs must be true or false, not {is_seen!r}.")
        self.seen += [variable] * (is_seen in ("true", "1"))

    def _declare(self, element: Element, name: str, slot: Slot) -> None:
        if name in self.slots:
            raise LineError(_line(element), f"The variable {name!r} is declared twice.")
        self.slots[name] = slot

    def variables(self, when: str) -> list[Variable]:
        return [slot.variable for slot in self.slots.values() if slot.when == when]

    def named(self, function: Element, tag: str) -> dict[str, Slot]:
        """The variables that a <Var> or a <Parent> lists."""
        element = _only(function, tag)
        names = [name for name in _words(element) if name != "null"]
        for name in names:
            if name not in self.slots or names.count(name) > 1:
                raise LineError(
                    _line(element),
                    f"<{tag}> may name each of {listing(list(self.slots))} once, not {name!r}.",
                )
        return {name: self.slots[name] for name in names}

    def section(self, root: Element, tag: str) -> list[FileTable]:
        """One table of probabilities for each variable that the section draws."""
        when, readable = SECTIONS[tag]
        wanted = {name: slot for name, slot in self.slots.items() if slot.when == when}
        tables: dict[str, FileTable] = {}
        for function in (f for part in root.findall(tag) for f in _children(part, "CondProb")):
            drawn, parents = self.named(function, "Var"), self.named(function, "Parent")
            if len(drawn) != 1 or (name := next(iter(drawn))) not in wanted or name in tables:
                raise LineError(
                    _line(function),
                    f"<{tag}> needs one <CondProb> for each of {listing(list(wanted))}, and "
                    f"this <Var> is {listing(list(drawn))}.",
                )
            is_hidden = drawn[name].variable not in self.seen
            for parent, slot in parents.items():
                is_seen_first = is_hidden and slot.when == when and slot.variable in self.seen
                if slot.when not in readable and not is_seen_first:
                    raise LineError(_line(function), f"{name} may not depend on {parent}.")
            tables[name] = self.table(function, parents | drawn)
        for name in [name for name in wanted if name not in tables]:
            # The format lets a problem that hides nothing leave out its start.
            if when != "before" or len(self.seen) < len(wanted) or tables.keys() - wanted.keys():
                raise LineError(_line(root), f"<{tag}> has no <CondProb> for {name}.")
            variable = wanted[name].variable
            tables[name] = FileTable([wanted[name]], Entries(name, [variable], _line(root)))
            tables[name].entries.add([ANY], 1 / variable.size, _line(root))
        return [tables[name] for name in wanted]

    def table(self, function: Element, axes: dict[str, Slot]) -> FileTable:
        parameter = _only(function, "Parameter")
        if (kind := parameter.get("type", "TBL").strip()) != "TBL":
            raise LineError(
                _line(parameter), f'efevi reads tables, of type "TBL", but this one is {kind!r}.'
            )
        name = " ".join(_words(_only(function, "Var")))
        entries = Entries(name, [slot.variable for slot in axes.values()], _line(parameter))
        for entry in _children(parameter, "Entry"):
            _add_entry(entries, entry, is_reward=function.tag == "Func")
        return FileTable(list(axes.values()), entries)


def _add_entry(entries: Entries, entry: Element, is_reward: bool) -> None:
    """In an instance, * gives every value the same number, and - gives each value its own."""
    instance, table = _only(entry, "Instance"), _only(entry, "ProbTable", "ValueTable")
    words, values, line = _words(instance), _words(table), _line(table)
    if len(words) != len(entries.axes):
        raise LineError(
            _line(instance), f"<Instance> needs {len(entries.axes)} values, not {len(words)}."
        )
    index = [_index(*pair, _line(instance)) for pair in zip(entries.axes, words, strict=True)]
    listed = [axis for axis, word in enumerate(words) if word == "-"]
    count = math.prod(entries.shape[axis] for axis in listed)
    if values == ["uniform"] and not is_reward:
        entries.add(index, 1 / entries.shape[-1], line)
    elif values == ["identity"]:
        entries.add_identity(index, listed, line)
    elif len(values) != count:
        raise LineError(line, f"<{table.tag}> needs {count:,} numbers, not {len(values):,}.")
    elif listed:
        entries.add_table(index, listed, read_numbers(values, line), line)
    else:
        entries.add(index, read_numbers(values, line)[0], line)


def _index(variable: Variable, word: str, line: int) -> int:
    if word in ("*", "-"):
        return ANY
    try:
        return variable.index(
            int(word) if is_count(word) and not variable.has_label(word) else word
        )
    except ValueError as error:
        raise LineError(line, str(error)) from None
