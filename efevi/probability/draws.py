"""List every way that some tables can be drawn from, in NumPy, for all their parents at once."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from efevi.errors import check_memory
from efevi.probability.joint import Conditional, Name
from efevi.probability.tables import Sparse, column_probs

BYTES_PER_DRAW = 32


class Draws(NamedTuple):
    """Arrays that broadcast together. Their leading axes list the draws, the last table's first."""

    values: dict[Name, np.ndarray]
    """The value of each variable, whether it was given or drawn."""
    probs: np.ndarray
    given_shape: tuple[int, ...]
    """The trailing axes, which are those of the given values."""

    def joint(self, sizes: Mapping[Name, int]) -> Sparse:
        """The distribution of some drawn variables as one, the first changing slowest."""
        index = np.zeros((), np.int32)
        for name, size in sizes.items():
            index = index * size + self.values[name]
        shape = np.broadcast_shapes(self.probs.shape, self.given_shape)
        index, probs = (
            np.broadcast_to(part, shape).reshape(-1, *self.given_shape)
            for part in (index, self.probs)
        )
        return Sparse(index, probs, math.prod(sizes.values()))

    def mean(self, values: np.ndarray) -> np.ndarray:
        """The expectation of a function of `values`. A −inf that cannot occur does not count."""
        terms = self.probs * np.where(self.probs > 0, values, 0)
        total = terms.sum(tuple(range(terms.ndim - len(self.given_shape))))
        return np.broadcast_to(total, self.given_shape)


def draw_all(tables: Sequence[Conditional], given: Mapping[Name, np.ndarray]) -> Draws:
    """Draw from each sparse table in turn. A table may read what an earlier one drew."""
    values, shape = dict(given), np.broadcast_shapes(*(part.shape for part in given.values()))
    count = math.prod(shape) * math.prod(len(column_probs(table.table)) for table in tables)
    check_memory(
        "The table over joint states", BYTES_PER_DRAW * count, "Use fewer states or outcomes."
    )
    probs = np.ones([1] * len(shape))
    for conditional in tables:
        table: Any = conditional.table
        columns = tuple(values[name] for name in conditional.inputs)
        drawn, chances = (
            _on_new_axis(part[:, *columns], probs.ndim) for part in (table.indices, table.probs)
        )
        values[conditional.output], probs = drawn, probs * chances
    return Draws(values, probs, shape)


def _on_new_axis(entries: np.ndarray, ndim: int) -> np.ndarray:
    """Put axis 0 before `ndim` others. A certain draw needs no axis, and NumPy has few."""
    if len(entries) == 1:
        return entries[0]
    return entries.reshape(len(entries), *[1] * (ndim + 1 - entries.ndim), *entries.shape[1:])


def without_zeros(table: Any) -> Sparse:
    """A table's entries that are not 0. A shorter column repeats its first, with probability 0."""
    kept = Sparse.from_dense(column_probs(table))
    indices = kept.indices
    if isinstance(table, Sparse):
        indices = np.take_along_axis(np.asarray(table.indices), indices, 0)
    return Sparse(np.where(kept.probs > 0, indices, indices[:1]), kept.probs, table.shape[0])
