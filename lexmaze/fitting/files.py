"""Read participant files into one checked table, with a row per trial."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import pandas as pd

from lexmaze.fitting.columns import (
    CONDITIONS,
    Meanings,
    Pairs,
    Screens,
    Source,
    check_payoffs,
    find_sources,
    known_headers,
    pairs,
)
from lexmaze.fitting.sheets import Cell, Sheet, key, label, read_sheet
from lexmaze.maze import READINGS

COLUMNS = (
    *("participant", "block", "trial", "word", "cue", *CONDITIONS),
    *("asked", "hint", "response", "intended"),
)
_DEFAULTS = {"cue": "all", **CONDITIONS}
_EVENTS = ("asked", "hint", "planned_hint", "response", "intended")

Identity = tuple[str, str, float]
"""A trial's participant, block and number."""
Rows = Mapping[int, dict[str, Cell]]
"""By row number, the cell of each field that has a value there."""
Cells = dict[str, list[Cell]]
"""What the rows of one trial hold for each field."""


def read_trials(
    files: str | Path | Sequence[str | Path] | pd.DataFrame,
    *,
    columns: Pairs | None = None,
    codes: Pairs | None = None,
    only: Pairs | None = None,
    encoding: str = "utf-8",
) -> pd.DataFrame:
    """Read and check participants' trials.

    Parameters
    ----------
    files : path, list of paths, or DataFrame
        A folder stands for its .csv and .tsv files.
    columns : dict, optional
        The header of each field that goes by another name. ``"response@task=choice"`` reads the
        column `response` only in rows whose `task` is `choice`.
    codes : dict or list of pairs, optional
        The key or button that means ``hint``, ``answer``, ``R1`` or ``R2``.
    only : dict, optional
        Keep the rows in which these columns have these values.
    encoding : str

    Returns
    -------
    DataFrame
        One row per trial, sorted by participant, block and trial. ``attrs["assumed"]`` holds the
        value used for each condition that a file does not have.

    Raises
    ------
    ValueError
        With the file, row and column of anything unreadable or inconsistent.
    """
    chosen, meanings = dict(pairs(columns)), Meanings(codes)
    known = known_headers(chosen)
    trials: dict[Identity, tuple[dict[str, Any], Cell]] = {}
    assumed: dict[str, Any] = {}
    for file in [files] if isinstance(files, pd.DataFrame) else find_files(files):
        sheet = read_sheet(file, lambda header: key(header) in known, encoding)
        sources = find_sources(sheet, chosen)
        assumed |= {field: value for field, value in _DEFAULTS.items() if field not in sources}
        for identity, cells in _trials_in(sheet, sources, _kept_rows(sheet, sources, only)).items():
            if identity in trials:
                _refuse_repeat(_first(cells), trials[identity][1])
            values = _read_trial(sheet, sources, cells, meanings)
            trials[identity] = values | dict(zip(COLUMNS, identity, strict=False)), _first(cells)
    table = _in_order(pd.DataFrame([values for values, _ in trials.values()], columns=COLUMNS))
    table.attrs["assumed"] = assumed
    return table


def find_files(files: str | Path | Sequence[str | Path]) -> list[Path]:
    found = []
    for path in map(Path, [files] if isinstance(files, str | Path) else files):
        if not path.exists():
            raise ValueError(f"There is no file or folder {path}.")
        inside = sorted(path.glob("[!.]*.[cCtT][sS][vV]")) if path.is_dir() else [path]
        if not inside:
            raise ValueError(f"{path} holds no .csv or .tsv file.")
        found += inside
    if not found:
        raise ValueError("Name at least one file.")
    return found


def _first(cells: Cells) -> Cell:
    return next(cells[field][0] for field in ("trial", *_EVENTS) if field in cells)


def _refuse_repeat(cell: Cell, earlier: Cell) -> NoReturn:
    cell.refuse(
        f"this participant's trial was already given at {earlier.place}. If trial numbers start "
        "again, name the block or session with --column block=HEADER."
    )


def _has_event(fields: Mapping[str, Any]) -> bool:
    return any(field in fields for field in _EVENTS)


def _kept_rows(sheet: Sheet, sources: Mapping[str, Source], only: Pairs | None) -> Rows:
    filters = [Screens.of(sheet, header, value) for header, value in pairs(only)]
    return {
        row: {f: cell for f, source in sources.items() if (cell := source.cell(sheet, row))}
        for row in sheet.rows
        if all(screens.hold(sheet, row) for screens in filters)
    }


def _trials_in(sheet: Sheet, sources: Mapping[str, Source], rows: Rows) -> dict[Identity, Cells]:
    """Gather rows into trials. A trial may have one row, or one per screen."""
    trials: dict[Identity, Cells] = {}
    for identity, row in _identified(sheet, sources, rows):
        cells = trials.setdefault(identity, {})
        if "asked" in row and "asked" in cells:
            _refuse_repeat(row["asked"], cells["asked"][0])
        for field, cell in row.items():
            cells.setdefault(field, []).append(cell)
    if not any("asked" in cells or "response" in cells for cells in trials.values()):
        raise ValueError(f"{sheet.name} has no trial with a choice or a response.")
    return {identity: cells for identity, cells in trials.items() if _has_event(cells)}


def _identified(
    sheet: Sheet, sources: Mapping[str, Source], rows: Rows
) -> Iterator[tuple[Identity, dict[str, Cell]]]:
    """Each row with its trial. In a file of one participant, a row need not name them."""
    names = {label(row["participant"].text) for row in rows.values() if "participant" in row}
    if "participant" not in sources:
        names = {Path(sheet.name).stem}
    else:
        _check_not_initials(sheet, sources["participant"], rows)
    for number, row in _numbered(sheet, sources, rows):
        place = next(iter(row.values())).row
        if "participant" not in row and len(names) != 1:
            _refuse_empty(sheet, sources["participant"], place)
        if "block" in sources and "block" not in row and _has_event(row):
            _refuse_empty(sheet, sources["block"], place)
        participant = label(row["participant"].text) if "participant" in row else min(names)
        block = label(row["block"].text) if "block" in row else "1"
        yield (participant, block, number), row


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
) -> Iterator[tuple[float, dict[str, Cell]]]:
    """The rows that belong to a trial, each with that trial's number."""
    counted: dict[str | None, int] = {}
    choice_screens = sources["asked"].screens
    for place, row in rows.items():
        if "trial" in row:
            yield row["trial"].number(), row
        elif "trial" in sources:
            if "asked" in row:
                fix = " To leave out practice trials, use --only HEADER=VALUE."
                _refuse_empty(sheet, sources["trial"], place, fix)
        elif _has_event(row) or choice_screens:
            who = label(row["participant"].text) if "participant" in row else None
            starts = choice_screens is None or choice_screens.hold(sheet, place)
            counted[who] = counted.get(who, 0) + starts
            if counted[who] and row:
                yield counted[who], row


def _refuse_empty(sheet: Sheet, source: Source, row: int, fix: str = "") -> NoReturn:
    Cell("", sheet, row, source.column).refuse(f"this trial has no value here.{fix}")


def _read_trial(
    sheet: Sheet, sources: Mapping[str, Source], cells: Cells, meanings: Meanings
) -> dict[str, Any]:
    first = {field: found[0] for field, found in cells.items()}
    labels = _spellings(first)
    values: dict[str, Any] = dict(_DEFAULTS)
    for field in values:
        if field in sources and field not in cells:
            _refuse_empty(sheet, sources[field], _first(cells).row)
    for field, (cell, *others) in cells.items():
        values[field] = meanings.read(field, cell, labels)
        for other in others:
            if meanings.read(field, other, labels) != values[field]:
                other.refuse(f"row {cell.row} gives this trial {cell.text!r}, not {other.text!r}.")
    check_payoffs(values, first)
    values["hint"] = _hint_shown(values, first)
    values["intended"] = _intended(values, first)
    return values


def _spellings(cells: Mapping[str, Cell]) -> dict[str, str]:
    given = {name: cells.get(f"reading{name[1]}") for name in READINGS}
    first, second = given.values()
    if first and second and first.text == second.text:
        second.refuse("the two readings are spelled alike. Keep their diacritics.")
    return {cell.text: name for name, cell in given.items() if cell}


def _hint_shown(values: Mapping[str, Any], cells: Mapping[str, Cell]) -> str | None:
    asked, hint = values.get("asked"), values.get("hint")
    if asked == 0 and hint:
        cells["hint"].refuse(
            "a hint is recorded, but none was asked for. If this column holds the hint that would "
            "have been shown, name it with --column planned_hint=HEADER."
        )
    if asked == 1 and not (hint := hint or values.get("planned_hint")):
        cells["asked"].refuse("a hint was asked for, but none is recorded.")
    return hint


def _intended(values: Mapping[str, Any], cells: Mapping[str, Cell]) -> str | None:
    response, intended, correct = (values.get(n) for n in ("response", "intended", "correct"))
    if correct and not response:
        cells["correct"].refuse("the trial is marked correct, but has no response.")
    if response and correct is not None:
        implied = response if correct else READINGS[1 - READINGS.index(response)]
        if intended not in (None, implied):
            cells["correct"].refuse(
                f"{cells['correct'].text!r} is at odds with the response {response} "
                f"and the intended reading {intended}."
            )
        intended = implied
    if intended and values["prior"] == READINGS.index(intended):
        cells["prior"].refuse(f"this prior rules out {intended}, which is the intended reading.")
    return intended


def _natural(name: str) -> tuple[Any, ...]:
    """Sorts p2 before p10."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], name


def _ranks(names: Iterable[str]) -> dict[str, int]:
    return {name: rank for rank, name in enumerate(sorted(set(names), key=_natural))}


def _in_order(table: pd.DataFrame) -> pd.DataFrame:
    """A participant's blocks go by number, or if any has a name, in the order of the rows."""
    numbers = table["block"].where(table["block"].str.fullmatch(r"[0-9]+")).astype(float)
    numbered = numbers.notna().groupby(table["participant"]).transform("all")
    as_run = table.groupby(["participant", "block"], sort=False).ngroup()
    order = pd.DataFrame(
        {
            "participant": table["participant"].map(_ranks(table["participant"])),
            "block": numbers.where(numbered, as_run),
            "trial": table["trial"],
        }
    )
    table = table.loc[order.sort_values(list(order)).index].reset_index(drop=True)
    whole = (table["trial"] % 1 == 0).all()
    text = dict.fromkeys(("word", "hint", "response", "intended"), "string")
    return table.astype(text | {"asked": "Int64", "trial": int if whole else float})
