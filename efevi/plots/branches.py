"""A contingent plan as a graph of beliefs, actions and outcomes."""

from collections.abc import Mapping, Sequence
from typing import Any

import networkx as nx
from matplotlib.figure import Figure

from efevi.errors import check_type
from efevi.planners.result import Plan
from efevi.plots.canvas import BLUE, GREY, INK, new_figure

LONGEST_LABEL = 26


def draw_branches(plan: Plan, steps: int = 6, min_probability: float = 0.03) -> Figure:
    """Draw the first `steps` of a `ClosedLoop` plan, without its least probable branches.

    A box shows the action, and each factor's most probable state. An arrow shows its chance, and
    the outcomes that set it apart.
    """
    check_type("plan", plan, Plan, "the Plan that efevi.plan returned")
    graph = plan.contingent.to_networkx(min_probability)
    graph = graph.subgraph([vertex for vertex in graph if vertex[0] < steps])
    places = _layout(graph)
    width, height = (1 + max(values) - min(values) for values in zip(*places.values(), strict=True))
    figure = new_figure(2.5 * width, 0.95 * height + 0.3)
    axes = figure.subplots()
    axes.set(xlim=(-0.45, width - 0.55), ylim=(-height / 2, height / 2))
    axes.axis("off")
    text: dict[str, Any] = {"ha": "center", "va": "center", "parse_math": False, "color": INK}
    for (start, end), arc in graph.edges.items():
        (x, y), (x_end, y_end) = places[start], places[end]
        arrow = {"arrowstyle": "-|>", "color": GREY, "linewidth": 0.7 + 1.6 * arc["chance"]}
        axes.annotate("", (x_end - 0.27, y_end), (x + 0.27, y), arrowprops=arrow)
        if arc["chance"] < 0.995:
            rivals = [o for _, _, seen in graph.out_edges(start, data="outcomes") for o in seen]
            label = f"{_telling(arc['outcomes'], rivals)}\n{arc['chance']:.0%}"
            blank = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
            axes.text(x + 0.52, y + 0.55 * (y_end - y), label, size=7, bbox=blank, **text)
    box = {"boxstyle": "round,pad=0.4", "facecolor": "#eaf1f9", "edgecolor": BLUE}
    for vertex, about in graph.nodes(data=True):
        lines = [f"→ {about['action']}", *map(_likeliest, about["belief"].items())]
        axes.text(*places[vertex], "\n".join(lines), size=8, bbox=box, **text)
    return figure


def _layout(graph: nx.DiGraph) -> dict[Any, tuple[float, float]]:
    """One column per step, with each box near those that lead to it."""
    places: dict[Any, tuple[float, float]] = {}

    def pull(vertex: Any) -> float:
        heights = [places[parent][1] for parent in graph.predecessors(vertex)]
        return sum(heights) / max(len(heights), 1)

    for step in sorted({step for step, _ in graph}):
        layer = sorted((vertex for vertex in graph if vertex[0] == step), key=pull)
        places |= {vertex: (step, row - (len(layer) - 1) / 2) for row, vertex in enumerate(layer)}
    return places


def _short(label: Any) -> str:
    text = " ".join(map(str, label)) if isinstance(label, tuple) else str(label)
    return text if len(text) <= LONGEST_LABEL else text[: LONGEST_LABEL - 1] + "…"


def _likeliest(factor: tuple[str, Mapping[Any, float]]) -> str:
    name, chances = factor
    state = max(chances, key=chances.__getitem__)
    return f"{name}: {_short(state)}" + (f" {chances[state]:.0%}" if chances[state] < 0.995 else "")


def _telling(outcomes: Sequence[tuple[Any, ...]], rivals: Sequence[tuple[Any, ...]]) -> str:
    """An arc's outcomes, in the modalities that differ between its node's arcs."""
    differing = [m for m, labels in enumerate(zip(*rivals, strict=True)) if len(set(labels)) > 1]
    shown = [tuple(_short(outcome[m]) for m in differing or [0]) for outcome in outcomes]
    return _short(" / ".join(dict.fromkeys(" ".join(labels) for labels in shown)))
