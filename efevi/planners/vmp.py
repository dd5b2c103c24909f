"""Variational message passing on states."""

import dataclasses
from typing import Literal

import jax.numpy as jnp
from jax import Array, lax

from efevi.errors import check_option, whole_number
from efevi.model.belief import AnyBelief
from efevi.model.model import Model
from efevi.planners import facts
from efevi.planners.chain import Chain, chain_of, has_goal
from efevi.planners.planner import Planner
from efevi.planners.problem import Problem, Solution
from efevi.planners.state_form import iterate
from efevi.planners.trellis import Trellis, trellis_from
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

    def layout(self, model: Model) -> Model:
        return facts.with_index_moves(model)[0]

    def support(self, model: Model, belief: AnyBelief) -> int:
        _, deterministic, chain = facts.with_index_moves(model)
        return int(deterministic and facts.is_known(belief, chain))

    def solve(self, problem: Problem, form: Form, support: int) -> Solution:
        schedule = problem.schedule
        size, moves = schedule.num_states(schedule.chain), schedule.num_moves(schedule.chain)
        per_step = moves if form == "state" else size * problem.num_actions
        problem.reserve(
            f"VMP on {size:,} controlled states at horizon {problem.horizon:,}",
            4 * moves + 4 * problem.horizon * per_step + 2 * (self.iterations or 0),
            "Lower the horizon or the iterations, use efevi.Sparse tables, or raise memory_limit.",
        )
        rules, staggered = problem.schedule.rules, self.schedule == "staggered"
        iterated = [rule for rule in rules if rule.node.epistemic and form == "state"]
        settled = [rule for rule in rules if not (rule.node.epistemic and form == "state")]
        chain, context = chain_of(problem, settled, form == "state" or has_goal(problem))
        if problem.horizon > LONG_HORIZON:
            chain = _without_unreachable_states(chain)
        if form == "state" or staggered:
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
        if support == 1:
            return _as_trellis(chain)
        chain.report.exact &= chain.is_certain
        return chain


def _as_trellis(chain: Chain) -> Trellis:
    """A chain with one known path per sequence, whose best sequence is a walk along indices."""
    successor, (on_action, on_state) = chain.states.moves.indices[0], chain.scores
    scores = on_action + pick(on_state, successor, 1)
    here = jnp.argmax(chain.start).astype(jnp.int32)
    goal_chances = pick(chain.goal_chances, successor, 1)
    return trellis_from(chain.problem, chain.report, here, scores, goal_chances, successor)


def _without_unreachable_states(chain: Chain) -> Chain:
    """Forbid states that cannot be reached.

    Messages are shifted by their largest entry. Over many steps, a good state that is out of
    reach would push the ones that matter so far from 0 that they lose their precision.
    """
    moves = lax.stop_gradient(chain.states.moves)

    def spread(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        seen = carry[0]
        more = seen.at[moves.indices].max(seen[:, None] & (moves.probs > 0))
        return more, jnp.any(more != seen)

    seen = lax.while_loop(lambda carry: carry[1], spread, (chain.start > 0, jnp.array(True)))[0]
    on_action, on_state = chain.scores
    return dataclasses.replace(chain, scores=(on_action, jnp.where(seen, on_state, -jnp.inf)))
