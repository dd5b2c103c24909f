"""How close the default planner stays to pymdp when the beliefs outgrow its lattice."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import pandas as pd
from tqdm import tqdm

import efevi
from comparisons.models import random_model, slippery_grid
from comparisons.parity.report import GAMMAS, Row, show
from efevi.interop import compare, to_pymdp

HORIZON = 7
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


def run(models: int = 120, seed: int = 70_000) -> bool:
    """The total variation must be at most 0.005 on average, and 0.05 at worst."""
    title = (
        f"{models} models from seed {seed}, at horizon {HORIZON} and gamma in {GAMMAS}, with "
        f"default settings.\nLimits on the total variation (TV) from pymdp's first-action "
        f"marginal: {MEAN_LIMIT} on average, {WORST_LIMIT} at worst."
    )
    note = (
        "mode, policy: cases with pymdp's most probable action, and its best policy or a tie.\n"
        "regret: the most by which efevi's best policy is worse in G than pymdp's."
    )
    return show(title, _rows(models, seed), note)


def _cases(models: int, seed: int) -> Iterator[Row]:
    seeds = tqdm(range(seed, seed + models), leave=False, disable=None)
    for number, (family, make) in zip(seeds, itertools.cycle(FAMILIES.items())):
        agent = to_pymdp(make(number), policy_len=HORIZON)
        for gamma in GAMMAS:
            found = compare(agent, gamma=gamma)
            theirs = found.pymdp.action_probs
            yield {
                "family": family,
                "gamma": gamma,
                "exact": found.plan.exact,
                "TV": found.total_variation,
                "mode": theirs[found.efevi.action_probs.argmax()] >= theirs.max() - found.tolerance,
                "policy": found.regret <= found.tolerance,
                "regret": found.regret,
            }


def _rows(models: int, seed: int) -> Iterator[Row]:
    cases = pd.DataFrame(_cases(models, seed))
    by_gamma = [(f"gamma {gamma:g}", group) for gamma, group in cases.groupby("gamma")]
    for name, group in [*cases.groupby("family", sort=False), *by_gamma, ("all", cases)]:
        mean, worst = group.TV.mean(skipna=False), group.TV.max(skipna=False)
        yield {
            "models": name,
            "cases": len(group),
            "exact": group.exact.sum(),
            "mean TV": f"{mean:.5f}",
            "worst TV": f"{worst:.4f}",
            "mode": group["mode"].sum(),
            "policy": group.policy.sum(),
            "regret": f"{group.regret.max():.4f}",
            "ok": bool(mean <= MEAN_LIMIT and worst <= WORST_LIMIT),
        }
