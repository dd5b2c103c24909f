"""Conditional probability tables, dense or sparse. Axis 0 is always the variable drawn."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from efevi.errors import check_memory
from efevi.probability.logs import add_rows, surprisal
from efevi.pytree import Record, static


class Sparse(Record):
    """A table of A or B that lists only the non-zero entries of each column.

    Parameters
    ----------
    indices : int array, shape (entries, parents...)
        The outcomes or next states that each column can give. For B, the last axis is the action.
    probs : float array, same shape
        Their probabilities. Columns with fewer entries are padded with zeros.
    size : int
        The number of outcomes or next states.
    """

    indices: Any
    probs: Any
    size: int = static()

    @classmethod
    def deterministic(cls, indices: Any, size: int) -> "Sparse":
        """The table in which the column `parents` gives `indices[parents]` for certain."""
        indices = (indices if isinstance(indices, Array) else np.asarray(indices))[None]
        check_memory("The sparse table", 8 * indices.size, "Split it into several factors.")
        return cls(indices, np.ones(indices.shape, np.float32), size)

    @classmethod
    def from_dense(cls, table: Any) -> "Sparse":
        """Drop the zeros of a dense table."""
        table = np.asarray(table)
        entries = int((table != 0).sum(0).max())
        if entries == 1:
            indices = (table != 0).argmax(0)[None]
        else:
            indices = np.argsort(table == 0, axis=0, kind="stable")[:entries]
        return cls(indices.astype(np.int32), np.take_along_axis(table, indices, 0), len(table))

    @classmethod
    def from_columns(
        cls, lengths: Any, indices: Any, probs: Any, shape: tuple[int, ...]
    ) -> "Sparse":
        """The table of this dense `shape` whose columns hold `lengths` of the entries in turn."""
        most = max(1, int(np.max(lengths)))
        check_memory("The sparse table", 8 * most * len(lengths), "Split it into several factors.")
        used = np.arange(most) < np.asarray(lengths)[:, None]
        all_indices, all_probs = np.zeros(used.shape, np.int32), np.zeros(used.shape)
        all_indices[used], all_probs[used] = indices, probs
        layout = (most, *shape[1:])
        return cls(all_indices.T.reshape(layout), all_probs.T.reshape(layout), shape[0])

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the dense table."""
        return (self.size, *self.indices.shape[1:])

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def to_dense(self) -> Array:
        """The same table with its zeros written out."""
        check_memory("The dense table", 4 * math.prod(self.shape), "Keep it sparse.")
        columns = jnp.indices(self.indices.shape, sparse=True)[1:]
        return jnp.zeros(self.shape).at[(self.indices, *columns)].add(self.probs)


Table = Array | Sparse


def rearrange(table: Table, move: Callable[[Array], Array]) -> Table:
    """Index, reshape or transpose the parent axes of either kind of table."""
    if isinstance(table, Sparse):
        return Sparse(move(table.indices), move(table.probs), table.size)
    return move(table)


def column_probs(table: Table) -> Array:
    """The probabilities in each column, without saying what they are of."""
    return table.probs if isinstance(table, Sparse) else table


def as_dense(table: Table) -> Array:
    return table.to_dense() if isinstance(table, Sparse) else table


def map_probs(table: Table, change: Callable[[Array], Array]) -> Table:
    """Change each probability of either kind of table, by a function that keeps 0 at 0."""
    return table.replace(probs=change(table.probs)) if isinstance(table, Sparse) else change(table)


def as_sparse(table: Table) -> Sparse:
    """View any table as a list of entries per column. A dense one keeps its zeros."""
    if isinstance(table, Sparse):
        return table
    rows = jnp.arange(len(table), dtype=jnp.int32).reshape(-1, *[1] * (table.ndim - 1))
    return Sparse(jnp.broadcast_to(rows, table.shape), table, len(table))


def column_entropies(table: Table) -> Array:
    """H[p(· | parents)] for each column."""
    return jnp.sum(column_probs(table) * surprisal(column_probs(table)), 0)


def likelihood(table: Table, outcome: Array) -> Array:
    """p(outcome | parents) for each column."""
    if isinstance(table, Sparse):
        return add_rows(jnp.where(table.indices == outcome, table.probs, 0))
    return table[outcome]


def pick(array: Array, index: ArrayLike, axis: int = 0) -> Array:
    """`array[index]` along an axis, for an index known to be in range: it compiles to less."""
    return jnp.take(array, index, axis, mode="clip")
