"""Which beliefs a lattice keeps. The best few by any one rank are all alike, so each rank spreads
its share over the most probable states, over cells of the simplex, or at random.
"""

import jax
import jax.numpy as jnp
from jax import Array

from efevi.planners import lattice
from efevi.planners.open_loop.backward import Message, Sweep, uncapped
from efevi.planners.open_loop.columns import Columns
from efevi.planners.open_loop.forward import Nodes, Ranking
from efevi.planners.open_loop.guides import PENALTY, Guides
from efevi.probability import logs
from efevi.probability.tables import pick

DOUBT = 0.05
"""The share of the cost of doubt that is taken off the value by which weights are sampled."""
EVENNESS = 0.4
"""At 0, nodes are sampled by their weight. At 1, each most probable state would get as many."""
CELLS = 6
"""Beliefs share a cell if the roots of their probabilities agree to 1 / CELLS."""
BOLDNESS = 0.85
"""The share of the curvature that is ignored in choosing the best belief of each state."""
NOISE = 0.4
"""That on the best of each cell, as a share of the differences between the leaders."""
RUNNERS_UP = 100.0


def survey(guides: Guides, candidates: Nodes, t: Array) -> Ranking:
    """For the first lattice, which must hold both the typical sequences and every kind of good one.

    A quarter of the width goes to the best of each most probable state under the blind guide, a
    quarter to those under the MDP guide less its doubt, and half to a sample by weight.
    """
    beliefs, log_weights, scores = candidates
    states = _groups(guides.columns.most_probable_states(beliefs))
    mdp_value, doubt = guides.mdp_value(beliefs, t)
    value_ahead = mdp_value - DOUBT * doubt + guides.information_value(beliefs, t)
    log_posterior = log_weights + guides.problem.gamma * value_ahead
    by_state = pick(logs.segment_logsumexp(log_posterior, states, _count_groups(states)), states)
    sampled = log_posterior - EVENNESS * logs.finite(by_state) + _gumbel(len(scores), t)
    ranks = [
        _winners_first(scores + guides.blind_value(beliefs, t), states),
        _winners_first(scores + mdp_value - doubt, states),
        sampled,
        sampled,
    ]
    return Ranking(ranks, value_ahead)


def refine(sweep: Sweep, messages: Message, number: Array, candidates: Nodes, t: Array) -> Ranking:
    """For the later lattices, which seek only the best sequence, by the messages of the last one.

    Half of the width goes to the best of each most probable state, which may lie far from the last
    lattice, and half to the best of each cell, which stay close to it.
    """
    columns, (beliefs, _, scores) = sweep.columns, candidates
    seed = number * sweep.problem.steps_left + t
    message = jax.tree.map(lambda part: pick(part, t), messages)
    ahead, caution = sweep.value_at(message, beliefs, t)
    totals = scores + jnp.where(ahead > -jnp.inf, ahead, -PENALTY)
    leaders = lattice.top(totals, len(message.values))[0]
    spread = jnp.nan_to_num(jnp.std(leaders, where=leaders > -jnp.inf))
    ranks = [
        _winners_first(totals + BOLDNESS * caution, _groups(columns.most_probable_states(beliefs))),
        _winners_first(totals + NOISE * spread * _gumbel(len(scores), seed), _cells(beliefs, seed)),
    ]
    return Ranking(ranks, jnp.zeros_like(totals))


def leading(columns: Columns, count: int, message: Message, log_weights: Array) -> Message:
    """The message on `count` of its nodes: the most probable ones, spread over the states."""
    log_posterior = log_weights + logs.scale(columns.problem.gamma, message.values)
    states = _groups(columns.most_probable_states(message.beliefs))
    kept = lattice.top(_winners_first(log_posterior, states), count)[1]
    return jax.tree.map(lambda part: pick(part, kept, -1), uncapped(message))


def _winners_first(value: Array, groups: Array) -> Array:
    """Ranks by value, in which the best of each group comes before all the rest."""
    number, count = jnp.arange(len(value), dtype=jnp.int32), _count_groups(groups)
    is_best = value == pick(jax.ops.segment_max(value, groups, count), groups)
    winners = jax.ops.segment_min(jnp.where(is_best, number, len(value)), groups, count)
    # No float32 has a log of RUNNERS_UP, so the two tiers cannot overlap.
    return -jnp.log1p(logs.peak(value) - value) - RUNNERS_UP * (pick(winners, groups) != number)


def _cells(beliefs: Array, seed: Array) -> Array:
    """Group beliefs by a grid that is shifted at random, so that no border stays in one place."""
    states = jnp.arange(len(beliefs), dtype=jnp.uint32)[:, None]
    # A shift below 1 leaves the many tiny probabilities in one cell.
    steps = (CELLS * jnp.sqrt(beliefs) + 0.9 * lattice.uniforms(states, seed)).astype(jnp.uint32)
    return _groups(lattice.mix(jnp.sum(steps * lattice.mix(states + 1), 0, dtype=jnp.uint32)))


def _count_groups(members: Array) -> int:
    return 2 ** (2 * len(members)).bit_length()


def _groups(keys: Array) -> Array:
    """Group numbers from keys. There are enough groups that unequal keys seldom share one."""
    return (keys % _count_groups(keys)).astype(jnp.int32)


def _gumbel(count: int, seed: Array) -> Array:
    """Noise that turns the highest log-weights into a sample without replacement."""
    draws = lattice.uniforms(jnp.arange(count, dtype=jnp.uint32), seed)
    return -jnp.log(1e-9 - jnp.log(draws))
