"""Fit every rival model to every participant, and compare the models."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd

from efevi import fitting
from lexmaze.fitting.choices import NO_DATA, Trials, Worth
from lexmaze.fitting.files import read_trials
from lexmaze.fitting.likelihood import Rival, replay_checked, worth_in
from lexmaze.fitting.parameters import MODELS, check_models
from lexmaze.fitting.regressors import regressors_of

BUTTONS = ("asked", "response")
SCORES = ("log_likelihood", "log_evidence", "bic")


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
    rivals = rivals_of(models, variant, free, fixed)
    return fit_checked(read_trials(data), rivals, progress)


def rivals_of(
    models: Sequence[str],
    variant: str,
    free: Sequence[str] | None,
    fixed: Mapping[str, float] | None,
) -> dict[str, Rival]:
    return {model: Rival.of(model, variant, free, fixed) for model in check_models(models)}


def fit_checked(table: pd.DataFrame, rivals: Mapping[str, Rival], progress: bool) -> "Fit":
    """`fit`, for a table that `read_trials` returned."""
    trials, some = replay_checked(table), next(iter(rivals.values()))
    worth = None if some.fits_learning else worth_in(some.values, trials, "voi" in rivals)
    presses = {"participant": table["participant"], "trial": np.arange(len(table))}
    for name in BUTTONS:
        # A missing press does not end a trial here, so it is filled in and not scored.
        pressed = getattr(trials, name)
        presses |= {f"{name}_button": np.maximum(pressed, 0), f"{name}_made": pressed != NO_DATA}
    steps = [{"action": f"{name}_button", "scored": f"{name}_made"} for name in BUTTONS]

    def fitted(model: str, rival: Rival) -> fitting.Fit:
        data = pd.DataFrame(presses | rival.columns(trials, worth))
        return fitting.fit(
            {model: rival.likelihood}, data, steps=steps, starts=1, progress=progress
        )

    with jax.enable_x64(True):
        general = functools.reduce(operator.or_, itertools.starmap(fitted, rivals.items()))
    return Fit(table, general, rivals, trials, worth)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """The result of `fit`. Each table is computed when first read.

    Attributes
    ----------
    table : DataFrame
        The trials as they were read.
    general : efevi.fitting.Fit
        The same fit as efevi gives it, with random-effects selection in its `comparison`.
    """

    table: pd.DataFrame
    general: fitting.Fit
    rivals: Mapping[str, Rival]
    trials: Trials
    worth: Worth | None

    @property
    def estimates(self) -> pd.DataFrame:
        """By participant, model and free parameter: the mode and a 95% interval."""
        return self.general.estimates

    @functools.cached_property
    def evidence(self) -> pd.DataFrame:
        """By participant and model: how well the model accounts for that person's choices."""
        return self.general.evidence[["participant", "model", "choices", *SCORES, "converged"]]

    @functools.cached_property
    def comparison(self) -> pd.DataFrame:
        """By model, best first: the sums over participants, and how many it suits best."""
        return self.general.comparison[["model", *SCORES, "log_bayes_factor", "best_for"]]

    @property
    def best_model(self) -> str:
        """The model with the highest evidence for the group."""
        return self.general.best_model

    @functools.cached_property
    def regressors(self) -> pd.DataFrame:
        """By model and trial: predictions, entropies, free energies and the terms of G."""
        modes = self.estimates.set_index(["model", "parameter", "participant"]).sort_index()
        parts, people = [], self.table["participant"]
        for model, rival in self.rivals.items():
            own = {n: modes.loc[(model, n), "estimate"][people].to_numpy() for n in rival.free}
            fitted = dataclasses.replace(rival, values={**rival.values, **own})
            predicted = self.general.predictions.loc[lambda rows, name=model: rows["model"] == name]
            parts.append(regressors_of(fitted, predicted, self.table, self.trials, self.worth))
        return pd.concat(parts, ignore_index=True)

    @property
    def warnings(self) -> list[str]:
        """The notes on the files, the fits that did not converge, and what is not identified."""
        return [*self.table.attrs["notes"], *self.general.warnings]

    def __repr__(self) -> str:
        people = self.table["participant"].nunique()
        return f"Fit(participants={people}, trials={len(self.table)}, best={self.best_model!r})"
