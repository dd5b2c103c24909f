"""Time and memory over the horizon, on the lexical T-maze."""

from pathlib import Path
from typing import Any

import jax
from matplotlib.figure import Figure

import efevi
from comparisons.benchmarks.pairs import pymdp_planner, time_plan
from comparisons.benchmarks.timing import Timing, markdown, prepare
from lexmaze import lexical_model

HORIZONS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 100, 1000, 10_000)
GAMMA = 4.0
COLOURS = {"pymdp": "#c9503c", "efevi": "#2f6fb3"}


def measure() -> list[Timing]:
    return [time_plan(f"horizon {h:,}", lexical_model(), h, gamma=GAMMA) for h in HORIZONS]


def main(out: Path) -> list[Timing]:
    """Print the timings, and plot them in `out`."""
    prepare()
    timings = measure()
    print(markdown(timings))
    efevi.plots.save(plot(timings), out / "speed.png")
    print(f"\nWrote {out / 'speed.png'}")
    return timings


def _bytes(side: str, horizon: int) -> int:
    """What XLA sets aside to run one plan, and for pymdp its table of policies."""
    model = lexical_model()
    if side == "pymdp":
        run, argument = pymdp_planner(model, horizon, GAMMA)
        held = 4 * model.num_actions**horizon * horizon * len(model.factors)
    else:
        run = jax.jit(lambda gamma: efevi.plan(model, horizon=horizon, gamma=gamma).policy)
        argument, held = GAMMA, 0  # type: ignore[assignment]
    usage: Any = run.lower(argument).compile().memory_analysis()
    return usage.temp_size_in_bytes + usage.output_size_in_bytes + held


def plot(timings: list[Timing]) -> Figure:
    figure = Figure((9, 3.3), dpi=110, layout="constrained")
    time, memory = figure.subplots(1, 2)
    for side, colour in COLOURS.items():
        ran = {
            h: getattr(t, side) for h, t in zip(HORIZONS, timings, strict=True) if getattr(t, side)
        }
        style = {"color": colour, "marker": "o", "markersize": 4}
        time.loglog(list(ran), [s.warm for s in ran.values()], label=f"{side}, warm", **style)
        time.loglog(
            list(ran), [s.cold for s in ran.values()], ":", color=colour, label=f"{side}, cold"
        )
        memory.loglog(list(ran), [_bytes(side, h) / 1e6 for h in ran], label=side, **style)
    for axes, title, unit in (
        (time, "Time for one plan", "seconds"),
        (memory, "Working memory", "MB"),
    ):
        axes.set(title=title, xlabel="horizon", ylabel=unit)
        axes.set_xticks([1, 4, 10, 100, 1000, 10_000], ["1", "4", "10", "100", "1,000", "10,000"])
        axes.spines[["top", "right"]].set_visible(False)
    time.legend(frameon=False, fontsize=8, ncols=2, loc="upper right")
    memory.legend(frameon=False, fontsize=8)
    return figure
