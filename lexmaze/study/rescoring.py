"""Score the first decision again with frozen counts (the paper's Table 4 and its ablations)."""

from functools import partial

import jax
import numpy as np
from jax import Array
from scipy.special import entr

import efevi
from lexmaze.batches import in_batches
from lexmaze.gaps import gaps_of
from lexmaze.maze import ANSWER, HINT
from lexmaze.study.learning import with_counts
from lexmaze.study.settings import Settings

ABLATIONS = {"p_hint_without_hint_gain": (1.0, 1.0, 0.0), "p_hint_without_gain": (0.0, 0.0, 0.0)}
"""The weight that each ablation leaves to information from the stage, the feedback and the hint."""


def rescore(settings: Settings, variant: str, counts: np.ndarray) -> dict[str, np.ndarray]:
    """One value per stream for each measure, from counts of shape (streams, 3, 2).

    Returns
    -------
    dict of arrays
        `efe_gap` is G(best answer-first policy) − G(best hint-first policy), so a positive gap
        favours the hint, which `favours_hint` marks. `utility`, `feedback_gain` and `hint_gain`
        are its shares. `p_hint` is the posterior mass on hint-first policies, and `hint_share` is
        P(hint | hint or answer), each also under the ablations. `hint_information` is the mutual
        information between one hint and the reading.
    """
    decide = partial(_first_decisions, settings.horizon, settings.model(variant), settings.gamma)

    def score(weights: tuple[float, ...]) -> dict[str, np.ndarray]:
        return in_batches(partial(decide, weights), counts.astype(float))

    measures = score((1.0, 1.0, 1.0))
    for name, weights in ABLATIONS.items():
        ablated = score(weights)
        measures[name] = ablated["p_hint"]
        measures[name.replace("p_hint", "hint_share")] = ablated["hint_share"]
    measures["favours_hint"] = measures["efe_gap"] > 0
    measures["hint_information"] = _hint_information(counts, settings.prior)
    return measures


def _hint_information(counts: np.ndarray, prior: float) -> np.ndarray:
    readings = np.array([prior, 1 - prior])
    likelihood = counts / counts.sum(1, keepdims=True, dtype=float)
    return entr(likelihood @ readings).sum(1) - entr(likelihood).sum(1) @ readings


@partial(jax.jit, static_argnums=0)
@partial(jax.vmap, in_axes=(None, None, None, None, 0))
def _first_decisions(
    horizon: int, model: efevi.Model, gamma: float, weights: tuple[float, ...], counts: Array
) -> dict[str, Array]:
    plan = efevi.plan(
        with_counts(model, counts),
        horizon=horizon,
        gamma=gamma,
        epistemic=list(weights),
        planner=efevi.VMP(),
    )
    gaps, probs = gaps_of(plan), plan.action_probs
    return {
        "efe_gap": gaps.efe,
        "utility": gaps.utility,
        "feedback_gain": gaps.feedback_information,
        "hint_gain": gaps.hint_information,
        "p_hint": probs[HINT],
        "hint_share": probs[HINT] / (probs[HINT] + probs[ANSWER]),
    }
