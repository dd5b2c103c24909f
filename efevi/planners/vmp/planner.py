"""Variational message passing on states."""

import dataclasses
from typing import Literal

import jax.numpy as jnp
from jax import Array, lax

from efevi.errors import check_option, whole_number
from efevi.model.model import Model
from efevi.planners import layouts
from efevi.planners.methods import Method
from efevi.planners.planner import Planner
from efevi.planners.problem import Problem
from efevi.planners.solution import Report, Solution
from efevi.planners.trellis import Trellis, trellis_from
from efevi.planners.vmp.chain import Chain
from efevi.planners.vmp.state_form import iterate
from efevi.probability.tables import pick
from efevi.wiring import Form, default_form

DEFAULT_ITERATIONS = 100
ADAPTIVE_ITERATIONS = 500
LONG_HORIZON = 32


@dataclasses.dataclass(frozen=True)
class VMP(Planner):
    """Message passing on the states of the controlled factors.

    In the outcome form one sweep is exact when those factors, and any that their dynamics are
    linked to, move deterministically and are known now.

    Parameters
    ----------
    form : "state" or "outcome", optional
        Where the entropy of the prediction is taken. By default, a model with a goal and no C
        gets the state form.
    schedule : "sweep" or "staggered"
        Whether backward messages cross the whole horizon in each iteration, or one slice of it.
    iterations : int, optional
        The most iterations. By default 500 where the damping adapts. Elsewhere 100, plus the
        horizon if staggered.
    tolerance : float
        Stop when no log-message changes by more than this.
    damping : float, optional
        The share of its old value that an epistemic message keeps at each iteration. By default
        it adapts: there is none while each iteration halves the residual, and after that the
        steps come from Broyden's method. The staggered schedule does not adapt, and has none.
    """

    form: Literal["state", "outcome"] | None = None
    schedule: Literal["sweep", "staggered"] = "sweep"
    iterations: int | None = None
    tolerance: float = 1e-5
    damping: float | None = None

    wanted_hints = ("is_path_certain",)
    horizons_per_doubling = 4  # Its steps are too quick to be worth skipping.

    def __post_init__(self) -> None:
        check_option("form", self.form, (None, "state", "outcome"))
        check_option("schedule", self.schedule, ("sweep", "staggered"))
        if self.iterations is not None:
            self.__dict__["iterations"] = whole_number("iterations", self.iterations)
        if self.damping is not None and not 0 <= self.damping < 1:
            raise ValueError(f"damping must be at least 0 and below 1, not {self.damping!r}.")
        if not self.tolerance >= 0:
            raise ValueError(f"tolerance must be at least 0, not {self.tolerance!r}.")

    def form_for(self, model: Model) -> Form:
        return self.form or default_form(model)

    def has_fixed_work(self, model: Model, horizon: int) -> bool:
        return self.form_for(model) == "outcome"

    def layout(self, model: Model) -> Model:
        return layouts.with_index_moves(model)

    def solve(self, problem: Problem) -> tuple[Solution, Report]:
        schedule, is_state_form = problem.schedule, problem.form == "state"
        size, moves = schedule.num_states(schedule.chain), schedule.num_moves(schedule.chain)
        per_step = moves if is_state_form else size * problem.num_actions
        problem.reserve(
            f"VMP on {size:,} controlled states at horizon {problem.horizon:,}",
            4 * moves + 4 * problem.horizon * per_step + 2 * (self.iterations or 0),
            "Lower the horizon or the iterations, use efevi.Sparse tables, or raise memory_limit.",
        )
        iterated = [term for term in schedule.terms if term.node.epistemic and is_state_form]
        context = problem.timeline(problem.groups(schedule.context))
        chain = Chain.of(problem, [t for t in schedule.terms if t not in iterated], context)
        if problem.horizon > LONG_HORIZON:
            chain = _without_unreachable_states(chain)
        if (staggered := self.schedule == "staggered") or is_state_form:
            # A staggered iteration also reads old backward messages, which would spoil a secant.
            adapts = self.damping is None and bool(iterated) and not staggered
            most = ADAPTIVE_ITERATIONS if adapts else DEFAULT_ITERATIONS
            return iterate(
                chain,
                context,
                iterated,
                staggered=staggered,
                iterations=self.iterations or most + staggered * problem.horizon,
                tolerance=self.tolerance,
                damping=None if adapts else self.damping or 0.0,
            )
        exact = ~problem.underflow.may_miss_a_ban(context)
        if problem.options.hints.is_path_certain:
            return _as_trellis(chain), Report(Method.STATE_SWEEP, exact)
        return chain, Report(Method.STATE_SWEEP, exact & chain.is_certain)


def _as_trellis(chain: Chain) -> Trellis:
    """A chain with one known path per sequence, whose best sequence is a walk along indices."""
    tables, scores = chain.tables, chain.messages.scores
    successors = jnp.max(tables.moves.indices * (tables.moves.probs > 0), 0)
    totals = scores.on_action + pick(scores.on_state, successors, 1)
    if scores.on_arrival is not None:
        totals += scores.on_arrival[:, successors, chain.problem.actions]
    start, goal_chances = jnp.argmax(chain.start).astype(jnp.int32), chain.messages.goal_chances
    return trellis_from(chain.problem, start, totals, pick(goal_chances, successors, 1), successors)


def _without_unreachable_states(chain: Chain) -> Chain:
    """Forbid states that cannot be reached.

    Messages are shifted by their largest entry. Over many steps, a good state that is out of
    reach would push the ones that matter so far from 0 that they lose their precision.
    """
    moves = lax.stop_gradient(chain.tables.moves)

    def spread(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        seen = carry[0]
        more = seen.at[moves.indices].max(seen[:, None] & (moves.probs > 0))
        return more, jnp.any(more != seen)

    seen = lax.while_loop(lambda carry: carry[1], spread, (chain.start > 0, jnp.array(True)))[0]
    scores = chain.messages.scores
    on_state = jnp.where(seen, scores.on_state, -jnp.inf)
    return chain.with_messages(scores=scores._replace(on_state=on_state))
