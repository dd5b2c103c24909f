"""Active inference planning by message passing, at a cost linear in the horizon."""

import importlib
from typing import TYPE_CHECKING, Any

from efevi import tasks
from efevi.agent import Agent, AgentState
from efevi.compile_cache import enable_compile_cache
from efevi.environment import Environment, Percept, Simulator
from efevi.errors import NoPlanError, Status
from efevi.filtering import update
from efevi.graph.nodes import Node, Potential, Step
from efevi.gym import GymEnvironment
from efevi.learning import Learning, learn
from efevi.model.belief import Belief
from efevi.model.functions import from_functions
from efevi.model.model import Model
from efevi.model.rules import from_rules
from efevi.planners.closed_loop.contingent import ContingentPlan
from efevi.planners.closed_loop.planner import ClosedLoop
from efevi.planners.entry import plan
from efevi.planners.open_loop.planner import OpenLoop
from efevi.planners.planner import Planner
from efevi.planners.result import Plan
from efevi.planners.vmp import VMP
from efevi.probability.tables import Sparse
from efevi.rollouts.batch import Rollout, rollout
from efevi.rollouts.episodes import Episode, Moment, run_episodes
from efevi.rollouts.presets import run_task
from efevi.rollouts.scores import Scores, score_episodes
from efevi.rollouts.trial import Trajectory

if TYPE_CHECKING:
    from efevi import interop, plots  # noqa: F401

__version__ = "0.1.0"
__all__ = [
    "VMP",
    "Agent",
    "AgentState",
    "Belief",
    "ClosedLoop",
    "ContingentPlan",
    "Environment",
    "Episode",
    "GymEnvironment",
    "Learning",
    "Model",
    "Moment",
    "NoPlanError",
    "Node",
    "OpenLoop",
    "Percept",
    "Plan",
    "Planner",
    "Potential",
    "Rollout",
    "Scores",
    "Simulator",
    "Sparse",
    "Status",
    "Step",
    "Trajectory",
    "enable_compile_cache",
    "from_functions",
    "from_rules",
    "learn",
    "plan",
    "rollout",
    "run_episodes",
    "run_task",
    "score_episodes",
    "tasks",
    "update",
]


def __getattr__(name: str) -> Any:
    """Load the modules that need pymdp or Matplotlib only when they are used."""
    if name in ("interop", "plots"):
        return importlib.import_module(f"efevi.{name}")
    raise AttributeError(f"module 'efevi' has no attribute {name!r}")
