"""Simulate a planned experiment and fit it again, to learn what it could show."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lexmaze.fitting.designs import read_design
from lexmaze.fitting.estimation import UNINFORMED, Fit, fit
from lexmaze.fitting.parameters import MODELS, PARAMETERS, check_models, free_in
from lexmaze.fitting.progress import progress_bar
from lexmaze.fitting.simulation import SEED, simulate
from lexmaze.limits import Range, check_product

RECOVERED, IDENTIFIED = 0.8, 0.5
"""The least correlation between true and fitted values that earns each verdict."""
STRONG_EVIDENCE = np.log(20)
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
) -> "Recovery":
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
    estimates, outcomes = [], []
    runs = list(itertools.product(models, range(1, studies + 1)))
    for model, study in progress_bar("Recovering", progress, runs):
        own = int(np.random.default_rng([seed, MODELS.index(model), study]).integers(2**31))
        data = simulate(
            participants, trials, seed=own, model=model, design=design, centres=centres, **shared
        )
        result = fit(data, models=models, **shared)
        estimates.append(_beside_truth(result, data, model).assign(study=study))
        outcomes.append({"model": model, "study": study, "seed": own, **_outcome(result)})
    return Recovery(pd.concat(estimates, ignore_index=True), pd.DataFrame(outcomes))


def _beside_truth(result: Fit, data: pd.DataFrame, model: str) -> pd.DataFrame:
    truth = data.groupby("participant").first()
    own = result.estimates[result.estimates["model"] == model]
    places = zip(own["participant"], own["parameter"], strict=True)
    return own.assign(true=[truth.at[person, f"true_{name}"] for person, name in places])


def _outcome(result: Fit) -> dict[str, Any]:
    behind = result.comparison["log_bayes_factor"]
    return {
        "picked": result.best_model,
        "margin": -behind.iloc[1] if len(behind) > 1 else np.nan,
        "not_converged": int((~result.evidence["converged"]).sum()),
    }


@dataclasses.dataclass(frozen=True, eq=False)
class Recovery:
    """The result of `recover`.

    Attributes
    ----------
    estimates : DataFrame
        Every simulated participant's estimates under the generating model, beside the truth.
    studies : DataFrame
        Each study's generating model, its seed for `simulate`, the model picked, and the log Bayes
        factor of that model over the next.
    """

    estimates: pd.DataFrame
    studies: pd.DataFrame

    @property
    def parameters(self) -> pd.DataFrame:
        """By model and parameter: r on the fitted and the natural scale, coverage and a verdict."""
        groups = self.estimates.groupby(["model", "parameter"], sort=False)
        rows = [(model, name, *_quality(name, group)) for (model, name), group in groups]
        return pd.DataFrame(
            rows, columns=["model", "parameter", "r", "r_natural", "coverage", "verdict"]
        )

    @property
    def models(self) -> pd.DataFrame:
        """By generating model: the share of studies that pick each model, and the power.

        Power is the share that pick the generating one with a Bayes factor of at least 20.
        """
        studies, names = self.studies, self.studies["model"].unique()
        shares = {f"picked_{name}": studies["picked"] == name for name in names}
        power = (studies["picked"] == studies["model"]) & (studies["margin"] >= STRONG_EVIDENCE)
        table = pd.DataFrame(shares | {"power": power if len(names) > 1 else np.nan})
        return table.groupby(studies["model"], sort=False).mean().reset_index()

    @property
    def warnings(self) -> list[str]:
        """The parameters that the design cannot identify, or recovers poorly."""
        found = []
        phrases = {"not identified": "cannot identify", "weak": "only weakly identifies"}
        for (verdict, name), rows in self.parameters.groupby(["verdict", "parameter"]):
            if verdict in phrases:
                models = ", ".join(rows["model"])
                found.append(f"This design {phrases[verdict]} {name} in {models}.")
        if failed := self.studies["not_converged"].sum():
            found.append(f"{failed} of the fits did not converge.")
        return found


def _quality(name: str, group: pd.DataFrame) -> tuple[float, float, float, str]:
    true, estimate, to_scale = group["true"], group["estimate"], PARAMETERS[name].to_scale
    r = _correlation(to_scale(true), to_scale(estimate))
    if r < IDENTIFIED or group["width_kept"].median() > UNINFORMED:
        verdict = "not identified"
    else:
        verdict = "recovered" if r >= RECOVERED else "weak"
    coverage = true.between(group["lower"], group["upper"]).mean()
    return r, _correlation(true, estimate), coverage, verdict


def _correlation(true: pd.Series, estimate: pd.Series) -> float:
    """Estimates that never left the prior's centre track nothing."""
    return true.corr(estimate) if estimate.nunique() > 1 else 0.0
