"""Plan on lattices of predicted beliefs, when the tree of sequences is too large to score.

While the distinct beliefs of each step fit the width, one lattice holds them all and is exact.
Otherwise a wide lattice, the *survey*, estimates the posterior, and a few narrow ones seek a better
sequence, each guided by the backward messages of the one before.

Only arcs that were not merged make up a reported sequence, so that it is a real one.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Scalar

from efevi.planners import gradients
from efevi.planners.methods import Method
from efevi.planners.open_loop import forward, rankings
from efevi.planners.open_loop.backward import Message, Sweep
from efevi.planners.open_loop.beliefs import with_possible_moves
from efevi.planners.open_loop.columns import Columns
from efevi.planners.open_loop.forward import Arcs, Lattice
from efevi.planners.open_loop.guides import Guides
from efevi.planners.problem import Problem
from efevi.planners.solution import Report, Solution
from efevi.planners.trellis import Layers, Prefixes, Trellis, trellis_from
from efevi.probability import logs
from efevi.probability.tables import pick
from efevi.pytree import anywhere_in_batch

SURVEY_SHARE, NARROW_SHARE = 3 / 4, 3 / 16
"""The widths of the survey and of the narrow lattices, as shares of the planner's width."""
FEWEST_ROUNDS, MOST_ROUNDS, LEAST_GAIN = 3, 8, 2e-3
"""Between these numbers of narrow lattices, another follows if the last gained this share of G."""


class _Found(NamedTuple):
    """For each first action, the best real sequence found and its score, or −inf if none was."""

    policies: Int[Array, "actions steps"]
    scores: Float[Array, " actions"]
    merits: Float[Array, "entries actions"]
    """Those from two lattices can be compared."""


class _Messages(NamedTuple):
    trellis: tuple[Prefixes, Layers]
    """The exact lattice, or the survey with its corrections."""
    found: _Found
    merged: Scalar


class Searched(Solution):
    """The posterior of one lattice, and the best sequences of all the lattices."""

    messages: _Messages

    def first_messages(self, gamma: Array, log_priors: Array) -> tuple[Array, Array]:
        trellis, found, merged = self.messages
        messages, offset = Trellis(self.problem, trellis).first_messages(gamma, log_priors)
        # An estimate of a sum over sequences is too low if it is less than one of its terms.
        by_step = log_priors + jnp.zeros(self.problem.num_actions)
        priors = by_step[self.problem.times, found.policies].sum(1)
        least = logs.scale(gamma, found.scores) + priors - offset
        is_raised = (merged > 0) & (least > messages)
        any_found = found.scores.max() > -jnp.inf
        return jnp.where(any_found, jnp.where(is_raised, least, messages), -jnp.inf), offset

    def first_merits(self) -> Array:
        return self.messages.found.merits

    def sequence(self, first: Array) -> tuple[Array, Array]:
        return pick(self.messages.found.policies, first), pick(self.messages.found.scores, first)

    def alternatives(self) -> tuple[Array, Array]:
        """A search gives little width to poor first actions, so each other gets one of its own."""
        problem, actions = with_possible_moves(self.problem), self.problem.actions
        width = self.messages.trellis[1].scores.shape[1]
        if not problem.options.may_search:
            return self.messages.found.policies, self.messages.found.scores
        chosen = problem.order.first_best(self.messages.found.merits)

        def search_after(first: Array) -> tuple[Array, Array]:
            def anew() -> tuple[Array, Array]:
                other = _search(Columns(problem), width, actions == first).found
                found = _better(problem, self.messages.found, other)
                return pick(found.policies, first), pick(found.scores, first)

            is_settled = (self.messages.merged == 0) | (first == chosen)
            return lax.cond(is_settled, lambda: self.sequence(first), anew)

        return lax.map(search_after, actions)


class _Outcome(NamedTuple):
    """What either kind of search gives."""

    arcs: Arcs
    found: _Found
    merged: Array
    may_miss_a_ban: Array


def solve(problem: Problem, width: int) -> tuple[Searched, Report]:
    """Keep every distinct belief if they fit the width, and otherwise search."""
    columns = Columns(problem)
    arcs, fits, may_miss_a_ban = forward.grow_exactly(columns, width)
    outcome = _Outcome(arcs, _best_sequences(problem, arcs), jnp.zeros(()), may_miss_a_ban)

    def searched() -> _Outcome:
        # Under vmap, a plan that fits may come here with the rest of its batch.
        other = _search(columns, width, jnp.ones(problem.num_actions, bool))
        return jax.tree.map(partial(jnp.where, fits), outcome, other)

    if problem.options.may_search:
        outcome = lax.cond(anywhere_in_batch(~fits), searched, lambda: outcome)
    arcs, found, merged, may_miss_a_ban = outcome
    report = Report(
        jnp.where(merged > 0, Method.MERGED_LATTICE, Method.LATTICE),
        (merged == 0) & ~may_miss_a_ban,
        merged,
        needs_search=None if problem.options.may_search else ~fits,
    )
    return Searched(problem, _Messages(_trellis(problem, arcs).messages, found, merged)), report


def _search(columns: Columns, width: int, may_open: Array) -> _Outcome:
    """Survey the sequences that begin with an action in `may_open`, and refine the best."""
    problem, guides = columns.problem, Guides(Columns(gradients.stopped(columns.problem)))
    wide, narrow = (math.ceil(share * width) for share in (SURVEY_SHARE, NARROW_SHARE))
    survey = forward.grow(columns, guides, wide, partial(rankings.survey, guides), may_open)
    leading = partial(rankings.leading, guides.columns, narrow)
    corrections, messages = Sweep(columns, soft=True).run(survey, leading)
    start = lax.stop_gradient((messages, _real_sequences(problem, survey)))
    found = _refine(guides, narrow, may_open, *start)
    # The narrow lattices have no gradients, so their sequences are scored again.
    scores = jax.vmap(problem.true_score)(found.policies)
    found = found._replace(scores=jnp.where(found.scores > -jnp.inf, scores, -jnp.inf))

    arcs = survey.arcs._replace(scores=survey.arcs.scores + corrections)
    arcs = jax.tree.map(lambda x: jnp.pad(x, [(0, 0), (0, 0), (0, width - wide)], "edge"), arcs)
    least_share = survey.is_merged.any() * jnp.finfo(jnp.float32).tiny
    merged = jnp.maximum(survey.merged_share.max(), least_share)
    return _Outcome(arcs, found, merged, survey.may_miss_a_ban.any())


class _Round(NamedTuple):
    number: Array
    messages: Message
    found: _Found
    goes_on: Array


def _refine(
    guides: Guides, width: int, may_open: Array, messages: Message, found: _Found
) -> _Found:
    """Improve on `found` with narrow lattices, starting from the messages of the survey."""
    problem, sweep = guides.problem, Sweep(guides.columns, soft=False)

    def one_round(last: _Round) -> _Round:
        number = last.number + 1
        rank = partial(rankings.refine, sweep, last.messages, number)
        narrow = forward.grow(guides.columns, guides, width, rank, may_open)
        found = _better(problem, last.found, _real_sequences(problem, narrow))
        old, new = last.found.merits[0].max(), found.merits[0].max()
        is_worth_more = (new == -jnp.inf) | (new - old > LEAST_GAIN * jnp.abs(new))
        goes_on = (number < FEWEST_ROUNDS) | (is_worth_more & (number < MOST_ROUNDS))
        messages = lax.cond(
            anywhere_in_batch(goes_on),
            lambda: sweep.run(narrow, lambda message, _: message)[1],
            lambda: last.messages,
        )
        return _Round(number, messages, found, goes_on)

    first = _Round(jnp.int32(0), messages, found, jnp.array(True))
    return lax.while_loop(lambda last: last.goes_on, one_round, first).found


def _trellis(problem: Problem, arcs: Arcs) -> Trellis:
    by_node = (part.swapaxes(1, 2) for part in arcs)
    return trellis_from(problem, jnp.int32(0), *by_node)


def _real_sequences(problem: Problem, grown: Lattice) -> _Found:
    """The best sequences along the arcs that were not merged."""
    scores = jnp.where(grown.is_merged, -jnp.inf, grown.arcs.scores)
    return _best_sequences(problem, grown.arcs._replace(scores=scores))


def _best_sequences(problem: Problem, arcs: Arcs) -> _Found:
    trellis = _trellis(problem, arcs)
    policies, scores, goal_chances = jax.vmap(trellis.best_path)(problem.actions)
    priors = (problem.prior_scores + jnp.zeros(problem.num_actions))[problem.times, policies]
    gains = scores + priors
    merits = problem.order.merit(
        gains.sum(1),
        None if goal_chances is None else goal_chances.sum(1),
        -jnp.sum(problem.times * logs.finite(gains), 1),
    )
    return _Found(policies, jnp.where(merits[0] > -jnp.inf, scores.sum(1), -jnp.inf), merits)


def _better(problem: Problem, old: _Found, new: _Found) -> _Found:
    """For each first action, the better of two sequences. The old one wins a tie."""
    is_new = problem.order.first_best(jnp.stack([old.merits, new.merits], -1)) == 1
    return _Found(
        jnp.where(is_new[:, None], new.policies, old.policies),
        jnp.where(is_new, new.scores, old.scores),
        jnp.where(is_new, new.merits, old.merits),
    )
