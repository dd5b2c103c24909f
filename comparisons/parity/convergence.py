"""How often the state form converges with default settings."""

from collections.abc import Iterator

import numpy as np
from numpy.random import Generator

import efevi
from comparisons.long.flat import Case
from comparisons.long.grids import blurred, grid, one_hot
from comparisons.models import random_model
from comparisons.parity.report import Row, methods_of, show

GAMMAS, HIGHEST_REQUIRED = (1.0, 4.0, 16.0, 64.0), 4.0
CASES, SEED = 12, 2027


def pits(rng: Generator) -> Case:
    """A 6 × 6 grid with four pits, on which a fifth of the moves veer."""
    B = grid(6, 6, 0.2, traps=rng.choice(np.arange(1, 35), 4, replace=False))
    return Case(efevi.Model([np.eye(36)], [B], D=[one_hot(36, 0)], goal=one_hot(36, 35)), 16)


def walls(rng: Generator) -> Case:
    """A larger grid with walls and a noisy sensor, on which moves may stall."""
    B = grid(
        7,
        8,
        rng.uniform(0.05, 0.4),
        walls=rng.choice([*range(9, 15), *range(33, 39)], 7),
        veers=False,
    )
    return Case(efevi.Model([blurred(56, 0.2)], [B], D=[one_hot(56, 0)], goal=one_hot(56, 55)), 30)


def dense(rng: Generator) -> Case:
    """Random tables, and a random goal."""
    model = random_model(int(rng.integers(2**31)), (12,), concentration=0.1)
    return Case(model.replace(C=None, goal=one_hot(12, rng.integers(12))), 20)


def run() -> bool:
    """Every plan must converge up to a γ of 4. Above it, the table only counts them."""
    title = f"The state form with default settings, on {CASES} simulated models per family."
    return show(title, _rows(), f"A row must converge in full up to gamma {HIGHEST_REQUIRED:g}.")


def _rows() -> Iterator[Row]:
    for family in (pits, walls, dense):
        cases = [family(np.random.default_rng([SEED, number])) for number in range(CASES)]
        for gamma in GAMMAS:
            plans = [efevi.plan(c.model, horizon=c.horizon, gamma=gamma) for c in cases]
            converged = sum(plan.converged for plan in plans)
            yield {
                "family": family.__name__,
                "gamma": gamma,
                "method": methods_of(plan.method for plan in plans),
                "converged": converged,
                "median iterations": np.median([plan.iterations for plan in plans]),
                "ok": converged == CASES or gamma > HIGHEST_REQUIRED,
            }
