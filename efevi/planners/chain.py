"""Messages along the chain of controlled states, where moves may be random."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from efevi.graph import sweep
from efevi.graph.schedule import Rule
from efevi.graph.states import JointStates, average
from efevi.planners.problem import Problem, Report, Solution
from efevi.probability import joint, logs
from efevi.probability.joint import Block
from efevi.probability.tables import pick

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

    def backward(
        self, gains: Scores, reduce: sweep.Reduction = sweep.sum_over_actions
    ) -> sweep.Backward:
        return sweep.backward(self.action_values, gains, self.states.size, reduce)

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

    def best(self, opening: Array) -> tuple[Array, Array]:
        """Max-product where the path is certain. Elsewhere a max over chance would be wishful, so
        take the mode of each q(u_t) given the actions already chosen."""
        problem, certain = self.problem, self.is_certain
        gains = self.gains(
            jnp.where(certain, 1, problem.gamma),
            jnp.where(certain, problem.prior_scores, problem.log_priors),
        )
        gains = lax.stop_gradient(gains)

        def reduce(values: Array) -> Array:
            return jnp.where(
                certain, sweep.max_over_actions(values), sweep.sum_over_actions(values)
            )

        def choose(before: Array, step: tuple[Array, Array, Scores]) -> tuple[Array, Array]:
            t, ahead, gain = step
            values = average(
                jnp.exp(before)[:, None], self.action_values(ahead, gain), self.wishful
            )
            action = logs.first_best(values + jnp.where(t == 0, opening, 0))
            only = jnp.where(jnp.arange(problem.num_actions) == action, 0, -jnp.inf)
            weights = (gain[0] + only, gain[1]) if self.wishful else (only[None], jnp.zeros(()))
            return self.forward(before, weights), action

        steps = (problem.times, self.backward(gains, reduce).ahead, gains)
        return self.rescored(lax.scan(choose, logs.log(self.start), steps)[1])

    def arc_scores(self) -> Array:
        """The score of each (step, state, action), for moves that are deterministic."""
        on_action, on_state = self.scores
        return on_action + pick(on_state, self.states.moves.indices[0], 1)


def chain_of(problem: Problem, rules: Sequence[Rule], wishful: bool) -> tuple[Chain, list[Block]]:
    """The chain of a problem scored by `rules`, and the timeline of its context."""
    states = JointStates(problem.schedule, problem.schedule.chain)
    groups, keeps_correlations = problem.groups(problem.schedule.context)
    context = problem.timeline(problem.blocks(groups))
    scores = state_scores(problem, states, rules, context)
    exact = keeps_correlations & ~problem.may_miss_a_ban(context)
    return Chain(problem, Report(exact), states, scores, wishful), context


def has_goal(problem: Problem) -> bool:
    return any(rule.node.sum_product for rule in problem.schedule.rules)
