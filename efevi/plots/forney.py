"""One time slice of the graph that ran, in Forney style: nodes are boxes, variables lines."""

from typing import Any

import networkx as nx
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.patches import Patch, Rectangle
from matplotlib.textpath import text_to_path

from efevi.errors import check_type
from efevi.graph import edges
from efevi.graph.nodes import Ambiguity, Exploration
from efevi.planners.result import Plan
from efevi.plots.canvas import BLUE, GREEN, INK, RED, new_figure
from efevi.plots.orthogonal import JUNCTION, Layout, Point, lay_out

LEGEND = {
    "generative model": INK,
    "Exploration (epistemic)": RED,
    "Ambiguity (epistemic)": GREEN,
    "preference or other term": BLUE,
}
NODE_FONT: dict[str, Any] = {"size": 8}
VARIABLE_FONT: dict[str, Any] = {"size": 7.5, "style": "italic"}
# Lengths are in points.
PADDING, BOX_HEIGHT, MARGIN, LEGEND_WIDTH, LEGEND_HEIGHT = 5, 26, 10, 520, 26


def draw_graph(plan: Plan | nx.DiGraph) -> Figure:
    """Draw a plan's graph, with its epistemic nodes marked.

    Lines meet only at ``=`` boxes. Where two lines cross without one, they are not joined.
    """
    check_type("plan", plan, Plan | nx.DiGraph, "the Plan that efevi.plan returned")
    graph = plan.graph if isinstance(plan, Plan) else plan
    captions = {
        node: node.replace("(", "\n", 1).removesuffix(")") if "(" in node else node
        for node, kind in graph.nodes(data="kind")
        if kind not in ("port", "equality")
    }
    sizes = {node: (_width(text, NODE_FONT), BOX_HEIGHT) for node, text in captions.items()}
    label_widths = {edge: _width(_label(edge), VARIABLE_FONT) for edge in graph.graph["sizes"]}
    layout = lay_out(graph, sizes, label_widths)

    figure, axes = _figure_around(layout)
    for edge, start, end in layout.lines:
        axes.plot(*zip(start, end, strict=True), color=INK, linewidth=0.9, zorder=1, gid=edge)
    for edge, (x, y) in layout.labels.items():
        axes.text(x + PADDING, y + 2, _label(edge), va="bottom", parse_math=False, **VARIABLE_FONT)
    for node, (centre, size) in layout.boxes.items():
        _draw_box(axes, centre, size, captions[node], _colour(graph.nodes[node])).set_gid(node)
    for centre in layout.junctions:
        _draw_box(axes, centre, (JUNCTION, JUNCTION), "=", INK)
    handles = [Patch(facecolor=_tint(c), edgecolor=c, label=name) for name, c in LEGEND.items()]
    figure.legend(handles=handles, loc="lower center", ncols=4, frameon=False, fontsize=8)
    return figure


def _figure_around(layout: Layout) -> tuple[Figure, Axes]:
    """A figure whose data are in points, so that the text fits the boxes that were sized for it."""
    centres, sizes = np.swapaxes([*layout.boxes.values()], 0, 1)
    points = [*(centres - sizes / 2), *(centres + sizes / 2), *(end for *_, end in layout.lines)]
    points += layout.labels.values()
    (left, bottom), (right, top) = np.min(points, 0) - MARGIN, np.max(points, 0) + MARGIN
    spare, bottom = max(LEGEND_WIDTH - (right - left), 0), bottom - LEGEND_HEIGHT
    figure = new_figure((right - left + spare) / 72, (top - bottom) / 72)
    figure.set_layout_engine("none")
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set(xlim=(left - spare / 2, right + spare / 2), ylim=(bottom, top))
    axes.axis("off")
    return figure, axes


def _label(edge: str) -> str:
    name = edges.name(edge)
    labels = {"action": "u(t)", "previous": f"{name}(t−1)", "state": f"{name}(t)"}
    return labels.get(edges.kind(edge), f"y: {name}")


def _width(text: str, font: dict[str, Any]) -> float:
    measure, properties = text_to_path.get_text_width_height_descent, FontProperties(**font)
    return max(measure(line, properties, False)[0] for line in text.split("\n")) + 2 * PADDING


def _colour(about: dict[str, Any]) -> str:
    colours = {Exploration: RED, Ambiguity: GREEN}
    return colours.get(type(about.get("node")), BLUE if about["kind"] == "term" else INK)


def _tint(colour: str) -> Any:
    return "white" if colour == INK else 0.8 + 0.2 * np.array(to_rgb(colour))


def _draw_box(axes: Axes, centre: Point, size: Point, text: str, colour: str) -> Rectangle:
    (x, y), (width, height) = centre, size
    box = Rectangle((x - width / 2, y - height / 2), width, height, zorder=2)
    box.set(facecolor=_tint(colour), edgecolor=colour)
    axes.add_patch(box)
    axes.text(x, y, text, ha="center", va="center", parse_math=False, **NODE_FONT)
    return box
