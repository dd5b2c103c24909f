"""The settings of the closed-loop planner, and the tables and memory that it needs."""

import dataclasses
from typing import Literal

import jax.numpy as jnp
from jax import Array, lax

from efevi.errors import MEMORY_LIMIT, Status, check_option, whole_number
from efevi.graph import sweep
from efevi.model.model import Model
from efevi.planners import gradients, lattice, layouts
from efevi.planners.blocks.record import Blocks
from efevi.planners.closed_loop.beliefs import sizes_of
from efevi.planners.closed_loop.rounds import Controller, find_controller
from efevi.planners.closed_loop.scores import Scores
from efevi.planners.closed_loop.sizes import Sizes
from efevi.planners.closed_loop.solution import Branching, Found, first_belief, scores_of
from efevi.planners.methods import Method
from efevi.planners.planner import Planner
from efevi.planners.problem import Problem
from efevi.planners.solution import Report, Solution
from efevi.probability import logs
from efevi.probability.tables import column_probs
from efevi.pytree import float_dtype

MOST_JOINT_OUTCOMES = 2**31 - 1
SMALL_TREE = 4
"""Past this horizon, a gradient that needs an exact plan is refused without waiting to see."""


@dataclasses.dataclass(frozen=True)
class ClosedLoop(Planner):
    """The best plan that reacts to what it will see, in time linear in the horizon.

    Histories that end in the same posterior share a node. The answer is exact while the distinct
    beliefs of each step fit `width`, and at any size where the state is seen. `-Plan.efe` is what
    the plan found earns, whether or not it is exact. With ``epistemic=0`` this is a POMDP solver.

    Parameters
    ----------
    width : int
        The most beliefs kept at each step.
    backup : "max" or "softmax"
        Whether later actions are the best ones, or are drawn with precision γ, as in pymdp's
        sophisticated inference.
    rounds : int
        Past the width, how many times to choose beliefs under the plan so far and plan again.
    goal_first : bool
        Maximise the chance of meeting the model's goal, and only then the other terms. Otherwise
        meeting it pays 1.
    """

    width: int = lattice.DEFAULT_WIDTH
    backup: Literal["max", "softmax"] = "max"
    rounds: int = 3
    goal_first: bool = False

    is_contingent = True
    wanted_hints = ("has_epistemic", "support", "blocks")

    def __post_init__(self) -> None:
        check_option("backup", self.backup, ("max", "softmax"))
        for name in ("width", "rounds"):
            self.__dict__[name] = whole_number(name, getattr(self, name))

    def layout(self, model: Model) -> Model:
        return layouts.with_sparse_tables(model)

    def has_fixed_work(self, model: Model, horizon: int) -> bool:
        return horizon <= 2

    def fits(self, model: Model, blocks: Blocks | None, support: int, horizon: int) -> bool:
        """Whether a plan is within the default limits, as far as the host can tell."""
        laid_out, horizon = self.layout(model), self.shared_horizon(model, horizon) or horizon
        sizes = Sizes.of(laid_out.A, laid_out.B, model.num_actions, blocks, support)
        memory = float_dtype().itemsize * sizes.numbers(horizon, self.width, self.rounds)
        return sizes.joint_outcomes <= MOST_JOINT_OUTCOMES and memory <= MEMORY_LIMIT

    def solve(self, problem: Problem) -> tuple[Solution, Report]:
        self._reserve(problem)
        scores = scores_of(problem)
        start = first_belief(scores)
        controller = _guarded(scores, find_controller(scores, start, self.width, self.rounds))
        beliefs = controller.nodes.beliefs.weights if controller.nodes else None
        exact = controller.exact & ~problem.underflow.may_miss_a_ban([start.weights, beliefs])
        method = Method.VALUE_ITERATION if scores.flat.sizes.is_seen else Method.CONTINGENT
        report = Report(method, exact, controller.dropped, fault=_fault(problem, start.weights))
        if "goal" in scores.channels.names:
            worth = controller.root.worth
            chances = scores.channels.get(worth, "goal")
            report = report._replace(goal_chance=chances[scores.best_action(jnp.int32(0), worth)])
        return Branching(problem, Found(controller, _can_meet_goal(scores, start.weights))), report

    def _reserve(self, problem: Problem) -> None:
        sizes = sizes_of(problem)
        if sizes.joint_outcomes > MOST_JOINT_OUTCOMES:
            raise ValueError(
                f"ClosedLoop would branch on {sizes.joint_outcomes:.3g} joint outcomes, past the "
                "limit of 2**31. Merge the modalities into one that lists only what is possible."
            )
        problem.reserve(
            f"ClosedLoop of width {self.width:,} on {sizes.states:,} joint states, in blocks of up "
            f"to {sizes.block_size:,}, at horizon {problem.horizon:,}",
            sizes.numbers(problem.horizon, self.width, self.rounds),
            "Lower the width, the horizon or the rounds, or raise memory_limit.",
        )


def _guarded(scores: Scores, controller: Controller) -> Controller:
    """Refuse the derivatives that beliefs held fixed at the nodes would get wrong."""
    if controller.nodes is None or not (scores.has_information or scores.objective.soft):
        return controller
    may_be_exact = controller.block_policy is None or scores.problem.horizon <= SMALL_TREE
    worth = gradients.first_order_only(
        scores.problem, controller.root.worth, may_be_exact and controller.exact, _NO_GRADIENT
    )
    return controller._replace(root=controller.root._replace(worth=worth))


_NO_GRADIENT = (
    "With information terms or the softmax backup, ClosedLoop has a gradient in A, B or the belief "
    f"only if its plan is exact and its tree is small: at most {SMALL_TREE} steps, or within its "
    "width. It has no second derivative in them. Shorten the horizon or widen the planner, or use "
    'epistemic=0 with backup="max", which has every derivative.'
)


def _fault(problem: Problem, belief: Array) -> Array | None:
    """Whether traced values have probability where the blocks were found for none."""
    if problem.blocks is None:
        return None
    tables = [*problem.schedule.transitions.values(), *problem.schedule.observations]
    totals = [belief.sum(), *(column_probs(table.table).sum(0).min() for table in tables)]
    is_whole = jnp.array(totals).min() > 1 - 1e-4
    return jnp.where(is_whole & problem.blocks.suit(belief), Status.OK, Status.OUT_OF_RANGE)


def _can_meet_goal(scores: Scores, belief: Array) -> Array:
    """Whether any path of states from the belief meets the goal at the last step."""
    problem, tables = scores.problem, scores.flat.tables
    if scores.goal_chances is None:
        return jnp.array(True)
    log_goal = logs.log(scores.goal_chances)

    def action_values(ahead: Array, step: tuple[Array, Array]) -> Array:
        t, log_prior = step
        goal = jnp.where(problem.step(t).is_last, log_goal, 0)
        return lax.stop_gradient(tables.before_moves(ahead + goal, sum_product=True) + log_prior)

    first = sweep.backward(action_values, (problem.times, problem.log_priors), tables.size).first
    return jnp.any((belief > 0) & (first > -jnp.inf))
