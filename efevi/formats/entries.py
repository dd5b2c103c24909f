"""A table as POMDP files give it: entries with wildcards, of which the last to fit a cell wins."""

import math
from array import array
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from efevi.model.structure import Variable
from efevi.model.validation import SUM_TOLERANCE, place_in
from efevi.probability.draws import without_zeros
from efevi.probability.tables import Sparse

ANY = -1
"""The index of a wildcard."""
MOST_ENTRIES = 2**26
"""Of the entries that one table may list, and of those that are not 0 once wildcards are filled."""
DENSE_ENOUGH = 8
"""A table is worked out cell by cell if it has at most this many cells for each entry."""


class LineError(ValueError):
    """A fault at one line of a file."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


class _Pattern(NamedTuple):
    """The entries that have wildcards on the same axes. Of those for the same cells, the last."""

    fixed: tuple[int, ...]
    """The other axes."""
    keys: np.ndarray
    """In order, the flat index of each entry with 0 for its wildcards."""
    numbers: np.ndarray
    """Each entry's place in the file's order."""


class Entries:
    """Wildcards are never filled in with zeros, so memory follows the entries that are not 0.

    A table of probabilities has the variable drawn on its last axis.
    """

    def __init__(self, name: str, axes: Sequence[Variable], line: int) -> None:
        """`line` is blamed for what no entry gives."""
        self.name, self.axes, self.shape = name, axes, [axis.size for axis in axes]
        if math.prod(self.shape) >= 2**62 or len(axes) > 30:
            raise LineError(line, f"{name} is past the limit of 30 variables and 2**62 cells.")
        self._indices, self._values, self._lines = array("i"), array("d"), array("i")
        self.add([ANY] * len(axes), 0.0, line)

    def add(self, index: Sequence[int], value: float, line: int) -> None:
        self._indices.extend(index)
        self._values.append(value)
        self._lines.append(line)

    def add_table(
        self, index: Sequence[int], axes: Sequence[int], values: np.ndarray, line: int
    ) -> None:
        """Fill some wildcards of `index` with a flat list of values, the last axis fastest."""
        places = np.flatnonzero(values)
        cells = np.unravel_index(places, [self.shape[axis] for axis in axes])
        self._add_cells(index, axes, cells, values[places], line)

    def add_identity(self, index: Sequence[int], axes: Sequence[int], line: int) -> None:
        sizes = [self.shape[axis] for axis in axes]
        if len(sizes) != 2 or sizes[0] != sizes[1]:
            raise LineError(line, f"identity needs a square matrix, but this one is {sizes}.")
        self._add_cells(index, axes, [np.arange(sizes[0])] * 2, np.ones(sizes[0]), line)

    def _add_cells(
        self,
        index: Sequence[int],
        axes: Sequence[int],
        cells: Sequence[np.ndarray],
        values: np.ndarray,
        line: int,
    ) -> None:
        self._check_count(len(self._values) + len(values), line)
        self.add(index, 0.0, line)
        indices = np.empty((len(values), len(index)), np.intc)
        indices[:] = index
        indices[:, axes] = np.transpose(cells)
        self._indices.frombytes(indices.tobytes())
        self._values.frombytes(values.tobytes())
        self._lines.extend(array("i", [line]) * len(values))

    def _check_count(self, count: float, line: int) -> None:
        if count > MOST_ENTRIES:
            raise LineError(
                line, f"{self.name} has {count:,} entries, past the limit of {MOST_ENTRIES:,}."
            )

    @cached_property
    def _rows(self) -> np.ndarray:
        """The index of every entry. Nothing may be added once this is read."""
        return np.array(self._indices).reshape(len(self._values), len(self.shape))

    @cached_property
    def axes_read(self) -> list[int]:
        """The axes along which the table can vary."""
        return np.flatnonzero((self._rows != ANY).any(0)).tolist()

    @cached_property
    def _patterns(self) -> list[_Pattern]:
        codes = (self._rows != ANY) @ 2 ** np.arange(len(self.shape))
        patterns = []
        for code in np.unique(codes):
            last_first = np.flatnonzero(codes == code)[::-1]
            fixed = tuple(np.flatnonzero(self._rows[last_first[0]] != ANY).tolist())
            keys = self._keys(fixed, list(self._rows[last_first].T)) + 0 * last_first
            keys, places = np.unique(keys, return_index=True)
            patterns.append(_Pattern(fixed, keys, last_first[places]))
        return patterns

    def _keys(self, axes: Sequence[int], cells: Sequence[np.ndarray]) -> np.ndarray:
        parts = (cells[axis] * np.int64(math.prod(self.shape[axis + 1 :])) for axis in axes)
        return sum(parts, np.zeros((), np.int64))

    def _last_entry(self, cells: Sequence[np.ndarray]) -> np.ndarray:
        """The number of the entry that decides each cell. The indices broadcast together."""
        last = np.zeros((), np.int32)
        for fixed, known, numbers in self._patterns:
            keys = self._keys(fixed, cells)
            places = np.searchsorted(known, keys).clip(max=len(known) - 1)
            fits = known[places] == keys
            for axis in fixed:
                fits = fits & (cells[axis] != ANY)
            last = np.maximum(last, np.where(fits, numbers[places], 0).astype(np.int32))
        return last

    def at(self, cells: Sequence[np.ndarray]) -> np.ndarray:
        """The value of some cells. Only the indices on `axes_read` matter."""
        return np.array(self._values)[self._last_entry(cells)]

    def distributions(self) -> tuple[list[int], Sparse]:
        """The parent axes that matter, and the table over those with its columns checked."""
        values = np.array(self._values)
        if (is_wrong := (values < 0) | (values > 1 + SUM_TOLERANCE)).any():
            first = is_wrong.argmax()
            raise LineError(self._lines[first], f"{values[first]:g} is not a probability.")
        drawn = len(self.shape) - 1
        parents = [axis for axis in self.axes_read if axis != drawn]
        sizes = [size if a in (*parents, drawn) else 1 for a, size in enumerate(self.shape)]
        self._check_count(math.prod(sizes[:-1]), self._lines[0])
        cells = self._possible_cells(sizes)
        shape = (sizes[drawn], *(sizes[axis] for axis in parents))
        if cells is None:
            dense = np.broadcast_to(self.at(np.indices(sizes, sparse=True)), sizes)
            self._check_sums(sums := dense.sum(-1), parents)
            return parents, without_zeros(
                np.moveaxis(dense / sums[..., None], -1, 0).reshape(shape)
            )
        probs = np.broadcast_to(self.at(np.unravel_index(cells, sizes)), cells.shape)
        (columns, indices), probs = np.divmod(cells[probs > 0], sizes[drawn]), probs[probs > 0]
        sums = np.bincount(columns, probs, math.prod(shape[1:]))
        self._check_sums(sums.reshape(sizes[:-1]), parents)
        table = Sparse.from_columns(np.bincount(columns), indices, probs / sums[columns], shape)
        return parents, table

    def _possible_cells(self, sizes: list[int]) -> np.ndarray | None:
        """The flat indices of the cells that may not be 0, or None if that is most of them."""
        numbers = np.flatnonzero(self._values)
        numbers = numbers[self._last_entry(list(self._rows[numbers].T)) == numbers]
        rows = self._rows[numbers]
        counts = np.where(rows == ANY, sizes, 1).prod(1, dtype=float)
        count = min(int(counts.sum()), math.prod(sizes))
        self._check_count(count, self._lines[numbers[counts.argmax()]] if count else 0)
        if math.prod(sizes) <= min(DENSE_ENOUGH * count, MOST_ENTRIES):
            return None
        self._check_count(int(counts.sum()), self._lines[0])
        cells = np.zeros(len(rows), np.int64)
        owners = np.arange(len(rows))
        for axis, size in enumerate(sizes):
            index = rows[owners, axis]
            copies = np.where(index == ANY, size, 1)
            ranks = np.arange(copies.sum()) - np.repeat(np.cumsum(copies) - copies, copies)
            cells = np.repeat(cells * size + np.maximum(index, 0), copies) + ranks
            owners = np.repeat(owners, copies)
        return np.unique(cells)

    def _check_sums(self, sums: np.ndarray, parents: list[int]) -> None:
        is_wrong = np.abs(sums - 1) > SUM_TOLERANCE
        if not is_wrong.any():
            return
        column = np.unravel_index(is_wrong.argmax(), sums.shape)
        touches = ((self._rows[:, :-1] == column) | (self._rows[:, :-1] == ANY)).all(1)
        place = place_in([self.axes[a] for a in parents], [column[a] for a in parents])
        raise LineError(
            self._lines[np.flatnonzero(touches)[-1]],
            f"The probabilities of {self.name}{f' at {place}' * bool(parents)} sum to "
            f"{sums[column]:.6g}, not 1.",
        )
