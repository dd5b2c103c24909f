"""What an agent believed, chose and expected at each step of an episode, for any model."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.ticker import MaxNLocator

from efevi.agents.episodes import Episode
from efevi.errors import check_type
from efevi.model.structure import Variable, position
from efevi.plots.canvas import INK, RED, new_figure

MOST_ROWS = 16
"""Of a variable with more values, only those that were ever most probable are shown."""


def plot_beliefs(episode: Episode, factors: Sequence[int | str] | None = None) -> Figure:
    """The marginal of each factor after each observation, by default of all factors."""
    _check_episode(episode)
    named = episode.model.factors
    chosen = [position(named, key, "factor") for key in factors or range(len(named))]
    heights = [1 + min(named[f].size, MOST_ROWS) for f in chosen]
    figure = new_figure(7, 0.7 + 0.3 * len(chosen) + 0.17 * sum(heights))
    panels = figure.subplots(len(chosen), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axes, f in zip(panels, chosen, strict=True):
        chances = np.array([moment.belief[f] for moment in episode.moments])
        image, _ = _draw_chances(axes, named[f], chances)
        axes.set_title(f"Belief: {named[f].name}", size=10, loc="left", parse_math=False)
    panels[-1].set_xlabel("step")
    figure.colorbar(image, ax=panels, label="probability", aspect=30)
    return figure


def plot_action_probs(episode: Episode) -> Figure:
    """The plan's probability of each action at each step, and the action that was taken."""
    _check_episode(episode)
    action, taken = episode.model.action, episode.actions
    # A plan that is being followed leaves no choice.
    chances = np.array(
        [
            moment.plan.action_probs if moment.plan else np.arange(action.size) == moment.action
            for moment in episode.moments[: len(taken)]
        ],
        float,
    )
    figure = new_figure(7, 1.3 + 0.22 * min(action.size, MOST_ROWS))
    axes = figure.subplots()
    image, shown = _draw_chances(axes, action, chances)
    marks = [(step, shown.index(u)) for step, u in enumerate(taken) if u in shown]
    axes.plot(*zip(*marks, strict=True), "o", color=RED, markersize=4)
    axes.set_title("Action probabilities, with a dot for the action taken", size=10, loc="left")
    axes.set_xlabel("step")
    figure.colorbar(image, label="probability")
    return figure


def plot_terms(episode: Episode) -> Figure:
    """G of the plan made at each step, and each node's share of it. Lower is better."""
    _check_episode(episode)
    plans = {step: m.plan for step, m in enumerate(episode.moments) if m.plan and not m.plan.status}
    figure = new_figure(7, 3.4)
    axes = figure.subplots()
    for name in next(iter(plans.values())).terms:
        shares = [float(plan.terms[name].sum()) for plan in plans.values()]
        if not np.allclose(shares, 0, atol=1e-5):
            axes.plot(list(plans), shares, ".-", label=name)
    axes.plot(list(plans), [p.efe for p in plans.values()], "o--", color=INK, label="G, their sum")
    axes.set(xlabel="step", ylabel="share of G (nats)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.spines[["top", "right"]].set_visible(False)
    for text in figure.legend(loc="outside right upper", frameon=False, fontsize=8).get_texts():
        text.set_parse_math(False)
    return figure


def _check_episode(episode: Episode) -> None:
    check_type("episode", episode, Episode, "one of the episodes that efevi.run_episodes yields")
    if not episode.actions:
        raise ValueError("This episode ended before any action, so there is nothing to plot.")


def _draw_chances(
    axes: Axes, variable: Variable, chances: np.ndarray
) -> tuple[AxesImage, list[int]]:
    """A column for each step. Also returns the values that have a row."""
    shown = sorted(np.argsort(-chances.max(0), kind="stable")[:MOST_ROWS].tolist())
    image = axes.imshow(chances[:, shown].T, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    labels = [str(variable.label(value)) for value in shown]
    axes.set_yticks(range(len(shown)), labels, size=8, parse_math=False)
    if variable.size > len(shown):
        axes.set_ylabel(f"{len(shown)} of {variable.size:,}", size=8)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return image, shown
