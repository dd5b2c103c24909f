"""`solve`: the entry point, and when to stop."""

import contextlib
import math

import numpy as np
from tqdm import tqdm

from efevi.errors import MEMORY_LIMIT, check_number, check_type, interruptible, whole_number
from efevi.model import flat
from efevi.model.model import Model
from efevi.planners.point_based.budget import Budget, BudgetError, Reason, one_thread
from efevi.planners.point_based.gathering import gather
from efevi.planners.point_based.initial import InitialBounds, initial_bounds
from efevi.planners.point_based.policy import Policy
from efevi.planners.point_based.search import SMALL_BLOCK, Search
from efevi.planners.point_based.tables import Pomdp, pomdp_of

SHARE_FOR_INITIAL_BOUNDS = 0.5
"""Of the time. They are true bounds wherever their iteration is stopped."""
ROUNDINGS_IN_GAP = 16
"""A floating type serves until the gap is this many times its rounding error."""
MOST_BYTES = 2**34
"""A policy counts its entries in 32 bits."""


def solve(
    model: Model,
    *,
    discount: float,
    seconds: float | None = 60.0,
    precision: float = 1e-3,
    seed: int = 0,
    memory_limit: float = MEMORY_LIMIT,
    progress: bool = True,
) -> Policy:
    """Find a policy for a task without an end, with bounds on the best that any policy can earn.

    The value of a policy is the expectation of

        Σ_t discount^t (reward(x_t, u_t) + C(y_{t+1}))

    from the model's D, with t from 0. A factor that a modality shows exactly, whatever the action,
    is known from the start. There are no information terms, and counts are not learned.

    The search stops at whichever limit comes first, or at Ctrl-C, and returns its best so far.

    Parameters
    ----------
    model : Model
    discount : float
        At least 0 and less than 1.
    seconds : float or None
        The time limit. Setting up the tables counts toward it, but is always finished.
    precision : float
        The gap between the bounds that is small enough.
    seed : int
    memory_limit : float
        In bytes, for the tables, the bounds and the policy.
    progress : bool
        Show the bounds in a terminal, once the search has taken a second.

    Raises
    ------
    ValueError
        If the discount is 1, or the model has a goal, a C per step, an uneven action prior, or a
        ban that depends on a hidden state.
    """
    check_type("model", model, Model, "an efevi.Model")
    check_number("discount", discount, 0, 1)
    if discount == 1:
        raise ValueError(
            "solve needs a discount below 1, or an unending task has no finite value. With a "
            "discount of 1, choose a horizon and use efevi.plan with efevi.ClosedLoop()."
        )
    check_number("seconds", 0 if seconds in (None, math.inf) else seconds, 0)
    check_number("precision", precision, 0)
    check_number("memory_limit", memory_limit, 0)
    seed = whole_number("seed", seed, 0)
    flat.check_is_flat_pomdp(model, "solve")

    budget = Budget(seconds, min(memory_limit, MOST_BYTES))
    pomdp = pomdp_of(model, float(discount), memory_limit)
    initial = initial_bounds(
        pomdp, precision / 4, lambda: budget.elapsed > SHARE_FOR_INITIAL_BOUNDS * budget.seconds
    )
    budget.spend(pomdp.nbytes + 2 * sum(part.nbytes for part in initial))
    run = _Run(pomdp, initial, budget, float(precision), seed)
    stopped_by = run.until_stopped(progress)
    run.best.back_up_the_prior()
    vectors = gather(run.best, math.prod(factor.size for factor in model.factors))
    run.record()
    return Policy(model, vectors, float(discount), stopped_by, tuple(run.history))


class _Run:
    """A search in float32, which is twice as quick, and then if need be another in float64."""

    def __init__(
        self, pomdp: Pomdp, initial: InitialBounds, budget: Budget, precision: float, seed: int
    ) -> None:
        self.pomdp, self.initial, self.budget = pomdp, initial, budget
        self.precision, self.seed = precision, seed
        self.searches = [
            self._search(np.float32 if pomdp.largest_block > SMALL_BLOCK else np.float64)
        ]
        self.history: list[tuple[float, float, float]] = []
        self.record()

    def _search(self, dtype: type) -> Search:
        return Search(self.pomdp, self.initial, dtype, self.budget, self.precision, self.seed)

    @property
    def best(self) -> Search:
        return max(self.searches, key=lambda search: search.roots.bounds[0])

    def record(self) -> None:
        upper = min(search.roots.bounds[1] for search in self.searches)
        lower = self.best.roots.bounds[0]
        self.history.append((self.budget.elapsed, lower, max(lower, upper)))

    def until_stopped(self, progress: bool) -> Reason:
        bar = tqdm(
            total=None if math.isinf(self.budget.seconds) else self.budget.seconds,
            bar_format="{desc} {bar} {n:.0f} s",
            delay=1,
            leave=False,
            disable=None if progress else True,
        )

        def watch(room: float) -> bool:
            _, lower, upper = self.history[-1]
            bar.desc = f"{lower:.6g} to {upper:.6g}"
            bar.update(self.budget.elapsed - bar.n)
            *earlier, search = self.searches
            return search.fits(room - sum(s.lower.nbytes + s.upper.nbytes for s in earlier))

        self.budget.watch = watch
        try:
            with contextlib.closing(bar), interruptible(), one_thread():
                self._close_the_gap()
        except BudgetError as stop:
            return stop.reason
        except KeyboardInterrupt:
            return "interrupt"
        finally:
            self.budget.lift()
        return "precision"

    def _close_the_gap(self) -> None:
        while True:
            search = self.searches[-1]
            for _ in search.rounds(max(self.precision, ROUNDINGS_IN_GAP * search.rounding)):
                self.record()
            if search.gap <= self.precision or search.blocks.dtype is np.float64:
                return
            self.searches.append(self._search(np.float64))
