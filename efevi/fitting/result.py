"""The result of `fit`, as tables."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from efevi.errors import check_option, check_type
from efevi.fitting import regressors
from efevi.fitting.objective import Objective
from efevi.fitting.search import Posteriors
from efevi.fitting.selection import select_models

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Z_95 = 1.959964
UNINFORMED = 0.9
"""An interval that keeps this share of the prior's width has learned next to nothing."""
ESTIMATES = ("participant", "parameter", "estimate", "lower", "upper", "width_kept", "converged")


class Fitted(NamedTuple):
    """One model, fitted to everybody."""

    objective: Objective
    posteriors: Posteriors

    @property
    def participants(self) -> pd.Index:
        return self.objective.data.layout.participants


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """The result of `fit`. Each table is computed when first read.

    Intervals and evidence come from Laplace's approximation. ``first | second`` joins the models of
    two fits to the same choices.
    """

    fitted: Mapping[str, Fitted]

    def _by_model(self, table_of: Callable[[Fitted], pd.DataFrame]) -> pd.DataFrame:
        tables = {name: table_of(own) for name, own in self.fitted.items()}
        for name, table in tables.items():
            table.insert(1, "model", name)
        filled = [table for table in tables.values() if len(table)] or tables.values()
        return pd.concat(filled, ignore_index=True)

    @cached_property
    def estimates(self) -> pd.DataFrame:
        """By participant, model and parameter: the mode, and a 95% interval.

        `width_kept` is the width of that interval over the prior's, on the fitted scale.
        """
        return self._by_model(_estimates)

    @cached_property
    def evidence(self) -> pd.DataFrame:
        """By participant and model: how well the model accounts for that person's choices.

        `log_posterior` is the log-likelihood less half the squared z-scores under the priors.
        `optima` is the number of different peaks that the starts led to.
        """
        return self._by_model(_evidence)

    @cached_property
    def comparison(self) -> pd.DataFrame:
        """By model, best first: the sums over participants, and the columns of `select_models`.

        The sums assume that everybody follows one model, and the other columns do not.
        """
        evidence = self.evidence
        summed = evidence.filter(regex="log_|bic").groupby(evidence["model"])
        sums = summed.sum(min_count=1)
        sums["log_bayes_factor"] = sums["log_evidence"] - sums["log_evidence"].max()
        answered = evidence[evidence["choices"] > 0]
        winners = answered.loc[answered.groupby("participant")["log_evidence"].idxmax(), "model"]
        sums["best_for"] = winners.value_counts().reindex(sums.index, fill_value=0)
        selection = select_models(evidence.pivot_table("log_evidence", "participant", "model"))
        return sums.join(selection).sort_values("log_evidence", ascending=False).reset_index()

    @property
    def best_model(self) -> str:
        """The model with the highest summed evidence."""
        return self.comparison["model"].iloc[0]

    @cached_property
    def predictions(self) -> pd.DataFrame:
        """By model, trial and step: what was seen and done, and the probability of each action."""
        return self._by_model(lambda own: regressors.predictions(*own))

    @cached_property
    def regressors(self) -> pd.DataFrame:
        """`predictions`, with each agent's beliefs, its surprise and the terms of its G."""
        return self._by_model(lambda own: regressors.regressors(*own))

    @property
    def warnings(self) -> list[str]:
        """The fits that did not converge, and what the data do not identify."""
        evidence, estimates = self.evidence, self.estimates
        failed = evidence[~evidence["converged"]].groupby("model")["participant"]
        found = [
            f"The fit of {model} did not converge for {', '.join(map(str, who))}."
            for model, who in failed
        ]
        for person in evidence.loc[evidence["choices"] == 0, "participant"].unique():
            found.append(f"{person} made no choices, so those estimates are the prior's.")
        best = estimates[estimates["model"] == self.best_model]
        for name, kept in best.groupby("parameter")["width_kept"].median().items():
            if kept > UNINFORMED:
                found.append(f"These data hardly identify {name}: its estimates echo its prior.")
        return found

    def plot(self, by: str | None = None) -> "Figure":
        """Observed against predicted choices: by trial or the column `by`, and by person."""
        from efevi.fitting.pictures import plot_choices

        return plot_choices(self, by)

    def of(self, model: str | None) -> Fitted:
        """One model's fit, by default that of the best."""
        model = self.best_model if model is None else model
        check_option("model", model, list(self.fitted))
        return self.fitted[model]

    def __or__(self, other: "Fit") -> "Fit":
        check_type("What a Fit is joined to", other, Fit, "another Fit")
        for name in self.fitted.keys() & other.fitted.keys():
            raise ValueError(f"Both fits have a model named {name!r}. Rename one.")
        ours, theirs = (next(iter(side.fitted.values())) for side in (self, other))
        choices = [own.objective.data.trials.scored for own in (ours, theirs)]
        if not (ours.participants.equals(theirs.participants) and np.array_equal(*choices)):
            raise ValueError("These fits are to different choices, so they cannot be compared.")
        return Fit({**self.fitted, **other.fitted})

    def __repr__(self) -> str:
        return f"Fit(participants={len(self.of(None).participants)}, best={self.best_model!r})"


def _estimates(own: Fitted) -> pd.DataFrame:
    found, priors = own.posteriors, own.objective.rival.priors
    errors = found.errors
    rows = [
        (person, name, *prior.at(mode + error * Z_95 * np.r_[0, -1, 1]), error, converged)
        for person, *each, converged in zip(
            own.participants, found.modes, errors, found.converged, strict=True
        )
        for (name, prior), mode, error in zip(priors.items(), *each, strict=True)
    ]
    return pd.DataFrame(rows, columns=ESTIMATES)


def _evidence(own: Fitted) -> pd.DataFrame:
    (objective, found), data = own, own.objective.data
    choices, log_likelihood = data.count(data.trials.scored), found.scores.log_likelihood
    columns = {
        "participant": own.participants,
        "choices": choices,
        "log_likelihood": log_likelihood.astype(float),
        "log_posterior": found.log_posterior,
        "log_evidence": found.log_evidence,
        "bic": found.modes.shape[1] * np.log(np.maximum(choices, 1)) - 2 * log_likelihood,
        "converged": found.converged,
        "optima": found.optima,
    }
    if data.held_out.any():
        later = objective.held_out().local(objective.everybody, found.modes)
        columns["held_out_choices"] = data.count(data.held_out)
        columns["held_out_log_likelihood"] = later.scores.log_likelihood.astype(float)
    return pd.DataFrame(columns)
