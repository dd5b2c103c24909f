"""What leads the benchmark page: a summary, a plot, and the cases in which efevi is behind."""

import collections
import dataclasses
import statistics
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from comparisons.benchmarks.timing import Timing, duration, table, times

AIM, SHORT = 2, 1e-4
"""Warm, efevi aims to be this many times as fast wherever pymdp takes over so many seconds."""
CALLS = {
    "horizon": "plan: lexical,",
    "stochastic": "plan:",
    "shapes": "plan:",
    "closed-loop": "ClosedLoop: lexical,",
    "smoothing": "smooth:",
    "hook": "pymdp's rollout with the hook:",
    "study": "lexical study:",
    "fitting": "fitting:",
}
"""What a section times, where the names of its cases do not begin with that."""
STYLES = {
    "plan": ("#2f6fb3", "o"),
    "Agent.step": ("#d9822b", "s"),
    "rollout": ("#3a9a5c", "^"),
    "update": ("#8a5fb0", "v"),
    "in your own jit": ("#c9503c", "D"),
    "other calls": ("#8c8c8c", "P"),
}


def named_by_call(sections: Mapping[str, Sequence[Timing]]) -> list[Timing]:
    """The cases of all sections, each named as ``call: case``."""
    return [
        dataclasses.replace(timing, case=f"{CALLS.get(section, '')} {timing.case}".strip())
        for section, timings in sections.items()
        for timing in timings
    ]


def _call(timing: Timing) -> str:
    return timing.case.partition(":")[0]


def summary(timings: Sequence[Timing]) -> str:
    """One row for each call."""
    by_call = collections.defaultdict(list)
    for timing in timings:
        by_call[_call(timing)].append(timing)

    def cells(cases: Sequence[Timing], kind: str) -> list[str]:
        ratios = [case.ratio(kind) for case in cases]
        spread = f" ({times(min(ratios))} to {times(max(ratios))})" * (len(ratios) > 1)
        return [times(statistics.median(ratios)) + spread, str(sum(r < 1 for r in ratios))]

    header = ["Call", "Cases", "Warm: median (range)", "Slower", "Cold: median (range)", "Slower"]
    rows = [
        [call, str(len(cases)), *cells(cases, "warm"), *cells(cases, "cold")]
        for call, cases in sorted(by_call.items(), key=lambda item: -len(item[1]))
    ]
    return table(header, rows)


def behind(timings: Sequence[Timing], kind: str) -> str:
    """Every case that is slower than pymdp or, warm, short of the aim. The worst comes first."""

    def aim(timing: Timing) -> float:
        assert timing.pymdp is not None
        return AIM if kind == "warm" and timing.pymdp.warm > SHORT else 1

    cases = sorted((t for t in timings if t.ratio(kind) < aim(t)), key=lambda t: t.ratio(kind))
    rows = [
        [
            case.case,
            *(duration(getattr(side, kind)) for side in (case.efevi, case.pymdp)),
            times(case.ratio(kind)),
        ]
        for case in cases
    ]
    count = f"{len(cases)} of {len(timings)} cases."
    return f"{count}\n\n{table(['Case', 'efevi', 'pymdp', 'Ratio'], rows)}" if rows else count


def plot(timings: Sequence[Timing]) -> Figure:
    """Each case's time in efevi against its time in pymdp."""

    def style(timing: Timing) -> str:
        call = _call(timing)
        return "in your own jit" if "in jit" in call else call if call in STYLES else "other calls"

    figure = Figure((9, 4.6), dpi=110, layout="constrained")
    titles = {"warm": "Warm: a later call", "cold": "Cold: the first call, which compiles"}
    for axes, (kind, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        # A model is built without compiling, which would squeeze all the other cold times.
        shown = [t for t in timings if kind == "warm" or _call(t) != "Model"]
        seconds = np.array([[getattr(t.pymdp, kind), getattr(t.efevi, kind)] for t in shown])
        for name, (colour, marker) in STYLES.items():
            points = seconds[[style(timing) == name for timing in shown]].T
            axes.scatter(*points, s=16, c=colour, marker=marker, alpha=0.8, lw=0, label=name)
        ends = np.array([seconds.min() / 2, seconds.max() * 2])
        axes.fill_between(ends, ends, ends[1], color="#f4f4f4", zorder=0)
        axes.plot(ends, ends, color="#555555", lw=0.8, zorder=0)
        axes.text(0.04, 0.93, "pymdp is faster", transform=axes.transAxes, color="#555555")
        axes.text(0.96, 0.04, "efevi is faster", transform=axes.transAxes, ha="right")
        axes.set(xscale="log", yscale="log", xlim=ends, ylim=ends, title=title)
        axes.set(xlabel="pymdp", ylabel="efevi")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(lambda value, _: duration(value))
        axes.spines[["top", "right"]].set_visible(False)
    handles = axes.get_legend_handles_labels()
    figure.legend(*handles, loc="outside lower center", ncols=len(STYLES), frameon=False)
    return figure
