"""The conditions of a planned experiment."""

import itertools
from pathlib import Path
from typing import Any

import pandas as pd

from lexmaze.fitting.columns import CONDITIONS, FIELDS, check_payoffs, read_number
from lexmaze.fitting.sheets import Cell, Sheet, key, label, read_sheet

_HEADERS = {
    "word": ("word",),
    "cue": ("cue", *FIELDS["cue"]),
    "validity": ("validity",),
    **{name: (name, *FIELDS[name]) for name in CONDITIONS},
}


def default_design() -> pd.DataFrame:
    """Two types of cue, crossed with five priors, three costs and two sizes of stake."""
    cues = {"reliable": 0.95, "unreliable": 0.55}
    crossed = itertools.product(cues, (0.4, 0.45, 0.5, 0.55, 0.6), (0.0, 0.1, 0.3), (1.0, 4.0))
    rows = [(cue, cues[cue], prior, cost, win, -2 * win) for cue, prior, cost, win in crossed]
    return pd.DataFrame(rows, columns=["cue", "validity", *CONDITIONS])


def read_design(design: str | Path | pd.DataFrame | None, encoding: str = "utf-8") -> pd.DataFrame:
    """A checked table with one row per condition. None stands for `default_design`."""
    if design is None:
        return default_design()
    known = {key(name) for names in _HEADERS.values() for name in names}
    sheet = read_sheet(design, lambda header: key(header) in known, encoding)
    for header in sheet.header:
        if header and key(header) not in known:
            raise ValueError(
                f"{sheet.name} has a column {header!r}, but a design has {', '.join(_HEADERS)}."
            )
    found = {name: sheet.find(names) for name, names in _HEADERS.items()}
    columns = {name: column for name, column in found.items() if column is not None}
    if "validity" not in columns or not sheet.rows:
        raise ValueError(f"{sheet.name} needs a column 'validity' and a row for each condition.")
    return pd.DataFrame([_condition(sheet, row, columns) for row in sheet.rows])


def _condition(sheet: Sheet, row: int, columns: dict[str, int]) -> dict[str, Any]:
    cells = {name: Cell(sheet.rows[row][at], sheet, row, at) for name, at in columns.items()}
    values: dict[str, Any] = dict(CONDITIONS)
    for name, cell in cells.items():
        if not cell.text:
            cell.refuse("this condition has no value here.")
        values[name] = label(cell.text) if name in ("word", "cue") else read_number(name, cell)
    check_payoffs(values, cells)
    values["cue"] = values.get("cue", f"validity {values['validity']:g}").casefold()
    return {name: values[name] for name in _HEADERS if name in values}
