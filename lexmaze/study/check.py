"""The deterministic check: one trial with a perfect hint (the paper's Table 2)."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import entr

import efevi
from lexmaze.maze import COMMANDS, READINGS, lexical_environment, lexical_model
from lexmaze.study.settings import Settings

MOST_STEPS = 10


def deterministic_check(settings: Settings, intended: str = "R1") -> pd.DataFrame:
    """One row per step until the first response, or for `MOST_STEPS` steps if there is none.

    Information is in nats. Both summaries of EFE come from messages, not from a list of policies.
    """
    model = lexical_model(
        1.0,
        correct=settings.check_correct,
        incorrect=settings.check_incorrect,
        cost=0.0,
        prior=settings.prior,
    )
    agent = efevi.Agent(
        model,
        horizon=settings.check_horizon,
        gamma=settings.check_gamma,
        planner=efevi.VMP(),
        choose="marginal",
        ties="index",  # The paper's path takes pymdp's lowest index among equal actions.
    )
    world = lexical_environment(1.0, prior=1.0 - READINGS.index(intended))
    rows = []
    for moment in next(efevi.run_episodes(agent, world, steps=MOST_STEPS)).moments[:-1]:
        rows.append(_describe(moment))
        if rows[-1]["stage"] in READINGS:
            break
    return pd.DataFrame(rows).rename_axis("step").reset_index()


def _describe(moment: Any) -> dict[str, Any]:
    belief, reading = moment.belief, np.asarray(moment.belief["reading"], float)
    return {
        "stage": COMMANDS[moment.percept.observation[0]],
        "action": COMMANDS[moment.action],
        "q_R1": reading[0],
        "q_R2": reading[1],
        "entropy": entr(reading).sum(),
        "vfe": float(belief.free_energy),
        "complexity": float(belief.complexity),
        "inaccuracy": float(belief.inaccuracy),
        "mean_efe": float(moment.plan.mean_efe),
        "best_efe": float(moment.plan.efe),
    }
