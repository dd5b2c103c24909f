"""Messages along the chain of controlled states, where moves may be random."""

import functools
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Scalar

from efevi.graph import sweep
from efevi.graph.joint_tables import JointTables, StateScores, average
from efevi.graph.schedule import Term
from efevi.planners.problem import Problem
from efevi.planners.solution import Solution
from efevi.probability import joint, logs
from efevi.probability.joint import Block


class ChainMessages(NamedTuple):
    """What the terms send to the chain at each step."""

    scores: StateScores
    goal_chances: Float[Array, "steps states"]
    """The probability that each state meets the goal."""
    marginals: Float[Array, "steps actions"] | None = None
    """q(u_t) after the last iteration, if there were iterations."""
    first: Float[Array, " actions"] | None = None
    """log q(u₁) then, up to a constant."""


class Chain(Solution):
    """Soft value iteration on the joint states of the chain.

        V_t(x) = log Σ_u p(u) exp(γ score(x, u) + average_x' (γ score(x') + V_{t+1}(x')))

    The average is sum-product's if there is a goal or the form is the state form, and else the
    expectation. The *gains* of a step are the log-messages of its terms and its prior, with γ in.
    """

    messages: ChainMessages

    def __init__(self, problem: Problem, messages: ChainMessages, tables: JointTables) -> None:
        super().__init__(problem, messages)
        self.tables, self.sum_product = tables, tables.sum_product

    @classmethod
    def restore(cls, problem: Problem, messages: ChainMessages) -> Self:
        return cls(problem, messages, _tables(problem))

    @classmethod
    def of(cls, problem: Problem, terms: Sequence[Term], context: list[Block]) -> Self:
        """The chain as `terms` score it, given the timeline of the context."""
        tables = _tables(problem)
        scores = problem.state_scores(tables, terms, context, problem.times)
        goal_chances = problem.goal_chances(tables, context, problem.times)
        return cls(problem, ChainMessages(scores, goal_chances), tables)

    def with_messages(self, **changes: Array | StateScores) -> Self:
        return type(self)(self.problem, self.messages._replace(**changes), self.tables)  # type: ignore[arg-type]

    @property
    def start(self) -> Float[Array, " states"]:
        return joint.marginal(self.problem.belief, self.tables.axes).values.reshape(-1)

    @property
    def is_certain(self) -> Scalar:
        """Whether each sequence of actions fixes the path of the chain."""
        return (jnp.sum(self.tables.moves.probs > 0, 0).max() == 1) & (jnp.sum(self.start > 0) == 1)

    def gains(self, gamma: Array, log_priors: Array) -> StateScores:
        gains = jax.tree.map(functools.partial(logs.scale, gamma), self.messages.scores)
        log_priors += jnp.zeros(self.problem.num_actions)
        return gains._replace(on_action=gains.on_action + log_priors[:, None])

    def action_values(
        self, ahead: Float[Array, " states"], gains: StateScores
    ) -> Float[Array, "states actions"]:
        """Q_t(x, u), from V_{t+1} and the gains of step t."""
        reached = self.tables.on_branches(gains.on_state + ahead, gains.on_arrival)
        return gains.on_action + average(self.tables.moves.probs, reached, self.sum_product)

    def backward(self, gains: StateScores) -> sweep.Backward:
        return sweep.backward(self.action_values, gains, self.tables.size)

    def forward(
        self, before: Float[Array, " states"], gains: StateScores
    ) -> Float[Array, " states"]:
        """Pass a normalised log-message on the states through one step."""
        moves = self.tables.moves
        arcs = before[:, None] + gains.on_action + logs.log(moves.probs)
        if gains.on_arrival is not None:
            arcs += self.tables.on_branches(0, gains.on_arrival)
        after = (
            logs.segment_logsumexp(arcs.reshape(-1), moves.indices.reshape(-1), moves.size)
            + gains.on_state
        )
        return after - logs.finite(logs.logsumexp(after))

    def first_messages(self, gamma: Array, log_priors: Array) -> tuple[Array, Array]:
        gains = self.gains(gamma, log_priors)
        later = self.backward(jax.tree.map(lambda gain: gain[1:], gains))
        values = self.action_values(later.first, jax.tree.map(lambda gain: gain[0], gains))
        return average(self.start[:, None], values, self.sum_product), later.offset

    def posterior(self) -> tuple[Array, Array]:
        """After iterations it is that of the last one, whose free energy the report holds."""
        first = self.messages.first
        return super().posterior() if first is None else (first, jnp.zeros(()))

    def action_marginals(self) -> Array:
        marginals = self.messages.marginals
        return super().action_marginals() if marginals is None else marginals

    def first_merits(self) -> Array:
        return self._merits_under(logs.log(self.start), jax.tree.map(lambda x: x[0], self._choices))

    def sequence(self, first: Array) -> tuple[Array, Array]:
        """Choose each action given those before it, and then score the sequence exactly."""
        problem = self.problem

        def choose(before: Array, step: tuple[Array, _Choice]) -> tuple[Array, Array]:
            t, choice = step
            best = problem.order.first_best(self._merits_under(before, choice))
            action = jnp.where(t == 0, first, best)
            only = jnp.where(problem.actions == action, 0, -jnp.inf)
            gains = choice.gains if self.sum_product else jax.tree.map(jnp.zeros_like, choice.gains)
            return self.forward(before, gains._replace(on_action=gains.on_action + only)), action

        start = lax.stop_gradient(logs.log(self.start))
        policy = lax.scan(choose, start, (problem.times, self._choices))[1]
        return policy, problem.true_score(policy)

    @functools.cached_property
    def _choices(self) -> "_Choice":
        """This is max-product where the path is certain. Elsewhere a max over chance would count
        on luck, so values are summed over actions, and each action is the mode of its posterior.
        """
        problem, certain = self.problem, self.is_certain
        gains = self.gains(
            jnp.where(certain, 1, problem.gamma),
            jnp.where(certain, problem.prior_scores, problem.log_priors),
        )
        steps = lax.stop_gradient((gains, self.messages.goal_chances))

        def back_up(ahead: Array, step: tuple[StateScores, Array]) -> tuple[Array, Array]:
            merits = self._action_merits(_Choice(ahead, *step))
            best = problem.order.best(merits)
            return best.at[0].set(jnp.where(certain, best[0], logs.logsumexp(merits[0], -1))), ahead

        return _Choice(problem.order.backward(back_up, steps, self.tables.size)[1], *steps)

    def _action_merits(self, choice: "_Choice") -> Float[Array, "entries states actions"]:
        reached = choice.ahead + self.problem.order.merit(
            0 * choice.goal_chances, choice.goal_chances
        )
        tie_breaks = [self.tables.before_moves(entry, sum_product=False) for entry in reached[1:]]
        values = self.action_values(choice.ahead[0], choice.gains)
        return lax.stop_gradient(jnp.stack([values, *tie_breaks]))

    def _merits_under(self, before: Array, choice: "_Choice") -> Float[Array, "entries actions"]:
        """The merit of each action, under a log-message on the states that it is taken in."""
        probs = lax.stop_gradient(jnp.exp(before))[:, None]
        value, *tie_breaks = self._action_merits(choice)
        means = [logs.expect(probs, entry, 0) for entry in tie_breaks]
        return jnp.stack([average(probs, value, self.sum_product), *means])


def _tables(problem: Problem) -> JointTables:
    sum_product = problem.form == "state" or bool(problem.goals)
    return JointTables(problem.schedule, problem.schedule.chain, sum_product)


class _Choice(NamedTuple):
    """What the action of a step, or of each step, is chosen by."""

    ahead: Float[Array, "*steps entries states"]
    """The merits of the states reached."""
    gains: StateScores
    goal_chances: Float[Array, "*steps states"]
