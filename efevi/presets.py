"""The agents that `efevi run` plays each task with."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from efevi.agents.agent import Agent
from efevi.agents.episodes import Episode, run_episodes
from efevi.errors import check_option
from efevi.planners.closed_loop.planner import ClosedLoop
from efevi.planners.lattice import DEFAULT_WIDTH
from efevi.planners.open_loop.planner import OpenLoop
from efevi.planners.vmp.planner import VMP
from efevi.tasks.task import Task

PLANNERS = ("vmp", "kl", "open-loop", "closed-loop", "default")


class Preset(NamedTuple):
    planner: str
    gamma: float = 1.0
    discount: float = 1.0
    vmp_chooses: Any = "best"
    width: int = DEFAULT_WIDTH
    rounds: int = ClosedLoop.rounds
    follows_contingent_plan: bool = False
    horizon: int | None = None
    """If there is one, an episode has the task's steps whatever the horizon."""


PRESETS = {
    "tmaze": Preset("vmp"),
    "stochastic-maze": Preset("vmp", vmp_chooses="marginal"),
    "doorkey": Preset("closed-loop", gamma=100.0, discount=0.95, width=16, rounds=1),
    "wumpus": Preset("closed-loop", gamma=100.0, width=512, follows_contingent_plan=True),
    "reactivity-maze": Preset("default", horizon=5),
    "search": Preset("default", horizon=15),
    "rocksample": Preset("closed-loop", gamma=100.0, discount=0.95, follows_contingent_plan=True),
}


def run_task(
    task: Task,
    planner: str | None = None,
    *,
    episodes: int = 1,
    seed: int = 0,
    horizon: int | None = None,
    width: int | None = None,
    **settings: Any,
) -> Iterator[Episode]:
    """Play a task as `efevi run` does.

    Parameters
    ----------
    planner : "vmp", "kl", "open-loop", "closed-loop" or "default", optional
        By default, the one that suits the task. ``kl`` is `VMP` without its epistemic terms.
        `ClosedLoop` runs without them too, since it values information by what it can do with it.
        ``default`` is an `Agent` that names no planner.
    horizon : int, optional
        How far a plan looks ahead. It is also the most steps in an episode, except in the
        Reactivity Maze and the search, which have steps of their own.
    width : int, optional
        For the lattice planners.
    **settings
        Fields of `Agent`, such as `gamma` and `epistemic`.
    """
    preset = PRESETS.get(task.name, Preset("closed-loop"))
    name = planner or preset.planner
    if name == "default" and width is not None:
        raise ValueError("A width needs a planner that has one: open-loop or closed-loop.")
    width = preset.width if width is None else width
    check_option("planner", name, PLANNERS)
    planners = {
        "open-loop": OpenLoop(width),
        "closed-loop": ClosedLoop(width, rounds=preset.rounds),
        "default": None,
    }
    defaults: dict[str, Any] = {
        "planner": planners.get(name, VMP()),
        "gamma": preset.gamma,
        "discount": preset.discount,
        "epistemic": 0.0 if name in ("kl", "closed-loop") else 1.0,
        "choose": "best" if name in planners else preset.vmp_chooses,
        **({"steps": task.steps} if preset.horizon else {"countdown": True}),
    }
    horizon = (preset.horizon or task.steps) if horizon is None else horizon
    agent = Agent(task.model, horizon, **(defaults | settings))
    replan = not (name == "closed-loop" and preset.follows_contingent_plan)
    return run_episodes(agent, task.environment, episodes=episodes, seed=seed, replan=replan)
