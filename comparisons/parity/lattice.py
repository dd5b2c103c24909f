"""OpenLoop's lattice, both exact and merging, against pymdp itself.

Any tree that pymdp can list quickly, the default width would score whole. So the exact cases take
a narrow planner, and the merging ones the largest tree that pymdp can hold.
"""

import itertools
from collections.abc import Callable, Iterator

import jax
import numpy as np

import efevi
from comparisons.long.grids import blurred, line
from comparisons.models import random_model
from comparisons.parity import merged
from comparisons.parity.report import GAMMAS, LEGEND, PRECISIONS, Row, exact_row, methods_of, show
from efevi.interop import compare, to_pymdp

SEEDS = range(5)
NARROW = efevi.OpenLoop(width=32)
FLOAT32_TOLERANCE = 1e-4
"""G is a sum over up to 13 steps, and γ multiplies its rounding on both sides."""


def _slipping_ring(seed: int) -> efevi.Model:
    """Moves commute, so that a belief depends only on how many went each way."""
    rng = np.random.default_rng(seed)
    B = line(48, rng.uniform(0.1, 0.3), wraps=True)
    return efevi.Model([blurred(48, 0.1)], [B], [rng.normal(size=48)], [np.eye(48)[0]])


def _hidden_context(seed: int) -> efevi.Model:
    """Certain moves beside a drifting context, with preferences per step and an action prior."""
    model = random_model(seed, (24, 3), (8, 5), (4, 1), preference_rows=7)
    moves = np.moveaxis(np.eye(24)[np.asarray(model.B[0]).argmax(0)], -1, 0)
    prior = np.random.default_rng(seed).dirichlet([4] * 4)
    return model.replace(B={0: moves}, D={0: np.eye(24)[0]}, action_prior=prior)


FAMILIES: dict[str, tuple[Callable[[int], efevi.Model], int]] = {
    "slipping ring": (_slipping_ring, 13),
    "hidden context": (_hidden_context, 7),
}
"""How to make a model from a seed, and the horizon."""


def run() -> bool:
    """Each row must take the path that it is about."""
    title = (
        f"The exact lattice: {NARROW} on {len(SEEDS)} models per family, at gamma in {GAMMAS}.\n"
        f"Tolerance: 1e-9 in float64, and {FLOAT32_TOLERANCE:g} in float32."
    )
    pairs = itertools.product(PRECISIONS, FAMILIES)
    is_exact = show(title, itertools.starmap(exact_lattice_row, pairs), LEGEND)
    title = (
        f"The merged lattice: default settings at horizon {merged.HORIZON}, on one model per "
        f"family.\nLimit on the total variation (TV) of q(u1): {merged.WORST_LIMIT}."
    )
    note = "regret: by how much pymdp finds efevi's sequence worse in G than its own."
    return show(title, _merged_rows(), note) and is_exact


def exact_lattice_row(precision: str, family: str, seeds: range = SEEDS) -> Row:
    (make, horizon), tolerance = (
        FAMILIES[family],
        FLOAT32_TOLERANCE if precision == "float32" else None,
    )
    with jax.enable_x64(precision == "float64"):
        agents = (to_pymdp(make(seed), policy_len=horizon) for seed in seeds)
        row = exact_row(
            [
                compare(agent, gamma=gamma, planner=NARROW, tolerance=tolerance)
                for agent, gamma in itertools.product(agents, GAMMAS)
            ]
        )
    row["ok"] &= row["method"] == "lattice"
    return {"precision": precision, "family": family, "horizon": horizon, **row}


def _merged_rows() -> Iterator[Row]:
    for seed, (family, make) in enumerate(merged.FAMILIES.items(), 2027):
        agent = to_pymdp(make(seed), policy_len=merged.HORIZON)
        found = [compare(agent, gamma=gamma) for gamma in GAMMAS]
        method = methods_of(c.plan.method for c in found)
        worst = np.max([c.total_variation for c in found])
        yield {
            "family": family,
            "method": method,
            "cases": len(found),
            "worst TV": f"{worst:.4f}",
            "regret": f"{max(c.regret for c in found):.4f}",
            "ok": bool(method == "merged lattice" and worst <= merged.WORST_LIMIT),
        }
