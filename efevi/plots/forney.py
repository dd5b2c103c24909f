"""One time slice of the graph that ran, in Forney style: nodes are boxes, variables lines."""

from typing import Any

import networkx as nx
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from efevi.errors import check_type
from efevi.graph import edges
from efevi.graph.forney import ACTION_PRIOR, sources
from efevi.graph.nodes import Ambiguity, Exploration
from efevi.planners.result import Plan
from efevi.plots.canvas import BLUE, GREEN, INK, RED, new_figure

Places = dict[str, tuple[float, float]]
COLUMN = 1.45
LEGEND = {
    "generative model": INK,
    "Exploration (epistemic)": RED,
    "Ambiguity (epistemic)": GREEN,
    "preference or other term": BLUE,
}


def draw_graph(plan: Plan | nx.DiGraph) -> Figure:
    """Draw a plan's graph, with its epistemic nodes marked."""
    check_type("plan", plan, Plan | nx.DiGraph, "the Plan that efevi.plan returned")
    graph = plan.graph if isinstance(plan, Plan) else plan
    places = _layout(graph)
    (left, bottom), (right, top) = np.min([*places.values()], 0), np.max([*places.values()], 0)
    figure = new_figure(max(0.85 * (right - left) + 1.2, 7), 0.62 * (top - bottom) + 1.2)
    axes = figure.subplots()
    axes.set(xlim=(left - 0.7, right + 0.7), ylim=(bottom - 1.2, top + 0.6))
    axes.axis("off")
    for start, end, variable in graph.edges(data="variable"):
        axes.plot(*zip(places[start], places[end], strict=True), color=INK, linewidth=0.9, zorder=1)
        if graph.nodes[start]["kind"] != "equality":
            _label_edge(axes, places[start], places[end], variable)
    for vertex, about in graph.nodes(data=True):
        if about["kind"] == "observation" and not graph.out_degree(vertex):
            (x, y), variable = places[vertex], about["node"].output
            axes.plot([x, x], [y, y - 1.1], color=INK, linewidth=0.9, zorder=1)
            _label_edge(axes, (x, y), (x, y - 1.3), variable)
        if about["kind"] != "port":
            _draw_node(axes, places[vertex], vertex, about)
    handles = [Patch(facecolor=_tint(c), edgecolor=c, label=name) for name, c in LEGEND.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=4, frameon=False, fontsize=8)
    return figure


def _layout(graph: nx.DiGraph) -> Places:
    """Each factor runs left to right. Actions hang above the factors, and outcomes below."""
    kinds = dict(graph.nodes(data="kind"))
    factors = [edges.name(graph.nodes[v]["node"].output) for v in graph if kinds[v] == "transition"]
    lowest = 1 - len(factors)
    places: Places = {ACTION_PRIOR: (2, 2.6), f"={edges.ACTION}": (2, 1.3)}
    places |= _reader_places(graph, lowest)
    places |= _factor_places(factors, width=max(6, *(x for x, _ in places.values())))
    for vertex in (v for v in graph if kinds[v] == "observation"):
        places[f"={graph.nodes[vertex]['node'].output}"] = (places[vertex][0], lowest - 3.05)
    return {vertex: places[vertex] for vertex in graph}


def _reader_places(graph: nx.DiGraph, lowest: int) -> Places:
    """The nodes that read the action, the states or an outcome, in a row for each."""
    kinds = dict(graph.nodes(data="kind"))
    reads = {
        vertex: {edges.kind(edge) for edge in sources(graph, vertex)}
        for vertex in graph
        if kinds[vertex] in ("term", "observation", "branch")
    }
    on_outcomes = [v for v in reads if "outcome" in reads[v]]
    below = [
        v for v in reads if reads[v] <= {"state"} or v.startswith(("Observation(", "Ambiguity("))
    ]
    above = [v for v in reads if v not in on_outcomes and v not in below]

    def modality(vertex: str) -> int:
        """Nodes of one modality stand together."""
        names = [v.partition("(")[2] for v in graph if kinds[v] == "observation"]
        own = vertex.partition("(")[2]
        return names.index(own) if own in names else len(names)

    places: Places = {vertex: (4.2 + COLUMN * place, 1.3) for place, vertex in enumerate(above)}
    for row, height in ((below, lowest - 1.8), (on_outcomes, lowest - 4.1)):
        ordered = sorted(row, key=modality)
        places |= {vertex: (2.6 + COLUMN * place, height) for place, vertex in enumerate(ordered)}
    return places


def _factor_places(factors: list[str], width: float) -> Places:
    places: Places = {}
    for lane, name in enumerate(factors):
        fork = 3.2 + (width - 3.2) * (lane + 1) / (len(factors) + 1)
        places[f"in({name})"], places[f"out({name})"] = (-0.8, -lane), (width + 0.8, -lane)
        places[f"={edges.previous(name)}"] = (0.7, -lane)
        places[f"Transition({name})"] = (2, -lane)
        places[f"={edges.state(name)}"] = (fork, -lane)
    return places


def _label_edge(axes: Axes, start: Any, end: Any, variable: str) -> None:
    kind, name = edges.kind(variable), edges.name(variable)
    text = {"action": "u(t)", "previous": f"{name}(t−1)", "state": f"{name}(t)"}.get(
        kind, f"y: {name}"
    )
    (x, y), along = np.add(start, end) / 2, start[1] == end[1]
    if along:
        x = start[0] + (1.1 if kind == "state" else 0.6)
    offset, across, down = ((0, 3), "center", "bottom") if along else ((4, -3), "left", "center")
    axes.annotate(
        text,
        (x, y),
        offset,
        textcoords="offset points",
        ha=across,
        va=down,
        size=7.5,
        style="italic",
    ).set_parse_math(False)


def _tint(colour: str) -> Any:
    return "white" if colour == INK else 0.8 + 0.2 * np.array(to_rgb(colour))


def _draw_node(axes: Axes, place: Any, vertex: str, about: dict[str, Any]) -> None:
    colours = {Exploration: RED, Ambiguity: GREEN}
    colour = colours.get(type(about.get("node")), BLUE if about["kind"] == "term" else INK)
    text = "=" if about["kind"] == "equality" else vertex.replace("(", "\n").removesuffix(")")
    box = {"boxstyle": "square,pad=0.4", "facecolor": _tint(colour), "edgecolor": colour}
    x, y = place
    axes.text(x, y, text, ha="center", va="center", size=8, bbox=box, zorder=2, parse_math=False)
