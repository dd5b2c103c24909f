"""Rounds of search and backup, each guided by the plan of the round before."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from efevi.planners import gradients
from efevi.planners.closed_loop.backup import Decisions, back_up, is_linear, split_terms
from efevi.planners.closed_loop.beliefs import BeliefSpace, SparseBelief
from efevi.planners.closed_loop.search import Guide, Lattice, search
from efevi.planners.problem import Problem
from efevi.probability.tables import pick
from efevi.pytree import zeros_if


class Round(NamedTuple):
    found: Lattice
    decisions: Decisions


class _Progress(NamedTuple):
    """The best round so far, and the fields of `Guide` that the last one left."""

    best: Round
    policy: Array
    successor_scores: Array


def search_and_back_up(
    problem: Problem, space: BeliefSpace, start: SparseBelief, width: int, rounds: int, soft: bool
) -> Round:
    """Search and back up, again and again under the last plan, and keep the best round."""
    stopped = gradients.stopped(problem)
    stopped_space = BeliefSpace(stopped)
    mdp_policy = _mdp_policy(stopped, stopped_space)

    def one_round(policy: Array, successor_scores: Array | None, number: Array) -> _Progress:
        seeds = number * problem.steps_left + problem.times
        guide = Guide(mdp_policy, *lax.stop_gradient((policy, successor_scores)), seeds)
        found = search(stopped, stopped_space, lax.stop_gradient(start), width, guide)
        # The root keeps its own weights, through which the gradient in the belief flows.
        beliefs = found.beliefs._replace(weights=found.beliefs.weights.at[0, 0].set(start.weights))
        found = found._replace(beliefs=beliefs)
        decisions, successor_scores = back_up(problem, space, found, soft)
        return _Progress(Round(found, decisions), decisions.policy, successor_scores)

    no_plan = jnp.zeros((problem.horizon, width, problem.num_actions))
    if rounds == 1:
        return one_round(no_plan, None, jnp.int32(0)).best

    def improve(old: _Progress, number: Array) -> _Progress:
        new = traced_once(old.policy, old.successor_scores, number)
        before, after = (of.best.decisions.values[0, 0].max() for of in (old, new))
        # Only the value of a plan that can be followed is a bound by which to compare rounds.
        is_worse = (not soft) & is_linear(problem) & (number > 0) & (after < before)
        return new._replace(best=jax.tree.map(partial(jnp.where, is_worse), old.best, new.best))

    def unless_exact(old: _Progress, number: Array) -> tuple[_Progress, None]:
        is_exact = (number > 0) & ~old.best.found.overflowed.any()
        return lax.cond(is_exact, lambda: old, lambda: improve(old, number)), None

    traced_once, numbers = jax.jit(one_round), jnp.arange(rounds, dtype=jnp.int32)
    no_scores = jnp.zeros((problem.horizon, space.sizes.states, width))
    blank = jax.tree.map(jnp.zeros_like, traced_once.eval_shape(no_plan, no_scores, numbers[0]))
    return lax.scan(unless_exact, blank, numbers)[0].best


def _mdp_policy(problem: Problem, space: BeliefSpace) -> Int[Array, "steps states"]:
    """The best action in each state under the linear terms, if the state were always known."""
    order, tables, linear = problem.order, space.tables, split_terms(problem)[0]
    allowed = jnp.where(problem.log_priors > -jnp.inf, 0.0, -jnp.inf)

    def back_up(ahead: Array, t: Array) -> tuple[Array, Array]:
        on_action, on_state, _ = problem.state_scores(tables, linear, [], t)
        reached = ahead + order.merit(on_state, problem.goal_chances(tables, [], t))
        merits = jnp.stack([tables.before_moves(entry, sum_product=False) for entry in reached])
        merits = merits.at[0].add(on_action + pick(allowed, t))
        return order.best(merits), order.first_best(merits)

    def unless_over(ahead: Array, t: Array) -> tuple[Array, Array]:
        return zeros_if(problem.is_over(t), back_up, ahead, t)

    return order.backward(unless_over, problem.times, tables.size)[1]
