"""Observed against predicted choices, and fitted against true parameters."""

import itertools
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

if TYPE_CHECKING:
    from efevi.fitting.recovery import Recovery
    from efevi.fitting.result import Fit

COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00")
TICKS = {
    "log": [first * 10.0**power for power in range(-9, 10) for first in (1, 3)],
    "logit": [0.001, 0.01, 0.03, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97, 0.99, 0.999],
}
MOST_LEVELS, MOST_STEPS, MOST_PANELS = 12, 3, 4


def plot_choices(result: "Fit", by: str | None) -> Figure:
    """A column for each kind of choice: its rate by trial or condition, and by participant."""
    tables = {name: _free_choices(result, name, by) for name in result.fitted}
    tables = {name: table for name, table in tables.items() if table.filter(regex="^p_").size}
    if not tables:
        raise ValueError("No model here predicts choices. Have the Likelihood return logits.")
    panels = _panels(next(iter(tables.values())))
    figure = Figure((max(3.6 * len(panels), 5.6), 6), dpi=110, layout="constrained")
    grid = figure.subplots(2, len(panels), squeeze=False)
    for (upper, lower), (title, step, action) in zip(grid.T, panels, strict=True):
        for place, (name, table) in enumerate(tables.items()):
            rows = table if step is None else table[table["step"] == step]
            rows = rows.assign(
                observed=1.0 * rows["action"].isin([action]).to_numpy(bool), p=rows[f"p_{action}"]
            )
            _draw_rates(upper, lower, rows, str(name), place)
        upper.set_title(title, fontsize="medium", parse_math=False)
        upper.set_xlabel(by or "trial", parse_math=False)
        upper.set(ylabel="share of choices")
        lower.axline((0.5, 0.5), slope=1, color="grey", linewidth=0.8)
        lower.set(xlabel="predicted share, by participant", ylabel="observed share")
    for axes in grid.flat:
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure


def _free_choices(result: "Fit", model: str, by: str | None) -> pd.DataFrame:
    """A model's predictions of the choices that were not forced, each with its `level`."""
    data, table = result.fitted[model].objective.data, result.predictions
    table = table[table["model"] == model].dropna(axis=1, how="all")
    levels = table["trial"]
    if by is not None:
        rows = np.pad(data.layout.rows, ((0, 0), (0, 1)), "edge")[
            :, : data.trials.actions.shape[1] + 1
        ]
        levels = data.layout.column(by).iloc[rows[data.trials.history.is_active]]
    table = table.assign(level=levels.to_numpy())
    table = table[table["scored"] | table.get("held_out", False)]
    return table.assign(level=_binned(table["level"]))


def _binned(levels: pd.Series) -> pd.Series:
    """Many numeric levels become a few, each named by its median."""
    if not pd.api.types.is_numeric_dtype(levels) or levels.nunique() <= MOST_LEVELS:
        return levels
    bins = pd.qcut(levels, MOST_LEVELS, labels=False, duplicates="drop")
    return levels.groupby(bins).transform("median")


def _panels(table: pd.DataFrame) -> list[tuple[str, int | None, object]]:
    """The title, step and action of each. The rarest action follows from the others."""
    steps = table["step"].unique()
    groups = table.groupby("step") if 1 < len(steps) <= MOST_STEPS else [(None, table)]
    panels = []
    for step, rows in groups:
        counts = rows["action"].value_counts().loc[lambda count: count > 0]
        shown = counts.index[: max(1, min(len(counts) - 1, MOST_PANELS // len(groups)))]
        where = "" if step is None else f" at step {step}"
        panels += [(f"Choosing {action}{where}", step, action) for action in shown]
    return panels


def _draw_rates(upper: Axes, lower: Axes, rows: pd.DataFrame, name: str, place: int) -> None:
    colour = COLOURS[place % len(COLOURS)]
    by_level = rows.groupby(["level", "participant"])[["observed", "p"]].mean().groupby("level")
    means = by_level.mean()
    levels = (
        means.index
        if pd.api.types.is_any_real_numeric_dtype(means.index)
        else means.index.astype(str)
    )
    if place == 0:
        errors = by_level.sem()["observed"].fillna(0)
        upper.errorbar(levels, means["observed"], errors, fmt="ko", ms=4, label="observed ± SE")
    upper.plot(levels, means["p"], color=colour, label=name)
    people = rows.groupby("participant")[["observed", "p"]].mean()
    lower.scatter(people["p"], people["observed"], 14, colour, alpha=0.7, linewidths=0)


def plot_recovery(result: "Recovery") -> Figure:
    """A column for each generating model, and a row for each of its parameters."""
    models = result.parameters.groupby("model", sort=False)
    if not len(models):
        raise ValueError("These models have no parameters to draw.")
    height = models.size().max()
    figure = Figure((2.9 * len(models), 2.7 * height), layout="constrained")
    estimates = result.estimates.groupby(["model", "parameter"])
    for column, ((model, quality), colour) in enumerate(zip(models, itertools.cycle(COLOURS))):
        for row, (name, r) in enumerate(zip(quality["parameter"], quality["r"], strict=True)):
            axes = figure.add_subplot(height, len(models), row * len(models) + column + 1)
            own, scale = estimates.get_group((model, name)), result.priors[model][name].scale
            axes.scatter(own["true"], own["estimate"], 6, colour, alpha=0.5, linewidths=0)
            ends = own["true"].min(), own["true"].max()
            axes.plot(ends, ends, color="grey", linewidth=0.8)
            axes.set(xscale=scale, yscale=scale, xlabel=f"true {name}", ylabel="estimate")
            axes.set_title(f"{model}: r = {r:.2f}", fontsize="medium", parse_math=False)
            for axis in (axes.xaxis, axes.yaxis) if scale in TICKS else ():
                axis.set_major_locator(ticker.FixedLocator(TICKS[scale]))
                axis.set_major_formatter("{x:g}")
            axes.minorticks_off()
            axes.spines[["top", "right"]].set_visible(False)
    return figure
