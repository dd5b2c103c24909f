"""Split delimited text into rows, also where a cell holds quotes that were not doubled.

PsychoPy puts quotes around a value that holds the separator, and leaves those inside it alone.
"""

import csv
import io
from collections.abc import Iterator, Sequence

MOST_LINES = 20
"""Of one row whose quotes are not escaped."""
MOST_STEPS = 100_000


def split_rows(name: str, text: str, delimiter: str, width: int) -> Iterator[list[str]]:
    """The rows of a file whose header has `width` cells."""
    lines, start = io.StringIO(text).readlines(), 0
    while start < len(lines):
        remaining = (lines[number] for number in range(start, len(lines)))
        reader, offset = csv.reader(remaining, delimiter=delimiter, strict=True), start
        try:
            for row in reader:
                end = offset + reader.line_num
                is_suspect = len(row) != width and any('"' in line for line in lines[start:end])
                if is_suspect and (found := _unescaped_row(lines, start, delimiter, width)):
                    row, start = found
                    yield row
                    break
                yield row
                start = end
        except csv.Error as error:
            if not (found := _unescaped_row(lines, start, delimiter, width)):
                raise ValueError(
                    f"{name}, line {start + 1}: this is not CSV ({error}), and its quotes do not "
                    f"split it into {width} columns in just one way. Double the quotes in a value."
                ) from None
            row, start = found
            yield row


def _unescaped_row(
    lines: Sequence[str], start: int, delimiter: str, width: int
) -> tuple[list[str], int] | None:
    """The row that begins at a line, and the line after it, if there is just one way to read it."""
    for end in range(start + 1, min(start + MOST_LINES, len(lines)) + 1):
        pieces = "".join(lines[start:end]).rstrip("\n").split(delimiter)
        if readings := _readings(pieces, delimiter, width):
            return (readings[0], end) if len(readings) == 1 else None
    return None


def _readings(pieces: Sequence[str], delimiter: str, width: int) -> list[list[str]]:
    """Up to two ways to join the pieces between delimiters into `width` cells."""
    found: list[list[str]] = []
    unfinished: list[tuple[int, list[str]]] = [(0, [])]
    for _ in range(MOST_STEPS):
        if not unfinished or len(found) > 1:
            return found
        first, cells = unfinished.pop()
        spare = len(pieces) - first - (width - len(cells))
        if len(cells) == width or spare < 0:
            found += [cells] * (spare == 0)
            continue
        for last in range(first, first + 1 + spare * pieces[first].startswith('"')):
            cell = delimiter.join(pieces[first : last + 1])
            if len(cell) > 1 and cell[0] == cell[-1] == '"':
                unfinished.append((last + 1, [*cells, cell[1:-1]]))
            elif last == first and "\n" not in cell:
                unfinished.append((last + 1, [*cells, cell]))
    return []
