"""Put trials in the order in which they were run, since a participant learns from each in turn.

A plain file is in the order of its block and trial numbers. In one from an experiment program,
such numbers may only name the conditions, so the program's own counters decide.
"""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from lexmaze.fitting.sheets import Cell, Sheet, key

_LOOP = re.compile(r".+\.thisN", re.IGNORECASE)
"""PsychoPy counts each loop."""
_COUNTERS = {"trialindex", "countlogger", "counttrialsequence", "eventindex"}
"""Those of jsPsych, OpenSesame and Gorilla, as `key` gives them."""
_NESTED_LOOPS = ["blocksthisn", "trialsthisn"]
_TIME = re.compile(r"\d{4}-\d\d-\d\d_\d\dh\d\d.*")
"""As PsychoPy writes its column `date`."""


class Session(NamedTuple):
    """What a file says about the sitting that a trial belongs to."""

    name: str = ""
    time: str = ""


class Trial(NamedTuple):
    participant: str
    session: Session
    block: str
    number: float
    values: Any
    cell: Cell
    """One of its cells, for messages."""


def counter_columns(sheet: Sheet) -> list[int]:
    """The columns in which an experiment program has counted what it ran."""
    return [
        c for c, name in enumerate(sheet.header) if _LOOP.fullmatch(name) or key(name) in _COUNTERS
    ]


def start_time(sheet: Sheet, row: int) -> str:
    """When PsychoPy began the session of a row, in a form that sorts, or nothing."""
    text = sheet.rows[row][sheet.header.index("date")] if "date" in sheet.header else ""
    return text if _TIME.fullmatch(text) else ""


def rows_as_run(sheet: Sheet, people: Mapping[int, Any]) -> list[int]:
    """Rows, each given with whose it is, sorted by the counters if those settle their order.

    Otherwise the rows stay as the program wrote them. A file does not say how its loops nest.
    """
    used = [c for c in counter_columns(sheet) if any(sheet.cell(row, c) for row in people)]
    used.sort(key=lambda column: key(sheet.header[column]))
    if len(used) > 1 and [key(sheet.header[column]) for column in used] != _NESTED_LOOPS:
        return list(people)
    counts = {row: [sheet.cell(row, column) for column in used] for row in people}
    if not all(map(all, counts.values())):
        return list(people)
    numbers = {row: tuple(cell.number() for cell in cells if cell) for row, cells in counts.items()}
    if len({(people[row], numbers[row]) for row in people}) < len(people):
        return list(people)
    return sorted(people, key=numbers.__getitem__)


def sorted_by_number(trials: Sequence[Trial]) -> list[Trial]:
    """Blocks go by number, or if any has a name, in the order in which they first appear."""
    blocks = list(dict.fromkeys(trial.block for trial in trials))
    if all(re.fullmatch("[0-9]+", block) for block in blocks):
        blocks.sort(key=int)
    ranks = {block: rank for rank, block in enumerate(blocks)}
    return sorted(trials, key=lambda trial: (ranks[trial.block], trial.number))


def numbered_in_order(trials: Sequence[Trial]) -> list[Trial]:
    """One participant's trials, renumbered if their numbers would sort them in another order."""

    def keeps_order(numbered: Sequence[Trial]) -> bool:
        places = [(trial.block, trial.number) for trial in sorted_by_number(numbered)]
        return places == [(t.block, t.number) for t in numbered] and len(set(places)) == len(places)

    if keeps_order(trials):
        return list(trials)
    runs = [list(run) for _, run in itertools.groupby(trials, lambda t: (t.session, t.block))]
    counted = [[t._replace(number=number) for number, t in enumerate(run, 1)] for run in runs]
    if keeps_order(in_same_blocks := list(itertools.chain(*counted))):
        return in_same_blocks
    return [t._replace(block=str(block)) for block, run in enumerate(counted, 1) for t in run]


def session_order(trials: Iterable[Trial]) -> list[Session] | None:
    """One participant's sessions from first to last, or None if the files do not show that."""
    sheets = {trial.session: trial.cell.sheet.name for trial in trials}
    if all(session.time for session in sheets):
        return sorted(sheets, key=lambda session: (session.time, natural(session.name)))
    if len({re.sub("[0-9]+", "0", session.name) for session in sheets}) == 1:
        return sorted(sheets, key=lambda session: natural(session.name))
    return list(sheets) if len(set(sheets.values())) == 1 else None


def natural(name: str) -> tuple[Any, ...]:
    """Sorts p2 before p10."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], name
