"""The answers that a plan with branches gives."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from efevi.graph.nodes import GoalReward
from efevi.planners.closed_loop.backup import Decisions
from efevi.planners.closed_loop.rounds import informed_values
from efevi.planners.closed_loop.space import Row, Space
from efevi.planners.problem import Problem, Report, Solution
from efevi.probability import logs
from efevi.probability.tables import pick


@dataclasses.dataclass
class Branching(Solution):
    """A contingent plan, answering the questions that are asked of every plan."""

    problem: Problem
    report: Report
    space: Space
    beliefs: Row
    used: Array
    decisions: Decisions

    def first_messages(self, gamma: Array, log_priors: Array) -> tuple[Array, Array]:
        messages = logs.scale(gamma, self.decisions.values[0, 0]) + log_priors[0]
        return jnp.where(self._can_meet_goal(), messages, -jnp.inf), jnp.zeros(())

    def _can_meet_goal(self) -> Array | bool:
        goals = [rule for rule in self.problem.schedule.rules if isinstance(rule.node, GoalReward)]
        if not goals:
            return True
        undiscounted = dataclasses.replace(self.problem, discount=jnp.ones(()))
        chances = lax.stop_gradient(informed_values(undiscounted, self.space, goals)[0])
        root = jax.tree.map(lambda part: part[0, 0], self.beliefs)
        return jnp.any((root.weights > 0) & (self.space.at(chances, root) > 0))

    def _actions(self) -> Array:
        return self.problem.order.first_best(jnp.moveaxis(self.decisions.merits, 2, 0))

    def first_merits(self) -> Array:
        return self.decisions.merits[0, 0]

    def sequence(self, first: Array) -> tuple[Array, Array]:
        def follow(node: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
            action = pick(step[0], node)
            return step[1][node, action], action

        steps = (self._actions().at[0, 0].set(first), self.decisions.likely)
        return lax.scan(follow, jnp.int32(0), steps)[1], pick(self.decisions.values[0, 0], first)

    def _chances(self, belief: Row, action: Array) -> Array:
        return self.space.chances(self.space.predict(belief, action))

    def action_marginals(self) -> Array:
        def one_step(reach: Array, step: tuple[Row, Array, Array]) -> tuple[Array, Array]:
            beliefs, policy, links = step
            chances = jax.vmap(
                lambda b: self.space.states.over_actions(lambda u: self._chances(b, u))
            )
            taken = reach[:, None] * policy
            return jnp.zeros_like(reach).at[links].add(
                taken[..., None] * chances(beliefs)
            ), taken.sum(0)

        policy = self.decisions.policy.at[0, 0].set(self.posterior()[0])
        start = jax.nn.one_hot(0, policy.shape[1])
        return lax.scan(one_step, start, (self.beliefs, policy, self.decisions.links))[1]

    def contingent(self) -> dict[str, Array]:
        """The decision points as arrays, for `ContingentPlan`."""
        actions = self._actions()
        in_use = jnp.arange(actions.shape[1]) < self.used[:, None]
        chances = lax.map(lambda layer: jax.vmap(self._chances)(*layer), (self.beliefs, actions))
        return {
            "actions": jnp.where(in_use, actions, -1),
            "efe": 0 - jax.vmap(jax.vmap(pick))(self.decisions.values, actions),
            "links": jax.vmap(jax.vmap(pick))(self.decisions.links, actions),
            "chances": chances,
            "states": self.beliefs.states,
            "weights": self.beliefs.weights,
        }
