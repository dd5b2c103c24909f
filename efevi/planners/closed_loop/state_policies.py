"""Value iteration on states, for two policies that need no search.

The *block policy* knows only which block the state is in, which the agent always does. So it can
really be followed, from any belief, and it is the best plan if each block is one state. The *MDP
policy* knows the state, and only guides the search.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Scalar

from efevi.planners.closed_loop.beliefs import BeliefSpace, SparseBelief, at
from efevi.planners.closed_loop.scores import LinearScores, Scores, is_linear
from efevi.probability import logs
from efevi.probability.tables import pick
from efevi.pytree import Result

WORST = -1e20
"""Stands for −inf where plans are only compared."""
STATES_PER_CHUNK = 1024


class BlockPolicy(NamedTuple):
    """At one step, or at each after the first."""

    alpha_vector: Float[Array, "*steps channels states"]
    """What it earns from each state, before that step. It counts no information unless seen."""
    actions: Int[Array, "*steps blocks"]
    probs: Float[Array, "*steps blocks actions"] | None
    """With the softmax backup on a state that is seen, what is followed in place of `actions`."""

    def probs_in(self, blocks: Array, num_actions: int) -> Array:
        """At one step, the probability of each action in some blocks."""
        if self.probs is not None:
            return pick(self.probs, blocks)
        return jax.nn.one_hot(pick(self.actions, blocks), num_actions)


def block_policy(scores: Scores) -> BlockPolicy:
    flat, problem = scores.flat, scores.problem
    information: Callable[[Scalar], Array] | None = None
    if flat.sizes.is_seen and scores.has_information:
        information = partial(information_by_state, scores)
        if all(is_linear(term) or term.node.is_constant for term in problem.schedule.terms):
            first = information_by_state(scores, jnp.int32(0))
            information = partial(problem.discounted, score=first)

    def choose(t: Scalar, worth: Array) -> tuple[Array, BlockPolicy]:
        if information is not None:
            worth += scores.channels.of_information(information(t))
        if flat.sizes.is_seen:
            actions = scores.best_action(t, worth)
            if scores.objective.soft:
                probs = scores.policy(t, worth)
                vector = logs.expect(probs, worth, -1)
                return vector, BlockPolicy(vector, actions, probs)
            vector = _taken(worth, actions)
        else:
            actions = scores.best_action(t, _mean_by_block(scores, worth))
            vector = _taken(worth, pick(actions, flat.block_of))
        return vector, BlockPolicy(vector, actions, None)

    return _sweep(scores, choose, first=1)


class MdpPolicy(NamedTuple):
    """At one step, or at each."""

    actions: Int[Array, "*steps states"]
    may_gain: Bool[Array, "*steps states"]
    """Whether, in each state of the next step, any plan could earn more than the block policy."""


def mdp_policy(scores: Scores, by_block: BlockPolicy) -> MdpPolicy:
    """The best action in each state under the linear terms."""

    def choose(t: Scalar, worth: Array) -> tuple[Array, MdpPolicy]:
        actions = scores.best_action(t, worth)
        best = _taken(worth, actions)
        by_block_now = lax.stop_gradient(pick(by_block.alpha_vector, t - 1))
        differs = (scores.channels.merits(best) != scores.channels.merits(by_block_now)).any(0)
        return best, MdpPolicy(actions, differs | scores.has_information)

    actions, may_gain = _sweep(scores, choose, first=0)
    return MdpPolicy(actions, jnp.roll(may_gain, -1, 0))


def _sweep(
    scores: Scores, choose: Callable[[Scalar, Array], tuple[Array, Result]], first: int
) -> Result:
    """``choose(t, worth)`` turns the worth of each state and action into that of each state."""
    flat, problem = scores.flat, scores.problem

    def back_up(ahead: Array, t: Scalar, _: None) -> tuple[Array, Result]:
        linear = LinearScores(scores, t)
        reached = scores.channels.delayed(ahead) + linear.on_arrival(None)

        def worth_of(action: Scalar) -> Array:
            later = flat.before_move(partial(at, reached, axis=1), None, action)
            return later + linear.on_departure(None, action)

        return choose(t, jax.vmap(worth_of, out_axes=2)(problem.actions))

    last = scores.channels.stack({"value": jnp.zeros(flat.sizes.states)})
    return problem.scan(back_up, last, reverse=True, first=first)


def _taken(worth: Float[Array, "channels states actions"], actions: Array) -> Array:
    return jnp.take_along_axis(worth, actions[None, :, None], 2, mode="clip")[..., 0]


def _mean_by_block(scores: Scores, worth: Array) -> Float[Array, "channels blocks actions"]:
    flat, worth = scores.flat, jnp.maximum(lax.stop_gradient(worth), WORST)
    if flat.sizes.blocks == 1:
        return worth.mean(1, keepdims=True)
    totals = jax.ops.segment_sum(worth.swapaxes(0, 1), flat.block_of, flat.sizes.blocks)
    return totals.swapaxes(0, 1) / jnp.diff(flat.starts)[:, None]


def information_by_state(scores: Scores, t: Scalar) -> Float[Array, "states actions"]:
    """The terms that are not linear in the belief, for a belief that is sure of each state."""
    flat, space = scores.flat, BeliefSpace(scores.flat, is_root=False)

    def from_state(state: Scalar) -> Array:
        belief = SparseBelief(state[None], jnp.ones(1))

        def after(action: Scalar) -> Scalar:
            return scores.information(space, t, belief, action, flat.predict(belief, action))

        return jax.vmap(after)(scores.problem.actions)

    states = jnp.arange(flat.sizes.states, dtype=jnp.int32)
    return lax.map(from_state, states, batch_size=min(len(states), STATES_PER_CHUNK))
