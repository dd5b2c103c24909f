"""The settings of the closed-loop planner, and its rounds of search and backup."""

import copy
import dataclasses
import math
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from efevi.errors import check_option, whole_number
from efevi.graph import sweep
from efevi.graph.nodes import GoalReward
from efevi.model.belief import AnyBelief
from efevi.model.model import Model, remembered
from efevi.planners import facts, lattice
from efevi.planners.closed_loop.backup import Decisions, back_up, rewards, split_rules
from efevi.planners.closed_loop.search import Guide, Lattice, search
from efevi.planners.closed_loop.space import Row, Shape, Space, unless
from efevi.planners.planner import Planner
from efevi.planners.problem import Problem, Report, Solution
from efevi.probability import joint, logs
from efevi.probability.tables import Sparse, pick
from efevi.pytree import is_traced
from efevi.wiring import Form

FEW_STATES = 32
"""Beliefs over this many joint states stay dense, so that their support never recompiles."""
SMALL_TABLE = 4096
"""Joint tables up to this size stay dense, so that where their zeros lie never recompiles."""


@dataclasses.dataclass(frozen=True)
class ClosedLoop(Planner):
    """The best plan that reacts to what it will see, in time linear in the horizon.

    Histories that end in the same posterior share a node. The answer is exact while the distinct
    beliefs of each step fit `width`. With ``epistemic=0`` this is a POMDP solver, and `-Plan.efe`
    is the expected return of the plan found, whether or not it is exact.

    Parameters
    ----------
    width : int
        The most beliefs kept at each step.
    backup : "max" or "softmax"
        Whether later actions are the best ones, or are drawn with precision γ, as in pymdp's
        sophisticated inference.
    rounds : int
        Past the width, how many times to choose beliefs under the plan so far and plan again.
    """

    width: int = lattice.DEFAULT_WIDTH
    backup: Literal["max", "softmax"] = "max"
    rounds: int = 3

    def __post_init__(self) -> None:
        check_option("backup", self.backup, ("max", "softmax"))
        for name in ("width", "rounds"):
            self.__dict__[name] = whole_number(name, getattr(self, name))

    def form_for(self, model: Model) -> Form:
        return "contingent"

    def layout(self, model: Model) -> Model:
        return _with_sparse_tables(model)[0]

    def support(self, model: Model, belief: AnyBelief) -> int:
        if is_traced(belief):
            return 0
        now = math.prod(int(allowed.sum()) for _, allowed in facts.possible(belief))
        bound = facts.rounded_up(max(now, _with_sparse_tables(model)[1]), least=5, step=8)
        return bound if _joint_sizes(model)[0] > FEW_STATES else 0

    def solve(self, problem: Problem, form: Form, support: int) -> Solution:
        shape, soft = Shape.of(problem.schedule, support), self.backup == "softmax"
        branches = problem.num_actions * shape.outcomes
        most = branches ** min(problem.horizon - 1, self.width.bit_length())
        width = min(self.width, most)
        _reserve(problem, shape, width, self.rounds)
        if soft or split_rules(problem)[1]:
            problem = lattice.guarded(problem, _NO_GRADIENT, observations=True)
        space = Space(problem.schedule, shape)
        start = space.row(joint.marginal(problem.belief, space.states.axes).values.reshape(-1))
        found, decisions = _rounds(
            problem, space, start, width, self.rounds if width < most else 1, soft
        )
        exact = ~found.overflowed.any() & ~problem.may_miss_a_ban(found.beliefs.weights)
        report = Report(exact, merged=found.dropped.max())
        return Branching(problem, report, space, found.beliefs, found.used, decisions)


_NO_GRADIENT = (
    "With information terms or the softmax backup, ClosedLoop's gradient in A, B or the belief "
    "would be wrong, because it merges equal beliefs. Differentiate in C, gamma or epistemic, or "
    'use epistemic=0 with backup="max", which has every gradient.'
)


def _joint_sizes(model: Model) -> list[int]:
    return [math.prod(v.size for v in named) for named in (model.factors, model.modalities)]


@remembered
def _with_sparse_tables(model: Model) -> tuple[Model, int]:
    """The model without its zeros if it is large, and the most states that one step can add."""
    states, outcomes = _joint_sizes(model)
    if states * max(outcomes, states) > SMALL_TABLE:
        A, B = (tuple(facts.sparse(t, t.shape[0] / 2) for t in ts) for ts in (model.A, model.B))
        model = model.with_tables(A=A, B=B)
    if all(facts.is_deterministic(table) for table in model.B):
        return model, 0
    bound = states
    for table in model.A:
        if isinstance(table, Sparse) and not is_traced(table):
            per_outcome = np.bincount(np.asarray(table.indices)[np.asarray(table.probs) > 0]).max()
            bound = min(bound, int(per_outcome) * states // math.prod(table.shape[1:]))
    return model, bound


def _reserve(problem: Problem, shape: Shape, width: int, rounds: int) -> None:
    if shape.joint_outcomes >= 2**31:
        raise ValueError(
            f"ClosedLoop would branch on {shape.joint_outcomes:.3g} joint outcomes, past the limit "
            "of 2**31. Merge the modalities into one that lists only the possible combinations."
        )
    actions = problem.num_actions
    tables = shape.states * (shape.move_branches * actions + shape.outcome_branches)
    per_step = width * (2 * shape.slots + 3 * actions * shape.outcomes) + shape.states
    entries = shape.predicted_slots * shape.outcome_branches
    per_node = actions * (max(entries, shape.outcomes) * width + 4 * entries + 2 * shape.states)
    problem.reserve(
        f"ClosedLoop of width {width:,} on {shape.states:,} joint states and {shape.outcomes:,} "
        f"joint outcomes at horizon {problem.horizon:,}",
        rounds
        + 4 * tables
        + 2 * problem.horizon * per_step
        + 4 * width * shape.states
        + min(width, 32) * per_node,
        "Lower the width, the horizon or the rounds, or raise memory_limit.",
    )


class _Round(NamedTuple):
    found: Lattice
    decisions: Decisions


def _rounds(
    problem: Problem, space: Space, start: Row, width: int, rounds: int, soft: bool
) -> _Round:
    """Search and back up, again and again under the last plan, and keep the best round."""
    informed = lax.stop_gradient(_informed_actions(problem, space))

    def one_round(policy: Array, merit: Array | None, number: Array) -> tuple[_Round, Array]:
        seeds = number * problem.horizon + problem.times
        guide = Guide(informed, *lax.stop_gradient((policy, merit)), seeds)
        found = search(problem, _frozen(space), lax.stop_gradient(start), width, guide)
        # The root keeps its own weights, through which the gradient in the belief flows.
        beliefs = found.beliefs._replace(weights=found.beliefs.weights.at[0, 0].set(start.weights))
        found = found._replace(beliefs=beliefs)
        decisions, merit = back_up(problem, space, found, soft)
        return _Round(found, decisions), merit

    no_plan = jnp.zeros((problem.horizon, width, problem.num_actions))
    if rounds == 1:
        return one_round(no_plan, None, jnp.int32(0))[0]
    # Only the value of a plan that can be followed is a bound by which to compare rounds.
    compare = not soft and not split_rules(problem)[1]

    def improve(best: _Round, earlier: Any, number: Array) -> tuple[_Round, Any]:
        new, merit = compiled(*earlier, number)
        if compare:
            worse = (number > 0) & (
                new.decisions.values[0, 0].max() < best.decisions.values[0, 0].max()
            )
            best = jax.tree.map(partial(jnp.where, worse), best, new)
        return best if compare else new, (new.decisions.policy, merit)

    def unless_settled(carry: tuple[_Round, Any], number: Array) -> tuple[Any, None]:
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


def _informed_values(problem: Problem, space: Space, rules: Any) -> tuple[Array, Array]:
    """If the state were always known: its value now, and its best action at each step."""

    def one_step(ahead: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        t, prior = step

        def back() -> tuple[Array, Array]:
            on_action, on_state = rewards(problem, space, rules, t)
            values = on_action + space.states.arrive(on_state + ahead, wishful=False) + prior
            return sweep.max_over_actions(values), logs.first_best(values)

        return unless(problem.is_over(t), back)

    allowed = jnp.where(problem.log_priors > -jnp.inf, 0.0, -jnp.inf)
    return lax.scan(one_step, jnp.zeros(space.shape.states), (problem.times, allowed), reverse=True)


def _informed_actions(problem: Problem, space: Space) -> Array:
    return _informed_values(problem, space, split_rules(problem)[0])[1]


@dataclasses.dataclass
class Branching(Solution):
    """A contingent plan, answering the questions that are asked of every plan."""

    problem: Problem
    report: Report
    space: Space
    beliefs: Row
    used: Array
    decisions: Decisions

    def first_messages(self, gamma: Array, log_priors: Array) -> tuple[Array, Array]:
        messages = logs.scale(gamma, self.decisions.values[0, 0]) + log_priors[0]
        return jnp.where(self._can_meet_goal(), messages, -jnp.inf), jnp.zeros(())

    def _can_meet_goal(self) -> Array | bool:
        goals = [rule for rule in self.problem.schedule.rules if isinstance(rule.node, GoalReward)]
        if not goals:
            return True
        undiscounted = dataclasses.replace(self.problem, discount=jnp.ones(()))
        chances = lax.stop_gradient(_informed_values(undiscounted, self.space, goals)[0])
        root = jax.tree.map(lambda part: part[0, 0], self.beliefs)
        return jnp.any((root.weights > 0) & (self.space.at(chances, root) > 0))

    def _actions(self) -> Array:
        return logs.first_best(self.decisions.values + self.problem.prior_scores[:, None])

    def best(self, opening: Array) -> tuple[Array, Array]:
        values = self.decisions.values[0, 0]
        first = logs.first_best(values + self.problem.prior_scores[0] + opening)

        def follow(node: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
            action = pick(step[0], node)
            return step[1][node, action], action

        steps = (self._actions().at[0, 0].set(first), self.decisions.likely)
        return lax.scan(follow, jnp.int32(0), steps)[1], pick(values, first)

    def _chances(self, belief: Row, action: Array) -> Array:
        return self.space.chances(self.space.predict(belief, action))

    def action_marginals(self) -> Array:
        def one_step(reach: Array, step: tuple[Row, Array, Array]) -> tuple[Array, Array]:
            beliefs, policy, links = step
            chances = jax.vmap(
                lambda b: self.space.states.over_actions(lambda u: self._chances(b, u))
            )
            taken = reach[:, None] * policy
            return jnp.zeros_like(reach).at[links].add(
                taken[..., None] * chances(beliefs)
            ), taken.sum(0)

        policy = self.decisions.policy.at[0, 0].set(self.posterior()[0])
        start = jax.nn.one_hot(0, policy.shape[1])
        return lax.scan(one_step, start, (self.beliefs, policy, self.decisions.links))[1]

    def contingent(self) -> dict[str, Array]:
        """The decision points as arrays, for `ContingentPlan`."""
        actions = self._actions()
        in_use = jnp.arange(actions.shape[1]) < self.used[:, None]
        chances = lax.map(lambda layer: jax.vmap(self._chances)(*layer), (self.beliefs, actions))
        return {
            "actions": jnp.where(in_use, actions, -1),
            "efe": 0 - jax.vmap(jax.vmap(pick))(self.decisions.values, actions),
            "links": jax.vmap(jax.vmap(pick))(self.decisions.links, actions),
            "chances": chances,
            "states": self.beliefs.states,
            "weights": self.beliefs.weights,
        }
