"""How close the default planner stays to enumeration when the beliefs outgrow its lattice."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pandas as pd
from tqdm import tqdm

import efevi
from comparisons.models import random_model, slippery_grid
from comparisons.parity.report import GAMMAS, Row, methods_of, show

HORIZON = 8
ENUMERATION = efevi.OpenLoop(width=5**HORIZON)
"""So wide that it merges nothing. `random` checks such trees against pymdp, which is far slower."""
TIE = 1e-4
MEAN_LIMIT, WORST_LIMIT = 0.005, 0.05
FAMILIES: dict[str, Callable[[int], efevi.Model]] = {
    "random, 8 states": partial(random_model, actions=(5,)),
    "random, 16 states, sharp": partial(
        random_model, states=(16,), actions=(5,), concentration=0.1
    ),
    "random, 2 factors": partial(random_model, states=(6, 3), outcomes=(5, 4), actions=(5, 1)),
    "slippery 4 × 4 grid": partial(slippery_grid, side=4, stay=True),
    "slippery 5 × 5 grid": partial(slippery_grid, stay=True),
}
"""All have five actions. With four, the tree would be small enough to score whole."""


def run(models: int = 120, seed: int = 270_000) -> bool:
    """The total variation must be at most 0.005 on average, and 0.05 at worst, with merging."""
    title = (
        f"{models} models from seed {seed}, at horizon {HORIZON} and gamma in {GAMMAS}, with "
        f"default settings.\nLimits on the total variation (TV) from the enumerated first-action "
        f"marginal: {MEAN_LIMIT} on average, {WORST_LIMIT} at worst."
    )
    note = (
        "mode, policy: cases with the true most probable action, and the best policy or a tie.\n"
        "regret: the most by which efevi's best policy is worse in G than the true best."
    )
    return show(title, _rows(models, seed), note)


def _cases(models: int, seed: int) -> Iterator[Row]:
    seeds = tqdm(range(seed, seed + models), leave=False, disable=None)
    for number, (family, make) in zip(seeds, itertools.cycle(FAMILIES.items())):
        model = make(number)
        for gamma in GAMMAS:
            found, truth = (
                efevi.plan(model, horizon=HORIZON, gamma=gamma, planner=planner)
                for planner in (None, ENUMERATION)
            )
            ours, theirs = np.asarray(found.action_probs), np.asarray(truth.action_probs)
            regret = float(found.efe - truth.efe)
            yield {
                "family": family,
                "gamma": gamma,
                "method": found.method,
                "exact": found.exact,
                "TV": np.abs(ours - theirs).sum() / 2,
                "mode": theirs[ours.argmax()] >= theirs.max() - TIE,
                "policy": regret <= TIE,
                "regret": regret,
            }


def _rows(models: int, seed: int) -> Iterator[Row]:
    cases = pd.DataFrame(_cases(models, seed))
    by_gamma = [(f"gamma {gamma:g}", group) for gamma, group in cases.groupby("gamma")]
    for name, group in [*cases.groupby("family", sort=False), *by_gamma, ("all", cases)]:
        mean, worst = group.TV.mean(skipna=False), group.TV.max(skipna=False)
        is_merged = (group.method == "merged lattice").all()
        yield {
            "models": name,
            "method": methods_of(group.method),
            "cases": len(group),
            "exact": group.exact.sum(),
            "mean TV": f"{mean:.5f}",
            "worst TV": f"{worst:.4f}",
            "mode": group["mode"].sum(),
            "policy": group.policy.sum(),
            "regret": f"{group.regret.max():.4f}",
            "ok": bool(mean <= MEAN_LIMIT and worst <= WORST_LIMIT and is_merged),
        }
