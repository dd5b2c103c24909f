"""The backward pass: choose an action at each node, and carry its value back as a vector.

A node's vector is what its plan earns from each state. A belief that was not kept follows the
kept plan that is best for it, so the value found is that of a plan that can really be followed.
Terms that are not linear in the belief cannot be split by state. They travel as one number per
node, the bonus, and then a belief that was not kept follows the nearest one that was.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from efevi.graph import edges, terms
from efevi.graph.schedule import Rule
from efevi.planners import lattice
from efevi.planners.closed_loop.search import Lattice
from efevi.planners.closed_loop.space import Row, Space, by_outcome
from efevi.planners.problem import Problem
from efevi.probability import logs
from efevi.probability.tables import pick
from efevi.pytree import unless

WORST = -1e20
"""Stands for −inf where plans are only compared."""


class Decisions(NamedTuple):
    """What the backward pass settles. Axis 0 is time and axis 1 the node."""

    values: Array
    """Of each action, in units of −G."""
    merits: Array
    """Of each action, with the entries of a merit (see `ties`) on axis 2."""
    policy: Array
    links: Array
    """The next node for each action and outcome, whether or not its belief was kept."""
    likely: Array
    """The next node for each action, after its most probable outcome."""


class _Ahead(NamedTuple):
    vectors: Array
    bonus: Array
    tie_breaks: Array
    """The entries of each node's merit that follow its value, shape (nodes, entries)."""
    beliefs: Row
    used: Array


def split_rules(problem: Problem) -> tuple[list[Rule], list[Rule]]:
    """The rules that go into the vectors, and those that go into the bonus."""

    def is_linear(rule: Rule) -> bool:
        return rule.node.fixed and not rule.node.epistemic and not rule.node.sum_product

    rules = problem.schedule.rules
    return [rule for rule in rules if is_linear(rule)], [r for r in rules if not is_linear(r)]


def rewards(problem: Problem, space: Space, rules: Sequence[Rule], t: Array) -> tuple[Array, Array]:
    """The discounted linear terms of a step, on (states, actions) and on the states reached."""
    on_action, on_state = space.states.messages(rules, [], problem.step(t))
    return problem.weigh(t, on_action), problem.weigh(t, on_state)


def goal_chances(problem: Problem, space: Space, t: Array) -> Array:
    """The probability that each state meets the goal."""
    goal = problem.reaching_goal
    return lax.stop_gradient(rewards(goal, space, goal.schedule.rules, t)[1])


def back_up(problem: Problem, space: Space, found: Lattice, soft: bool) -> tuple[Decisions, Array]:
    """Sweep from the last step to the first. Also returns each step's `_successor_scores`."""

    def one_step(ahead: _Ahead, step: tuple[Array, Lattice, Any]) -> tuple[_Ahead, Any]:
        t, layer, priors = step
        (*worth, decisions), successor_scores = unless(
            problem.is_over(t),
            lambda: _Step(problem, space, soft, t, ahead, priors).run(layer),
        )
        return _Ahead(*worth, layer.beliefs, layer.used), (decisions, successor_scores)

    width = found.links.shape[1]
    beliefs = jax.tree.map(lambda part: jnp.zeros_like(part[0]), found.beliefs)
    vectors, bonus = jnp.zeros((width, space.shape.states)), jnp.zeros(width)
    last = _Ahead(vectors, bonus, problem.order.merit(bonus)[1:].T, beliefs, jnp.int32(0))
    steps = (problem.times, found, (problem.log_priors, problem.prior_scores))
    return lax.scan(one_step, last, steps, reverse=True)[1]


class _Step:
    """The backup of one layer."""

    def __init__(
        self, problem: Problem, space: Space, soft: bool, t: Array, ahead: _Ahead, priors: Any
    ) -> None:
        self.problem, self.space, self.soft, self.t, self.ahead = problem, space, soft, t, ahead
        self.log_prior, self.prior_score = (p + jnp.zeros(space.num_actions) for p in priors)
        linear, self.bonus_rules = split_rules(problem)
        self.on_action, self.on_state = rewards(problem, space, linear, t)
        self.goal_chances = goal_chances(problem, space, t)

    def run(self, layer: Lattice) -> tuple[tuple[Array, Array, Array, Decisions], Array]:
        successor_scores = self._successor_scores()
        nodes = (layer.beliefs, self._complete(layer, successor_scores))
        return self.space.map_live(
            lambda node: self._decide(*node), nodes, layer.used, slopes=True
        ), successor_scores

    def _successor_scores(self) -> Array:
        """A (states, next nodes) table, whose product with a belief ranks the nodes for it."""
        space, ahead = self.space, lax.stop_gradient(self.ahead)
        successor_scores = ahead.vectors
        if self.bonus_rules:
            dense = jax.vmap(lambda row: space.block(row).values.reshape(-1))(ahead.beliefs)
            successor_scores = dense / logs.nonzero(jnp.linalg.norm(dense, axis=1, keepdims=True))
        return jnp.where(
            jnp.arange(len(successor_scores)) < ahead.used,
            jnp.maximum(successor_scores.T, WORST),
            2 * WORST,
        )

    def _complete(self, layer: Lattice, successor_scores: Array) -> Array:
        """Link each outcome whose belief was not kept to the node that suits it best."""
        space, best = self.space, lattice.best_column

        def own_best(belief: Row) -> Array:
            def after(action: Array) -> Array:
                predicted = space.predict(belief, action)
                return jnp.where(
                    space.chances(predicted) > 0,
                    best(space.chances(predicted, successor_scores)),
                    generic,
                )

            return lax.stop_gradient(space.states.over_actions(after))

        # An outcome that this node rules out may still meet a belief that borrows its plan.
        generic = best(by_outcome(lax.stop_gradient(space.emissions), successor_scores))
        chosen = lax.cond(
            layer.overflowed,
            lambda: space.map_live(own_best, lax.stop_gradient(layer.beliefs), layer.used),
            lambda: jnp.broadcast_to(generic, layer.links.shape),
        )
        return jnp.where(layer.links >= 0, layer.links, chosen)

    def _decide(self, belief: Row, links: Array) -> tuple[Array, Array, Array, Decisions]:
        space, order, actions = self.space, self.problem.order, self.problem.actions
        weigh = jax.vmap(partial(self._weigh, belief))
        linear, bonus, tie_breaks, likely = weigh(actions, links)
        values = linear + bonus
        merits = lax.stop_gradient(jnp.vstack([values + self.prior_score, tie_breaks.T]))
        if self.soft:
            policy = logs.softmax(logs.scale(self.problem.gamma, values) + self.log_prior)
            # With every action forbidden, any one of them carries the −inf back.
            policy = policy.at[0].add(policy.sum() == 0)
            vector = logs.expect(policy[:, None], jax.vmap(self._vector)(actions, links), 0)
        else:
            action = order.first_best(merits)
            policy = jax.nn.one_hot(action, space.num_actions)
            vector = self._vector(action, pick(links, action))
        own = lax.stop_gradient(order.delayed(logs.expect(policy, merits, 1)))
        decisions = Decisions(values, merits, policy, links, likely)
        return vector, logs.expect(policy, bonus), own[1:], decisions

    def _weigh(self, belief: Row, action: Array, links: Array) -> tuple[Array, Array, Array, Array]:
        """An action's linear value, bonus and tie-breaks, and its most probable next node."""
        space, problem = self.space, self.problem
        predicted = space.predict(belief, action)
        chances = space.chances(predicted)
        later = space.after_outcomes(self.ahead.vectors, links, predicted)
        linear = logs.expect(predicted.weights, space.at(self.on_state, predicted) + later)
        if self.on_action.ndim:
            linear += logs.expect(belief.weights, space.at(self.on_action[:, action], belief))
        bonus = jnp.where(self.log_prior[action] > -jnp.inf, 0.0, -jnp.inf)
        if self.bonus_rules:
            blocks = [*terms.as_previous([space.block(belief)]), space.block(predicted)]
            local = terms.Local(blocks, {edges.ACTION: action}, problem.schedule.sizes)
            bonus += problem.weigh(
                self.t, terms.score(self.bonus_rules, local, problem.step(self.t))
            )
            bonus += logs.expect(chances, pick(self.ahead.bonus, links))
        goal_chance = logs.expect(predicted.weights, space.at(self.goal_chances, predicted))
        tie_breaks = problem.order.merit(0, goal_chance)[1:] + logs.expect(
            chances[:, None], pick(self.ahead.tie_breaks, links), 0
        )
        return linear, bonus, tie_breaks, pick(links, logs.first_best(chances))

    def _vector(self, action: Array, links: Array) -> Array:
        reached = self.on_state + self.space.after_outcomes(self.ahead.vectors, links)
        vector = self.space.before_move(reached, action)
        return vector + self.on_action[:, action] if self.on_action.ndim else vector
