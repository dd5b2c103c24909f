"""How close the default planner comes to the best known plan at horizons from 30 to 200."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pandas as pd
from tqdm import tqdm

import efevi
from comparisons.long import held_out, tuning
from comparisons.long.flat import Case, FlatProblem
from comparisons.long.references import best_sequence, first_action_probs
from comparisons.parity.report import Row, methods_of, show

Family = Callable[[np.random.Generator], Case]

SETTINGS = ((1.0, 1.0), (4.0, 0.0), (16.0, 1.0), (1.0, 0.0), (4.0, 1.0), (0.5, 0.5))
"""γ and `epistemic`, which the cases of a family take in turn."""
MEAN_GAP, WORST_GAP, LEAST_SCALE = 0.003, 0.02, 10
MEAN_TV, WORST_TV = 0.02, 0.15
EFE_TOLERANCE = 1e-4


def run(cases: int = 12, seed: int = 2027, tuned: bool = False) -> bool:
    """Judge `cases` models of each family."""
    families = tuning.FAMILIES if tuned else held_out.FAMILIES
    title = (
        f"{cases} simulated models from seed {seed} in each of {len(families)} families that the "
        f"planner was {'' if tuned else 'not '}tuned on, with default settings.\nLimits on the gap "
        f"in G: {MEAN_GAP:.1%} on average, {WORST_GAP:.0%} at worst. On the total variation (TV) "
        f"of q(u1): {MEAN_TV} and {WORST_TV}."
    )
    note = (
        f"gap: how much worse G is than a wide beam search's, as a share of its |G| or of "
        f"{LEAST_SCALE}. An action prior adds -log p / gamma to both.\n"
        "better: cases in which efevi beat that search.\n"
        "true: cases whose sequence breaks no constraint, and has the G that was reported.\n"
        "TV cases: those in which three particle estimates of q(u1) agreed."
    )
    return show(title, rows(families, cases, seed), note)


def rows(families: Sequence[Family], cases: int, seed: int) -> Iterator[Row]:
    """One row for each family. The last is for all, and only it is held to the means."""
    jobs = tqdm(list(itertools.product(families, range(cases))), leave=False, disable=None)
    table = pd.DataFrame(
        {"family": family.__name__, **judge(_draw(family, seed, number))} for family, number in jobs
    )
    for name, group in [*table.groupby("family", sort=False), ("all", table)]:
        gaps, distances = group.gap.clip(lower=0), group.TV.dropna()
        is_ok = group.true.all() and (gaps <= WORST_GAP).all() and (distances <= WORST_TV).all()
        if name == "all":
            is_ok = is_ok and gaps.mean() <= MEAN_GAP and distances.mean() <= MEAN_TV
        yield {
            "family": name,
            "method": methods_of(group.method),
            "cases": len(group),
            "true": group.true.sum(),
            "mean gap": f"{gaps.mean():.2%}",
            "worst gap": f"{gaps.max():.2%}",
            "better": (group.gap < -EFE_TOLERANCE).sum(),
            "TV cases": len(distances),
            "mean TV": f"{distances.mean():.3f}",
            "worst TV": f"{distances.max():.3f}",
            "ok": bool(is_ok),
        }


def _draw(family: Family, seed: int, number: int) -> Case:
    gamma, epistemic = SETTINGS[number % len(SETTINGS)]
    return family(np.random.default_rng([seed, number]))._replace(gamma=gamma, epistemic=epistemic)


def judge(case: Case) -> Row:
    """Plan one case, and set the plan beside the references."""
    plan, problem = efevi.plan(**case._asdict(), throw=False), FlatProblem(case)
    rival, probs = best_sequence(problem), first_action_probs(problem)
    if rival is None:
        raise ValueError("The reference found no allowed sequence, so it cannot judge this case.")
    policy = plan.policy.tolist()
    efe, best = problem.efe(policy), problem.cost(rival)
    scale = max(abs(best), LEAST_SCALE)
    return {
        "method": plan.method,
        "true": not plan.status and abs(float(plan.efe) - efe) <= EFE_TOLERANCE * scale,
        "gap": (problem.cost(policy) - best) / scale,
        "TV": math.nan if probs is None else np.abs(plan.action_probs - probs).sum() / 2,
    }
