"""Rounds of search and backup, each guided by the plan of the round before."""

from functools import partial
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from efevi.planners import gradients
from efevi.planners.closed_loop.backup import Arc, Backup, Decisions, back_up, nothing_ahead
from efevi.planners.closed_loop.beliefs import BeliefSpace, FlatModel, SparseBelief
from efevi.planners.closed_loop.scores import Scores
from efevi.planners.closed_loop.search import Guide, Layer, search
from efevi.planners.closed_loop.state_policies import BlockPolicy, block_policy, mdp_policy
from efevi.planners.closed_loop.successors import BLOCK_POLICY, Successors
from efevi.probability.tables import pick
from efevi.pytree import PyTree


class Nodes(NamedTuple):
    """The decision points after the root, with axes (steps, nodes)."""

    beliefs: SparseBelief
    blocks: Array
    decisions: Decisions


class Controller(NamedTuple):
    """A whole plan: a root, the nodes that it leads to, and the policy for all other beliefs."""

    root: Decisions
    nodes: Nodes | None
    block_policy: BlockPolicy | None
    """None if every belief has a node."""
    exact: Bool[Array, ""]
    dropped: Float[Array, ""]


class _Progress(NamedTuple):
    """The best round so far, and what the last one leaves to guide the next, at each step."""

    best: Controller
    policy: Array
    successors: Successors


def find_controller(scores: Scores, start: SparseBelief, width: int, rounds: int) -> Controller:
    """Search and back up, again and again under the last plan, and keep the best round."""
    problem, sizes = scores.problem, scores.flat.sizes
    most = sizes.most_nodes(problem.horizon, width)
    if not most:
        return _without_nodes(scores, start)
    width, always_fits = min(width, most), most <= width and not sizes.picks_outcomes
    stopped_problem = gradients.stopped(problem)
    stopped = Scores(stopped_problem, FlatModel(stopped_problem), scores.objective)
    find = partial(search, stopped, lax.stop_gradient(start), width)
    nothing = jax.tree.map(
        lambda x: jnp.zeros((problem.horizon, *x.shape), x.dtype), nothing_ahead(scores, width)
    )
    if always_fits:
        return _solved(scores, start, *find(None), nothing.block_policy[1:]).best

    fallback = block_policy(scores)
    mdp = mdp_policy(stopped, fallback)

    def one_round(policy: Array, earlier: Successors | None, number: Array) -> _Progress:
        seeds = number * problem.steps_left + problem.times
        guides = Guide(mdp, *lax.stop_gradient((policy, earlier)), seeds)
        return _solved(scores, start, *find(guides), fallback.alpha_vector)

    no_plan = jnp.zeros((problem.horizon, width, problem.num_actions))
    if rounds == 1:
        return one_round(no_plan, None, jnp.int32(0)).best._replace(block_policy=fallback)

    def improve(old: _Progress, number: Array) -> _Progress:
        new = traced_once(old.policy, old.successors, number)
        merits = [
            problem.order.best(scores.merits(jnp.int32(0), of.best.root.worth)) for of in (new, old)
        ]
        # Only the best plan's value is a bound by which to compare rounds.
        is_worse = (problem.order.first_best(jnp.stack(merits, 1)) == 1) & (number > 0)
        keep = partial(jnp.where, is_worse & (not scores.objective.soft))
        return new._replace(best=jax.tree.map(keep, old.best, new.best))

    def unless_exact(old: _Progress, number: Array) -> tuple[_Progress, None]:
        return lax.cond(old.best.exact, lambda: old, lambda: improve(old, number)), None

    traced_once, numbers = jax.jit(one_round), jnp.arange(rounds, dtype=jnp.int32)
    blank = jax.tree.map(jnp.zeros_like, traced_once.eval_shape(no_plan, nothing, numbers[0]))
    return lax.scan(unless_exact, blank, numbers)[0].best._replace(block_policy=fallback)


def _solved(
    scores: Scores, start: SparseBelief, first: Layer | None, layers: Layer, block_values: Array
) -> _Progress:
    """Back up what `search` found. `block_values` are for each step after the first."""
    flat, every_layer = scores.flat, [layer for layer in (first, layers) if layer]
    overflowed = [layer.overflowed.any() for layer in every_layer if layer.overflowed is not None]
    exact = ~jnp.array(overflowed, bool).any()
    dropped = jnp.array([layer.dropped.max() for layer in every_layer]).max()
    if first is None:
        # The root keeps its own weights, through which the gradient in the belief flows.
        weights = BeliefSpace(flat, is_root=False).as_node(start, like=start).weights
        beliefs = layers.beliefs._replace(weights=layers.beliefs.weights.at[0, 0].set(weights))
        block_values = jnp.concatenate([block_values[:1], block_values])
        found = back_up(scores, layers._replace(beliefs=beliefs), block_values, exact)
        root = jax.tree.map(itemgetter((0, 0)), found[0])
        if root.arcs.picked is None:
            root = root._replace(arcs=Arc(pick(root.arcs.links, flat.branch_of, 1), None))
        (decisions, successors), layers = jax.tree.map(itemgetter(np.s_[1:]), (found, layers))
    else:
        decisions, successors = back_up(scores, layers, block_values, exact)
        arcs, ahead = jax.tree.map(itemgetter(0), (Arc(first.links, first.picked), successors))
        root = _root(scores, start, arcs, ahead, first.overflowed)
    controller = Controller(
        root, Nodes(layers.beliefs, layers.blocks, decisions), None, exact, dropped
    )
    policy = jnp.concatenate(
        [jnp.broadcast_to(root.policy, decisions.policy[:1].shape), decisions.policy]
    )
    return _Progress(
        controller, policy, jax.tree.map(lambda x: jnp.concatenate([x, x[-1:]]), successors)
    )


def _without_nodes(scores: Scores, start: SparseBelief) -> Controller:
    """The plan if the block policy is the best one after the first step, or there is no other."""
    ahead, fallback = nothing_ahead(scores, 0), None
    if scores.problem.horizon > 1:
        fallback = block_policy(scores)
        ahead = ahead._replace(block_policy=fallback.alpha_vector[0])
    sizes = scores.flat.sizes
    links = jnp.full((sizes.actions, sizes.outcomes), BLOCK_POLICY, jnp.int32)
    root = _root(scores, start, Arc(links, None), ahead, None)
    return Controller(root, None, fallback, jnp.array(True), jnp.zeros(()))


def _root(
    scores: Scores, start: SparseBelief, arcs: Arc, ahead: Successors, overflowed: PyTree
) -> Decisions:
    backup = Backup(scores, BeliefSpace(scores.flat, is_root=True), jnp.int32(0), ahead, overflowed)
    return backup.decide(start, None, arcs)
