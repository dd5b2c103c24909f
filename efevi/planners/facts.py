"""Facts that the host can read off a model and a belief, unless tracing hides them."""

import math
from collections.abc import Sequence

import jax
import numpy as np

from efevi.model.belief import AnyBelief, Belief
from efevi.model.model import Model, remembered
from efevi.model.reading import to_device
from efevi.probability.joint import linked_groups, union
from efevi.probability.tables import Sparse, Table
from efevi.pytree import is_traced


def sparse(table: Table, most_entries: float = math.inf) -> Table:
    """The table without its zeros, if they can be seen and no column has too many entries."""
    if isinstance(table, Sparse) or is_traced(table):
        return table
    entries = np.count_nonzero(np.asarray(table), axis=0).max()
    return to_device(Sparse.from_dense(table)) if entries <= most_entries else table


def is_deterministic(table: Table) -> bool:
    return isinstance(table, Sparse) and len(table.indices) == 1


@remembered
def chain_factors(model: Model) -> tuple[int, ...]:
    """The controlled factors, and all that their dynamics are linked to."""
    groups = linked_groups(range(len(model.B)), model.structure.dynamic_links)
    return union(group for group in groups if any(model.B[f].shape[-1] > 1 for f in group))


@remembered
def with_index_moves(model: Model) -> tuple[Model, bool, tuple[int, ...]]:
    """The model with the chain's sure moves as indices, whether all are, and the chain."""
    chain = chain_factors(model)
    B = tuple(sparse(table, 1) if f in chain else table for f, table in enumerate(model.B))
    return model.with_tables(B=B), all(is_deterministic(B[f]) for f in chain), chain


@remembered
def preference_rows(model: Model) -> tuple[float, int]:
    """The fewest rows that any per-step C has, and its modality."""
    rows = [(len(c), m) for m, c in enumerate(model.C or ()) if c is not None and c.ndim == 2]
    return min(rows, default=(math.inf, 0))


def rounded_up(count: int, least: int, step: int) -> int:
    """The first of least, least × step, ... to hold `count`, so that few shapes are compiled."""
    return least if count <= least else rounded_up(count, least * step, step)


def has_bans(model: Model) -> bool:
    """Whether anything in the model could leave no plan."""
    if model.goal is not None or model.action_mask is not None or is_traced(model.C):
        return True
    return any(np.isneginf(np.asarray(c)).any() for c in model.C or () if c is not None)


def possible(belief: AnyBelief) -> list[tuple[tuple[int, ...], np.ndarray]]:
    """For each block of a belief that is not traced, its factors and the joint states it allows."""
    if isinstance(belief, Belief):
        return [(block.axes, np.asarray(block.values) > -np.inf) for block in belief.log_blocks]
    return [((f,), np.asarray(vector) > 0) for f, vector in enumerate(belief)]


def is_known(belief: AnyBelief, factors: Sequence[int]) -> bool:
    """Whether the belief visibly leaves each of `factors` a single value."""
    if isinstance(belief, Belief):
        return belief.certain_factors.issuperset(factors)
    for f in factors:
        if isinstance(belief[f], jax.core.Tracer) or np.count_nonzero(np.asarray(belief[f])) > 1:
            return False
    return True
