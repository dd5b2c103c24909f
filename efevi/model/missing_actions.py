"""Fill in the columns of B that were left as zeros because a state does not have that action."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from efevi.model.structure import Structure
from efevi.probability.tables import Sparse, column_probs
from efevi.pytree import is_traced


def with_forbidden_columns(structure: Structure, factor: int, table: Any, mask: Any) -> Any:
    """A factor's B, in which each empty column that the action mask forbids stays where it is."""
    arrays: Any = jnp if is_traced((table, mask)) else np
    is_empty = (column_probs(table) == 0).all(0)
    if arrays is np and not is_empty.any():
        return table
    # A mask that is traced cannot be checked, like any other value.
    filled = is_empty if is_traced(mask) else is_empty & ~_in_use(structure, factor, mask)
    parents = structure.B_dependencies[factor]
    stays = np.indices(filled.shape, sparse=True)[parents.index(factor)] if factor in parents else 0
    rows = np.arange(len(column_probs(table))).reshape(-1, *[1] * filled.ndim)
    if isinstance(table, Sparse):
        first = filled & (rows == 0)
        return Sparse(
            arrays.where(first, stays, table.indices).astype(np.int32),
            table.probs + first,
            table.size,
        )
    return table + (filled & (rows == stays))


def _in_use(structure: Structure, factor: int, mask: Any) -> np.ndarray:
    """For each column of a factor's B, whether an allowed state and joint action use it."""
    parents, read = structure.B_dependencies[factor], structure.mask_dependencies
    allowed: Any = np.asarray(mask).any(
        tuple(axis for axis, f in enumerate(read) if f not in parents)
    )
    shared = [f for f in read if f in parents]
    allowed = allowed.transpose(*(shared.index(f) for f in parents if f in shared), len(shared))
    sizes = [structure.factors[f].size if f in shared else 1 for f in parents]
    columns = structure.factor_actions[:, factor]
    in_use = np.zeros((columns.max() + 1, *sizes), bool)
    np.logical_or.at(in_use, columns, np.moveaxis(allowed.reshape(*sizes, -1), -1, 0))
    return np.moveaxis(in_use, 0, -1)
