"""The backward pass: choose an action at each node, and carry its value back as a vector.

A node's vector is what its plan earns from each state. A belief that was not kept follows the
kept plan that is best for it, so the value found is that of a plan that can really be followed.
Terms that are not linear in the belief cannot be split by state. They travel as one number per
node, the bonus, and then a belief that was not kept follows the nearest one that was.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from efevi.graph import edges, terms
from efevi.graph.schedule import Rule
from efevi.planners import lattice
from efevi.planners.closed_loop.search import Lattice
from efevi.planners.closed_loop.space import Row, Space, by_outcome, unless
from efevi.planners.problem import Problem
from efevi.probability import logs
from efevi.probability.tables import pick

WORST = -1e20
"""Stands for −inf where plans are only compared."""


class Decisions(NamedTuple):
    """What the backward pass settles. Axis 0 is time and axis 1 the node."""

    values: Array
    """Of each action, in units of −G."""
    policy: Array
    links: Array
    """The next node for each action and outcome, whether or not its belief was kept."""
    likely: Array
    """The next node for each action, after its most probable outcome."""


class _Ahead(NamedTuple):
    vectors: Array
    bonus: Array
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


def back_up(problem: Problem, space: Space, found: Lattice, soft: bool) -> tuple[Decisions, Array]:
    """Sweep from the last step to the first. Also returns each step's `_merit`."""

    def one_step(ahead: _Ahead, step: tuple[Array, Lattice, Any]) -> tuple[_Ahead, Any]:
        t, layer, priors = step
        (vectors, bonus, decisions), merit = unless(
            problem.is_over(t),
            lambda: _Step(problem, space, soft, t, ahead, priors).run(layer),
        )
        return _Ahead(vectors, bonus, layer.beliefs, layer.used), (decisions, merit)

    width = found.links.shape[1]
    beliefs = jax.tree.map(lambda part: jnp.zeros_like(part[0]), found.beliefs)
    last = _Ahead(jnp.zeros((width, space.shape.states)), jnp.zeros(width), beliefs, jnp.int32(0))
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

    def run(self, layer: Lattice) -> tuple[tuple[Array, Array, Decisions], Array]:
        merit = self._merit()
        nodes = (layer.beliefs, self._complete(layer, merit))
        return self.space.map_live(
            lambda node: self._decide(*node), nodes, layer.used, slopes=True
        ), merit

    def _merit(self) -> Array:
        """A (states, next nodes) table, whose product with a belief ranks the nodes for it."""
        space, ahead = self.space, lax.stop_gradient(self.ahead)
        merit = ahead.vectors
        if self.bonus_rules:
            dense = jax.vmap(lambda row: space.block(row).values.reshape(-1))(ahead.beliefs)
            merit = dense / logs.nonzero(jnp.linalg.norm(dense, axis=1, keepdims=True))
        return jnp.where(
            jnp.arange(len(merit)) < ahead.used, jnp.maximum(merit.T, WORST), 2 * WORST
        )

    def _complete(self, layer: Lattice, merit: Array) -> Array:
        """Link each outcome whose belief was not kept to the node that suits it best."""
        space, best = self.space, lattice.best_column

        def own_best(belief: Row) -> Array:
            def after(action: Array) -> Array:
                predicted = space.predict(belief, action)
                return jnp.where(
                    space.chances(predicted) > 0, best(space.chances(predicted, merit)), generic
                )

            return lax.stop_gradient(space.states.over_actions(after))

        # An outcome that this node rules out may still meet a belief that borrows its plan.
        generic = best(by_outcome(lax.stop_gradient(space.emissions), merit))
        chosen = lax.cond(
            layer.overflowed,
            lambda: space.map_live(own_best, lax.stop_gradient(layer.beliefs), layer.used),
            lambda: jnp.broadcast_to(generic, layer.links.shape),
        )
        return jnp.where(layer.links >= 0, layer.links, chosen)

    def _decide(self, belief: Row, links: Array) -> tuple[Array, Array, Decisions]:
        space, actions = self.space, jnp.arange(self.space.num_actions, dtype=jnp.int32)
        linear, bonus, likely = jax.vmap(lambda u, link: self._weigh(belief, u, link))(
            actions, links
        )
        values = linear + bonus
        if self.soft:
            policy = logs.softmax(logs.scale(self.problem.gamma, values) + self.log_prior)
            # With every action forbidden, any one of them carries the −inf back.
            policy = policy.at[0].add(policy.sum() == 0)
            vector = logs.expect(policy[:, None], jax.vmap(self._vector)(actions, links), 0)
        else:
            action = logs.first_best(values + self.prior_score)
            policy = jax.nn.one_hot(action, space.num_actions)
            vector = self._vector(action, pick(links, action))
        return vector, logs.expect(policy, bonus), Decisions(values, policy, links, likely)

    def _weigh(self, belief: Row, action: Array, links: Array) -> tuple[Array, Array, Array]:
        """An action's linear value, its bonus, and the node after its most probable outcome."""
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
        return linear, bonus, pick(links, logs.first_best(chances))

    def _vector(self, action: Array, links: Array) -> Array:
        reached = self.on_state + self.space.after_outcomes(self.ahead.vectors, links)
        vector = self.space.before_move(reached, action)
        return vector + self.on_action[:, action] if self.on_action.ndim else vector
