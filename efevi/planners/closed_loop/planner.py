"""The settings of the closed-loop planner, and the tables and memory that it needs."""

import dataclasses
import math
from typing import Literal

import numpy as np

from efevi.errors import check_option, whole_number
from efevi.model.belief import AnyBelief
from efevi.model.model import Model, remembered
from efevi.planners import facts, lattice
from efevi.planners.closed_loop.backup import split_rules
from efevi.planners.closed_loop.rounds import search_and_back_up
from efevi.planners.closed_loop.solution import Branching
from efevi.planners.closed_loop.space import Shape, Space
from efevi.planners.methods import Method
from efevi.planners.planner import Planner
from efevi.planners.problem import Problem, Report, Solution
from efevi.probability import joint
from efevi.probability.tables import Sparse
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
        found, decisions = search_and_back_up(
            problem, space, start, width, self.rounds if width < most else 1, soft
        )
        exact = ~found.overflowed.any() & ~problem.may_miss_a_ban(found.beliefs.weights)
        report = Report(Method.CONTINGENT, exact, merged=found.dropped.max())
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
