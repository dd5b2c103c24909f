"""The plans that a belief can go on with: those of the next step's nodes, and the block policy.

A node's *alpha vector* α says what its plan earns from each state of its block, so any belief b in
that block may follow it. With information terms of weight w, b then earns at least α · b + w H[b].
(A plan's value less w H[b] is convex in b, and α is a tangent to it. Without the entropy, a belief
would be paid again for what it already knows.)
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from efevi.planners import lattice
from efevi.planners.closed_loop.beliefs import FlatModel, States, at, by_branch, sum_by_branch
from efevi.planners.closed_loop.scores import Scores
from efevi.planners.closed_loop.state_policies import WORST
from efevi.probability import logs
from efevi.probability.tables import Table, as_sparse, map_probs, pick

BLOCK_POLICY = -1
"""In place of a node's number."""
GOAL_TOLERANCE = 1e-4


class Successors(NamedTuple):
    """Those of one step, or of each."""

    alpha_vectors: Float[Array, "*steps nodes channels block_size"]
    blocks: Int[Array, "*steps nodes"]
    """That of each node, in order. It is past the last block if the node is not in use."""
    block_policy: Float[Array, "*steps channels states"]


class Continuations:
    """`Successors` of one step, laid out to be read."""

    def __init__(self, scores: Scores, ahead: Successors) -> None:
        self.scores, self.flat, self.width = scores, scores.flat, len(ahead.blocks)
        self._ahead = ahead
        by_node = ahead.alpha_vectors.swapaxes(0, 1).reshape(len(ahead.block_policy), -1)
        self._values = scores.channels.delayed(jnp.concatenate([by_node, ahead.block_policy], 1))

    def before_outcomes(
        self, table: Table, links: Int[Array, " branches"], states: States
    ) -> Float[Array, "channels entries"]:
        """Σ_y p(y | x') α_link(y)(x'), for the states of the table's columns."""
        entries = as_sparse(table)
        rows = value_rows(self.flat, self.width, pick(links, entries.indices), states)
        worth = logs.expect(entries.probs, pick(self._values, rows, 1), 1)
        if self.flat.sizes.picks_outcomes:
            rest = left_over(table)
            worth += logs.expect(rest[None], self._values[:, None, -len(rest) :], 1)
        return worth

    def best(
        self, posteriors: Table, states: States, entropy_values: Float[Array, " branches"] | float
    ) -> Int[Array, " branches"]:
        """For the posterior of each branch, the node whose plan is best, or `BLOCK_POLICY`.

        `entropy_values` is w H for each posterior.
        """
        channels, sizes = self.scores.channels, self.flat.sizes
        ahead = lax.stop_gradient(self._ahead)
        first = jnp.searchsorted(ahead.blocks, jnp.arange(sizes.blocks + 1), method="compare_all")
        blocks = at(self.flat.block_of, states)
        first, count = pick(first, blocks), pick(jnp.diff(first), blocks)

        def candidates(name: str) -> Array:
            """The block policy's value, and then those of the first nodes in the block."""
            vectors = jnp.maximum(channels.get(ahead.alpha_vectors.swapaxes(0, 1), name).T, WORST)
            rivals = sizes.rivals(self.width)
            if sizes.blocks == 1:
                rows = at(vectors, states)
            else:
                padded = jnp.pad(vectors, ((0, 0), (0, rivals)))
                rows = jax.vmap(lambda *corner: lax.dynamic_slice(padded, corner, (1, rivals))[0])(
                    at(self.flat.place_in_block, states), first.astype(jnp.int32)
                )
            rows = jnp.where(jnp.arange(rivals) < count[:, None], rows, 2 * WORST)
            fallback = jnp.maximum(at(channels.get(ahead.block_policy, name), states), WORST)
            return jnp.hstack([by_branch(posteriors, part) for part in (fallback[:, None], rows)])

        values = candidates("value").at[:, 0].add(-entropy_values)
        if "goal" in channels.names:
            chances = jnp.where(values > WORST * 1e-10, candidates("goal"), 0)
            is_best = chances >= chances.max(1, keepdims=True) * (1 - GOAL_TOLERANCE)
            values = jnp.where(is_best, values, 3 * WORST)
        # Measured from the best, the values keep their digits beside the index that rides in them.
        place = lattice.best_column(values - values.max(1, keepdims=True))
        offset = jnp.round(by_branch(posteriors, first[:, None].astype(float))[:, 0])
        return jnp.where(place > 0, offset.astype(jnp.int32) + place - 1, BLOCK_POLICY)


def value_rows(flat: FlatModel, width: int, links: Array, states: States) -> Array:
    """Places in a table that has the block of each node in turn, and then every state."""
    size = flat.sizes.block_size
    own = jnp.arange(flat.sizes.states, dtype=jnp.int32) if states is None else states
    return jnp.where(links >= 0, links * size + at(flat.place_in_block, states), width * size + own)


def left_over(table: Table) -> Float[Array, " entries"]:
    """The chance, in each state, of an outcome that is not among the likeliest ones picked."""
    rest = 1 - as_sparse(table).probs.sum(0)
    return jnp.where(rest > logs.rounding(rest), rest, 0)


def posteriors_of(table: Table, weights: Array, otherwise: Array | None = None) -> Table:
    """p(x' | y), laid out like the table. An impossible branch takes the weights `otherwise`."""
    entries = as_sparse(table)
    joint_probs = entries.probs * weights
    if otherwise is not None:
        is_possible = pick(sum_by_branch(table, joint_probs) > 0, entries.indices)
        joint_probs = jnp.where(is_possible, joint_probs, entries.probs * otherwise)
    totals = logs.nonzero(sum_by_branch(table, joint_probs))
    return map_probs(table, lambda _: joint_probs / pick(totals, entries.indices))
