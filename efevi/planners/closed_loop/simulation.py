"""The information that a controller earns, from simulated episodes that keep exact beliefs."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Scalar

from efevi.planners import lattice
from efevi.planners.closed_loop.backup import Arc, Decisions
from efevi.planners.closed_loop.beliefs import BeliefSpace, SparseBelief
from efevi.planners.closed_loop.rounds import Controller
from efevi.planners.closed_loop.scores import Scores
from efevi.planners.closed_loop.state_policies import BlockPolicy
from efevi.planners.closed_loop.successors import BLOCK_POLICY
from efevi.probability import logs
from efevi.probability.tables import pick
from efevi.pytree import PyTree

EPISODES_PER_NODE, FEWEST_EPISODES = 8, 64
MOST_ENTRIES = 2**22
"""Of the beliefs and outcomes of all episodes together. Larger beliefs get fewer episodes."""


class _Episode(NamedTuple):
    """One simulated episode as it stands, or each."""

    belief: SparseBelief
    """The exact one, whichever node's plan it follows."""
    node: Int[Array, "*episodes"]
    excess_entropy: Float[Array, "*episodes"]
    """The weighted entropy of its beliefs so far, less what was expected. Its mean is 0."""
    weight: Float[Array, "*episodes"]
    """1, with the gradient of the probability of the actions that were drawn."""
    key: Array


def simulated_information(
    scores: Scores, terms: Sequence[Scores], start: SparseBelief, plan: Controller, first: Scalar
) -> Float[Array, "steps terms"]:
    """The mean score of each term that is not linear, under the plan that starts with `first`.

    The excess entropy is a control variate. Where the hidden state is fixed, it leaves only the
    noise in the entropy of the last belief.
    """
    problem, sizes, simulator = scores.problem, scores.flat.sizes, _Simulator(scores, terms)
    assert plan.nodes is not None
    wanted = EPISODES_PER_NODE * plan.nodes.blocks.shape[1]
    count = max(min(wanted, MOST_ENTRIES // (sizes.entries * sizes.emissions)), FEWEST_EPISODES)
    root_space, zero = BeliefSpace(scores.flat, is_root=True), jnp.int32(0)
    arc = jax.tree.map(lambda part: pick(part, first), plan.root.arcs)

    def begin(key: Array) -> tuple[_Episode, Array]:
        episode = _Episode(start, zero, jnp.zeros(()), jnp.ones(()), key)
        return simulator.advance(root_space, zero, episode, first, arc)

    def one_step(episodes: _Episode, t: Scalar, step: tuple[Decisions, BlockPolicy]) -> PyTree:
        episodes, gains = root_space.map_used(partial(simulator.act, t, *step), episodes, count)
        return episodes, (gains, episodes.excess_entropy)

    keys = lattice.mix(jnp.arange(1, count + 1, dtype=jnp.uint32))
    episodes, gains = root_space.map_used(begin, keys, count)
    steps = (plan.nodes.decisions, plan.block_policy)
    later_gains, excesses = problem.scan(one_step, episodes, steps, first=1)
    excess = pick(excesses, jnp.maximum(problem.steps_left - 2, 0))
    # A mean under these weights is that of a regression on the excess, where the excess is 0.
    centred = excess - excess.mean()
    weights = 1 / count - excess.mean() * centred / (jnp.sum(centred**2) + 1e-6 * count)
    gains = jnp.concatenate([gains[None], later_gains])
    return jnp.einsum("e,set->st", weights, gains, precision="highest")


class _Simulator:
    """One step of one episode. Each method also returns the score of each term."""

    def __init__(self, scores: Scores, terms: Sequence[Scores]) -> None:
        self.scores, self.terms, self.flat = scores, terms, scores.flat
        self._space = BeliefSpace(scores.flat, is_root=False)

    def act(
        self, t: Scalar, decisions: Decisions, policy: BlockPolicy, episode: _Episode
    ) -> tuple[_Episode, Array]:
        """Draw the action of the episode's node, or else of its block, and advance."""
        has_node = episode.node != BLOCK_POLICY
        by_block = policy.probs_in(self.flat.block_holding(episode.belief), self.flat.sizes.actions)
        probs = jnp.where(has_node, pick(decisions.policy, episode.node), by_block)
        action = logs.draw(probs, 1 - lattice.uniforms(episode.key, 2 * t + 1))
        chance = logs.nonzero(pick(probs, action))
        episode = episode._replace(weight=episode.weight * chance / lax.stop_gradient(chance))
        arc = jax.tree.map(lambda part: part[episode.node, action], decisions.arcs)
        arc = arc._replace(links=jnp.where(has_node, arc.links, BLOCK_POLICY))
        return self.advance(self._space, t, episode, action, arc)

    def advance(
        self, space: BeliefSpace, t: Scalar, episode: _Episode, action: Scalar, arc: Arc
    ) -> tuple[_Episode, Array]:
        """Draw an outcome, condition on it, and follow its link."""
        predicted = self.flat.predict(episode.belief, action)
        gains = [s.information(space, t, episode.belief, action, predicted) for s in self.terms]
        branches = space.branches(predicted, action)
        outcome = logs.draw(branches.chances, 1 - lattice.uniforms(episode.key, 2 * t))
        joint = space.conditioned(predicted, action, outcome)
        belief = space.as_node(joint, like=joint)
        belief = belief._replace(weights=logs.normalise(belief.weights))
        if arc.picked is None:
            node = pick(arc.links, outcome)
        else:
            node = jnp.where(arc.picked == outcome, arc.links, BLOCK_POLICY).max()
        excess = belief.entropy - branches.entropies(predicted).sum()
        excess = episode.excess_entropy + self.scores.entropy_weight(t + 1) * excess
        episode = episode._replace(belief=belief, node=node, excess_entropy=excess)
        return episode, episode.weight * jnp.array(gains, float)
