"""The same model with its tables stored as suits a planner, wherever the host can see its zeros."""

import math

import numpy as np
from jax import Array

from efevi.model.inputs import to_device
from efevi.model.model import Model, remembered
from efevi.probability.tables import Sparse, Table
from efevi.pytree import is_traced

SMALL_TABLE = 4096
"""Joint tables up to this size stay dense, so that where their zeros lie never recompiles."""


@remembered
def with_index_moves(model: Model) -> Model:
    """Each deterministic transition of the chain as a table of indices."""
    chain = model.structure.chain
    B = tuple(_sparse(table, 1) if f in chain else table for f, table in enumerate(model.B))
    return model.with_tables(B=B)


@remembered
def has_sure_moves(model: Model) -> list[bool | None]:
    """For each factor of the chain, whether it moves deterministically, or None if hidden."""
    tables = [with_index_moves(model).B[f] for f in model.structure.chain]
    return [_is_deterministic(table) or (None if is_traced(table) else False) for table in tables]


@remembered
def with_sparse_tables(model: Model) -> Model:
    """In a large model, each table of A and B that is at least half zeros as a sparse one."""
    states, outcomes = (math.prod(v.size for v in vs) for vs in (model.factors, model.modalities))
    if states * max(outcomes, states) <= SMALL_TABLE:
        return model.with_tables()
    A, B = (tuple(_sparse(t, t.shape[0] / 2) for t in tables) for tables in (model.A, model.B))
    return model.with_tables(A=A, B=B)


@remembered
def widest_posterior(model: Model) -> int:
    """The most joint states that an outcome leaves possible, or 0 if moves never add any."""
    model = with_sparse_tables(model)
    if all(map(_is_deterministic, model.B)):
        return 0
    bound = states = math.prod(factor.size for factor in model.factors)
    for table, controls in zip(model.A, model.structure.A_action_dependencies, strict=True):
        if isinstance(table, Sparse) and not is_traced(table):
            actions = table.shape[-1] if controls else 1
            events = np.asarray(table.indices, int) * actions + np.arange(actions)
            per_outcome = int(np.bincount(events[np.asarray(table.probs) > 0]).max())
            bound = min(bound, per_outcome * states * actions // math.prod(table.shape[1:]))
    return bound


@remembered
def sensor_entropies(model: Model) -> tuple[Array | None, ...]:
    """H[p(y | x)] for each large dense A that stays as it is, so that no plan repeats its logs."""

    def worked_out(table: Table, counts: Array | None) -> np.ndarray | None:
        if isinstance(table, Sparse) or table.size <= SMALL_TABLE:
            return None
        if is_traced(table) or counts is not None:
            return None
        probs = np.asarray(table)
        return -np.sum(probs * np.log(probs + (probs == 0)), 0, dtype=float)

    return to_device(tuple(map(worked_out, model.A, model.pA or [None] * len(model.A))))


def rounded_up(count: int, least: int, step: int) -> int:
    """The first of least, least × step, ... to hold `count`, so that few shapes are compiled."""
    return least if count <= least else rounded_up(count, least * step, step)


def _sparse(table: Table, most_entries: float) -> Table:
    """The table without its zeros, if they can be seen and no column has too many entries."""
    if is_traced(table):
        return table
    probs = np.asarray(table.probs if isinstance(table, Sparse) else table)
    entries = np.count_nonzero(probs, axis=0).max()
    if entries > most_entries or (isinstance(table, Sparse) and entries == len(probs)):
        return table
    kept = Sparse.from_dense(probs)
    if isinstance(table, Sparse):
        kept = Sparse(
            np.take_along_axis(np.asarray(table.indices), kept.indices, 0), kept.probs, table.size
        )
    return to_device(kept)


def _is_deterministic(table: Table) -> bool:
    return isinstance(table, Sparse) and len(table.indices) == 1
