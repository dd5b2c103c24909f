"""What every planner is given, and what every planner returns."""

import dataclasses
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from efevi.errors import check_memory
from efevi.graph import edges, terms
from efevi.graph.nodes import Goal, Potential, Step
from efevi.graph.schedule import Rule, Schedule
from efevi.planners.methods import Method
from efevi.planners.ties import PlanOrder, Ties
from efevi.probability import joint, logs
from efevi.probability.joint import Axes, Block
from efevi.probability.tables import Sparse, column_probs

MAX_JOINT_STATES = 2**16
"""Coupled factors with more joint states than this are predicted as separate marginals."""
SMALLEST_GAMMA = 1e-6
HIGHEST_FLOOR = 1e-9
"""`keep_possible` never raises a probability above this, so that it changes no value."""


@dataclasses.dataclass(frozen=True)
class Problem:
    """One planning question, as it stands while JAX traces it. Scores are in units of −G."""

    schedule: Schedule
    belief: Sequence[Block]
    horizon: int
    gamma: Array
    discount: Array
    steps_left: Array | int
    time: Array | int
    has_bans: bool
    """False if the host has seen that no term can be −inf."""
    factorised: bool
    ties: Ties
    memory_limit: float
    may_search: bool
    """If False, a planner leaves out any search that only some values need (see `Report`)."""

    @property
    def num_actions(self) -> int:
        return self.schedule.num_actions

    @property
    def actions(self) -> Array:
        return jnp.arange(self.num_actions, dtype=jnp.int32)

    @property
    def times(self) -> Array:
        return jnp.arange(self.horizon, dtype=jnp.int32)

    @property
    def order(self) -> PlanOrder:
        has_goal = any(isinstance(rule.node, Goal) for rule in self.schedule.rules)
        return PlanOrder(self.ties == "soonest", has_goal, self.horizon)

    def scored_by(self, rules: Sequence[Rule]) -> "Problem":
        """The same dynamics with other terms."""
        schedule = dataclasses.replace(self.schedule, rules=tuple(rules))
        return dataclasses.replace(self, schedule=schedule)

    @property
    def reaching_goal(self) -> "Problem":
        """The problem whose score at each step is the probability that the goal is met then."""
        goals = [rule.node for rule in self.schedule.rules if isinstance(rule.node, Goal)]
        rules = [Rule(Potential(goal.chances, reads=goal.reads), ()) for goal in goals]
        return dataclasses.replace(self.scored_by(rules), discount=jnp.ones(()))

    @property
    def goal_weight(self) -> Array:
        """The discount of the last step, at which the goal is scored."""
        return self.discount ** (self.steps_left - 1)

    def step(self, t: Array) -> Step:
        return Step(self.time + t, t == self.steps_left - 1)

    def is_over(self, t: Array) -> Array | bool:
        """Whether a step lies past the end of the episode. Plainly False if none can."""
        return not isinstance(self.steps_left, int) and t >= self.steps_left

    def weigh(self, t: Array, score: Array) -> Array:
        """Discount a step's score. Steps past the end of the episode score nothing."""
        return jnp.where(self.is_over(t), 0, logs.scale(lax.pow(self.discount, t), score))

    @property
    def log_priors(self) -> Array:
        """The log prior of each step's action: (horizon, actions), or (horizon, 1) if flat."""
        flat, prior = -math.log(self.num_actions), self.schedule.log_action_prior
        if prior is None:
            return jnp.full((self.horizon, 1), flat)
        return jnp.where(self.times[:, None] < self.steps_left, prior, flat)

    @property
    def prior_scores(self) -> Array:
        """`log_priors` in the units of a score, so that the best sequence is the most probable."""
        if self.schedule.log_action_prior is None:
            return jnp.zeros((self.horizon, 1))
        relative = self.log_priors - logs.peak(self.log_priors, 1)
        return logs.scale(1 / jnp.maximum(self.gamma, SMALLEST_GAMMA), relative)

    def reserve(self, what: str, numbers: float, fix: str) -> None:
        """Refuse, before anything is allocated, a job that needs too many floats."""
        check_memory(what, numbers * self.gamma.dtype.itemsize, fix, self.memory_limit)

    def _forbids(self, rules: Sequence[Rule]) -> Array:
        """Whether the table of one of these rules holds a −inf."""
        nodes = [rule.node for rule in rules if not rule.node.epistemic]
        bans = [jnp.min(n.table) == -jnp.inf for n in nodes if isinstance(n, Potential)]
        return jnp.array(bans, bool).any()

    @property
    def forbids_any_risk(self) -> Array | bool:
        """Whether some outcome, state or action is forbidden, however improbable it is."""
        rules = [rule for rule in self.schedule.rules if not isinstance(rule.node, Goal)]
        return self.has_bans and self._forbids(rules)

    @property
    def _smallest_factor(self) -> float:
        """The least probability whose products within one step cannot round to 0."""
        # A step multiplies two probabilities, and a rule's joint one for each edge that it reads.
        factors = max([2, *(len(rule.roots) for rule in self.schedule.rules)])
        return 2 * float(jnp.finfo(self.gamma.dtype).tiny) ** (1 / factors)

    def keep_possible(self, probs: Array) -> Array:
        """Where any risk is forbidden, stop probabilities from dwindling to 0, which would hide it.

        The chance that 60 moves in a row all fail is already too small for float32.
        """
        if not self.has_bans:
            return probs
        floor = self.forbids_any_risk * min(self._smallest_factor, HIGHEST_FLOOR)
        return jnp.where((probs > 0) & (probs < floor), floor, probs)

    def with_possible_moves(self) -> "Problem":
        """The problem with `keep_possible` applied to its transitions and its belief."""

        def kept(table: Any) -> Any:
            if isinstance(table, Sparse):
                return table.replace(probs=self.keep_possible(table.probs))
            return self.keep_possible(table)

        moves = {e: t.replace(table=kept(t.table)) for e, t in self.schedule.transitions.items()}
        return dataclasses.replace(
            self,
            schedule=dataclasses.replace(self.schedule, transitions=moves),
            belief=jax.tree.map(self.keep_possible, self.belief),
        )

    def may_miss_a_ban(self, beliefs: Any) -> Array:
        """Whether a −inf is in play while a probability is small enough to round to 0 next."""
        routes = [table for rule in self.schedule.rules for table in rule.via]
        used = [*self.schedule.transitions.values(), *self.schedule.observations, *routes]
        tables = [column_probs(table.table) for table in joint.union([used])]
        if not self.has_bans or not tables:
            return jnp.array(False)

        def has_tiny_entry() -> Array:
            arrays = lax.stop_gradient(jax.tree.leaves([beliefs, tables]))
            entries = logs.nonzero(jnp.concatenate([array.ravel() for array in arrays]))
            return entries.min() < 2 * self._smallest_factor

        return lax.cond(self._forbids(self.schedule.rules), has_tiny_entry, lambda: False)

    def groups(self, axes: Sequence[str]) -> tuple[tuple[Axes, ...], bool]:
        """How to split `axes` into blocks, and whether that keeps the correlations asked for."""
        if self.factorised:
            return tuple((edge,) for edge in axes), True
        links = [*self.schedule.links, *(block.axes for block in self.belief)]
        sizes = {edge: self.schedule.sizes[edge] for edge in axes}
        groups = joint.fitting_groups(sizes, links, MAX_JOINT_STATES)
        return groups, joint.within_groups(links, groups)

    def blocks(self, groups: Sequence[Axes]) -> list[Block]:
        return [joint.marginal(self.belief, group) for group in groups]

    def advance(self, blocks: Sequence[Block], action: Array | None) -> list[Block]:
        """Predict blocks one step on. Renormalising stops rounding from building up."""
        after = terms.predict(self.schedule, blocks, [block.axes for block in blocks], action)
        return [Block(b.axes, self.keep_possible(logs.normalise(b.values))) for b in after]

    def timeline(self, start: list[Block], policy: Array | None = None) -> list[Block]:
        """The blocks before and after every step, on their previous and their state edges."""

        def one_step(before: list[Block], action: Any) -> tuple[list[Block], list[Block]]:
            after = self.advance(before, action)
            return after, terms.as_previous(before) + after

        return lax.scan(one_step, start, policy, length=self.horizon)[1] if start else []

    def replay(self, policy: Array) -> tuple[dict[str, Array], list[Block]]:
        """Score one sequence exactly: each node's term at each step, and the predicted blocks."""
        policy = jnp.maximum(policy, 0)
        timeline = self.timeline(
            self.blocks(self.groups(list(self.schedule.transitions))[0]), policy
        )

        def term(rule: Any, t: Array, blocks: list[Block], action: Array) -> Array:
            local = terms.Local(blocks, {edges.ACTION: action}, self.schedule.sizes)
            return self.weigh(t, terms.score([rule], local, self.step(t)))

        scores = {
            rule.node.name: jax.vmap(partial(term, rule))(self.times, timeline, policy)
            for rule in self.schedule.rules
        }
        return scores, timeline

    def true_score(self, policy: Array) -> Array:
        """−G of one sequence."""
        return sum((score.sum() for score in self.replay(policy)[0].values()), jnp.zeros(()))


@dataclasses.dataclass
class Report:
    """How an answer was found, and how far it can be trusted."""

    method: Method | Array
    exact: Any
    merged: Any = 0.0
    iterations: Any = 1
    residual: Any = 0.0
    free_energy: Array | None = None
    """One per iteration. By default, that of the one sweep."""
    needs_search: Array | None = None
    """Whether the answer is void for want of the search that was left out. None if none was."""


class Solution:
    """A posterior over action sequences. Each answer costs nothing until it is asked for."""

    problem: Problem
    report: Report

    def first_messages(self, gamma: Array, log_priors: Array) -> tuple[Array, Array]:
        """log q(u₁) before normalising, as a vector and a constant that was taken out of it."""
        raise NotImplementedError

    def first_merits(self) -> Array:
        """The merit of the best plan that starts with each action: (entries, actions)."""
        raise NotImplementedError

    def sequence(self, first: Array) -> tuple[Array, Array]:
        """The best sequence that starts with an action, and its score."""
        raise NotImplementedError

    def posterior(self) -> tuple[Array, Array]:
        """q(u₁), and the variational free energy −log Z that it attains."""
        messages, offset = self.first_messages(self.problem.gamma, self.problem.log_priors)
        return logs.softmax(messages), -logs.logsumexp(messages) - offset

    def _log_partition(self, gamma: Array, log_priors: Array) -> Array:
        return logs.logsumexp(self.first_messages(gamma, log_priors)[0])

    def action_marginals(self) -> Array:
        """q(u_t) for every step: the derivative of log Z in that step's log prior."""
        log_priors = self.problem.log_priors + jnp.zeros(self.problem.num_actions)
        return jax.grad(self._log_partition, 1)(self.problem.gamma, log_priors)

    def mean_efe(self) -> Array:
        """E_q[G]: the derivative of −log Z in γ."""
        return -jax.grad(self._log_partition)(self.problem.gamma, self.problem.log_priors)

    def alternatives(self) -> tuple[Array, Array]:
        """The best sequence that starts with each action, and its score, which is −inf if none."""
        policies, scores = jax.vmap(self.sequence)(self.problem.actions)
        return policies, jnp.where(self.first_merits()[0] > -jnp.inf, scores, -jnp.inf)
