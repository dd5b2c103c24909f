"""Read participant files into one checked table, with a row per trial."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import pandas as pd

from lexmaze.fitting import order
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
    why_no_trials,
)
from lexmaze.fitting.order import Trial
from lexmaze.fitting.rows import Cells, kept_rows, refuse_empty, refuse_repeat, trials_in
from lexmaze.fitting.sheets import Cell, Sheet, key, read_sheet
from lexmaze.maze import READINGS

COLUMNS = (
    *("participant", "block", "trial", "word", "cue", *CONDITIONS),
    *("asked", "hint", "response", "intended"),
)
_DEFAULTS = {"cue": "all", **CONDITIONS}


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
        Keep the rows in which these columns have these values, which may be empty.
    encoding : str

    Returns
    -------
    DataFrame
        One row per trial, by participant and then in the order in which they were run. Blocks and
        trials are renumbered if their own numbers would not sort that way. ``attrs["assumed"]``
        holds the value used for each condition that a file does not have, and ``attrs["notes"]``
        names the files that were left out, or that have no participant column.

    Raises
    ------
    ValueError
        With the file, row and column of anything unreadable or inconsistent.
    """
    chosen, meanings = dict(pairs(columns)), Meanings(codes)
    known = known_headers(chosen)
    paths = [files] if isinstance(files, pd.DataFrame) else find_files(files)
    sheets = [read_sheet(path, lambda header: key(header) in known, encoding) for path in paths]
    left_out = {sheet: why for sheet in sheets if (why := why_no_trials(sheet, chosen))}
    if len(left_out) == len(sheets):
        _refuse_without_trials(sheets[0], chosen)
    sheets = [sheet for sheet in sheets if sheet not in left_out]

    trials: list[Trial] = []
    assumed: dict[str, Any] = {}
    unnamed = []
    for sheet in sheets:
        sources = find_sources(sheet, chosen)
        found = trials_in(sheet, sources, kept_rows(sheet, sources, _filters(sheet, sheets, only)))
        if not any("asked" in trial.values or "response" in trial.values for trial in found):
            left_out[sheet] = "none of its trials is kept"
            continue
        trials += [t._replace(values=_read_trial(sources, t, meanings)) for t in found]
        assumed |= {field: value for field, value in _DEFAULTS.items() if field not in sources}
        unnamed += [sheet.name] * ("participant" not in sources)
    if not trials:
        _refuse_without_trials(sheets[0], chosen)
    table = _as_table(_in_order(trials))
    earlier_notes = files.attrs.get("notes", []) if isinstance(files, pd.DataFrame) else []
    table.attrs = {"assumed": assumed, "notes": [*earlier_notes, *_notes(left_out, unnamed)]}
    return table


def _refuse_without_trials(sheet: Sheet, columns: Mapping[str, str]) -> NoReturn:
    if not any(sheet.header):
        raise ValueError(f"{sheet.name} is empty.")
    find_sources(sheet, columns)
    raise ValueError(f"{sheet.name} has no trial with a choice or a response.")


def _filters(sheet: Sheet, sheets: Sequence[Sheet], only: Pairs | None) -> list[Screens]:
    """A column that must be empty may be absent, if another file has it."""
    return [
        Screens.of(sheet, header, value)
        for header, value in pairs(only)
        if value or sheet.has(header) or not any(other.has(header) for other in sheets)
    ]


def _notes(left_out: Mapping[Sheet, str], unnamed: Sequence[str]) -> Iterable[str]:
    for sheet, why in left_out.items():
        yield f"{sheet.name} is left out, because {why}."
    if unnamed:
        where = unnamed[0] + f" and {len(unnamed) - 1} other files" * (len(unnamed) > 1)
        yield (
            f"No participant column was found in {where}, so each file is taken as one person. "
            "If it holds several, name the column with --column participant=HEADER."
        )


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


def _read_trial(sources: Mapping[str, Source], trial: Trial, meanings: Meanings) -> dict[str, Any]:
    cells: Cells = trial.values
    first = {field: found[0] for field, found in cells.items()}
    labels = _spellings(first)
    values: dict[str, Any] = dict(_DEFAULTS)
    for field in values:
        if field in sources and field not in cells:
            refuse_empty(trial.cell.sheet, sources[field], trial.cell.row)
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


def _in_order(trials: Sequence[Trial]) -> list[Trial]:
    """By participant, and then as they were run."""
    people = _grouped(trials, "participant")
    ordered = []
    for name in sorted(people, key=order.natural):
        sessions, by_session = order.session_order(people[name]), _grouped(people[name], "session")
        as_run = []
        # Sessions in an unknown order can still be told apart by their block and trial numbers.
        for own in [by_session[session] for session in sessions] if sessions else [people[name]]:
            own = order.sorted_by_number(own)
            for earlier, trial in itertools.pairwise(own):
                if (earlier.block, earlier.number) == (trial.block, trial.number):
                    refuse_repeat(trial.cell, earlier.cell)
            as_run += own
        ordered += order.numbered_in_order(as_run)
    return ordered


def _grouped(trials: Iterable[Trial], field: str) -> dict[Any, list[Trial]]:
    groups: dict[Any, list[Trial]] = {}
    for trial in trials:
        groups.setdefault(getattr(trial, field), []).append(trial)
    return groups


def _as_table(trials: Sequence[Trial]) -> pd.DataFrame:
    rows = [
        t.values | {"participant": t.participant, "block": t.block, "trial": t.number}
        for t in trials
    ]
    table = pd.DataFrame(rows, columns=COLUMNS)
    whole = (table["trial"] % 1 == 0).all()
    text = dict.fromkeys(("word", "hint", "response", "intended"), "string")
    return table.astype(text | {"asked": "Int64", "trial": int if whole else float})
