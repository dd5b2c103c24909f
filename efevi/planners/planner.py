"""The contract between `plan` and a planner."""

import dataclasses

from efevi.model.belief import AnyBelief
from efevi.model.model import Model
from efevi.planners import facts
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

    def has_bans(self, model: Model) -> bool:
        """False if the host can see that no term is ever −inf."""
        return facts.has_bans(model)

    def solve(self, problem: Problem, form: Form, support: int) -> Solution:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Briefed(Planner):
    """A planner that has been told facts which tracing is about to hide."""

    planner: Planner
    known_support: int
    known_bans: bool

    def form_for(self, model: Model) -> Form:
        return self.planner.form_for(model)

    def layout(self, model: Model) -> Model:
        return self.planner.layout(model)

    def support(self, model: Model, belief: AnyBelief) -> int:
        return self.known_support

    def has_bans(self, model: Model) -> bool:
        return self.known_bans

    def solve(self, problem: Problem, form: Form, support: int) -> Solution:
        return self.planner.solve(problem, form, support)
