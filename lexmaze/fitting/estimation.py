"""Fit every rival model to every participant, and compare the models."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from lexmaze.batches import take
from lexmaze.fitting.choices import NO_DATA, Trials, Worth
from lexmaze.fitting.files import read_trials
from lexmaze.fitting.likelihood import Rival, replay_checked, worth_in
from lexmaze.fitting.parameters import MODELS, PARAMETERS, check_models
from lexmaze.fitting.posterior import Posterior, find_posterior
from lexmaze.fitting.progress import progress_bar
from lexmaze.fitting.regressors import regressors_of

Z_95 = 1.959964
UNINFORMED = 0.9
"""An interval that keeps this share of the prior's width has learned next to nothing."""
ESTIMATES = ("participant", "model", "parameter", "estimate", "lower", "upper", "width_kept")


def fit(
    data: Any,
    *,
    models: Sequence[str] = MODELS,
    variant: str = "one-hint",
    free: Sequence[str] | None = None,
    fixed: Mapping[str, float] | None = None,
    progress: bool = False,
) -> "Fit":
    """Find each participant's most probable parameters under each model.

    Parameters
    ----------
    data : DataFrame, path or list of paths
        Anything that `read_trials` takes or returns.
    models : list of str
        Of ``efe``, ``no-info`` and ``voi``.
    variant : str
        The maze in which the open-loop models plan.
    free : list of str, optional
        The parameters to fit. By default `gamma` and `hint_bias`.
    fixed : dict, optional
        Values for parameters that are not fitted, in place of their typical ones.
    progress : bool
        Show a progress bar on standard error.
    """
    rivals = {model: Rival.of(model, variant, free, fixed) for model in check_models(models)}
    table = read_trials(data)
    people = {
        name: rows.index.to_numpy() for name, rows in table.groupby("participant", sort=False)
    }
    posteriors: dict[str, dict[str, Posterior]] = {model: {} for model in rivals}
    with progress_bar("Fitting", progress, total=len(rivals) * len(people)) as bar:
        trials, some = replay_checked(table), next(iter(rivals.values()))
        worth = None if some.fits_learning else worth_in(some.values, trials, "voi" in rivals)
        for model, rival in rivals.items():
            for name, rows in people.items():
                posteriors[model][name] = find_posterior(rival, *take((trials, worth), rows))
                bar.update()
    return Fit(table, rivals, posteriors, trials, worth)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """The result of `fit`. Each table is computed when first read.

    Attributes
    ----------
    table : DataFrame
        The trials as they were read.
    """

    table: pd.DataFrame
    rivals: Mapping[str, Rival]
    posteriors: Mapping[str, Mapping[str, Posterior]]
    trials: Trials
    worth: Worth | None

    @cached_property
    def estimates(self) -> pd.DataFrame:
        """By participant, model and free parameter: the mode and a 95% interval."""
        rows = []
        for model, people in self.posteriors.items():
            for person, found in people.items():
                for place, name in enumerate(self.rivals[model].free):
                    known, error = PARAMETERS[name], found.errors[place]
                    values = known.from_scale(found.mode[place] + error * Z_95 * np.r_[0, -1, 1])
                    kept = error / known.prior_spread
                    rows.append((person, model, name, *values, kept, found.converged))
        return pd.DataFrame(rows, columns=[*ESTIMATES, "converged"])

    @cached_property
    def evidence(self) -> pd.DataFrame:
        """By participant and model: how well the model accounts for that person's choices."""
        made = (self.trials.asked != NO_DATA).astype(int) + (self.trials.response != NO_DATA)
        choices = pd.Series(made).groupby(self.table["participant"]).sum()
        return pd.DataFrame(
            {
                "participant": person,
                "model": model,
                "choices": choices[person],
                "log_likelihood": found.log_likelihood,
                "log_evidence": found.log_evidence,
                "bic": len(found.mode) * np.log(max(choices[person], 1)) - 2 * found.log_likelihood,
                "converged": found.converged,
            }
            for model, people in self.posteriors.items()
            for person, found in people.items()
        )

    @cached_property
    def comparison(self) -> pd.DataFrame:
        """By model, best first: the sums over participants, and how many it suits best."""
        evidence = self.evidence
        sums = evidence.groupby("model")[["log_likelihood", "log_evidence", "bic"]].sum()
        sums["log_bayes_factor"] = sums["log_evidence"] - sums["log_evidence"].max()
        answered = evidence[evidence["choices"] > 0]
        winners = answered.loc[answered.groupby("participant")["log_evidence"].idxmax(), "model"]
        sums["best_for"] = winners.value_counts().reindex(sums.index, fill_value=0)
        return sums.sort_values("log_evidence", ascending=False).reset_index()

    @property
    def best_model(self) -> str:
        """The model with the highest evidence for the group."""
        return self.comparison["model"].iloc[0]

    @cached_property
    def regressors(self) -> pd.DataFrame:
        """By model and trial: predictions, entropies, free energies and the terms of G."""
        parts = []
        for model, rival in self.rivals.items():
            points = np.array([self.posteriors[model][p].mode for p in self.table["participant"]])
            parts.append(regressors_of(rival, points, self.table, self.trials, self.worth))
        return pd.concat(parts, ignore_index=True)

    @property
    def warnings(self) -> list[str]:
        """The notes on the files, the fits that did not converge, and what is not identified."""
        evidence, estimates = self.evidence, self.estimates
        failed = evidence[~evidence["converged"]].groupby("model")["participant"]
        found = list(self.table.attrs["notes"])
        found += [f"The fit of {m} did not converge for {', '.join(who)}." for m, who in failed]
        for person in evidence.loc[evidence["choices"] == 0, "participant"].unique():
            found.append(f"{person} made no choices, so those estimates are the prior's.")
        best = estimates[estimates["model"] == self.best_model]
        for name, kept in best.groupby("parameter")["width_kept"].median().items():
            if kept > UNINFORMED:
                found.append(f"These data hardly identify {name}: its estimates echo its prior.")
        return found

    def __repr__(self) -> str:
        people = self.table["participant"].nunique()
        return f"Fit(participants={people}, trials={len(self.table)}, best={self.best_model!r})"
