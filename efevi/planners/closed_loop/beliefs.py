"""Beliefs over the joint states of all factors, and what one step does to them."""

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
from efevi.planners import lattice
from efevi.planners.closed_loop.sizes import Sizes
from efevi.planners.problem import Problem
from efevi.probability import joint, logs
from efevi.probability.joint import Block, Conditional
from efevi.probability.tables import Sparse, Table, as_sparse, likelihood, pick
from efevi.pytree import PyTree, Result

NODES_PER_CHUNK = (8, 32)
CHUNK_ENTRIES = 2**14
FEW_BRANCHES = 4
"""Up to this many, testing each entry against each branch is quicker than a scatter."""

States = Int[Array, "*nodes entries"] | None
"""Some states, or None for all of them in order."""


class SparseBelief(NamedTuple):
    states: States
    weights: Float[Array, "*nodes entries"]

    @property
    def entropy(self) -> Scalar:
        return jnp.sum(self.weights * logs.surprisal(self.weights))


class Branches(NamedTuple):
    """The outcomes that can follow a predicted belief."""

    table: Table
    """p(branch | x'), with a column for each entry of the belief."""
    chances: Float[Array, " branches"]

    def entropies(self, predicted: SparseBelief) -> Float[Array, " branches"]:
        """p(y) H[p(x' | y)] for each branch y."""
        joint_probs = as_sparse(self.table).probs * predicted.weights
        surprises = sum_by_branch(self.table, joint_probs * logs.surprisal(joint_probs))
        return surprises - self.chances * logs.surprisal(self.chances)


def sizes_of(problem: Problem) -> Sizes:
    schedule = problem.schedule
    A, B = ([t.table for t in ts] for ts in (schedule.observations, schedule.transitions.values()))
    return Sizes.of(A, B, problem.num_actions, problem.blocks, problem.options.hints.support)


def at(values: Array, states: States, axis: int = 0) -> Array:
    """The entries of an array over all states that belong to some of them."""
    return values if states is None else pick(values, states, axis)


class FlatModel:
    """The model as one factor and one modality, with the block of each state."""

    def __init__(self, problem: Problem) -> None:
        schedule, blocks = problem.schedule, problem.blocks
        self.sizes = sizes = sizes_of(problem)
        self.tables = JointTables(
            schedule, list(schedule.transitions), states=blocks.joint_states if blocks else None
        )
        reads_action = any(edges.ACTION in table.inputs for table in schedule.observations)
        emissions = self.tables.product(
            schedule.observations, edges.state, problem.num_actions if reads_action else 1
        )
        self.joint_outcomes = self.branch_of = jnp.arange(sizes.outcomes, dtype=jnp.int32)
        self.block_of = jnp.zeros(sizes.states, jnp.int32)
        self.starts = jnp.array([0, sizes.states], jnp.int32)
        if blocks:
            self.tables.moves = Sparse(blocks.successors, self.tables.moves.probs, sizes.states)
            emissions = Sparse(blocks.emitted, emissions.probs, sizes.outcomes)
            self.joint_outcomes, self.branch_of = blocks.joint_outcomes, blocks.branch_of
            self.block_of, self.starts = blocks.block_of, blocks.starts
        elif sizes.outcomes < sizes.joint_outcomes:
            self.joint_outcomes, places = jnp.unique(
                emissions.indices, return_inverse=True, size=sizes.outcomes
            )
            emissions = Sparse(places.astype(jnp.int32), emissions.probs, sizes.outcomes)
        self.slots = blocks.slots if blocks else self.tables.moves.indices
        self.num_slots = blocks.num_slots if blocks else sizes.states
        self.place_in_block = jnp.arange(sizes.states, dtype=jnp.int32) - pick(
            self.starts, self.block_of
        )
        self.emissions = _like(emissions, schedule.observations)
        self.moves = _like(self.tables.moves, schedule.transitions.values())

    def block_states(self, block: Scalar) -> tuple[States, Array]:
        """The states of a block, padded with its last, and whether each is not padding."""
        if self.sizes.blocks == 1:
            return None, jnp.ones(self.sizes.states, bool)
        states = pick(self.starts, block) + jnp.arange(self.sizes.block_size, dtype=jnp.int32)
        end = pick(self.starts, block + 1)
        return jnp.minimum(states, end - 1), states < end

    def block_holding(self, belief: SparseBelief) -> Scalar:
        return pick(at(self.block_of, belief.states), lattice.best_column(belief.weights))

    def over_block(self, belief: SparseBelief, block: Scalar) -> SparseBelief:
        """A belief within a block, with an entry for each of the block's states."""
        if belief.states is None and self.sizes.blocks == 1:
            return belief
        places = at(self.place_in_block, belief.states)
        weights = jnp.zeros(self.sizes.block_size).at[places].add(belief.weights)
        return SparseBelief(self.block_states(block)[0], weights)

    def as_block(self, belief: SparseBelief) -> Block:
        """A belief as the joint distribution of the state edges."""
        tables, weights = self.tables, belief.weights
        if belief.states is not None or tables.states is not None:
            places = belief.states if tables.states is None else at(tables.states, belief.states)
            weights = jnp.zeros(np.prod(tables.shape)).at[places].add(weights)
        return Block(tables.axes, weights.reshape(tables.shape))

    def predict(self, belief: SparseBelief, action: Scalar) -> SparseBelief:
        """Σ_x p(x' | x, u) b(x). Of entries for the same state, only one has any weight."""
        if belief.states is None:
            step, before = self._step(action), Block(("from",), belief.weights)
            return SparseBelief(None, joint.predict([step], [before], ["to"]).values)
        moves = jax.tree.map(lambda part: part[:, belief.states, action], self.tables.moves)
        weights = (moves.probs * belief.weights).reshape(-1)
        if len(weights) > 1:
            slots = self.slots[:, belief.states, action].reshape(-1)
            numbers = jnp.arange(len(slots), dtype=jnp.int32)
            owners = pick(jnp.zeros(self.num_slots, jnp.int32).at[slots].max(numbers), slots)
            weights = jnp.zeros_like(weights).at[owners].add(weights)
        return SparseBelief(moves.indices.reshape(-1), weights)

    def before_move(
        self, values_at: Callable[[States], Array], states: States, action: Scalar
    ) -> Float[Array, "channels entries"]:
        """Σ_x' p(x' | x, u) values(x'), for some states x. Values have a channel on axis 0."""
        if states is None:
            pull = partial(joint.pull, self._step(action))
            return jax.vmap(lambda values: pull(Block(("to",), values)).values)(values_at(None))
        moves = jax.tree.map(lambda part: part[:, states, action], self.tables.moves)
        values = values_at(moves.indices.reshape(-1)).reshape(-1, *moves.indices.shape)
        return logs.expect(moves.probs, values, 1)

    def _step(self, action: Scalar) -> Conditional:
        return Conditional("to", ("from", edges.ACTION), self.moves).given({edges.ACTION: action})


class BeliefSpace:
    """The beliefs of one kind of node, and their branches.

    The *root* of a plan may span blocks, so it has an entry for every state and a branch for every
    outcome. A later node has those of its own block.
    """

    def __init__(self, flat: FlatModel, is_root: bool) -> None:
        sizes, table = flat.sizes, flat.emissions
        if isinstance(table, Sparse) and not is_root:
            table = Sparse(pick(flat.branch_of, table.indices), table.probs, sizes.branches)
        self.flat, self.sizes, self._emissions = flat, sizes, table
        work = sizes.actions * sizes.emissions * sizes.entries
        self.nodes_per_chunk = int(np.clip(CHUNK_ENTRIES // work, *NODES_PER_CHUNK))

    def emissions(self, states: States, action: Scalar, picked: Array | None = None) -> Table:
        """p(branch | x', u) for some states. `picked` keeps only those outcomes."""

        def columns(part: Array) -> Array:
            part = part if picked is None else pick(part, picked)
            part = at(part, states, 1)
            return part[..., 0] if part.shape[2] == 1 else pick(part, action, 2)

        return jax.tree.map(columns, self._emissions)

    def joint_outcomes(self, states: States, action: Scalar) -> Int[Array, " branches"]:
        """The joint outcome that each branch stands for, if one of these states can give it."""
        flat = self.flat
        if self._emissions is flat.emissions:
            return flat.joint_outcomes
        outcomes = BeliefSpace(flat, is_root=True).emissions(states, action)
        assert isinstance(outcomes, Sparse)
        places = pick(flat.branch_of, outcomes.indices)
        joint_outcomes = pick(flat.joint_outcomes, outcomes.indices)
        return jnp.zeros(self.sizes.branches, jnp.int32).at[places].max(joint_outcomes)

    def branches(
        self, predicted: SparseBelief, action: Scalar, picked: Array | None = None
    ) -> Branches:
        table = self.emissions(predicted.states, action, picked)
        return Branches(table, by_branch(table, predicted.weights[:, None])[:, 0])

    def conditioned(self, predicted: SparseBelief, action: Scalar, outcome: Scalar) -> SparseBelief:
        """p(y | x', u) b(x'), which is not normalised."""
        chances = likelihood(self.emissions(predicted.states, action), outcome)
        return predicted._replace(weights=predicted.weights * chances)

    def as_node(self, belief: SparseBelief, like: SparseBelief) -> SparseBelief:
        """A belief in the layout that later nodes give to the posterior `like`."""
        flat, entries = self.flat, self.sizes.entries
        if entries == self.sizes.block_size:
            return flat.over_block(belief, flat.block_holding(like))
        is_used = like.weights > 0
        (places,) = jnp.nonzero(is_used, size=entries, fill_value=logs.first_true(is_used))
        weights = jnp.where(jnp.arange(entries) < is_used.sum(), pick(belief.weights, places), 0)
        states = places if belief.states is None else pick(belief.states, places)
        return SparseBelief(states.astype(jnp.int32), weights)

    def map_used(
        self,
        function: Callable[[PyTree], Result],
        nodes: PyTree,
        used: Scalar | int,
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


def _like(joint_table: Sparse, parts: Iterable[Conditional]) -> Table:
    """A joint table made only of dense ones lists every row in order, and so is dense too."""
    return joint_table if any(isinstance(p.table, Sparse) for p in parts) else joint_table.probs


def by_branch(
    table: Table, values: Float[Array, "entries features"]
) -> Float[Array, "branches features"]:
    """Σ_x p(y | x) values(x), for each feature."""
    if isinstance(table, Sparse):
        if table.size > FEW_BRANCHES:
            rows = table.probs[..., None] * values
            return jnp.zeros((table.size, values.shape[1])).at[table.indices].add(rows, mode="clip")
        table = jnp.where(_is_in_branch(table), table.probs, 0).sum(1)
    return jnp.matmul(table, values, precision="highest")


def sum_by_branch(table: Table, values: Array) -> Array:
    """Add up values that are laid out like the entries of a table."""
    if not isinstance(table, Sparse):
        return values.sum(1, dtype=values.dtype)
    if table.size > FEW_BRANCHES:
        return jnp.zeros(table.size, values.dtype).at[table.indices].add(values, mode="clip")
    return jnp.where(_is_in_branch(table), values, 0).sum((1, 2), dtype=values.dtype)


def _is_in_branch(table: Sparse) -> Array:
    return table.indices == jnp.arange(table.size, dtype=jnp.int32)[:, None, None]
