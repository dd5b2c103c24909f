"""Rounds of search and backup, each guided by the plan of the round before."""

import copy
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from efevi.planners.closed_loop.backup import Decisions, back_up, goal_chances, rewards, split_rules
from efevi.planners.closed_loop.search import Guide, Lattice, search
from efevi.planners.closed_loop.space import Row, Space
from efevi.planners.problem import Problem
from efevi.pytree import unless


class Round(NamedTuple):
    found: Lattice
    decisions: Decisions


def search_and_back_up(
    problem: Problem, space: Space, start: Row, width: int, rounds: int, soft: bool
) -> Round:
    """Search and back up, again and again under the last plan, and keep the best round."""
    informed = lax.stop_gradient(informed_values(problem, space, split_rules(problem)[0])[1])

    def one_round(
        policy: Array, successor_scores: Array | None, number: Array
    ) -> tuple[Round, Array]:
        seeds = number * problem.horizon + problem.times
        guide = Guide(informed, *lax.stop_gradient((policy, successor_scores)), seeds)
        found = search(problem, _frozen(space), lax.stop_gradient(start), width, guide)
        # The root keeps its own weights, through which the gradient in the belief flows.
        beliefs = found.beliefs._replace(weights=found.beliefs.weights.at[0, 0].set(start.weights))
        found = found._replace(beliefs=beliefs)
        decisions, successor_scores = back_up(problem, space, found, soft)
        return Round(found, decisions), successor_scores

    no_plan = jnp.zeros((problem.horizon, width, problem.num_actions))
    if rounds == 1:
        return one_round(no_plan, None, jnp.int32(0))[0]
    # Only the value of a plan that can be followed is a bound by which to compare rounds.
    compare = not soft and not split_rules(problem)[1]

    def improve(best: Round, earlier: Any, number: Array) -> tuple[Round, Any]:
        new, successor_scores = compiled(*earlier, number)
        if compare:
            worse = (number > 0) & (
                new.decisions.values[0, 0].max() < best.decisions.values[0, 0].max()
            )
            best = jax.tree.map(partial(jnp.where, worse), best, new)
        return best if compare else new, (new.decisions.policy, successor_scores)

    def unless_settled(carry: tuple[Round, Any], number: Array) -> tuple[Any, None]:
        settled = (number > 0) & ~carry[0].found.overflowed.any()
        return lax.cond(settled, lambda: carry, lambda: improve(*carry, number)), None

    compiled = jax.jit(one_round)
    earlier = (no_plan, jnp.zeros((problem.horizon, space.shape.states, width)))
    numbers = jnp.arange(rounds, dtype=jnp.int32)
    blank = jax.tree.map(jnp.zeros_like, compiled.eval_shape(*earlier, numbers[0])[0])
    return lax.scan(unless_settled, (blank, earlier), numbers)[0][0]


def _frozen(space: Space) -> Space:
    """The space without gradients, for choosing beliefs."""
    frozen, states = copy.copy(space), copy.copy(space.states)
    frozen.emissions, frozen.moves = lax.stop_gradient((space.emissions, space.moves))
    frozen.states, states.moves = states, lax.stop_gradient(states.moves)
    return frozen


def informed_values(problem: Problem, space: Space, rules: Any) -> tuple[Array, Array]:
    """If the state were always known: its value now, and its best action at each step."""
    order = problem.order

    def one_step(ahead: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        t, prior = step

        def back() -> tuple[Array, Array]:
            on_action, on_state = rewards(problem, space, rules, t)
            reached = ahead + order.merit(on_state, goal_chances(problem, space, t))
            merits = jnp.stack([space.states.arrive(entry, wishful=False) for entry in reached])
            merits = lax.stop_gradient(merits.at[0].add(on_action + prior))
            return order.delayed(order.best(merits)), order.first_best(merits)

        return unless(problem.is_over(t), back)

    allowed = jnp.where(problem.log_priors > -jnp.inf, 0.0, -jnp.inf)
    last = order.merit(jnp.zeros(space.shape.states))
    merits, actions = lax.scan(one_step, last, (problem.times, allowed), reverse=True)
    return merits[0], actions
