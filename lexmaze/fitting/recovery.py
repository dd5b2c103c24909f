"""Simulate a planned experiment and fit it again, to learn what it could show."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from efevi.fitting import Recovery, Study, progress_bar
from lexmaze.fitting.designs import read_design
from lexmaze.fitting.estimation import fit
from lexmaze.fitting.parameters import MODELS, check_models, free_in
from lexmaze.fitting.simulation import SEED, simulate
from lexmaze.limits import Range, check_product

MAX_STUDIES = 10_000
MAX_PEOPLE = 1_000_000
"""The limit on participants × studies, since every estimate is kept."""


def recover(
    participants: int = 40,
    trials: int = 120,
    *,
    studies: int = 10,
    seed: int = 0,
    models: Sequence[str] = MODELS,
    design: str | Path | pd.DataFrame | None = None,
    variant: str = "one-hint",
    free: Sequence[str] | None = None,
    fixed: Mapping[str, float] | None = None,
    centres: Mapping[str, float] | None = None,
    progress: bool = False,
) -> Recovery:
    """Simulate `studies` experiments from each model, and fit all of `models` to each.

    The other arguments are those of `simulate` and `fit`.
    """
    participants = Range(int, 3).read("participants", participants)
    studies, seed = Range(int, 1, MAX_STUDIES).read("studies", studies), SEED.read("seed", seed)
    check_product(MAX_PEOPLE, participants=participants, studies=studies)
    models, design = check_models(models), read_design(design)
    if not any(free_in(model, free, fixed or {}) for model in models):
        raise ValueError("Nothing to recover: these models have none of the free parameters.")
    shared: dict[str, Any] = {"variant": variant, "free": free, "fixed": fixed}

    def run(model: str, study: int) -> Study:
        own = int(np.random.default_rng([seed, MODELS.index(model), study]).integers(2**31))
        data = simulate(
            participants, trials, seed=own, model=model, design=design, centres=centres, **shared
        )
        return Study(model, study, own, data, fit(data, models=models, **shared).general)

    runs = list(itertools.product(models, range(1, studies + 1)))
    return Recovery.of(itertools.starmap(run, progress_bar("Recovering", progress, runs)))
