"""The backward pass: a point-based backup at each node.

    α(x) = score(x, u) + Σ_x' p(x' | x, u) (score(x') + Σ_y p(y | x') α_link(u, y)(x'))

A belief that was not kept follows the plan that is best for it (see `successors`), so the value
found is one that a real plan earns.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Scalar

from efevi.planners import lattice
from efevi.planners.closed_loop.beliefs import BeliefSpace, SparseBelief, States
from efevi.planners.closed_loop.scores import LinearScores, Scores
from efevi.planners.closed_loop.search import Layer
from efevi.planners.closed_loop.successors import (
    BLOCK_POLICY,
    Continuations,
    Successors,
    posteriors_of,
)
from efevi.probability import logs
from efevi.probability.tables import likelihood, pick
from efevi.pytree import PyTree


class Arc(NamedTuple):
    """One action's way on from a node, or those of several."""

    links: Int[Array, "*actions branches"]
    """The next node, whether or not its belief was kept, or `BLOCK_POLICY`."""
    picked: Int[Array, "*actions branches"] | None
    """The outcomes of the branches, if they are only the likeliest."""


class Decisions(NamedTuple):
    """What the backward pass settles, at one node or at each."""

    worth: Float[Array, "*nodes channels actions"]
    policy: Float[Array, "*nodes actions"]
    arcs: Arc
    likely_node: Int[Array, "*nodes actions"]
    """Where the most probable outcome leads."""
    likely_state: Int[Array, "*nodes actions"]
    """The most probable state there."""


def back_up(
    scores: Scores,
    layers: Layer,
    block_policy: Float[Array, "steps channels states"],
    exact: Bool[Array, ""],
) -> tuple[Decisions, Successors]:
    """Sweep back through the layers, and return the decisions and the plans of each."""
    space = BeliefSpace(scores.flat, is_root=False)

    def one_step(ahead: Successors, t: Scalar, step: PyTree) -> tuple[Successors, PyTree]:
        layer, block_values = step
        backup = Backup(scores, space, t, ahead, layer.overflowed)

        def decide(node: tuple[SparseBelief, Scalar, Arc]) -> tuple[Decisions, Array]:
            belief, block, arcs = node
            decisions = backup.decide(belief, block, arcs)
            return decisions, backup.alpha_vector(belief, block, decisions, exact)

        nodes = (layer.beliefs, layer.blocks, Arc(layer.links, layer.picked))
        decisions, vectors = space.map_used(decide, nodes, layer.used, differentiable=True)
        return Successors(vectors, layer.blocks, block_values), (decisions, vectors)

    last = nothing_ahead(scores, layers.blocks.shape[1])
    first = scores.problem.horizon - len(layers.blocks)
    decisions, vectors = scores.problem.scan(one_step, last, (layers, block_policy), True, first)
    return decisions, Successors(vectors, layers.blocks, block_policy)


def nothing_ahead(scores: Scores, width: int) -> Successors:
    """What follows the last step."""
    sizes, channels = scores.flat.sizes, len(scores.channels.names)
    vectors = jnp.zeros((width, channels, sizes.block_size))
    return Successors(vectors, jnp.zeros(width, jnp.int32), jnp.zeros((channels, sizes.states)))


class Backup:
    """The backup of the nodes of one step."""

    def __init__(
        self,
        scores: Scores,
        space: BeliefSpace,
        t: Scalar,
        ahead: Successors,
        overflowed: Array | None,
    ) -> None:
        """`overflowed` is None if no belief of the next step can have been left out."""
        self.scores, self.space, self.flat, self.t = scores, space, scores.flat, t
        self.linear, self.ahead = LinearScores(scores, t), Continuations(scores, ahead)
        self.overflowed = overflowed

    def decide(self, belief: SparseBelief, block: Scalar | None, arcs: Arc) -> Decisions:
        """The worth of each action at one node, whose `block` is None if it is the root."""
        actions = self.scores.problem.actions
        if self.overflowed is not None:
            complete = jax.vmap(partial(self._completed, lax.stop_gradient(belief), block))
            links = lax.cond(self.overflowed, lambda: complete(actions, arcs), lambda: arcs.links)
            arcs = arcs._replace(links=links)
        worth, *likely = jax.vmap(partial(self._worth, belief))(actions, arcs)
        return Decisions(worth.T, self.scores.policy(self.t, worth.T), arcs, *likely)

    def _completed(
        self, belief: SparseBelief, block: Scalar | None, action: Scalar, arc: Arc
    ) -> Int[Array, " branches"]:
        """Link each branch whose belief was not kept to the plan that suits it best."""
        flat, predicted = self.flat, self.flat.predict(belief, action)
        branches, anywhere = self.space.branches(predicted, action, arc.picked), None
        if block is not None and flat.sizes.entries == flat.sizes.block_size:
            # An outcome that this node rules out may still meet a belief that follows its plan.
            in_block = belief._replace(weights=1.0 * flat.block_states(block)[1])
            anywhere = flat.predict(in_block, action).weights
        entropy_values: Array | float = 0.0
        if self.scores.has_information:
            entropies = branches.entropies(predicted) / logs.nonzero(branches.chances)
            entropy_values = self.scores.entropy_weight(self.t + 1) * entropies
        posteriors = posteriors_of(branches.table, predicted.weights, anywhere)
        best = self.ahead.best(*lax.stop_gradient((posteriors, predicted.states, entropy_values)))
        return jnp.where(arc.links >= 0, arc.links, best)

    def _worth(
        self, belief: SparseBelief, action: Scalar, arc: Arc
    ) -> tuple[Array, Scalar, Scalar]:
        """An action's channels, and the node and the state that it most probably leads to."""
        predicted = self.flat.predict(belief, action)
        worth = logs.expect(predicted.weights, self._on_arrival(action, arc, predicted.states), 1)
        worth += logs.expect(belief.weights, self.linear.on_departure(belief.states, action), 1)
        if self.scores.has_information:
            worth += self.scores.channels.of_information(self._information(belief, action, arc))

        branches = lax.stop_gradient(self.space.branches(predicted, action, arc.picked))
        branch = logs.first_true(logs.near_largest(branches.chances)[1])
        entry = lattice.best_column(predicted.weights * likelihood(branches.table, branch))
        state = entry if predicted.states is None else pick(predicted.states, entry)
        return worth, pick(arc.links, branch), state

    def _on_arrival(self, action: Scalar, arc: Arc, states: States) -> Array:
        table = self.space.emissions(states, action, arc.picked)
        return self.linear.on_arrival(states) + self.ahead.before_outcomes(table, arc.links, states)

    def _information(self, belief: SparseBelief, action: Scalar, arc: Arc) -> Scalar:
        """What the terms that are not linear add now, and the entropy that later nodes are owed."""
        predicted = self.flat.predict(belief, action)
        score = self.scores.information(self.space, self.t, belief, action, predicted)
        if not self.ahead.width:
            return score
        entropies = self.space.branches(predicted, action, arc.picked).entropies(predicted)
        owed = jnp.where(arc.links != BLOCK_POLICY, entropies, 0).sum()
        return score + self.scores.entropy_weight(self.t + 1) * owed

    def alpha_vector(
        self, belief: SparseBelief, block: Scalar, decisions: Decisions, exact: Bool[Array, ""]
    ) -> Float[Array, "channels block_size"]:
        """The plane that gives a node's worth at its own belief, with the right slope there.

        Equal beliefs share a node but not their derivatives, which the slope then carries.
        """
        scores, actions = self.scores, self.scores.problem.actions
        states, in_block = self.flat.block_states(block)
        own = self.flat.over_block(belief, block) if len(belief.weights) < len(in_block) else belief
        # The tangent of an entropy is infinite at a probability of 0.
        softened = SparseBelief(states, own.weights + in_block * logs.rounding(own.weights) / 16)
        vector_of = partial(self._vector, softened)
        worth = logs.expect(decisions.policy, decisions.worth, 1)
        if scores.objective.soft:
            vectors = jax.vmap(vector_of)(actions, decisions.arcs)
            vector = logs.expect(decisions.policy[:, None, None], vectors, 0)
            # A change of belief also shifts the softmax, which only a gradient should see.
            advantages = logs.finite(decisions.worth[0]) - logs.finite(worth[0])
            shifts = exact * scores.problem.gamma * decisions.policy * advantages
            vector += jnp.tensordot(shifts, logs.finite(vectors), 1, precision="highest")
        else:
            action = lattice.best_column(decisions.policy)
            vector = vector_of(
                action, jax.tree.map(lambda part: pick(part, action), decisions.arcs)
            )
        if not (scores.objective.soft or scores.has_information):
            return vector
        # Whoever follows this plan adds its own entropy back.
        entropy_value = scores.entropy_weight(self.t) * own.entropy
        worth -= scores.channels.of_information(entropy_value)
        worth -= scores.channels.stack({"earliness": lax.stop_gradient(entropy_value)})
        at_belief = logs.expect(own.weights, vector, 1)
        # A −inf that the vector already holds belongs to some states only, so it is not spread.
        shift = jnp.where(at_belief > -jnp.inf, worth - logs.finite(at_belief), 0)
        return vector + shift[:, None]

    def _vector(self, softened: SparseBelief, action: Scalar, arc: Arc) -> Array:
        """The alpha vector of one action, up to a constant if there are information terms."""
        scores, states = self.scores, softened.states
        vector = self.flat.before_move(partial(self._on_arrival, action, arc), states, action)
        vector += self.linear.on_departure(states, action)
        if not scores.has_information:
            return vector

        def surplus(weights: Array) -> Scalar:
            belief = SparseBelief(states, weights)
            owed = scores.entropy_weight(self.t) * belief.entropy
            return logs.finite(self._information(belief, action, arc)) - owed

        return vector + scores.channels.of_information(jax.grad(surplus)(softened.weights))
