"""What do agents that minimise expected free energy earn, beside the solved policy?"""

import time
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

import efevi

FILES = {"tiger": "tiger.pomdp", "hallway": "Hallway.pomdp", "rocksample": "RockSample_7_8.pomdpx"}
HORIZON, STEPS, SOLVING_SECONDS = 12, 60, 20
AGENTS: dict[str, dict[str, Any] | None] = {
    "open-loop": {"planner": efevi.OpenLoop(16)},
    "closed-loop": {"planner": efevi.ClosedLoop(32, rounds=2)},
    "closed-loop-without-information": {"planner": efevi.ClosedLoop(32, rounds=2), "epistemic": 0},
    "policy": None,
}


def _returns(file: Path, settings: dict[str, Any] | None, episodes: int) -> np.ndarray:
    model, discount = efevi.read_pomdp(file)
    agent = (
        efevi.solve(model, discount=discount, seconds=SOLVING_SECONDS)
        if settings is None
        else efevi.Agent(model, HORIZON, discount=discount, **settings)
    )

    def discounted(model: efevi.Model, trajectory: efevi.Trajectory) -> Any:
        return jnp.sum(trajectory.reward[1:] * discount ** jnp.arange(STEPS))

    # RockSample pays nothing once the rover has left, so no planning is spent on those steps.
    has_left = (lambda robot: robot == "st") if file.name == FILES["rocksample"] else None
    world = efevi.Simulator(model, terminal=has_left)
    return efevi.rollout(agent, world, steps=STEPS, agents=episodes, record=discounted).trials


def run(folder: Path, episodes: int, only: list[str]) -> bool:
    """Print each mean return with its 95% interval. `only` names tasks, agents or both."""
    if unknown := set(only) - FILES.keys() - AGENTS.keys():
        raise ValueError(f"Choose from {', '.join([*FILES, *AGENTS])}, not {unknown.pop()!r}.")
    for task in [name for name in FILES if name in only] or FILES:
        for agent in [name for name in AGENTS if name in only] or AGENTS:
            started = time.perf_counter()
            returns = _returns(folder / FILES[task], AGENTS[agent], episodes)
            margin = 1.96 * returns.std(ddof=1) / np.sqrt(episodes)
            print(
                f"{task}, {agent}: {returns.mean():.3f} ± {margin:.3f} "
                f"({episodes} episodes in {time.perf_counter() - started:.0f} s)",
                flush=True,
            )
    return True
