"""The backward pass: a point-based backup at each node.

A node's *alpha vector* is what its plan earns from each state:

    α(x) = score(x, u) + Σ_x' p(x' | x, u) (score(x') + Σ_y p(y | x') α_link(u, y)(x'))

A belief that was not kept follows the kept plan that is best for it, so the value found is that of
a plan that can really be followed. Terms that are not linear in the belief cannot be split by
state. They travel as one number per node, its *information value*, and while they have any weight,
a belief that was not kept follows the nearest one that was.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Scalar

from efevi.graph import edges, scoring
from efevi.graph.schedule import Term
from efevi.planners import lattice
from efevi.planners.closed_loop.beliefs import BeliefSpace, SparseBelief, by_outcome
from efevi.planners.closed_loop.search import Lattice
from efevi.planners.problem import Problem
from efevi.probability import logs
from efevi.probability.tables import pick
from efevi.pytree import PyTree, zeros_if

WORST = -1e20
"""Stands for −inf where plans are only compared."""


class Decisions(NamedTuple):
    """What the backward pass settles, at one node or at each (step, node)."""

    values: Float[Array, "*nodes actions"]
    """In units of −G."""
    merits: Float[Array, "*nodes entries actions"]
    policy: Float[Array, "*nodes actions"]
    links: Int[Array, "*nodes actions outcomes"]
    """The next node, whether or not its belief was kept."""
    likely: Int[Array, "*nodes actions"]
    """The next node after the most probable outcome."""


class _Worth(NamedTuple):
    """What the plan of one node, or of each, is worth."""

    alpha_vectors: Float[Array, "*nodes states"]
    information_value: Float[Array, "*nodes"]
    tie_breaks: Float[Array, "*nodes entries"]
    """The entries of its merit that follow the value."""


class _Ahead(NamedTuple):
    worth: _Worth
    beliefs: SparseBelief
    used: Scalar


class _ActionValue(NamedTuple):
    linear: Array
    information: Array
    tie_breaks: Array
    likely: Array


def split_terms(problem: Problem) -> tuple[list[Term], list[Term]]:
    """The terms that go into the alpha vectors, and those that go into the information value."""
    terms = problem.schedule.terms
    linear = [t for t in terms if t.node.fixed and not (t.node.epistemic or t.node.sum_product)]
    return linear, [term for term in terms if term not in linear]


def is_linear(problem: Problem) -> Array:
    """Whether the alpha vectors hold every term that has a weight."""
    return jnp.array([term.node.weight == 0 for term in split_terms(problem)[1]], bool).all()


def back_up(
    problem: Problem, space: BeliefSpace, found: Lattice, soft: bool
) -> tuple[Decisions, Float[Array, "steps states nodes"]]:
    """Sweep from the last step to the first. Also returns each step's `_successor_scores`."""

    def one_step(ahead: _Ahead, step: tuple[Array, Lattice]) -> tuple[_Ahead, PyTree]:
        t, layer = step
        (worth, decisions), successor_scores = zeros_if(
            problem.is_over(t), lambda: _Step(problem, space, soft, t, ahead).run(layer)
        )
        return _Ahead(worth, layer.beliefs, layer.used), (decisions, successor_scores)

    zeros = jnp.zeros(found.links.shape[1])
    worth = _Worth(
        jnp.zeros((len(zeros), space.sizes.states)), zeros, problem.order.merit(zeros)[1:].T
    )
    last = _Ahead(worth, jax.tree.map(lambda x: jnp.zeros_like(x[0]), found.beliefs), jnp.int32(0))
    return lax.scan(one_step, last, (problem.times, found), reverse=True)[1]


class _Step:
    """The backup of one layer."""

    def __init__(
        self, problem: Problem, space: BeliefSpace, soft: bool, t: Scalar, ahead: _Ahead
    ) -> None:
        self.problem, self.space, self.soft, self.t, self.ahead = problem, space, soft, t, ahead
        self.log_prior, self.prior_score = (
            pick(table, t) + jnp.zeros(problem.num_actions)
            for table in (problem.log_priors, problem.prior_scores)
        )
        linear, self.nonlinear = split_terms(problem)
        self.scores = problem.state_scores(space.tables, linear, [], t)
        self.goal_chances = problem.goal_chances(space.tables, [], t)

    def run(self, layer: Lattice) -> tuple[tuple[_Worth, Decisions], Array]:
        successor_scores = self._successor_scores()
        nodes = (layer.beliefs, self._complete(layer, successor_scores))
        decided = self.space.map_used(
            lambda node: self._decide(*node), nodes, layer.used, differentiable=True
        )
        return decided, successor_scores

    def _successor_scores(self) -> Float[Array, "states nodes"]:
        """A table whose product with a belief ranks the next nodes for it."""
        ahead = lax.stop_gradient(self.ahead)
        table = ahead.worth.alpha_vectors
        if self.nonlinear:
            dense = jax.vmap(lambda b: self.space.block(b).values.reshape(-1))(ahead.beliefs)
            directions = dense / logs.nonzero(jnp.linalg.norm(dense, axis=1, keepdims=True))
            table = jnp.where(is_linear(self.problem), table, directions)
        return jnp.where(
            jnp.arange(len(table)) < ahead.used, jnp.maximum(table.T, WORST), 2 * WORST
        )

    def _complete(
        self, layer: Lattice, successor_scores: Float[Array, "states nodes"]
    ) -> Int[Array, "nodes actions outcomes"]:
        """Link each outcome whose belief was not kept to the node that suits it best."""
        space = self.space

        def best_after(belief: SparseBelief, action: Array) -> Array:
            predicted = space.predict(belief, action)
            weighted = predicted.weights[:, None] * space.at(successor_scores, predicted)
            best = lattice.best_column(by_outcome(space.emissions(action, predicted), weighted))
            return jnp.where(space.chances(predicted, action) > 0, best, pick(generic, action))

        def best_links(belief: SparseBelief) -> Array:
            return lax.stop_gradient(jax.vmap(partial(best_after, belief))(self.problem.actions))

        def best_for_any_belief(action: Array) -> Array:
            emissions = lax.stop_gradient(space.emissions(action))
            return lattice.best_column(by_outcome(emissions, successor_scores))

        # An outcome that this node rules out may still meet a belief that borrows its plan.
        generic = jax.vmap(best_for_any_belief)(self.problem.actions)
        chosen = lax.cond(
            layer.overflowed,
            lambda: space.map_used(best_links, lax.stop_gradient(layer.beliefs), layer.used),
            lambda: jnp.broadcast_to(generic, layer.links.shape),
        )
        return jnp.where(layer.links >= 0, layer.links, chosen)

    def _decide(
        self, belief: SparseBelief, links: Int[Array, "actions outcomes"]
    ) -> tuple[_Worth, Decisions]:
        """Choose at one node: the best action, or with `soft` a softmax of the action values."""
        order, actions = self.problem.order, self.problem.actions
        each = jax.vmap(partial(self._action_value, belief))(actions, links)
        values = each.linear + each.information
        merits = lax.stop_gradient(jnp.vstack([values + self.prior_score, each.tie_breaks.T]))
        if self.soft:
            policy = logs.softmax(logs.scale(self.problem.gamma, values) + self.log_prior)
            # With every action forbidden, any one of them carries the −inf back.
            policy = policy.at[0].add(policy.sum() == 0)
            vector = logs.expect(policy[:, None], jax.vmap(self._alpha_vector)(actions, links), 0)
        else:
            action = order.first_best(merits)
            policy = jax.nn.one_hot(action, len(actions))
            vector = self._alpha_vector(action, pick(links, action))
        merit = lax.stop_gradient(order.delayed(logs.expect(policy, merits, 1)))
        worth = _Worth(vector, logs.expect(policy, each.information), merit[1:])
        return worth, Decisions(values, merits, policy, links, each.likely)

    def _action_value(
        self, belief: SparseBelief, action: Scalar, links: Int[Array, " outcomes"]
    ) -> _ActionValue:
        space, problem, ahead = self.space, self.problem, self.ahead.worth
        predicted = space.predict(belief, action)
        chances = space.chances(predicted, action)
        later = space.before_outcomes(ahead.alpha_vectors, action, links, predicted)
        linear = logs.expect(predicted.weights, space.at(self.scores.on_state, predicted) + later)
        linear += logs.expect(
            belief.weights, space.at(pick(self.scores.on_action, action, 1), belief)
        )
        information = jnp.where(self.log_prior[action] > -jnp.inf, 0.0, -jnp.inf)
        if self.nonlinear:
            blocks = [*scoring.as_previous([space.block(belief)]), space.block(predicted)]
            local = scoring.LocalBelief(blocks, {edges.ACTION: action}, problem.schedule.sizes)
            now = scoring.score(self.nonlinear, local, problem.step(self.t))
            information += problem.discounted(self.t, now)
            information += logs.expect(chances, pick(ahead.information_value, links))
        goal_chance = logs.expect(predicted.weights, space.at(self.goal_chances, predicted))
        tie_breaks = problem.order.merit(0, goal_chance)[1:]
        tie_breaks += logs.expect(chances[:, None], pick(ahead.tie_breaks, links), 0)
        return _ActionValue(
            linear,
            information,
            tie_breaks,
            pick(links, logs.first_true(logs.near_largest(lax.stop_gradient(chances))[1])),
        )

    def _alpha_vector(
        self, action: Scalar, links: Int[Array, " outcomes"]
    ) -> Float[Array, " states"]:
        later = self.space.before_outcomes(self.ahead.worth.alpha_vectors, action, links)
        vector = self.space.before_move(self.scores.on_state + later, action)
        return vector + pick(self.scores.on_action, action, 1)
