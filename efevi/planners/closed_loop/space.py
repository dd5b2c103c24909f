"""Beliefs over joint states as short lists of entries, and what one step does to them."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from efevi.graph import edges
from efevi.graph.schedule import Schedule
from efevi.graph.states import JointStates, joint_column
from efevi.probability import joint, logs
from efevi.probability.joint import Block, Conditional
from efevi.probability.tables import Sparse, Table, as_sparse, column_probs, likelihood, pick

NODES_PER_CHUNK = (8, 32)
CHUNK_ENTRIES = 2**14


class Row(NamedTuple):
    """Weights on some joint states. In a dense space, on all of them in order."""

    states: Array
    weights: Array


class Shape(NamedTuple):
    """The sizes that set the cost of a step, known before anything is built."""

    states: int
    joint_outcomes: int
    outcomes: int
    """At most this many of the joint outcomes are listed by the tables."""
    move_branches: int
    outcome_branches: int
    slots: int
    """The entries in a belief."""

    @classmethod
    def of(cls, schedule: Schedule, support: int) -> "Shape":
        axes, tables = list(schedule.transitions), [o.table for o in schedule.observations]
        states, moves = schedule.num_states(axes), math.prod(schedule.branching(axes))
        outcomes = math.prod(table.shape[0] for table in tables)
        emitted = math.prod(len(column_probs(table)) for table in tables)
        slots = support if 0 < support * moves < states and emitted < outcomes else states
        return cls(states, outcomes, min(outcomes, emitted * states), moves, emitted, slots)

    @property
    def is_dense(self) -> bool:
        return self.slots == self.states

    @property
    def predicted_slots(self) -> int:
        return self.states if self.is_dense else self.slots * self.move_branches


class Space:
    """The joint transition and observation tables of a schedule."""

    def __init__(self, schedule: Schedule, shape: Shape) -> None:
        self.shape, self.num_actions = shape, schedule.num_actions
        entries = self.num_actions * shape.outcome_branches * shape.predicted_slots
        self.nodes_per_chunk = int(np.clip(CHUNK_ENTRIES // entries, *NODES_PER_CHUNK))
        self.states = states = JointStates(schedule, list(schedule.transitions))
        by_state = states.over_states(
            lambda x: joint_column(schedule.observations, states.values_at(x, edges.state))
        )
        emissions = jax.tree.map(jnp.transpose, by_state)
        self.joint_outcomes = jnp.arange(shape.outcomes)
        if shape.outcomes < shape.joint_outcomes:
            self.joint_outcomes, columns = jnp.unique(
                emissions.indices, return_inverse=True, size=shape.outcomes
            )
            emissions = Sparse(columns.astype(jnp.int32), emissions.probs, shape.outcomes)
        self.emissions = _like(emissions, schedule.observations)
        self.moves = _like(states.moves, schedule.transitions.values())

    def row(self, probs: Array) -> Row:
        """A vector over all states as a row."""
        return self.shortened(Row(jnp.arange(len(probs), dtype=jnp.int32), probs))

    def shortened(self, row: Row, by: Array | None = None) -> Row:
        """Drop entries at which `by`, or else the row's own weight, is zero."""
        if len(row.states) == self.shape.slots:
            return row
        used = (row.weights if by is None else by) > 0
        (places,) = jnp.nonzero(used, size=self.shape.slots)
        filled = jnp.arange(self.shape.slots) < used.sum()
        return Row(pick(row.states, places), jnp.where(filled, pick(row.weights, places), 0))

    def block(self, row: Row) -> Block:
        """A row as the joint distribution of the state edges."""
        weights = row.weights
        if not self.shape.is_dense:
            weights = jnp.zeros(self.shape.states).at[row.states].add(weights)
        return Block(self.states.axes, weights.reshape(self.states.shape))

    def at(self, vector: Array, row: Row, axis: int = 0) -> Array:
        """The entries of an array over all states that belong to a row."""
        return vector if self.shape.is_dense else pick(vector, row.states, axis)

    def predict(self, row: Row, action: Array) -> Row:
        """The row after an action. A state may be listed more than once."""
        if self.shape.is_dense:
            step = Conditional("to", ("from", "action"), self.moves).given({"action": action})
            return Row(row.states, joint.push(step, Block(("from",), row.weights), ()).values)
        moves = self.states.moves
        states, probs = (part[:, row.states, action] for part in (moves.indices, moves.probs))
        return Row(states.reshape(-1), (probs * row.weights).reshape(-1))

    def owners(self, row: Row) -> Array | None:
        """For each entry, the one entry of the same state that stands for all of them."""
        if self.shape.is_dense:
            return None
        slots = jnp.arange(len(row.states), dtype=jnp.int32)
        table = jnp.zeros(self.shape.states, jnp.int32)
        return pick(table.at[row.states].max(jnp.where(row.weights > 0, slots, 0)), row.states)

    def emitted(self, row: Row) -> Table:
        """The columns of the observation table for a row's entries."""
        return jax.tree.map(lambda part: self.at(part, row, 1), self.emissions)

    def chances(self, row: Row, features: Array | None = None) -> Array:
        """For each outcome, the weight that gives it, or that weight's sum of each feature."""
        if features is None:
            return by_outcome(self.emitted(row), row.weights[:, None])[:, 0]
        return by_outcome(self.emitted(row), row.weights[:, None] * self.at(features, row))

    def conditioned(self, row: Row, outcome: Array) -> Row:
        """A row's weights times the likelihood of an outcome."""
        return Row(row.states, row.weights * likelihood(self.emitted(row), outcome))

    def after_outcomes(self, vectors: Array, links: Array, row: Row | None = None) -> Array:
        """For each state, the mean over its outcomes of the vector that each outcome links to.

        `vectors` has shape (nodes, states). With a row, only its entries are computed.
        """
        table = as_sparse(self.emissions if row is None else self.emitted(row))
        states = jnp.arange(self.shape.states, dtype=jnp.int32) if row is None else row.states
        places = pick(links, table.indices) * self.shape.states + states
        return logs.expect(table.probs, pick(vectors.reshape(-1), places), 0)

    def before_move(self, vector: Array, action: Array) -> Array:
        """For each state, the mean of a vector over the states that an action leads to."""
        step = Conditional("to", ("from", "action"), self.moves).given({"action": action})
        return joint.pull(step, Block(("to",), vector)).values

    def map_live(
        self, function: Callable[[Any], Any], nodes: Any, count: Array, slopes: bool = False
    ) -> Any:
        """Map over a layer, and leave zeros for the chunks past its first `count` nodes.

        With `slopes`, the loop has a fixed length, which gradients need but which compiles slower.
        """
        width, size = len(jax.tree.leaves(nodes)[0]), self.nodes_per_chunk
        if width <= max(NODES_PER_CHUNK):
            return jax.vmap(function)(nodes)

        @jax.jit  # So that finding the shapes and running share one trace.
        def chunk(first: Array) -> Any:
            part = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, first, size), nodes)
            return jax.vmap(function)(part)

        def fill(number: Array, results: Any) -> Any:
            first = jnp.int32(jnp.minimum(number * size, width - size))  # The last may overlap.
            write = partial(lax.dynamic_update_slice_in_dim, start_index=first, axis=0)
            return jax.tree.map(write, results, chunk(first))

        def fill_if_live(number: Array, results: Any) -> Any:
            return lax.cond(number * size < count, fill, lambda _, same: same, number, results)

        zero = jnp.int32(0)
        blank = jax.tree.map(
            lambda x: jnp.zeros((width, *x.shape[1:]), x.dtype), chunk.eval_shape(zero)
        )
        chunks = ((np.int32(width) if slopes else count) + size - 1) // size
        return lax.fori_loop(np.int32(0), chunks, fill_if_live if slopes else fill, blank)


def _like(joint_table: Sparse, parts: Iterable[Conditional]) -> Table:
    """A joint table made only of dense ones lists every row in order, and so is dense too."""
    return joint_table if any(isinstance(p.table, Sparse) for p in parts) else joint_table.probs


def by_outcome(table: Table, values: Array) -> Array:
    """Σ over states of p(outcome | state) × values[state, feature]."""
    step = Conditional("outcome", ("state",), table)
    return joint.push(step, Block(("state", "feature"), values), ()).values


def gathered(weights: Array, owners: Array | None) -> Array:
    """Move the weight of each repeated state onto the entry that stands for it."""
    return weights if owners is None else jnp.zeros_like(weights).at[owners].add(weights)
