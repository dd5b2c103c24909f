"""Seeded random models, one family per feature, at horizons whose tree is scored whole."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import jax
import numpy as np

import efevi
from comparisons.models import random_model, slippery_grid
from comparisons.parity.report import GAMMAS, LEGEND, PRECISIONS, Row, exact_row, show
from efevi.interop import Comparison, compare, to_pymdp

SEEDS = range(10)
SHARP_GAMMA, SHARP_TOLERANCE = 16.0, 4e-5
_two_factors = partial(random_model, states=(4, 3), outcomes=(4, 3))


def _with_action_prior(seed: int) -> efevi.Model:
    return random_model(seed).replace(action_prior=np.random.default_rng(seed).dirichlet([2] * 4))


def _with_certain_moves(seed: int) -> efevi.Model:
    """The start is unknown, but many sequences predict the same belief."""
    model = random_model(seed, states=(4,))
    return model.replace(B=[np.moveaxis(np.eye(4)[np.asarray(model.B[0]).argmax(0)], -1, 0)])


FAMILIES: dict[str, tuple[Callable[[int], efevi.Model], int]] = {
    "one factor": (random_model, 8),
    "slippery grid": (slippery_grid, 7),
    "certain moves, unknown start": (_with_certain_moves, 7),
    "two controls": (partial(_two_factors, actions=(3, 2)), 4),
    "shared control": (
        partial(_two_factors, actions=(2, 2), B_action_dependencies=[[0, 1], [1]]),
        5,
    ),
    "coupled transitions": (partial(_two_factors, actions=(3, 1), B_dependencies=[[0, 1]] * 2), 5),
    "preferences per step": (partial(random_model, preference_rows=5), 5),
    "action prior": (_with_action_prior, 5),
    "novelty": (partial(_two_factors, actions=(2, 2), counts=5.0), 4),
}
"""How to make a model from a seed, and the horizon."""


def run() -> bool:
    """Every family must be exact and within the tolerance, in both precisions."""
    title = (
        f"Random models, {len(SEEDS)} per family, at gamma in {GAMMAS}. Tolerance: 1e-9 in "
        f"float64, and\n1e-5 in float32. Gamma multiplies each side's rounding, so float32 gets "
        f"{SHARP_TOLERANCE:g} at gamma {SHARP_GAMMA:g}."
    )
    return show(title, _rows(), LEGEND)


def _rows() -> Iterator[Row]:
    for precision, (name, (make, horizon)) in itertools.product(PRECISIONS, FAMILIES.items()):
        with jax.enable_x64(precision == "float64"):
            found = [c for seed in SEEDS for c in _comparisons(make(seed), horizon, precision)]
        yield {"precision": precision, "family": name, "horizon": horizon, **exact_row(found)}


def _comparisons(model: efevi.Model, horizon: int, precision: str) -> Iterator[Comparison]:
    agent = to_pymdp(model, policy_len=horizon, use_param_info_gain=model.pA is not None)
    for gamma in GAMMAS:
        is_sharp = precision == "float32" and gamma >= SHARP_GAMMA
        yield compare(agent, gamma=gamma, tolerance=SHARP_TOLERANCE if is_sharp else None)
