"""Spreadsheet files as rows of text, and back. Nothing here knows about the task."""

import csv
import dataclasses
import io
import itertools
import math
import re
import unicodedata
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import NoReturn

import pandas as pd

from lexmaze.fitting.quoting import split_rows

MISSING = frozenset({"", "None", "null", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL"})
MAX_FILE_BYTES = 500_000_000
MAX_LINES = 2_500_000
_DELIMITERS = ",;\t"
_HEADER_WITHIN = 30
_INVISIBLE = re.compile("[\u200b\u200e\u200f\u061c\u202a-\u202e\u2066-\u2069\ufeff]")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")
_DECIMAL_COMMA = re.compile(r"[+-]?\d*,\d+")
_ONE_KEY = re.compile(r"""\[(?:u?(['"])(?P<key>[^'"]*)\1|(?P<number>\d+))?\]""")
"""A list of at most one key, as experiment programs save presses: ['h']."""
_FORMULA = ("=", "+", "-", "@", "\t", "\r")


def clean(text: str) -> str:
    """Drop direction marks and outer spaces. Diacritics stay, in their canonical order."""
    return unicodedata.normalize("NFC", _INVISIBLE.sub("", text)).strip()


def label(text: str) -> str:
    """A cell as a name, in which 3.0 is 3."""
    return re.sub(r"^(\d+)[.,]0+$", r"\1", text)


def key(header: str) -> str:
    """A header without its letter case and punctuation."""
    return re.sub(r"[\W_]", "", header.casefold())


@dataclasses.dataclass(frozen=True)
class Cell:
    """A value that is not missing, and where it stands."""

    text: str
    sheet: "Sheet"
    row: int
    column: int

    @property
    def place(self) -> str:
        return f"{self.sheet.name}, row {self.row}, column {self.sheet.header[self.column]!r}"

    def refuse(self, reason: str) -> NoReturn:
        raise ValueError(f"{self.place}: {reason}")

    def number(self, low: float = -math.inf, high: float = math.inf) -> float:
        text = self.text.replace("−", "-")
        grouped = _THOUSANDS.fullmatch(text)
        if grouped and grouped[1] != self.sheet.decimal_mark:
            self.refuse(
                f"{self.text!r} could be a decimal or thousands. Write it without a separator, "
                "or with a fourth decimal."
            )
        try:
            value = float(text.removesuffix("%").replace(",", "."))
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            self.refuse(f"{self.text!r} is not a number.")
        value /= 100 if text.endswith("%") else 1
        if not low <= value <= high:
            self.refuse(f"{self.text!r} must lie between {low:g} and {high:g}.")
        return value


@dataclasses.dataclass(frozen=True, eq=False)
class Sheet:
    """A header, and the rows under it by the numbers that a spreadsheet gives them."""

    name: str
    header: Sequence[str]
    rows: Mapping[int, Sequence[str]]

    def cell(self, row: int, column: int) -> Cell | None:
        text = self.rows[row][column]
        if text.startswith("[") and (listed := _ONE_KEY.fullmatch(text)):
            text = listed["key"] or listed["number"] or ""
        return None if text in MISSING else Cell(text, self, row, column)

    def has(self, name: str) -> bool:
        return key(name) in map(key, self.header)

    def find(self, names: Collection[str]) -> int | None:
        """The one column that has any of these names."""
        keys = {key(name) for name in names}
        exact = [place for place, name in enumerate(self.header) if name in names]
        found = [place for place, name in enumerate(self.header) if key(name) in keys]
        found = exact if exact and len(names) == 1 else found
        if len(found) > 1:
            first, second = (self.header[place] for place in found[:2])
            raise ValueError(
                f"{self.name}: columns {first!r} and {second!r} could hold the same thing. "
                "Rename one, or choose with --column."
            )
        return found[0] if found else None

    @cached_property
    def decimal_mark(self) -> str:
        """A comma if any number in the sheet can only be read with a decimal comma."""
        cells = (text for row in self.rows.values() for text in row)
        settled = (_DECIMAL_COMMA.fullmatch(t) and not _THOUSANDS.fullmatch(t) for t in cells)
        return "," if any(settled) else "."


def read_sheet(
    source: str | Path | pd.DataFrame, is_known: Callable[[str], bool], encoding: str = "utf-8"
) -> Sheet:
    """Read a delimited file. Its header is the early row with the most known column names."""
    if isinstance(source, pd.DataFrame):
        name, text = "The table", source.to_csv(index=False)
    else:
        name, text = str(source), _read_text(Path(source), encoding)
    if (lines := text.count("\n")) > MAX_LINES:
        raise ValueError(f"{name} has {lines:,} lines, past the limit of {MAX_LINES:,}. Split it.")
    delimiter = _delimiter(text, is_known)
    usual_limit = csv.field_size_limit(MAX_FILE_BYTES)  # jsPsych keeps whole recordings in a cell.
    try:
        early = itertools.islice(csv.reader(io.StringIO(text), delimiter=delimiter), _HEADER_WITHIN)
        head = [list(map(clean, row)) for row in early] or [[]]
        header = max(head, key=lambda row: (sum(map(is_known, row)), any(row)))
        rows = [list(map(clean, row)) for row in split_rows(name, text, delimiter, len(header))]
    finally:
        csv.field_size_limit(usual_limit)
    top = rows.index(header) if header in rows else 0
    return Sheet(name, rows[top], _rows_under(name, rows, top)) if rows else Sheet(name, [], {})


def _delimiter(text: str, is_known: Callable[[str], bool]) -> str:
    """The one that splits an early line into the most known column names."""
    head = text.splitlines()[:_HEADER_WITHIN]

    def most_known(delimiter: str) -> int:
        return max((sum(map(is_known, line.split(delimiter))) for line in head), default=0)

    return max(_DELIMITERS, key=most_known)


def _read_text(path: Path, encoding: str) -> str:
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise ValueError(
            f"{path} has {size:,} bytes, past the limit of {MAX_FILE_BYTES:,}. "
            "Split it, or leave out the columns that are not read."
        )
    try:
        return path.read_text(encoding).removeprefix("\ufeff")
    except UnicodeError:
        raise ValueError(
            f"{path} is not {encoding} text. Save it as CSV UTF-8, or give --encoding."
        ) from None
    except LookupError:
        raise ValueError(f"There is no encoding {encoding!r}.") from None


def _rows_under(name: str, rows: list[list[str]], top: int) -> dict[int, Sequence[str]]:
    header = rows[top]
    kept: dict[int, Sequence[str]] = {}
    for number, row in enumerate(rows[top + 1 :], top + 2):
        if any(row[len(header) :]):
            raise ValueError(
                f"{name}, row {number}, column {len(header) + 1}: the header has only "
                f"{len(header)} columns. Put quotes around any value that holds the separator."
            )
        if any(row) and row != header:
            kept[number] = row + [""] * (len(header) - len(row))
    return kept


def write_sheet(table: pd.DataFrame, path: str | Path) -> None:
    """Write CSV in which a spreadsheet runs no text as a formula, and shows Arabic as Arabic."""

    def as_text(value: object) -> object:
        return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA) else value

    text = table.select_dtypes(exclude=["number", "bool"])
    safe = table.assign(**{name: text[name].map(as_text) for name in text})
    # Excel reads UTF-8 only after a byte-order mark, which some other readers trip over.
    written = safe.to_csv(index=False, float_format="%.8g", lineterminator="\n")
    Path(path).write_text(written, "utf-8" if written.isascii() else "utf-8-sig")
