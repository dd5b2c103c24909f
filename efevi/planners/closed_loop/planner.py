"""The settings of the closed-loop planner, and the tables and memory that it needs."""

import dataclasses
from typing import Literal

import jax.numpy as jnp
from jax import Array, lax

from efevi.errors import check_option, whole_number
from efevi.graph import sweep
from efevi.graph.joint_tables import JointTables
from efevi.model.model import Model
from efevi.planners import gradients, lattice, layouts
from efevi.planners.closed_loop.backup import split_terms
from efevi.planners.closed_loop.beliefs import BeliefSpace, Sizes, SparseBelief
from efevi.planners.closed_loop.rounds import search_and_back_up
from efevi.planners.closed_loop.solution import Branching, DecisionPoints
from efevi.planners.methods import Method
from efevi.planners.planner import Planner
from efevi.planners.problem import Problem
from efevi.planners.solution import Report, Solution
from efevi.probability import joint, logs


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

    is_contingent = True
    wanted_hints = ("has_epistemic", "support")

    def __post_init__(self) -> None:
        check_option("backup", self.backup, ("max", "softmax"))
        for name in ("width", "rounds"):
            self.__dict__[name] = whole_number(name, getattr(self, name))

    def layout(self, model: Model) -> Model:
        return layouts.with_sparse_tables(model)

    def solve(self, problem: Problem) -> tuple[Solution, Report]:
        sizes, soft = Sizes.of(problem), self.backup == "softmax"
        branches = problem.num_actions * sizes.outcomes
        most = branches ** min(problem.horizon - 1, self.width.bit_length())
        width = min(self.width, most)
        _reserve(problem, sizes, width, self.rounds)
        if soft or split_terms(problem)[1]:
            problem = gradients.refused(problem, problem.schedule.transitions, _NO_GRADIENT)
        space = BeliefSpace(problem)
        probs = joint.marginal(problem.belief, space.tables.axes).values.reshape(-1)
        start = space.shortened(SparseBelief(jnp.arange(sizes.states, dtype=jnp.int32), probs))
        found, decisions = search_and_back_up(
            problem, space, start, width, self.rounds if width < most else 1, soft
        )
        can_meet_goal = _can_meet_goal(problem, space.tables, probs)
        points = DecisionPoints(found.beliefs, found.used, decisions, can_meet_goal)
        exact = ~found.overflowed.any() & ~problem.underflow.may_miss_a_ban(found.beliefs.weights)
        return Branching(problem, points), Report(Method.CONTINGENT, exact, found.dropped.max())


def _can_meet_goal(problem: Problem, tables: JointTables, belief: Array) -> Array:
    """Whether any path of states from the belief meets the goal at the last step."""
    if not problem.goals:
        return jnp.array(True)

    def action_values(ahead: Array, step: tuple[Array, Array]) -> Array:
        t, log_prior = step
        goal = jnp.where(problem.step(t).is_last, logs.log(problem.goal_chances(tables, [], t)), 0)
        return lax.stop_gradient(tables.before_moves(ahead + goal, sum_product=True) + log_prior)

    first = sweep.backward(action_values, (problem.times, problem.log_priors), tables.size).first
    return jnp.any((belief > 0) & (first > -jnp.inf))


_NO_GRADIENT = (
    "With information terms or the softmax backup, ClosedLoop's gradient in A, B or the belief "
    "would be wrong, because it merges equal beliefs. Differentiate in C, gamma or epistemic, or "
    'use epistemic=0 with backup="max", which has every gradient.'
)


def _reserve(problem: Problem, sizes: Sizes, width: int, rounds: int) -> None:
    if sizes.joint_outcomes >= 2**31:
        raise ValueError(
            f"ClosedLoop would branch on {sizes.joint_outcomes:.3g} joint outcomes, past the limit "
            "of 2**31. Merge the modalities into one that lists only the possible combinations."
        )
    actions = problem.num_actions
    tables = sizes.states * (sizes.move_branches * actions + sizes.outcome_branches)
    per_step = width * (2 * sizes.entries + 3 * actions * sizes.outcomes) + sizes.states
    entries = sizes.predicted_entries * sizes.outcome_branches
    per_node = actions * (max(entries, sizes.outcomes) * width + 4 * entries + 2 * sizes.states)
    problem.reserve(
        f"ClosedLoop of width {width:,} on {sizes.states:,} joint states and {sizes.outcomes:,} "
        f"joint outcomes at horizon {problem.horizon:,}",
        rounds
        + 4 * tables
        + 2 * problem.horizon * per_step
        + 4 * width * sizes.states
        + min(width, 32) * per_node,
        "Lower the width, the horizon or the rounds, or raise memory_limit.",
    )
