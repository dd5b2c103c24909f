"""pymdp's rollout with efevi's hook, beside pymdp's own long-horizon agent. Both are jitted."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from pymdp.envs import rollout

import efevi
from comparisons import models
from comparisons.benchmarks.timing import Setup, Timing, compare
from efevi.interop import policy_search, to_pymdp

STEPS = 9
"""pymdp's rollout makes one decision more than this."""


def _episodes(env: Any, agent: Any, hook: Any) -> Callable[[], Any]:
    act = jax.jit(lambda agent, key: rollout(agent, env, STEPS, key, policy_search=hook)[1])
    return partial(act, agent, jax.random.PRNGKey(0))


def _case(
    name: str,
    task: models.Task,
    horizon: int,
    planner: efevi.Planner | None = None,
    batch: int = 1,
    enumerable: bool = True,
) -> Timing:
    env, model = task

    def ours() -> Callable[[], Any]:
        return _episodes(env, to_pymdp(model, batch_size=batch), policy_search(horizon, planner))

    def own_agent() -> Callable[[], Any]:
        return _episodes(env, to_pymdp(model, policy_len=horizon, batch_size=batch), None)

    theirs: Setup | None = own_agent if enumerable else None
    case = f"{name}, horizon {horizon}, {batch} × {STEPS + 1} steps"
    return compare(case, ours, theirs, type(planner or efevi.OpenLoop()).__name__)


def measure() -> list[Timing]:
    """Whole rollouts, with pymdp's own inference and environment on both sides."""
    maze, cues, grid, vmp = (
        models.tmaze(),
        models.cue_chaining(),
        models.grid_world(0.8),
        efevi.VMP(),
    )
    return [
        _case("T-maze", maze, 4),
        _case("T-maze", maze, 4, batch=32),
        _case("T-maze", maze, 6),
        _case("grid world with slip", grid, 6),
        _case("cue chaining", cues, 4),
        _case("cue chaining", cues, 50, enumerable=False),
        _case("cue chaining", cues, 50, vmp, enumerable=False),
    ]
