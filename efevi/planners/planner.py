"""The contract between `plan` and a planner."""

from typing import ClassVar

from efevi.model.model import Model
from efevi.planners.problem import Problem
from efevi.planners.solution import Report, Solution
from efevi.wiring import Form

LONGEST_UNSHARED, MOST_PADDING = 8, 256


class Planner:
    """Frozen settings that can solve a problem. See `VMP`, `OpenLoop` and `ClosedLoop`."""

    is_contingent: ClassVar[bool] = False
    """Whether its plans react to outcomes, rather than being sequences of actions."""
    wanted_hints: ClassVar[tuple[str, ...]] = ()
    """The optional fields of `Hints` that it reads, and `blocks` if it plans on those."""
    horizons_per_doubling: ClassVar[int] = 2
    """How many different horizons are compiled between one power of 2 and the next."""

    def form_for(self, model: Model) -> Form:
        """Which nodes the model's graph gets."""
        return "contingent" if self.is_contingent else "outcome"

    def layout(self, model: Model) -> Model:
        """The same model, with its tables dense or sparse as suits the planner."""
        return model

    def shared_horizon(self, model: Model, horizon: int) -> int | None:
        """The horizon, no shorter than this one, whose code it runs. None if it has its own."""
        if horizon <= LONGEST_UNSHARED:
            return None
        step = min(2 ** (horizon.bit_length() - 1) // self.horizons_per_doubling, MOST_PADDING)
        return horizon + -horizon % step

    def has_fixed_work(self, model: Model, horizon: int) -> bool:
        """Whether every plan takes the same work. If not, a batch would wait for its slowest."""
        return self.shared_horizon(model, horizon) is None

    def gains_from_batch(self, model: Model, horizon: int) -> bool:
        """Whether a CPU makes many plans sooner as one batch than in turn."""
        return self.has_fixed_work(model, horizon)

    def solve(self, problem: Problem) -> tuple[Solution, Report]:
        """Pass the messages. This is traced, and must refuse first what would not fit in memory."""
        raise NotImplementedError


def uses_blocks(planner: Planner | None) -> bool:
    return planner is not None and "blocks" in planner.wanted_hints


def check_planner(planner: object) -> None:
    if not isinstance(planner, Planner | None):
        raise TypeError(
            f"planner must be efevi.VMP(), efevi.OpenLoop() or efevi.ClosedLoop(), not {planner!r}."
        )
