"""The planner of an agent that names none."""

from efevi.model.belief import read_belief
from efevi.model.model import Model
from efevi.planners import default
from efevi.planners.blocks.finding import blocks_from
from efevi.planners.closed_loop.planner import ClosedLoop
from efevi.planners.hints import Hints, is_path_certain, support_bound
from efevi.planners.planner import Planner
from efevi.pytree import is_traced

REACTING = ClosedLoop(width=32, rounds=2, goal_first=True)
"""An agent plans again at every step, so it can do with fewer beliefs than a plan that is kept."""


def planner_for(model: Model, horizon: int) -> Planner | None:
    """`VMP` if the controlled factors move with certainty from a known start.

    Otherwise chance matters, so the agent must plan on what it will see: `ClosedLoop`, or
    `OpenLoop` if that would not fit in memory. None if tracing or a batch hides which it is.
    """
    if model.D[0].ndim > 1 or is_traced([model.D[f] for f in model.structure.chain]):
        return None
    prior = read_belief(model, None)
    is_certain = is_path_certain(model, prior)
    if is_certain is None:
        return None
    if is_certain:
        return default.default_planner(model, Hints(is_path_certain=True))
    fits = REACTING.fits(model, blocks_from(model, prior), support_bound(model, prior), horizon)
    return REACTING if fits else default.OTHERWISE
