"""Cut a large sparse model down to the states that a belief can reach within the horizon.

The host finds the states, and compiled code makes the cut, so the model is never copied.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from efevi.model.belief import Belief
from efevi.model.model import Model, remembered
from efevi.model.structure import Variable
from efevi.planners.layouts import rounded_up
from efevi.probability.joint import Block
from efevi.probability.tables import Sparse, Table, pick, rearrange
from efevi.pytree import is_traced

LARGE = 2000
"""A factor or modality with more values than this is worth cutting."""


Kept = ArrayLike | None
"""The values of one variable that are kept, padded with −1. None keeps them all."""


class Reach(NamedTuple):
    """What is kept of each factor and of each modality."""

    states: tuple[Kept, ...]
    outcomes: tuple[Kept, ...]


def _is_cuttable(table: Table) -> bool:
    return isinstance(table, Sparse) and table.size > LARGE and not is_traced(table)


@remembered
def cuttable_factors(model: Model) -> list[int]:
    if model.pA is not None or model.pB is not None:
        return []
    return [f for f, b in enumerate(model.B) if _is_cuttable(b) and model.B_dependencies[f] == (f,)]


def find_reach(model: Model, belief: Belief, steps: int) -> Reach | None:
    """What `steps` actions can reach, or None if that is hidden or would not cut much."""
    if not (factors := cuttable_factors(model)) or is_traced(belief):
        return None
    states = [
        _padded(reachable(table, belief.possible_states[f], steps)) if f in factors else None
        for f, table in enumerate(model.B)
    ]
    if all(kept is None for kept in states):
        return None
    outcomes = [
        _padded(_emitted(table, [states[f] for f in parents])) if _is_cuttable(table) else None
        for table, parents in zip(model.A, model.A_dependencies, strict=True)
    ]
    return Reach(tuple(states), tuple(outcomes))


def reachable(table: Any, frontier: np.ndarray, steps: float = math.inf) -> np.ndarray:
    """A breadth-first search from the states of `frontier`. Returns whether each was seen."""
    indices, probs = np.asarray(table.indices), np.asarray(table.probs)
    seen = np.zeros(table.size, bool)
    seen[frontier] = True
    while (steps := steps - 1) >= 0 and frontier.size:
        reached = indices[:, frontier][probs[:, frontier] > 0]
        frontier = np.unique(reached[~seen[reached]])
        seen[frontier] = True
    return seen


def _emitted(table: Any, kept: Sequence[Any]) -> np.ndarray:
    indices, probs = np.asarray(table.indices), np.asarray(table.probs)
    for axis, states in enumerate(kept, 1):
        if states is not None:
            indices, probs = (part.take(states[states >= 0], axis) for part in (indices, probs))
    seen = np.zeros(table.size, bool)
    seen[indices[probs > 0]] = True
    return seen


def _padded(seen: np.ndarray) -> np.ndarray | None:
    """The values seen, in one of a few lengths, so that few shapes are ever compiled.

    The lengths avoid powers of 2, at which rows collide in the processor's cache.
    """
    values = np.flatnonzero(seen).astype(np.int32)
    length = rounded_up(len(values), least=1000, step=4)
    if 2 * length > len(seen):
        return None
    return np.pad(values, (0, length - len(values)), constant_values=-1)


def _cut(array: Array, kept: Sequence[Any], first_axis: int = 0) -> Array:
    """Keep some values along several axes. Padding repeats the first value."""
    for axis, values in enumerate(kept, first_axis):
        if values is not None:
            array = pick(array, jnp.where(values < 0, values[0], values), axis)
    return array


def _cut_table(table: Any, drawn: Any, parents: Sequence[Any]) -> Any:
    table = rearrange(table, lambda part: _cut(part, parents, 1))
    if drawn is None:
        return table
    # Values that were cut can follow only the last step, so any number will do for them.
    places = jnp.where(drawn < 0, table.size, drawn)
    numbers = (
        jnp.zeros(table.size, jnp.int32)
        .at[places]
        .set(jnp.arange(len(drawn), dtype=jnp.int32), mode="drop")
    )
    return Sparse(pick(numbers, table.indices), table.probs, len(drawn))


def cut_model(model: Model, reach: Reach) -> Model:
    """The model on the values kept. Its prior is left as it was, since plans do not read it."""
    structure = model.structure

    def of(factors: Sequence[int]) -> list[Kept]:
        return [reach.states[f] for f in factors]

    return model.with_tables(
        A=tuple(map(_cut_table, model.A, reach.outcomes, map(of, model.A_dependencies))),
        B=tuple(map(_cut_table, model.B, reach.states, map(of, model.B_dependencies))),
        C=model.C
        and tuple(
            None if c is None else _cut(c, [kept], c.ndim - 1)
            for c, kept in zip(model.C, reach.outcomes, strict=True)
        ),
        goal=jax.tree.map(lambda goal: _cut(goal, of(structure.goal_dependencies)), model.goal),
        reward=jax.tree.map(lambda r: _cut(r, of(structure.reward_dependencies)), model.reward),
        action_mask=jax.tree.map(
            lambda m: _cut(m, of(structure.mask_dependencies)), model.action_mask
        ),
        structure=dataclasses.replace(
            structure,
            factors=_resized(structure.factors, reach.states),
            modalities=_resized(structure.modalities, reach.outcomes),
        ),
    )


def cut_block(log_block: Block, reach: Reach) -> Block:
    """A block of log-probabilities on the states kept, with no weight on the padding."""
    axes = log_block.axes
    values = _cut(log_block.values, [reach.states[f] for f in axes])
    for f in axes:
        if (kept := reach.states[f]) is not None:
            values = jnp.where(Block((f,), kept).aligned(axes) >= 0, values, -jnp.inf)
    return Block(axes, values)


def uncut(joint: Array, variables: Sequence[Variable], kept: Sequence[Any]) -> tuple[Array, ...]:
    """Split joint numbers of a cut model into each variable's value in the whole one."""
    shape = [variable.size for variable in _resized(variables, kept)]
    parts = zip(jnp.unravel_index(joint, shape), kept, strict=True)
    return tuple(part if values is None else jnp.maximum(values, 0)[part] for part, values in parts)


def _resized(variables: Sequence[Variable], kept: Sequence[Any]) -> tuple[Variable, ...]:
    pairs = zip(variables, kept, strict=True)
    return tuple(v if values is None else Variable(v.name, len(values)) for v, values in pairs)
