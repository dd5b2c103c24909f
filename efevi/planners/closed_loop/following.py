"""Follow a controller forward: exactly for what is linear in the belief, and else by simulation."""

from collections.abc import Sequence
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Scalar

from efevi.planners import lattice
from efevi.planners.closed_loop.backup import Arc, Decisions
from efevi.planners.closed_loop.beliefs import BeliefSpace, SparseBelief
from efevi.planners.closed_loop.rounds import Controller, Nodes
from efevi.planners.closed_loop.scores import LinearScores, Scores
from efevi.planners.closed_loop.state_policies import BlockPolicy, information_by_state
from efevi.planners.closed_loop.successors import BLOCK_POLICY, left_over, value_rows
from efevi.probability import logs
from efevi.probability.tables import as_sparse, pick
from efevi.pytree import PyTree

EPISODES_PER_NODE, MOST_EPISODE_ENTRIES = 8, 2**22


class Totals(NamedTuple):
    """Expectations at one step, or at each."""

    actions: Float[Array, "*steps actions"]
    linear: Float[Array, "*steps terms"]
    information: Float[Array, "*steps terms"]
    """At the beliefs of the nodes, which are the true ones only if the plan is exact."""


def expected_totals(
    scores: Scores, terms: Sequence[Scores], start: SparseBelief, plan: Controller, first: Array
) -> Totals:
    """Pass p(node, state) forward, when the first action has the probabilities `first`."""
    flat, problem, sizes = scores.flat, scores.problem, scores.flat.sizes
    width = 0 if plan.nodes is None else plan.nodes.blocks.shape[1]
    root_space, space = (BeliefSpace(flat, is_root) for is_root in (True, False))
    blank = jnp.zeros(width * sizes.block_size + sizes.states)

    def act(t: Scalar, visits: SparseBelief, action: Scalar) -> tuple[SparseBelief, Array]:
        """The visits after an action, and each term's linear score."""
        predicted = flat.predict(visits, action)

        def linear(term: Scores) -> Scalar:
            own = LinearScores(term, t)
            worth = logs.expect(visits.weights, own.on_departure(visits.states, action), 1)
            worth += logs.expect(predicted.weights, own.on_arrival(predicted.states), 1)
            return term.efe_score(worth)

        return predicted, jnp.array(list(map(linear, terms)), float)

    def leave(
        own: BeliefSpace,
        t: Scalar,
        belief: SparseBelief,
        visits: SparseBelief,
        policy: Array,
        arcs: Arc,
    ) -> tuple[Array, Array, Totals]:
        """Where one node's visits go, as rows and their shares, and what they earn."""

        def by(action: Scalar, chance: Scalar, arc: Arc) -> tuple[Array, Array, Totals]:
            taken = visits._replace(weights=chance * visits.weights)
            predicted, linear = act(t, taken, action)
            table = as_sparse(own.emissions(predicted.states, action, arc.picked))
            links, probs = pick(arc.links, table.indices), table.probs
            if arc.picked is not None:
                links = jnp.vstack([links, jnp.full(links.shape[1], BLOCK_POLICY)])
                probs = jnp.vstack([probs, left_over(table)])
            after = flat.predict(belief, action)
            gains = jnp.array([s.information(own, t, belief, action, after) for s in terms], float)
            total = taken.weights.sum()
            rows = value_rows(flat, width, links, predicted.states)
            return (
                rows,
                probs * predicted.weights,
                Totals(total, linear, logs.expect(total, gains[None], 0)),
            )

        rows, shares, totals = jax.vmap(by)(problem.actions, policy, arcs)
        return rows, shares, Totals(totals.actions, totals.linear.sum(0), totals.information.sum(0))

    def follow_blocks(t: Scalar, visits: Array, policy: BlockPolicy) -> tuple[Array, Totals]:
        probs = _block_probs(policy, flat.block_of, problem.num_actions) * visits[:, None]
        predicted, linear = jax.vmap(lambda u, w: act(t, SparseBelief(None, w), u))(
            problem.actions, probs.T
        )
        gains = [
            logs.expect(probs, information_by_state(term, t))
            if sizes.is_seen and term.has_information
            else 0
            for term in terms
        ]
        return predicted.weights.sum(0), Totals(
            probs.sum(0), linear.sum(0), jnp.array(gains, float)
        )

    def one_step(visits: Array, t: Scalar, step: tuple[Nodes | None, BlockPolicy | None]) -> PyTree:
        (nodes, policy), after, parts = step, blank, []
        if policy is not None:
            reached, totals = follow_blocks(t, visits[-sizes.states :], policy)
            after, parts = after.at[-sizes.states :].add(reached), [totals]
        if nodes is not None:

            def from_node(carry: Array, node: tuple[Nodes, Array]) -> tuple[Array, Totals]:
                (belief, block, decisions), weights = node
                own = SparseBelief(flat.block_states(block)[0], weights)
                rows, shares, totals = leave(
                    space, t, belief, own, decisions.policy, decisions.arcs
                )
                return carry.at[rows].add(shares, mode="clip"), totals

            after, totals = lax.scan(
                from_node, after, (nodes, visits[: -sizes.states].reshape(width, -1))
            )
            parts.append(jax.tree.map(partial(jnp.sum, axis=0), totals))
        return after, jax.tree.map(lambda *each: sum(each), *parts)

    rows, shares, totals = leave(root_space, jnp.int32(0), start, start, first, plan.root.arcs)
    totals = jax.tree.map(itemgetter(None), totals)
    if problem.horizon == 1:
        return totals
    later = problem.scan(
        one_step, blank.at[rows].add(shares), (plan.nodes, plan.block_policy), first=1
    )
    return jax.tree.map(lambda *each: jnp.concatenate(each), totals, later)


def _block_probs(policy: BlockPolicy, blocks: Array, actions: int) -> Array:
    if policy.probs is not None:
        return pick(policy.probs, blocks)
    return jax.nn.one_hot(pick(policy.actions, blocks), actions)


class _Episode(NamedTuple):
    """One simulated episode as it stands, or each."""

    belief: SparseBelief
    """The exact one, whichever node's plan it follows."""
    node: Int[Array, "*episodes"]
    luck: Float[Array, "*episodes"]
    """The weighted entropy of its beliefs so far, less what was expected. Its mean is 0."""
    weight: Float[Array, "*episodes"]
    """1, with the gradient of the probability of the actions that were drawn."""


def simulated_information(
    scores: Scores, terms: Sequence[Scores], start: SparseBelief, plan: Controller, first: Scalar
) -> Float[Array, "steps terms"]:
    """What the terms that are not linear earn, when exact beliefs follow the plan.

    `luck` is a control variate. Where the hidden state is fixed, it leaves only the noise in the
    entropy of the last belief.
    """
    flat, problem, sizes = scores.flat, scores.problem, scores.flat.sizes
    assert plan.nodes is not None and plan.block_policy is not None
    root_space, space = (BeliefSpace(flat, is_root) for is_root in (True, False))
    width = plan.nodes.blocks.shape[1]
    affordable = MOST_EPISODE_ENTRIES // (sizes.entries * sizes.emissions)
    count = max(min(EPISODES_PER_NODE * width, affordable), 64)
    keys = lattice.mix(jnp.arange(1, count + 1, dtype=jnp.uint32))

    def advance(
        own: BeliefSpace, t: Scalar, episode: _Episode, action: Scalar, arc: Arc, key: Array
    ) -> tuple[_Episode, Array]:
        predicted = flat.predict(episode.belief, action)
        gains = [term.information(own, t, episode.belief, action, predicted) for term in terms]
        branches = own.branches(predicted, action)
        outcome = logs.draw(branches.chances, 1 - lattice.uniforms(key, 2 * t))
        joint = own.conditioned(predicted, action, outcome)
        belief = own.as_node(joint, like=joint)
        belief = belief._replace(weights=logs.normalise(belief.weights))
        node = pick(arc.links, outcome)
        if arc.picked is not None:
            node = jnp.where(arc.picked == outcome, arc.links, BLOCK_POLICY).max()
        surprise = belief.entropy - branches.entropies(predicted).sum()
        luck = episode.luck + scores.entropy_weight(t + 1) * surprise
        return _Episode(belief, node, luck, episode.weight), episode.weight * jnp.array(
            gains, float
        )

    def one_step(episodes: _Episode, t: Scalar, step: tuple[Decisions, BlockPolicy]) -> PyTree:
        decisions, policy = step

        def go_on(item: tuple[_Episode, Array]) -> tuple[_Episode, Array]:
            episode, key = item
            has_node = episode.node != BLOCK_POLICY
            by_block = _block_probs(policy, flat.block_holding(episode.belief), problem.num_actions)
            probs = jnp.where(has_node, pick(decisions.policy, episode.node), by_block)
            action = logs.draw(probs, 1 - lattice.uniforms(key, 2 * t + 1))
            chance = logs.nonzero(pick(probs, action))
            episode = episode._replace(weight=episode.weight * chance / lax.stop_gradient(chance))
            arc = jax.tree.map(lambda part: part[episode.node, action], decisions.arcs)
            arc = arc._replace(links=jnp.where(has_node, arc.links, BLOCK_POLICY))
            return advance(space, t, episode, action, arc, key)

        episodes, gains = space.map_used(go_on, (episodes, keys), count)
        return episodes, (gains, episodes.luck)

    root, arc = (
        _Episode(start, jnp.int32(0), jnp.zeros(()), jnp.ones(())),
        jax.tree.map(lambda x: pick(x, first), plan.root.arcs),
    )
    episodes, gains = space.map_used(
        partial(advance, root_space, jnp.int32(0), root, first, arc), keys, count
    )
    later, lucks = problem.scan(
        one_step, episodes, (plan.nodes.decisions, plan.block_policy), first=1
    )
    luck = pick(lucks, jnp.maximum(problem.steps_left - 2, 0))
    centred = luck - luck.mean()
    weights = 1 / count - luck.mean() * centred / (jnp.sum(centred**2) + 1e-6 * count)
    return jnp.einsum(
        "e,set->st", weights, jnp.concatenate([gains[None], later]), precision="highest"
    )
