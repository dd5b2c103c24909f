"""The contract between `plan` and a planner."""

from efevi.model.belief import AnyBelief
from efevi.model.model import Model
from efevi.planners.problem import Problem, Solution
from efevi.wiring import Form


class Planner:
    """Frozen settings that can solve a problem. See `VMP`, `OpenLoop` and `ClosedLoop`."""

    def form_for(self, model: Model) -> Form:
        """Which nodes the model's graph gets."""
        return "outcome"

    def prepare(self, model: Model, belief: AnyBelief) -> tuple[Model, int]:
        """Work on the host: the model in the layout that suits, and a bound for `solve`.

        The bound is on how many states a belief that matters can hold possible, or 0 for none.
        """
        return model, 0

    def solve(self, problem: Problem, form: Form, support: int) -> Solution:
        raise NotImplementedError
