"""Active inference planning by message passing, at a cost linear in the horizon."""

import importlib
from typing import TYPE_CHECKING, Any

from efevi import tasks
from efevi.agents.agent import Agent, AgentState
from efevi.agents.batch import Rollout, rollout
from efevi.agents.environment import Environment, Percept, Simulator
from efevi.agents.episodes import Episode, Moment, run_episodes
from efevi.agents.gym import GymEnvironment
from efevi.agents.scores import Scores, score_episodes
from efevi.agents.trial import Trajectory
from efevi.compilation import enable_compile_cache
from efevi.errors import NoPlanError, Status
from efevi.formats.pomdp import read_pomdp, write_pomdp
from efevi.formats.storage import load, save
from efevi.graph.nodes import Node, Potential, Step
from efevi.inference.filtering import update
from efevi.inference.learning import Learning, learn
from efevi.inference.smoothing import Smoothed, smooth
from efevi.model.belief import Belief
from efevi.model.functions import from_functions
from efevi.model.model import Model
from efevi.model.rules import from_rules
from efevi.planners.closed_loop.contingent import ContingentPlan
from efevi.planners.closed_loop.planner import ClosedLoop
from efevi.planners.open_loop.planner import OpenLoop
from efevi.planners.plan import plan
from efevi.planners.planner import Planner
from efevi.planners.point_based.policy import Policy
from efevi.planners.point_based.solve import solve
from efevi.planners.questions import Alternatives
from efevi.planners.result import Plan
from efevi.planners.vmp.planner import VMP
from efevi.presets import run_task
from efevi.probability.tables import Sparse

if TYPE_CHECKING:
    from efevi import interop, plots  # noqa: F401

__version__ = "0.2.0"
__all__ = [
    "VMP",
    "Agent",
    "AgentState",
    "Alternatives",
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
    "Policy",
    "Potential",
    "Rollout",
    "Scores",
    "Simulator",
    "Smoothed",
    "Sparse",
    "Status",
    "Step",
    "Trajectory",
    "enable_compile_cache",
    "from_functions",
    "from_rules",
    "learn",
    "load",
    "plan",
    "read_pomdp",
    "rollout",
    "run_episodes",
    "run_task",
    "save",
    "score_episodes",
    "smooth",
    "solve",
    "tasks",
    "update",
    "write_pomdp",
]


def __getattr__(name: str) -> Any:
    """Load the modules that need pymdp, pandas or Matplotlib only when they are used."""
    if name in ("fitting", "interop", "plots"):
        return importlib.import_module(f"efevi.{name}")
    if name in ("fit", "recover", "replay"):
        return getattr(importlib.import_module("efevi.fitting"), name)
    raise AttributeError(f"module 'efevi' has no attribute {name!r}")
