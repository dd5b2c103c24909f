"""Past the paper: the first decision over validity, cost and horizon."""

import itertools
from functools import partial

import jax
import numpy as np
import pandas as pd
from jax import Array

import efevi
from lexmaze.batches import in_batches
from lexmaze.maze import HINT
from lexmaze.study.learning import with_counts
from lexmaze.study.settings import Settings

LONGEST = 100
HORIZONS = range(2, LONGEST + 1)
VALIDITIES = np.linspace(0.5, 1, 101).round(3)
COSTS = np.linspace(0, 0.5, 21).round(3)
FOLLOWED_VALIDITIES = (0.6, 0.7, 0.8, 0.9, 0.95, 1.0)


def hint_maps(settings: Settings) -> tuple[pd.DataFrame, pd.DataFrame]:
    """p(hint first) over validity and cost, and over validity and horizon.

    The first map is made at the study's horizon and at horizon 100, the second at the study's
    cost. Validity is what the agent expects, and enters its counts as `initial_validity` does.
    """
    by_cost = list(itertools.product(sorted({settings.horizon, LONGEST}), VALIDITIES, COSTS))
    by_horizon = list(itertools.product(HORIZONS, FOLLOWED_VALIDITIES, [settings.cost]))
    cells = pd.DataFrame(by_cost + by_horizon, columns=["horizon", "validity", "cost"])
    model = settings.model(settings.variants[0])
    cells["p_hint"] = in_batches(
        partial(_p_hint, max(settings.horizon, LONGEST), model, settings.gamma),
        cells["horizon"].to_numpy(),
        np.stack([settings.counts(validity) for validity in cells["validity"]]),
        cells["cost"].to_numpy(),
    )
    return cells[: len(by_cost)], cells[len(by_cost) :].reset_index(drop=True)


@partial(jax.jit, static_argnums=0)
@partial(jax.vmap, in_axes=(None, None, None, 0, 0, 0))
def _p_hint(
    longest: int, model: efevi.Model, gamma: float, horizon: Array, counts: Array, cost: Array
) -> Array:
    """Every horizon is one compiled plan that ends early."""
    model = with_counts(model, counts).replace(C={"stage": {"hint": -cost}})
    plan = efevi.plan(model, horizon=longest, steps_left=horizon, gamma=gamma, planner=efevi.VMP())
    return plan.action_probs[HINT]
