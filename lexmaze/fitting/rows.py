"""Gather the rows of one participant file into trials. A trial has one row, or one per screen."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from lexmaze.fitting import order
from lexmaze.fitting.columns import Screens, Source
from lexmaze.fitting.order import Session, Trial
from lexmaze.fitting.sheets import Cell, Sheet, label

_EVENTS = ("asked", "hint", "planned_hint", "response", "intended")

Row = dict[str, Cell]
"""The cell of each field that has a value."""
Rows = Mapping[int, Row]
"""By row number."""
Cells = dict[str, list[Cell]]
"""What the rows of one trial hold for each field."""


def kept_rows(sheet: Sheet, sources: Mapping[str, Source], filters: Sequence[Screens]) -> Rows:
    return {
        row: {f: cell for f, source in sources.items() if (cell := source.cell(sheet, row))}
        for row in sheet.rows
        if all(screens.hold(sheet, row) for screens in filters)
    }


def trials_in(sheet: Sheet, sources: Mapping[str, Source], rows: Rows) -> list[Trial]:
    """Trials whose `values` are their `Cells`, and whose numbers sort them as they were run."""
    counters = order.counter_columns(sheet)
    if counters and "trial" not in sources:
        rows = _sorted_as_run(sheet, rows)
    numbered = {row.cell.row: row for row in _identified(sheet, sources, rows)}
    if not counters:
        return _merged(list(numbered.values()))

    _check_no_copies(sheet, numbered, counters)
    people: dict[tuple[str, Session], list[Trial]] = {}
    for place in _sorted_as_run(sheet, {place: rows[place] for place in numbered}):
        row = numbered[place]
        people.setdefault((row.participant, row.session), []).append(row)
    return [
        trial
        for own in people.values()
        for trial in order.numbered_in_order(_merged_with_neighbours(own))
    ]


def _sorted_as_run(sheet: Sheet, rows: Rows) -> Rows:
    """Rows with events move among themselves, if the others have no counter to go by."""

    def as_run(chosen: Rows) -> list[int]:
        def whose(row: Row) -> tuple[str, ...]:
            return tuple(row[f].text for f in ("participant", "session") if f in row)

        return order.rows_as_run(sheet, {place: whose(row) for place, row in chosen.items()})

    places = as_run(rows)
    if places == list(rows):
        with_events = {place: row for place, row in rows.items() if _has_event(row)}
        moved = iter(as_run(with_events))
        places = [next(moved) if place in with_events else place for place in rows]
    return {place: rows[place] for place in places}


def _check_no_copies(sheet: Sheet, rows: Mapping[int, Trial], counters: Sequence[int]) -> None:
    """A condition may be run twice, but not with the same counters."""
    choices: dict[tuple[Any, ...], Cell] = {}
    for place, row in rows.items():
        if choice := row.values.get("asked"):
            stamp = (*row[:3], *(sheet.rows[place][column] for column in counters))
            if choices.setdefault(stamp, choice) is not choice:
                refuse_repeat(choice, choices[stamp])


def _merged(rows: Sequence[Trial]) -> list[Trial]:
    """Rows with the same numbers make one trial."""
    groups: dict[tuple[Any, ...], list[Trial]] = {}
    for row in rows:
        groups.setdefault(row[:4], []).append(row)
    return [trial for group in groups.values() for trial in _joined(group)]


def _merged_with_neighbours(rows: Sequence[Trial]) -> list[Trial]:
    """Rows in turn with the same numbers make one trial, up to the next choice."""
    groups: list[list[Trial]] = []
    for row in rows:
        goes_on = groups and groups[-1][0][:4] == row[:4]
        if not goes_on or ("asked" in row.values and any("asked" in r.values for r in groups[-1])):
            groups.append([])
        groups[-1].append(row)
    return [trial for group in groups for trial in _joined(group)]


def _joined(rows: Sequence[Trial]) -> list[Trial]:
    """The trial that some rows make, or none if nothing happens in them."""
    cells: Cells = {}
    for row in rows:
        for field, cell in row.values.items():
            cells.setdefault(field, []).append(cell)
    if len(choices := cells.get("asked", [])) > 1:
        refuse_repeat(choices[1], choices[0])
    if not _has_event(cells):
        return []
    first = next(cells[field][0] for field in ("trial", *_EVENTS) if field in cells)
    return [rows[0]._replace(values=cells, cell=first)]


def refuse_repeat(cell: Cell, earlier: Cell) -> NoReturn:
    cell.refuse(
        f"this participant's trial was already given at {earlier.place}. If trial numbers start "
        "again, name the block, a numbered session or the participant, as in --column block=HEADER."
    )


def refuse_empty(sheet: Sheet, source: Source, row: int, fix: str = "") -> NoReturn:
    Cell("", sheet, row, source.column).refuse(f"this trial has no value here.{fix}")


def _has_event(fields: Mapping[str, Any]) -> bool:
    return any(field in fields for field in _EVENTS)


def _identified(sheet: Sheet, sources: Mapping[str, Source], rows: Rows) -> Iterator[Trial]:
    """Each row that belongs to a trial, as a trial whose `values` are its `Row`.

    In a file of one participant or one session, a row need not name them.
    """
    names, sessions = (
        {label(row[field].text) for row in rows.values() if field in row}
        for field in ("participant", "session")
    )
    if "participant" not in sources:
        names = {Path(sheet.name).stem}
    else:
        _check_not_initials(sheet, sources["participant"], rows)
    for number, row in _numbered(sheet, sources, rows):
        first = next(iter(row.values()))
        if "participant" not in row and len(names) != 1:
            refuse_empty(sheet, sources["participant"], first.row)
        if "session" not in row and len(sessions) > 1 and _has_event(row):
            refuse_empty(sheet, sources["session"], first.row)
        if "block" in sources and "block" not in row and _has_event(row):
            refuse_empty(sheet, sources["block"], first.row)
        participant = label(row["participant"].text) if "participant" in row else min(names)
        name = label(row["session"].text) if "session" in row else min(sessions, default="")
        session = Session(name, order.start_time(sheet, first.row))
        block = label(row["block"].text) if "block" in row else "1"
        yield Trial(participant, session, block, number, row, first)


def _check_not_initials(sheet: Sheet, source: Source, rows: Rows) -> None:
    """Where choices carry their participant's name, those under NA may be another person's."""
    choices = [place for place, row in rows.items() if "asked" in row]
    unnamed = [place for place in choices if "participant" not in rows[place]]
    if len(choices) - len(unnamed) > 1:
        for place in unnamed:
            if text := sheet.rows[place][source.column]:
                Cell(text, sheet, place, source.column).refuse(
                    f"{text!r} means no value. If it is a participant's name, change it."
                )


def _numbered(
    sheet: Sheet, sources: Mapping[str, Source], rows: Rows
) -> Iterator[tuple[float, Row]]:
    """The rows that belong to a trial, each with that trial's number."""
    counted: dict[str | None, int] = {}
    choice_screens = sources["asked"].screens
    for place, row in rows.items():
        if "trial" in row:
            yield row["trial"].number(), row
        elif "trial" in sources:
            if "asked" in row:
                fix = " To leave out practice trials, use --only HEADER=VALUE."
                refuse_empty(sheet, sources["trial"], place, fix)
        elif _has_event(row) or choice_screens:
            who = label(row["participant"].text) if "participant" in row else None
            starts = choice_screens is None or choice_screens.hold(sheet, place)
            counted[who] = counted.get(who, 0) + starts
            if counted[who] and row:
                yield counted[who], row
