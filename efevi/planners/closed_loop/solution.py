"""The answers that a plan with branches gives."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Scalar

from efevi.planners.closed_loop.backup import Decisions
from efevi.planners.closed_loop.beliefs import BeliefSpace, SparseBelief
from efevi.planners.solution import Solution
from efevi.probability import logs
from efevi.probability.tables import pick


class DecisionPoints(NamedTuple):
    beliefs: SparseBelief
    used: Int[Array, " steps"]
    decisions: Decisions
    can_meet_goal: Scalar


class Branching(Solution):
    """A contingent plan, answering the questions that are asked of every plan."""

    messages: DecisionPoints

    def first_messages(self, gamma: Array, log_priors: Array) -> tuple[Array, Array]:
        messages = logs.scale(gamma, self.messages.decisions.values[0, 0]) + log_priors[0]
        return jnp.where(self.messages.can_meet_goal, messages, -jnp.inf), jnp.zeros(())

    def _actions(self) -> Int[Array, "steps nodes"]:
        return self.problem.order.first_best(jnp.moveaxis(self.messages.decisions.merits, 2, 0))

    def first_merits(self) -> Array:
        return self.messages.decisions.merits[0, 0]

    def sequence(self, first: Array) -> tuple[Array, Array]:
        """The actions taken if the most probable outcome always follows, and the plan's value."""

        def follow(node: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
            actions, likely = step
            return likely[node, pick(actions, node)], pick(actions, node)

        decisions = self.messages.decisions
        steps = (self._actions().at[0, 0].set(first), decisions.likely)
        return lax.scan(follow, jnp.int32(0), steps)[1], pick(decisions.values[0, 0], first)

    def action_marginals(self) -> Array:
        """Pass the probability of reaching each node forward under the plan."""
        (beliefs, _, decisions, _), space = self.messages, BeliefSpace(self.problem)
        each_arc = jax.vmap(jax.vmap(partial(_chances, space), (None, 0)), (0, None))

        def one_step(visits: Array, step: tuple[SparseBelief, Array, Array]) -> tuple[Array, Array]:
            layer, policy, links = step
            taken = visits[:, None] * policy
            arcs = taken[..., None] * each_arc(layer, self.problem.actions)
            return jnp.zeros_like(visits).at[links].add(arcs), taken.sum(0)

        policy = decisions.policy.at[0, 0].set(logs.softmax(self.posterior()[0]))
        start = jax.nn.one_hot(0, policy.shape[1])
        return lax.scan(one_step, start, (beliefs, policy, decisions.links))[1]

    def contingent(self) -> dict[str, Array]:
        (beliefs, used, decisions, _), space = self.messages, BeliefSpace(self.problem)
        actions, each_node = self._actions(), jax.vmap(partial(_chances, space))
        return {
            "actions": jnp.where(jnp.arange(actions.shape[1]) < used[:, None], actions, -1),
            "efe": 0 - jax.vmap(jax.vmap(pick))(decisions.values, actions),
            "links": jax.vmap(jax.vmap(pick))(decisions.links, actions),
            "chances": lax.map(lambda layer: each_node(*layer), (beliefs, actions)),
            "states": beliefs.states,
            "weights": beliefs.weights,
            "outcomes": space.joint_outcomes,
        }


def _chances(space: BeliefSpace, belief: SparseBelief, action: Scalar) -> Float[Array, " outcomes"]:
    return space.chances(space.predict(belief, action), action)
