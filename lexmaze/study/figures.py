"""The study's figures, numbered as in the paper."""

from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter, ScalarFormatter

from lexmaze.study.diagram import task_diagram
from lexmaze.study.estimates import KEYS
from lexmaze.study.report import MEASURES
from lexmaze.study.results import Results

COLOURS = {"informative": "#0072b2", "control": "#e69f00"}
"""From the Okabe-Ito palette, which colour-blind readers can tell apart."""
STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "pdf.fonttype": 42,  # Journals ask for embedded TrueType.
    "savefig.dpi": 200,
}
_STAGES = {"target": "Target", "hint": "Hint", "answer": "Gate"}
_LINE_STYLES: Any = (
    {"color": "#0072b2", "marker": "o"},
    {"color": "#d55e00", "marker": "s", "markersize": 4, "linestyle": "--"},
)
_PERIODS = ("initial", "learned")


def save_figures(study: Results, folder: Path) -> None:
    """Write each figure as PNG and as PDF."""
    with mpl.rc_context(STYLE):
        figures = {
            "figure1": task_diagram(),
            "figure2": check_figure(study),
            "figure3": learning_figure(study),
            "figure4": decomposition_figure(study),
            "variants": variants_figure(study),
            "maps": maps_figure(study),
        }
        for name, figure in figures.items():
            figure.savefig(folder / f"{name}.png")
            figure.set_layout_engine("none")  # Laying out again would double the time.
            figure.savefig(folder / f"{name}.pdf", metadata={"CreationDate": None})


def _panels(titles: list[str], rows: int = 1, **options: Any) -> tuple[Figure, list[Axes]]:
    columns = len(titles) // rows
    figure = Figure(figsize=(min(9, 4.5 * columns), 3 * rows), layout="constrained")
    panels = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    for letter, title, axes in zip("ABCD", titles, panels, strict=False):
        axes.set_title(f"{letter}  {title}")
    return figure, panels


def check_figure(study: Results) -> Figure:
    """Belief, uncertainty and EFE along the deterministic path. The band marks the hint."""
    figure, panels = _panels(["Belief", "Uncertainty", "Expected free energy"])
    belief, uncertainty, efe = panels
    check = study.table2
    lines = {
        belief: {"q_R1": "R1", "q_R2": "R2"},
        uncertainty: {"entropy": "Entropy", "vfe": "VFE"},
        efe: {"mean_efe": "Posterior mean", "best_efe": "Best policy"},
    }
    for axes, labels in lines.items():
        for (column, label), style in zip(labels.items(), _LINE_STYLES, strict=True):
            axes.plot(check[column], label=label, **style)
    names = [_STAGES.get(stage, stage) for stage in check["stage"]]
    for axes, unit in zip(panels, ("Probability", "Nats", "Nats"), strict=True):
        for step in check["step"][check["stage"] == "hint"]:
            axes.axvspan(step - 0.4, step + 0.4, color="#d5efe3", linewidth=0)
        axes.set_xticks(check["step"], names, rotation=0 if len(names) <= 5 else 90)
        axes.set(xlabel="Stage", ylabel=unit)
        axes.legend()
    return figure


def _draw_curves(axes: Axes, curves: pd.DataFrame, variant: str, measure: str) -> None:
    """Means over streams, with ribbons of ± 1.96 standard errors."""
    chosen = curves[(curves["variant"] == variant) & (curves["measure"] == measure)]
    for condition, colour in COLOURS.items():
        curve = chosen[chosen["condition"] == condition]
        trial, mean, reach = curve["trial"], curve["mean"], 1.96 * curve["sem"]
        marker = "o" if len(curve) == 1 else ""
        axes.plot(trial, mean, color=colour, marker=marker, label=condition.capitalize())
        axes.fill_between(trial, mean - reach, mean + reach, color=colour, alpha=0.2, linewidth=0)
    axes.set_xlabel("Trial")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))


def learning_figure(study: Results) -> Figure:
    """Learning over trials. Dotted lines mark the true validities."""
    figure, panels = _panels(["Learned validity", "Hint-first policies", "Hint requests"])
    for axes, measure in zip(panels, ("validity", "p_hint", "requested_hint"), strict=True):
        _draw_curves(axes, study.curves, study.settings.variants[0], measure)
        axes.set_ylabel(MEASURES[measure])
    for condition, validity in study.settings.validities.items():
        panels[0].axhline(validity, color=COLOURS[condition], linestyle=":")
    for axes in panels[1:]:
        axes.set_ylim(bottom=0)
    panels[1].legend()
    return figure


def variants_figure(study: Results) -> Figure:
    """Hint seeking under each stopping rule."""
    figure, panels = _panels(list(study.settings.variants), sharey=True)
    for axes, variant in zip(panels, study.settings.variants, strict=True):
        _draw_curves(axes, study.curves, variant, "p_hint")
    panels[0].set(ylabel=MEASURES["p_hint"], ylim=(0, None))
    panels[0].legend()
    return figure


def decomposition_figure(study: Results) -> Figure:
    """The first decision rescored, with 95% bootstrap intervals."""
    titles = [
        "EFE gap",
        "Ablations of information gain",
        "Terms of the gap after learning",
        "Information in one hint",
    ]
    figure, (gap, ablations, terms, information) = _panels(titles, rows=2)
    estimates = study.estimates.set_index(KEYS).sort_index().loc[study.settings.variants[0]]

    def bars(axes: Axes, cells: dict[str, tuple[str, str]], label: str) -> None:
        for shift, (condition, colour) in zip((-0.19, 0.19), COLOURS.items(), strict=True):
            rows = estimates.loc[[(name, condition, period) for name, period in cells.values()]]
            places = np.arange(len(cells)) + shift
            axes.bar(places, rows["mean"], 0.36, color=colour, label=condition.capitalize())
            axes.vlines(places, rows["low"], rows["high"], color="black", linewidth=1.2)
        axes.axhline(0, color="black", linewidth=0.8)
        axes.set(xticks=range(len(cells)), xticklabels=list(cells), ylabel=label)

    bars(gap, {p.capitalize(): ("efe_gap", p) for p in _PERIODS}, "G(answer) − G(hint), nats")
    bars(information, {p.capitalize(): ("hint_information", p) for p in _PERIODS}, "Nats")
    shares = {
        "Utility": ("utility", "learned"),
        "Feedback\ninformation": ("feedback_gain", "learned"),
        "Hint\ninformation": ("hint_gain", "learned"),
    }
    bars(terms, shares, "Hint first − answer first, nats")
    scorings = {
        "Full EFE,\ninitial": ("p_hint", "initial"),
        "Full EFE,\nlearned": ("p_hint", "learned"),
        "No hint gain,\nlearned": ("p_hint_without_hint_gain", "learned"),
        "No gain,\nlearned": ("p_hint_without_gain", "learned"),
    }
    bars(ablations, scorings, MEASURES["p_hint"])
    figure.legend(*gap.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure


def maps_figure(study: Results) -> Figure:
    """p(hint first) over validity and cost at each mapped horizon, and over horizons."""
    by_horizon = dict(list(study.map_cost.groupby("horizon")))
    titles = [f"Horizon {horizon}" for horizon in by_horizon]
    figure, panels = _panels([*titles, f"Cost {study.settings.cost:g}"])
    for axes, cells in zip(panels, by_horizon.values(), strict=False):
        grid = cells.pivot(index="cost", columns="validity", values="p_hint")
        shades = axes.contourf(grid.columns, grid.index, grid.clip(0, 1), np.linspace(0, 1, 11))
        axes.set(xlabel="Expected validity", ylabel="Cost of a step at the hint")
    figure.colorbar(shades, ax=panels[-2], label=MEASURES["p_hint"])

    lines, curves = panels[-1], study.map_horizon.groupby("validity")
    colours = mpl.colormaps["plasma"](np.linspace(0.85, 0, len(curves)))
    for (validity, curve), colour in zip(curves, colours, strict=True):
        lines.plot(curve["horizon"], curve["p_hint"], color=colour, label=f"{validity:g}")
    lines.set(xscale="log", xticks=[2, 4, 10, 30, 100], ylim=(0, 1))
    lines.set(xlabel="Horizon", ylabel=MEASURES["p_hint"])
    lines.xaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
    lines.legend(title="Validity", loc="center left", bbox_to_anchor=(1, 0.5), reverse=True)
    return figure
