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

    def layout(self, model: Model) -> Model:
        """The same model, with its tables dense or sparse as suits the planner."""
        return model

    def support(self, model: Model, belief: AnyBelief) -> int:
        """A bound, found on the host, on the states that a node can hold possible. 0 for none."""
        return 0

    def solve(self, problem: Problem, form: Form, support: int) -> Solution:
        raise NotImplementedError
