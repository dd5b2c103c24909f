"""Beliefs over joint states as short lists of entries, and what one step does to them."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Scalar

from efevi.graph import edges
from efevi.graph.joint_tables import JointTables
from efevi.planners.problem import Problem
from efevi.probability import joint, logs
from efevi.probability.joint import Block, Conditional
from efevi.probability.tables import Sparse, Table, as_sparse, column_probs, likelihood, pick
from efevi.pytree import PyTree, Result

NODES_PER_CHUNK = (8, 32)
CHUNK_ENTRIES = 2**14


class SparseBelief(NamedTuple):
    """Weights on some joint states. In a dense space, on all of them in order."""

    states: Int[Array, "*nodes entries"]
    weights: Float[Array, "*nodes entries"]


class Sizes(NamedTuple):
    """What sets the cost of a step, known before anything is built."""

    states: int
    joint_outcomes: int
    outcomes: int
    """At most this many of the joint outcomes are listed by the tables."""
    move_branches: int
    outcome_branches: int
    entries: int
    """Of one belief."""

    @classmethod
    def of(cls, problem: Problem) -> "Sizes":
        schedule, support = problem.schedule, problem.options.hints.support
        axes, tables = list(schedule.transitions), [o.table for o in schedule.observations]
        states, moves = schedule.num_states(axes), math.prod(schedule.branching(axes))
        outcomes = math.prod(table.shape[0] for table in tables)
        emitted = math.prod(len(column_probs(table)) for table in tables)
        entries = support if 0 < support * moves < states and emitted < outcomes else states
        listed = emitted * states * _sensor_actions(problem)
        return cls(states, outcomes, min(outcomes, listed), moves, emitted, entries)

    @property
    def is_dense(self) -> bool:
        return self.entries == self.states

    @property
    def predicted_entries(self) -> int:
        return self.states if self.is_dense else self.entries * self.move_branches


class BeliefSpace:
    """Prediction and conditioning on the joint states of all factors.

    Outcomes are numbered by their place in `joint_outcomes`.
    """

    def __init__(self, problem: Problem) -> None:
        schedule, self.sizes = problem.schedule, Sizes.of(problem)
        work = problem.num_actions * self.sizes.outcome_branches * self.sizes.predicted_entries
        self.nodes_per_chunk = int(np.clip(CHUNK_ENTRIES // work, *NODES_PER_CHUNK))
        self.tables = JointTables(schedule, list(schedule.transitions))
        emissions = self.tables.product(
            schedule.observations, edges.state, _sensor_actions(problem)
        )
        self.joint_outcomes = jnp.arange(self.sizes.outcomes)
        if self.sizes.outcomes < self.sizes.joint_outcomes:
            self.joint_outcomes, places = jnp.unique(
                emissions.indices, return_inverse=True, size=self.sizes.outcomes
            )
            emissions = Sparse(places.astype(jnp.int32), emissions.probs, self.sizes.outcomes)
        self._emissions = _like(emissions, schedule.observations)
        moves = _like(self.tables.moves, schedule.transitions.values())
        self._moves = Conditional("to", ("from", edges.ACTION), moves)

    def shortened(self, belief: SparseBelief, by: Array | None = None) -> SparseBelief:
        """Drop entries at which `by`, or else the belief's own weight, is zero."""
        if len(belief.states) == self.sizes.entries:
            return belief
        used = (belief.weights if by is None else by) > 0
        (places,) = jnp.nonzero(used, size=self.sizes.entries)
        filled = jnp.arange(self.sizes.entries) < used.sum()
        weights = jnp.where(filled, pick(belief.weights, places), 0)
        return SparseBelief(pick(belief.states, places), weights)

    def block(self, belief: SparseBelief) -> Block:
        """A belief as the joint distribution of the state edges."""
        weights = belief.weights
        if not self.sizes.is_dense:
            weights = jnp.zeros(self.sizes.states).at[belief.states].add(weights)
        return Block(self.tables.axes, weights.reshape(self.tables.shape))

    def at(self, values: Array, belief: SparseBelief, axis: int = 0) -> Array:
        """The entries of an array over all states that belong to a belief."""
        return values if self.sizes.is_dense else pick(values, belief.states, axis)

    def predict(self, belief: SparseBelief, action: Scalar) -> SparseBelief:
        """Σ_x p(x' | x, u) b(x). A state may be listed more than once."""
        if self.sizes.is_dense:
            step, before = (
                self._moves.given({edges.ACTION: action}),
                Block(("from",), belief.weights),
            )
            return SparseBelief(belief.states, joint.predict([step], [before], ["to"]).values)
        moves = jax.tree.map(lambda part: part[:, belief.states, action], self.tables.moves)
        return SparseBelief(moves.indices.reshape(-1), (moves.probs * belief.weights).reshape(-1))

    def without_repeats(self, belief: SparseBelief, like: SparseBelief) -> SparseBelief:
        """Move the weight of each repeated state onto the last entry that has weight in `like`."""
        if self.sizes.is_dense:
            return belief
        places = jnp.where(like.weights > 0, jnp.arange(len(like.states), dtype=jnp.int32), 0)
        owners = pick(
            jnp.zeros(self.sizes.states, jnp.int32).at[like.states].max(places), like.states
        )
        return belief._replace(
            weights=jnp.zeros_like(belief.weights).at[owners].add(belief.weights)
        )

    def emissions(self, action: Scalar, belief: SparseBelief | None = None) -> Table:
        """p(y | x, u) after an action, for every state or only for a belief's entries."""

        def columns(part: Array) -> Array:
            part = part if belief is None else self.at(part, belief, 1)
            return part[..., 0] if part.shape[2] == 1 else pick(part, action, 2)

        return jax.tree.map(columns, self._emissions)

    def chances(self, belief: SparseBelief, action: Scalar) -> Float[Array, " outcomes"]:
        """Σ_x p(y | x, u) b(x), for the belief that the action predicts."""
        return by_outcome(self.emissions(action, belief), belief.weights[:, None])[:, 0]

    def conditioned(self, belief: SparseBelief, action: Scalar, outcome: Scalar) -> SparseBelief:
        """p(y | x, u) b(x), which is not normalised."""
        chances = likelihood(self.emissions(action, belief), outcome)
        return belief._replace(weights=belief.weights * chances)

    def before_outcomes(
        self,
        alpha_vectors: Float[Array, "nodes states"],
        action: Scalar,
        links: Int[Array, " outcomes"],
        belief: SparseBelief | None = None,
    ) -> Float[Array, " entries"]:
        """Σ_y p(y | x, u) α_link(y)(x), for every state or only for a belief's entries."""
        table = as_sparse(self.emissions(action, belief))
        states = jnp.arange(self.sizes.states, dtype=jnp.int32) if belief is None else belief.states
        places = pick(links, table.indices) * self.sizes.states + states
        return logs.expect(table.probs, pick(alpha_vectors.reshape(-1), places), 0)

    def before_move(
        self, values: Float[Array, " states"], action: Scalar
    ) -> Float[Array, " states"]:
        """Σ_x' p(x' | x, u) values(x')."""
        return joint.pull(self._moves.given({edges.ACTION: action}), Block(("to",), values)).values

    def map_used(
        self,
        function: Callable[[PyTree], Result],
        nodes: PyTree,
        used: Scalar,
        differentiable: bool = False,
    ) -> Result:
        """Map over a layer, and leave zeros for the chunks past its first `used` nodes.

        A differentiable loop has a fixed length, and compiles more slowly.
        """
        width, size = len(jax.tree.leaves(nodes)[0]), self.nodes_per_chunk
        if width <= max(NODES_PER_CHUNK):
            return jax.vmap(function)(nodes)

        @jax.jit  # So that finding the shapes and running share one trace.
        def chunk(first: Array) -> Result:
            part = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, first, size), nodes)
            return jax.vmap(function)(part)

        def fill(number: Array, results: Result) -> Result:
            first = jnp.int32(jnp.minimum(number * size, width - size))  # The last may overlap.
            write = partial(lax.dynamic_update_slice_in_dim, start_index=first, axis=0)
            return jax.tree.map(write, results, chunk(first))

        def fill_if_used(number: Array, results: Result) -> Result:
            return lax.cond(number * size < used, fill, lambda _, same: same, number, results)

        shapes = chunk.eval_shape(jnp.int32(0))
        blank = jax.tree.map(lambda x: jnp.zeros((width, *x.shape[1:]), x.dtype), shapes)
        chunks = ((np.int32(width) if differentiable else used) + size - 1) // size
        return lax.fori_loop(np.int32(0), chunks, fill_if_used if differentiable else fill, blank)


def _sensor_actions(problem: Problem) -> int:
    """The length of the joint observation table's action axis."""
    reads_action = any(edges.ACTION in table.inputs for table in problem.schedule.observations)
    return problem.num_actions if reads_action else 1


def _like(joint_table: Sparse, parts: Iterable[Conditional]) -> Table:
    """A joint table made only of dense ones lists every row in order, and so is dense too."""
    return joint_table if any(isinstance(p.table, Sparse) for p in parts) else joint_table.probs


def by_outcome(
    table: Table, values: Float[Array, "states features"]
) -> Float[Array, "outcomes features"]:
    """Σ_x p(y | x) values(x), for each feature."""
    step, before = Conditional("outcome", ("state",), table), Block(("state", "feature"), values)
    return joint.predict([step], [before], ["outcome", "feature"]).values
