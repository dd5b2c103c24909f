"""Messages along the chain of controlled states, where moves may be random."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from efevi.graph import sweep
from efevi.graph.schedule import Rule
from efevi.graph.states import JointStates, average
from efevi.planners.methods import Method
from efevi.planners.problem import Problem, Report, Solution
from efevi.probability import joint, logs
from efevi.probability.joint import Block

Scores = tuple[Array, Array]
"""The scores on (steps, states, actions), which may broadcast, and on (steps, states reached)."""


def state_scores(
    problem: Problem, states: JointStates, rules: Sequence[Rule], context: list[Block]
) -> Scores:
    """The discounted terms of `rules` at every step, given the timeline of the context."""

    def at(t: Array, blocks: list[Block]) -> Scores:
        on_action, on_state = states.messages(rules, blocks, problem.step(t))
        return problem.weigh(t, jnp.atleast_2d(on_action)), problem.weigh(t, on_state)

    return jax.vmap(at)(problem.times, context)


@dataclasses.dataclass
class Chain(Solution):
    """Sum-product, or its expectation over chance, on the joint states of the chain."""

    problem: Problem
    report: Report
    states: JointStates
    scores: Scores
    goal_chances: Array
    """The probability that each state meets the goal, shape (steps, states)."""
    wishful: bool

    @property
    def start(self) -> Array:
        return joint.marginal(self.problem.belief, self.states.axes).values.reshape(-1)

    @property
    def has_sure_moves(self) -> Array:
        return jnp.sum(self.states.moves.probs > 0, 0).max() == 1

    @property
    def is_certain(self) -> Array:
        """Whether each sequence of actions fixes the path of the chain."""
        return self.has_sure_moves & (jnp.sum(self.start > 0) == 1)

    def gains(self, gamma: Array, log_priors: Array) -> Scores:
        """The log-messages that the terms and the prior send at each step."""
        on_action, on_state = self.scores
        log_priors += jnp.zeros(self.problem.num_actions)
        return logs.scale(gamma, on_action) + log_priors[:, None], logs.scale(gamma, on_state)

    def action_values(self, ahead: Array, gains: Scores) -> Array:
        return gains[0] + self.states.arrive(gains[1] + ahead, self.wishful)

    def backward(self, gains: Scores) -> sweep.Backward:
        return sweep.backward(self.action_values, gains, self.states.size)

    def first_messages(self, gamma: Array, log_priors: Array) -> tuple[Array, Array]:
        gains = self.gains(gamma, log_priors)
        later = self.backward(jax.tree.map(lambda gain: gain[1:], gains))
        values = self.action_values(later.first, jax.tree.map(lambda gain: gain[0], gains))
        return average(self.start[:, None], values, self.wishful), later.offset

    def forward(self, before: Array, gains: Scores) -> Array:
        """Pass a normalised log-message on the states through one step."""
        moves = self.states.moves
        arcs = (before[:, None] + gains[0] + logs.log(moves.probs)).reshape(-1)
        after = logs.segment_logsumexp(arcs, moves.indices.reshape(-1), self.states.size) + gains[1]
        return after - logs.finite(logs.logsumexp(after))

    def first_merits(self) -> Array:
        steps = jax.tree.map(lambda part: part[0], self._choices)
        return self._merits_under(logs.log(self.start), *steps)

    def sequence(self, first: Array) -> tuple[Array, Array]:
        problem = self.problem

        def choose(before: Array, step: tuple[Array, Any]) -> tuple[Array, Array]:
            t, (ahead, gain, goal_chances) = step
            merits = self._merits_under(before, ahead, gain, goal_chances)
            action = jnp.where(t == 0, first, problem.order.first_best(merits))
            only = jnp.where(problem.actions == action, 0, -jnp.inf)
            weights = (gain[0] + only, gain[1]) if self.wishful else (only[None], jnp.zeros(()))
            return self.forward(before, weights), action

        start = lax.stop_gradient(logs.log(self.start))
        policy = lax.scan(choose, start, (problem.times, self._choices))[1]
        return policy, problem.true_score(policy)

    @functools.cached_property
    def _choices(self) -> tuple[Array, Scores, Array]:
        """What each step's action is chosen by: the merits ahead, the gains and the goal chances.

        This is max-product where the path is certain. Elsewhere a max over chance would be wishful,
        so each action is the mode of q(u_t) given those before it.
        """
        problem, certain = self.problem, self.is_certain
        gains = self.gains(
            jnp.where(certain, 1, problem.gamma),
            jnp.where(certain, problem.prior_scores, problem.log_priors),
        )
        steps = lax.stop_gradient((gains, self.goal_chances))

        def node_merits(ahead: Array, step: tuple[Scores, Array]) -> Array:
            merits = self._action_merits(ahead, *step)
            best = problem.order.best(merits)
            return best.at[0].set(jnp.where(certain, best[0], sweep.sum_over_actions(merits[0])))

        return problem.order.backward(node_merits, steps, self.states.size)[1], *steps

    def _action_merits(self, ahead: Array, gains: Scores, goal_chances: Array) -> Array:
        """The merit of each (state, action), from those of the states reached."""
        reached = (ahead + self.problem.order.merit(0 * goal_chances, goal_chances))[1:]
        tie_breaks = [self.states.arrive(entry, wishful=False) for entry in reached]
        return lax.stop_gradient(jnp.stack([self.action_values(ahead[0], gains), *tie_breaks]))

    def _merits_under(self, before: Array, *step: Any) -> Array:
        """The merit of each action, under a log-message on the states that it is taken in."""
        probs = lax.stop_gradient(jnp.exp(before))[:, None]
        value, *tie_breaks = self._action_merits(*step)
        means = [logs.expect(probs, entry, 0) for entry in tie_breaks]
        return jnp.stack([average(probs, value, self.wishful), *means])


def chain_of(problem: Problem, rules: Sequence[Rule], wishful: bool) -> tuple[Chain, list[Block]]:
    """The chain of a problem scored by `rules`, and the timeline of its context."""
    states = JointStates(problem.schedule, problem.schedule.chain)
    groups, keeps_correlations = problem.groups(problem.schedule.context)
    context = problem.timeline(problem.blocks(groups))
    scores = state_scores(problem, states, rules, context)
    exact = keeps_correlations & ~problem.may_miss_a_ban(context)
    goal = problem.reaching_goal
    goal_chances = state_scores(goal, states, goal.schedule.rules, context)[1]
    report = Report(Method.STATE_SWEEP, exact)
    return Chain(problem, report, states, scores, goal_chances, wishful), context


def has_goal(problem: Problem) -> bool:
    return any(rule.node.sum_product for rule in problem.schedule.rules)
