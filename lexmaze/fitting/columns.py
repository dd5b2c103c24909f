"""Which columns of a participant file hold what, and what their values mean."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Any

from lexmaze.fitting.sheets import MISSING, Cell, Sheet, clean, key, label
from lexmaze.maze import READINGS

FIELDS = {
    "participant": ("participant_id", "subject", "subject_id", "subj", "PROLIFIC_PID"),
    "session": (),
    "block": ("blocks.thisN",),
    "trial": ("trial_number", "trial_num", "trial_no", "trials.thisN"),
    "word": (),
    "cue": ("cue_type", "hint_type"),
    "prior": ("prior_r1",),
    "cost": ("hint_cost",),
    "payoff_correct": (),
    "payoff_incorrect": (),
    "asked": ("asked_hint", "asked_for_hint", "hint_requested", "requested_hint", "choice"),
    "hint": ("hint_shown",),
    "planned_hint": (),
    "response": ("answer",),
    "intended": ("intended_reading", "correct_reading", "correct_answer", "corrAns"),
    "correct": ("accuracy", "feedback"),
    "reading1": (),
    "reading2": (),
}
"""Each field, and the other headers that are taken for it."""
_PREFERRED = {"block": ("blocks.thisN",), "trial": ("trials.thisN",)}
"""PsychoPy's counters. Beside them, a column `trial` or `block` only names a condition."""
_FALLBACKS = {
    "participant": (
        *("subject_nr", "Participant Private ID", "Participant Public ID", "participant_nr"),
        *("participant_number", "participant_code", "subject_number", "subject_code", "subj_id"),
        *("worker_id", "run_id"),
    ),
    "session": ("session_nr", "session_number"),
}
"""Headers that are tried in turn if a field has none of its own."""

CONDITIONS = {"prior": 0.5, "cost": 0.05, "payoff_correct": 3.0, "payoff_incorrect": -4.0}
"""The study's values, which stand in for a column that is absent."""

MAX_POINTS = 1e6
_RANGES = {
    "prior": (0, 1),
    "validity": (0, 1),
    "cost": (-MAX_POINTS, MAX_POINTS),
    "payoff_correct": (-MAX_POINTS, MAX_POINTS),
    "payoff_incorrect": (-MAX_POINTS, MAX_POINTS),
    "trial": (),
}
_YES_NO = {"1": 1, "yes": 1, "y": 1, "true": 1, "0": 0, "no": 0, "n": 0, "false": 0}
_CODED = {"hint": 1, "answer": 0}

Pairs = Mapping[str, str] | Iterable[tuple[str, str]]


def pairs(given: Pairs | None) -> list[tuple[str, str]]:
    items = given.items() if isinstance(given, Mapping) else given or ()
    return [(name, clean(str(value))) for name, value in items]


def read_number(name: str, cell: Cell) -> float:
    return cell.number(*_RANGES[name])


def check_payoffs(values: Mapping[str, Any], cells: Mapping[str, Cell]) -> None:
    correct, incorrect = values["payoff_correct"], values["payoff_incorrect"]
    if correct <= incorrect:
        (cells.get("payoff_incorrect") or cells["payoff_correct"]).refuse(
            f"a correct response ({correct:g}) must pay more than an incorrect one "
            f"({incorrect:g}). Write a loss as a negative number."
        )


@dataclasses.dataclass(frozen=True)
class Screens:
    """The rows in which a column has one value, or if that is empty, has none."""

    column: int
    value: str

    @classmethod
    def of(cls, sheet: Sheet, header: str, value: str) -> "Screens":
        return cls(_named(sheet, header), _code(value))

    def hold(self, sheet: Sheet, row: int) -> bool:
        text = sheet.rows[row][self.column]
        return _code(text) == self.value or (not self.value and text in MISSING)


@dataclasses.dataclass(frozen=True)
class Source:
    """The column of a field, and for one row per screen, the screens that count."""

    column: int
    screens: Screens | None = None

    def cell(self, sheet: Sheet, row: int) -> Cell | None:
        on_screen = self.screens is None or self.screens.hold(sheet, row)
        return sheet.cell(row, self.column) if on_screen else None


def _named(sheet: Sheet, header: str) -> int:
    column = sheet.find([header])
    if column is None:
        raise ValueError(f"{sheet.name} has no column {header!r}. {_listing(sheet)}")
    return column


def _listing(sheet: Sheet) -> str:
    return f"Its columns are {', '.join(repr(name) for name in sheet.header if name)}."


def known_headers(columns: Mapping[str, str]) -> set[str]:
    for field in columns:
        if field not in FIELDS:
            raise ValueError(f"There is no field {field!r}. Choose from {', '.join(FIELDS)}.")
    aliases = [alias for others in FIELDS.values() for alias in others]
    chosen = [spec.partition("@")[0] for spec in columns.values()]
    return {key(name) for name in (*FIELDS, *aliases, *chosen)}


def find_sources(sheet: Sheet, columns: Mapping[str, str]) -> dict[str, Source]:
    """Where each field is, for those that the sheet has."""
    sources = {field: _chosen(sheet, spec) for field, spec in columns.items()}
    taken = {source.column for source in sources.values()}
    for field, others in FIELDS.items():
        if field not in sources:
            tried = [_PREFERRED.get(field, ()), [field], others]
            tried += [[header] for header in _FALLBACKS.get(field, ())]
            column = next((c for c in map(sheet.find, tried) if c is not None), None)
            if column is not None and column not in taken:
                sources[field] = Source(column)
    for needed in (["asked"], ["hint", "planned_hint"], ["response"], ["intended", "correct"]):
        if not any(field in sources for field in needed):
            raise ValueError(
                f"{sheet.name} has no column for {' or '.join(map(repr, needed))}. "
                f"{_listing(sheet)} Name one with --column {needed[0]}=HEADER."
            )
    return sources


def why_no_trials(sheet: Sheet, columns: Mapping[str, str]) -> str | None:
    """What a file is, if it is plainly not a record of trials."""
    if any(row[0] == "extraInfo" for row in sheet.rows.values()) and "_raw" in "".join(
        sheet.header
    ):
        return "it is PsychoPy's summary of a loop"
    counts = []
    for field in ("asked", "response"):
        specs = [columns[field]] if field in columns else [field, *FIELDS[field]]
        if sources := [_chosen(sheet, spec) for spec in specs if _has_headers(sheet, spec)]:
            counts.append(sum(any(s.cell(sheet, row) for s in sources) for row in sheet.rows))
    # A session that ends within its first trial may lack a column.
    return "it has no trials" if sum(counts) <= (len(counts) == 1) else None


def _has_headers(sheet: Sheet, spec: str) -> bool:
    return all(map(sheet.has, re.split("@|=", spec, maxsplit=2)[:2]))


def _chosen(sheet: Sheet, spec: str) -> Source:
    header, _, selector = spec.partition("@")
    other, equals, value = selector.partition("=")
    if selector and not equals:
        raise ValueError(f"{spec!r} must be HEADER or HEADER@OTHER=VALUE.")
    return Source(_named(sheet, header), Screens.of(sheet, other, value) if selector else None)


def _code(text: str) -> str:
    return label(text).casefold()


class Meanings:
    """Turns cells into values, given the keys or buttons that stand for each choice."""

    def __init__(self, codes: Pairs | None) -> None:
        self.asked = self._with_codes(codes, _CODED, _YES_NO)
        self.readings = self._with_codes(
            codes, {name: name for name in READINGS}, dict(zip("12", READINGS, strict=True))
        )
        for meaning, _ in pairs(codes):
            if meaning not in (*_CODED, *READINGS):
                raise ValueError(f"A code can mean hint, answer, R1 or R2, not {meaning!r}.")

    @staticmethod
    def _with_codes(
        codes: Pairs | None, meanings: Mapping[str, Any], usual: Mapping[str, Any]
    ) -> dict[str, Any]:
        given: dict[str, Any] = {}
        for meaning, text in pairs(codes):
            if meaning in meanings:
                value = meanings[meaning]
                if given.setdefault(_code(text), value) != value:
                    raise ValueError(f"The code {text!r} cannot mean {' and '.join(meanings)}.")
        # With buttons 0 and 1, a 2 must be refused rather than read the usual way.
        renumbered = any(text.isdigit() and usual.get(text) != given[text] for text in given)
        kept = {text: value for text, value in usual.items() if not (renumbered and text.isdigit())}
        return kept | {_code(name): value for name, value in meanings.items()} | given

    def read(self, field: str, cell: Cell, labels: Mapping[str, str]) -> Any:
        """`labels` gives the reading for each of the trial's own spellings."""
        if field in _RANGES:
            return read_number(field, cell)
        if field == "asked":
            return _look_up(cell, self.asked, "Give its meaning, as in --code hint=KEY.")
        if field == "correct":
            return _look_up(cell, _YES_NO | {"correct": 1, "incorrect": 0}, "")
        if field in ("hint", "planned_hint", "response", "intended"):
            if cell.text in labels:
                return labels[cell.text]
            fix = "Give its meaning, as in --code R1=KEY, or add columns reading1 and reading2."
            return _look_up(cell, self.readings | {"none": None}, fix)
        return _code(cell.text) if field == "cue" else label(cell.text)


def _look_up(cell: Cell, known: Mapping[str, Any], fix: str) -> Any:
    if _code(cell.text) not in known:
        cell.refuse(f"{cell.text!r} is not one of {', '.join(known)}. {fix}".strip())
    return known[_code(cell.text)]
