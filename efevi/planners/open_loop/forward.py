"""The forward pass: grow a lattice of predicted beliefs, keeping at most `width` at each step.

Every node is a belief that some real sequence predicts. A candidate that equals a node is joined
to it exactly. Any other is *merged*: linked to the nearest node, which stands in for it.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from efevi.planners import lattice
from efevi.planners.open_loop.columns import Columns
from efevi.planners.open_loop.guides import Guides, hurried
from efevi.planners.problem import Problem
from efevi.probability import logs
from efevi.probability.tables import pick
from efevi.pytree import PyTree, anywhere_in_batch, zeros_if


class Nodes(NamedTuple):
    """Beliefs as columns, with the sequences that lead to each. Unused ones have scores of −inf."""

    beliefs: Float[Array, "*steps entries nodes"]
    log_weights: Float[Array, "*steps nodes"]
    """log Σ p(π) exp(−γ G(π)) over those sequences so far, up to a constant."""
    scores: Float[Array, "*steps nodes"]
    """−G so far of the best real one, up to a constant."""


class Arcs(NamedTuple):
    """One for each action at each node. The first step leaves only node 0."""

    scores: Float[Array, "*steps actions nodes"]
    """Each arc's discounted share of −G, which is exact."""
    goal_chances: Float[Array, "*steps actions nodes"]
    links: Int[Array, "*steps actions nodes"]
    """The node of the next step that each arc leads to."""


class Lattice(NamedTuple):
    """Axis 0 is time."""

    nodes: Nodes
    """Those that each step leaves."""
    arcs: Arcs
    is_merged: Bool[Array, "*steps actions nodes"]
    distances: Float[Array, "*steps actions nodes"]
    """Between the belief that each arc predicts and that of its node."""
    merged_share: Array
    """For each step, the share of the expected weight that was merged."""
    may_miss_a_ban: Array


class Ranking(NamedTuple):
    """What decides which candidates become nodes."""

    ranks: Sequence[Array]
    """Each gets an equal share of the width, in turn, for its highest ranked."""
    value_ahead: Array
    """A guess at what the later steps add to each candidate's score."""


Ranker = Callable[[Nodes, Array], Ranking]
"""Ranks the candidates that step `t` reaches. Those that repeat another have scores of −inf."""


class _Links(NamedTuple):
    node: Array
    is_merged: Array
    distance: Array
    merged_share: Array


class _Twins(NamedTuple):
    """Which candidates are the same belief."""

    live: Array
    """Whether a candidate is allowed, and has a next step."""
    first: Array
    """The first candidate that equals each."""
    is_distinct: Array


def grow_exactly(columns: Columns, width: int) -> tuple[Arcs, Array, Array]:
    """The lattice of all distinct beliefs, if those of every step fit the width.

    Also returns whether they did, and whether a ban may have been missed.
    """
    problem = columns.problem

    def one_step(beliefs: Array, is_used: Array, t: Array) -> PyTree:
        children = lax.stop_gradient(columns.expand(beliefs, t))
        scores, goal_chances = _score(columns, beliefs, children, is_used, t)
        is_allowed = (scores + problem.log_priors[t, :, None] > -jnp.inf).reshape(-1)
        twins = _find_twins(problem, children, is_allowed, t)
        place, kept = _compact(twins.is_distinct, width)
        arcs = Arcs(scores, goal_chances, pick(place % width, twins.first).reshape(scores.shape))
        count, doubt = (
            twins.is_distinct.sum(),
            problem.underflow.may_miss_a_ban(children * is_allowed),
        )
        return columns.normalised(pick(children, kept, 1)), count.astype(jnp.int32), arcs, doubt

    def while_it_fits(carry: tuple[Array, Array, Array], t: Array) -> PyTree:
        beliefs, count, fits = carry
        is_used = jnp.arange(width) < count
        is_due = anywhere_in_batch(fits & (t < problem.steps_left))
        beliefs, count, *found = zeros_if(~is_due, one_step, beliefs, is_used, t)
        return (beliefs, count, fits & (count <= width)), found

    start = (jnp.tile(lax.stop_gradient(columns.start), width), jnp.int32(1), jnp.array(True))
    (_, _, fits), (arcs, doubts) = lax.scan(while_it_fits, start, problem.times)
    return arcs, fits, doubts.any()


def grow(columns: Columns, guides: Guides, width: int, rank: Ranker, may_open: Array) -> Lattice:
    """The lattice of the sequences that begin with an action for which `may_open` is true.

    The scores keep the gradients of the problem. The choice of nodes has none.
    """
    problem = guides.problem

    def one_step(nodes: Nodes, t: Array, _: None) -> tuple[Nodes, Lattice]:
        children = guides.columns.expand(nodes.beliefs, t)
        is_open = (nodes.scores > -jnp.inf) & (may_open | (t > 0))[:, None]
        is_open &= ~guides.is_doomed(children, t).reshape(is_open.shape)
        scores, goal_chances = _score(columns, nodes.beliefs, children, is_open, t)

        gains = lax.stop_gradient(scores)
        log_weights = nodes.log_weights + logs.scale(problem.gamma, gains)
        totals = nodes.scores + hurried(problem, t, gains, goal_chances)
        candidates = Nodes(
            children,
            (log_weights + problem.log_priors[t, :, None]).reshape(-1),
            (totals + problem.prior_scores[t, :, None]).reshape(-1),
        )
        following, links = _merge(guides.columns, candidates, width, rank, t)
        node, is_merged, distances = (part.reshape(scores.shape) for part in links[:3])
        doubt = problem.underflow.may_miss_a_ban(children * is_open.reshape(-1))
        arcs = Arcs(scores, goal_chances, node)
        return following, Lattice(nodes, arcs, is_merged, distances, links.merged_share, doubt)

    only_first = jnp.where(jnp.arange(width) == 0, 0.0, -jnp.inf)
    start = Nodes(jnp.tile(guides.columns.start, width), only_first, only_first)
    return problem.scan(one_step, start)


def _score(
    columns: Columns, parents: Array, children: Array, is_open: Array, t: Array
) -> tuple[Array, Array]:
    """The `scores` and `goal_chances` of a step's arcs."""
    problem, goal = columns.problem, columns.problem.reaching_goal
    scores = jnp.where(is_open, columns.score(problem, parents, children, t), -jnp.inf)
    goal_chances = goal.discounted(t, columns.score(goal, parents, children, t))
    return problem.discounted(t, scores), lax.stop_gradient(goal_chances)


def _find_twins(problem: Problem, beliefs: Array, is_allowed: Array, t: Array) -> _Twins:
    live = is_allowed & (t + 1 < problem.steps_left)
    keys = lattice.fingerprints(jnp.arange(len(beliefs))[:, None], beliefs)
    first = lattice.first_twins((keys[0].sum(0), keys[1].sum(0)), live)
    return _Twins(live, first, live & (first == jnp.arange(len(first))))


def _compact(is_kept: Array, width: int) -> tuple[Array, Array]:
    """Each candidate's place among the nodes, or `width` for none, and each node's candidate."""
    place = jnp.where(is_kept, jnp.cumsum(is_kept, dtype=jnp.int32) - 1, width)
    number = jnp.arange(len(is_kept), dtype=jnp.int32)
    return place, jnp.zeros(width, jnp.int32).at[place].set(number, mode="drop")


def _merge(
    columns: Columns, candidates: Nodes, width: int, rank: Ranker, t: Array
) -> tuple[Nodes, _Links]:
    """Choose the nodes among the candidates, link every candidate to one, and pass weights on."""
    (beliefs, log_weights, scores), count = candidates, len(candidates.scores)
    live, twin, is_distinct = _find_twins(columns.problem, beliefs, scores > -jnp.inf, t)
    log_totals = jnp.where(is_distinct, logs.segment_logsumexp(log_weights, twin, count), -jnp.inf)
    best_scores = jnp.where(is_distinct, jax.ops.segment_max(scores, twin, count), -jnp.inf)
    ranks, value_ahead = rank(Nodes(beliefs, log_totals, best_scores), t)
    is_kept = _share_out(ranks, is_distinct, width)
    place, kept = _compact(is_kept, width)
    is_used, own = jnp.arange(width) < is_kept.sum(), pick(place, twin)
    chosen = pick(beliefs, kept, 1)

    nearest = columns.nearest(beliefs, chosen, is_used)
    node, is_merged = jnp.where(own < width, own, nearest.node), live & (own == width)
    # A merged weight is scaled so that its posterior is the same at its node as on its own.
    ahead = columns.problem.gamma * value_ahead
    log_posterior = jnp.where(live, log_weights + ahead, -jnp.inf)
    following = Nodes(
        columns.normalised(chosen),
        _shifted(logs.segment_logsumexp(log_posterior, node, width) - pick(ahead, kept)),
        _shifted(jnp.where(is_used, pick(best_scores, kept), -jnp.inf)),
    )
    merged_share = jnp.sum(logs.softmax(log_posterior), where=is_merged)
    return following, _Links(node, is_merged, nearest.distance, merged_share)


def _shifted(values: Array) -> Array:
    return values - logs.peak(values)


def _share_out(ranks: Sequence[Array], is_free: Array, width: int) -> Array:
    """Which of the free candidates are kept, if each ranking in turn takes its share of them."""
    is_kept = jnp.zeros_like(is_free)
    for turn, rank in enumerate(ranks):
        if share := (width + turn) // len(ranks):
            rank = jnp.maximum(jnp.nan_to_num(rank), jnp.finfo(jnp.float32).min)
            chosen = lattice.top(jnp.where(is_free & ~is_kept, rank, -jnp.inf), share)[1]
            is_kept = is_kept.at[chosen].set(True)
    return is_kept & is_free
