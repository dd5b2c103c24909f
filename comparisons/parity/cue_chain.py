"""A task out of reach of enumeration: pymdp's cue chaining on a 10 × 10 grid."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from pymdp.envs import rollout

import efevi
from comparisons.models import Task, cue_chaining
from comparisons.parity.report import Row, show
from efevi.interop import policy_search, to_pymdp

STEPS = 40
OWN_HORIZONS = range(1, 6)
HOOK_HORIZONS = (10, 20, 50)
CHEESE, SHOCK = 1, 2
TIE = 1e-3
"""How far apart the probabilities of tied policies may be, as a share of the largest."""
LEGEND = (
    "cheese, shocked, moved: worlds where it found the cheese, got a shock, left the start.\n"
    "tied: worlds in which all policies scored the same at every step.\n"
    "steps: the mean number to the first cheese, where it was found."
)


def large_cue_chain() -> Task:
    """Every cue and both rewards are at least 10 moves from the start."""
    return cue_chaining(
        grid_shape=(10, 10),
        start_location=(0, 0),
        cue1_location=(9, 2),
        cue2_locations=((1, 9), (4, 8), (7, 9), (9, 6)),
        reward_locations=((5, 5), (9, 9)),
    )


def run() -> bool:
    """In every world the hook must find the cheese, and pymdp must have no reason to set out."""
    title = (
        f"Cue chaining on a 10 x 10 grid, in pymdp's rollout: {STEPS} steps in each of its 8 "
        "worlds\n(4 places for the second cue, 2 for the cheese), with pymdp's default settings."
    )
    return show(title, _rows(), LEGEND)


def _rows() -> Iterator[Row]:
    env, model = large_cue_chain()
    for horizon in OWN_HORIZONS:
        found = score(env, to_pymdp(model, policy_len=horizon))
        yield {"planner": "pymdp", "horizon": horizon, **found, "ok": never_sets_out(found)}
    for horizon in HOOK_HORIZONS:
        found = score(env, to_pymdp(model), policy_search(horizon, efevi.VMP()))
        is_solved = found["cheese"] == found["worlds"] and not found["shocked"]
        yield {"planner": "hook", "horizon": horizon, **found, "ok": is_solved}


def never_sets_out(found: Row) -> bool:
    """Whether in every world all policies tied, and the agent stayed put and met no reward."""
    return found["tied"] == found["worlds"] and not (
        found["moved"] or found["cheese"] or found["shocked"]
    )


def score(env: Any, agent: Any, hook: Any = None) -> Row:
    """One episode in each world. They run one by one, since a batch is too large for pymdp."""

    @jax.jit
    def episode(agent: Any, world: list[jax.Array]) -> tuple[jax.Array, ...]:
        tables = {"A": env.A, "B": env.B, "D": [env.D[0], *world]}
        tables = jax.tree.map(lambda table: table[None], tables)
        key = jax.random.PRNGKey(0)
        info = rollout(agent, env, STEPS, key, policy_search=hook, env_params=tables)[1]
        places, posteriors = info["observation"][0][0, :, 0], info["qpi"][0]
        is_tied = (posteriors.min(1) >= (1 - TIE) * posteriors.max(1)).all()
        return info["observation"][3][0, :, 0], (places != places[0]).any(), is_tied

    worlds = itertools.product(*(jnp.eye(len(prior)) for prior in env.D[1:]))
    episodes = [episode(agent, list(world)) for world in worlds]
    seen, moved, tied = (np.stack(part) for part in zip(*episodes, strict=True))
    steps = (seen == CHEESE).argmax(1)[(seen == CHEESE).any(1)]
    return {
        "worlds": len(seen),
        "cheese": len(steps),
        "shocked": int((seen == SHOCK).any(1).sum()),
        "moved": int(moved.sum()),
        "tied": int(tied.sum()),
        "steps": f"{steps.mean():.1f}" if len(steps) else "-",
    }
