"""The models' predictions, their fit to observed hint rates, and parameter recovery."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lexmaze.fitting.estimation import Fit
from lexmaze.fitting.parameters import MODELS
from lexmaze.fitting.predictions import hint_probability
from lexmaze.fitting.recovery import Recovery

COLOURS = dict(zip(MODELS, ("#0072B2", "#E69F00", "#009E73"), strict=True))
MARKERS = dict(zip(MODELS, "s^D", strict=True))
MAX_LEVELS = 6


def plot_predictions(variant: str = "one-hint") -> Figure:
    """How each model's hint rate follows the stakes, the prior, the validity and the cost.

    Whatever does not vary is as in the study, with a validity of 0.8.
    """
    stakes, probabilities = np.geomspace(0.1, 30, 100), np.linspace(0.5, 1, 100)
    sweeps = {
        "Stakes (±), at an even prior": {"payoff_correct": stakes, "payoff_incorrect": -stakes},
        "Prior": {"prior": probabilities},
        "Validity": {"validity": probabilities},
        "Cost of a hint": {"cost": np.linspace(0, 3, 100)},
    }
    figure = Figure(figsize=(10, 3), layout="constrained")
    row = figure.subplots(1, len(sweeps), sharey=True)
    for axes, (name, sweep) in zip(row, sweeps.items(), strict=True):
        for model in MODELS:
            settings: dict[str, Any] = {"validity": 0.8, "variant": variant, **sweep}
            chances = hint_probability(model, **settings)
            axes.plot(next(iter(sweep.values())), chances, color=COLOURS[model], label=model)
        axes.set_xlabel(name)
        axes.spines[["top", "right"]].set_visible(False)
    row[0].set(xscale="log", ylabel="P(hint | hint or answer)")
    figure.legend(*row[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure


def plot_hint_rates(result: Fit) -> Figure:
    """The hint rate by each condition that varies: observed, and as each fitted model predicts."""
    table = result.regressors.dropna(subset="asked").astype({"asked": float})
    conditions = {
        "Type of cue": table["cue"],
        "Cost of a hint": table["cost"],
        "Prior of the likelier reading": (table["prior"] - 0.5).abs() + 0.5,
        "Stake (correct − incorrect)": table["payoff_correct"] - table["payoff_incorrect"],
        "Trials so far": table.groupby(["model", "participant"]).cumcount(),
    }
    varied = {name: levels for name, levels in conditions.items() if levels.nunique() > 1}
    figure = Figure(figsize=(2.5 * max(len(varied), 2), 3.4), layout="constrained")
    row = figure.subplots(1, max(len(varied), 1), sharey=True, squeeze=False)[0]
    for axes, (name, levels) in zip(row, varied.items(), strict=False):
        _rates(axes, table.assign(level=_binned(levels)))
        axes.set_xlabel(name)
    row[0].set(ylabel="P(hint)", ylim=(0, None))
    figure.legend(*row[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    return figure


def _binned(levels: pd.Series) -> pd.Series:
    """Many numeric levels become a few, each named by its median."""
    if not pd.api.types.is_numeric_dtype(levels):
        return levels
    levels = levels.round(9)
    if levels.nunique() <= MAX_LEVELS:
        return levels
    bins = pd.qcut(levels, MAX_LEVELS - 1, labels=False, duplicates="drop")
    return levels.groupby(bins).transform("median")


def _rates(axes: Axes, table: pd.DataFrame) -> None:
    people = table.groupby(["model", "level", "participant"])[["asked", "p_hint"]].mean()
    observed = people.loc[table["model"].iloc[0], "asked"].groupby("level")
    places = range(len(observed))
    errors = observed.sem().fillna(0)
    axes.errorbar(places, observed.mean(), errors, fmt="ko", label="observed ± SE", zorder=3)
    for model in table["model"].unique():
        predicted = people.loc[model, "p_hint"].groupby("level").mean()
        axes.plot(places, predicted, color=COLOURS[model], marker=MARKERS[model], ms=4, label=model)
    names = [level if isinstance(level, str) else f"{level:.3g}" for level in observed.groups]
    axes.set_xticks(places, names, parse_math=False)
    axes.set_xlim(-0.4, len(places) - 0.6)
    axes.spines[["top", "right"]].set_visible(False)


def plot_recovery(result: Recovery) -> Figure:
    """Each simulated participant's estimate against the truth, by model and parameter."""
    return result.plot()
