"""Lay out a Forney graph with all lines at right angles, and with as few crossings as can be found.

Every node has a row and a column to itself, so no line can run through a box. A variable is a
horizontal line in the row of the node that generates it, and a vertical wire joins that line to
each node that reads it. The order of the rows and columns decides which lines cross, so it is
searched first. Rows and columns then move together as far as they can without changing that.
"""

import itertools
import math
import random
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import networkx as nx
import numpy as np
from scipy import optimize, sparse

from efevi.graph import edges
from efevi.graph.forney import ACTION_PRIOR, sources

Point = tuple[float, float]
Column = str | tuple[str, str]
"""A node, or the wire (reader, variable) from a previous state, which needs its own column."""

# Lengths are in points.
PITCH, SIDE_PITCH, JUNCTION, GAP = 14.0, 8.0, 11.0, 12.0
LEFT, RIGHT = ("", "left"), ("", "right")
FAR_APART = 1e4
SEARCH_STEPS, SEARCH_WORK = 6000, 300_000
"""The search takes this many steps, or fewer if steps × wires would pass the work."""


class Layout(NamedTuple):
    """Where everything goes, with y growing upward."""

    boxes: dict[str, tuple[Point, Point]]
    """The centre and the size of each node."""
    lines: list[tuple[str, Point, Point]]
    """A variable and the ends of one straight piece of it, from left to right or bottom to top."""
    junctions: list[Point]
    """The equality nodes, each of which joins three lines."""
    labels: dict[str, Point]
    """Where each variable's line begins."""


class _Slice(NamedTuple):
    """What the layout needs to know of the graph."""

    sizes: dict[str, Point]
    label_widths: Mapping[str, float]
    row_of: dict[str, str]
    """For each variable, the node in whose row it runs."""
    outputs: dict[str, str]
    reads: dict[str, list[str]]
    """The variables that reach each node by a vertical wire."""
    reads_previous: dict[str, list[str]]
    """The previous states that reach its left side, apart from a transition's own."""
    through: set[str]
    """The variables whose lines run on, to the next slice or into their own factor's transition."""

    @property
    def transitions(self) -> list[str]:
        return [node for node, edge in self.outputs.items() if edges.kind(edge) == "state"]


def lay_out(
    graph: nx.DiGraph, least_sizes: Mapping[str, Point], label_widths: Mapping[str, float]
) -> Layout:
    """The layout of one time slice, given the room that each node's and variable's text needs."""
    piece = _read(graph, least_sizes, label_widths)
    columns, rows = _untangle(piece, _first_columns(piece), _first_rows(piece))
    return _route(piece, *_compact(piece, columns, rows))


def _read(
    graph: nx.DiGraph, least_sizes: Mapping[str, Point], label_widths: Mapping[str, float]
) -> _Slice:
    outputs = {ACTION_PRIOR: edges.ACTION} | {
        node: about["node"].output
        for node, about in graph.nodes(data=True)
        if about["kind"] in ("transition", "observation")
    }
    row_of = {edge: node for node, edge in outputs.items()}
    piece = _Slice({}, label_widths, row_of, outputs, {}, {}, set())
    for node in piece.transitions:
        own = edges.previous(edges.name(outputs[node]))
        row_of[own] = node
        piece.through.update({outputs[node]}, {own} & sources(graph, node).keys())
    for node, (width, height) in least_sizes.items():
        read = [edge for edge in sources(graph, node) if piece.row_of[edge] != node]
        previous = [edge for edge in read if edges.kind(edge) == "previous"]
        piece.reads[node] = [edge for edge in read if edge not in previous]
        piece.reads_previous[node] = previous
        # A transition's own line takes the middle of its side, and the rest may share one half.
        on_side = 2 * len(previous) + 1 if node in outputs else len(previous)
        width = max(width, PITCH * len(piece.reads[node]))
        piece.sizes[node] = (width, max(height, SIDE_PITCH * on_side))
    return piece


def _first_columns(piece: _Slice) -> list[Column]:
    """Time runs left to right, and the nodes of one modality stand together."""
    modalities = [edge for edge in piece.outputs.values() if edges.kind(edge) == "outcome"]

    def place(node: str) -> int:
        own = [
            m
            for m, edge in enumerate(modalities)
            if edge in piece.reads[node] or node.endswith(f"({edges.name(edge)})")
        ]
        is_early = piece.reads_previous[node] and not {*piece.reads[node]} & {*modalities}
        return -1 if is_early else max(own, default=len(modalities))

    first = [ACTION_PRIOR, *piece.transitions]
    wires = [(node, edge) for node, previous in piece.reads_previous.items() for edge in previous]
    return [*wires, *first, *sorted((n for n in piece.sizes if n not in first), key=place)]


def _first_rows(piece: _Slice) -> list[str]:
    """From the top down, with each node in the middle of the lines that it reads."""
    depths = {node: float(row) for row, node in enumerate(piece.transitions)}
    steered = [depths[node] for node in piece.transitions if edges.ACTION in piece.reads[node]]
    depths[ACTION_PRIOR] = float(np.median(steered or [0])) - 0.2
    for node in (node for node in piece.sizes if node not in depths):
        read = [depths[piece.row_of[e]] for e in piece.reads[node] + piece.reads_previous[node]]
        depths[node] = float(np.median(read or [0])) + (-0.3 if piece.reads_previous[node] else 0.1)
    return sorted(depths, key=depths.__getitem__)


def _untangle(
    piece: _Slice, columns: list[Column], rows: list[str]
) -> tuple[list[Column], list[str]]:
    """The best orders that simulated annealing finds. Its seed is fixed, so pictures repeat."""
    # A line leaves its node to the right, and a previous state enters its transition from the left.
    before: list[tuple[Column, Column]] = [
        (piece.row_of[edge], node) for node, read in piece.reads.items() for edge in read
    ]
    for wire in (column for column in columns if isinstance(column, tuple)):
        before += [(wire, wire[0]), (wire, piece.row_of[wire[1]])]

    def cost(columns: list[Column], rows: list[str]) -> float:
        x = {column: FAR_APART * place for place, column in enumerate([LEFT, *columns, RIGHT])}
        if any(x[left] > x[right] for left, right in before):
            return math.inf
        return _tangle(_route(piece, x, {n: -FAR_APART * place for place, n in enumerate(rows)}))

    chance = random.Random(0)
    best = present = (cost(columns, rows), columns, rows)
    steps = min(SEARCH_STEPS, SEARCH_WORK // max(len(before), 1))
    for step in range(steps):
        if best[0] < 1:
            break
        _, columns, rows = present
        columns, rows = (
            (_shuffled(columns, chance), rows)
            if step % 3 == 0
            else (columns, _shuffled(rows, chance))
        )
        tried, temperature = cost(columns, rows), 0.4 * (1 - step / steps)
        if tried <= present[0] + temperature * chance.expovariate(1):
            present = (tried, columns, rows)
            best = present if tried < best[0] else best
    return best[1:]


def _shuffled(order: list, chance: random.Random) -> list:
    """The order with a few neighbours moved elsewhere."""
    start = chance.randrange(len(order))
    end = start + chance.choice((1, 1, 1, 2, 3, 4))
    rest = order[:start] + order[end:]
    place = chance.randint(0, len(rest))
    return rest[:place] + order[start:end][:: chance.choice((1, -1))] + rest[place:]


def _tangle(layout: Layout) -> float:
    """The number of crossings, plus a fraction that grows with the length of the lines."""
    ends = np.array([(*start, *end) for _, start, end in layout.lines])
    is_level = ends[:, 1] == ends[:, 3]
    (left, y, right, _), (x, low, _, high) = ends[is_level].T[..., None], ends[~is_level].T
    crossings = ((left < x) & (x < right) & (low < y) & (y < high)).sum()
    length = (ends[:, 2:] - ends[:, :2]).sum() / (len(ends) * np.ptp(ends))
    return float(crossings + length)


def _route(piece: _Slice, x: Mapping[Column, float], y: Mapping[str, float]) -> Layout:
    """All lines, given the position of each column and row."""
    layout = Layout({n: ((x[n], y[n]), size) for n, size in piece.sizes.items()}, [], [], {})
    taps: dict[str, list[float]] = {edge: [] for edge in piece.row_of}
    for node in piece.sizes:
        for edge, across, level in _wire_ends(piece, node, x, y):
            low, high = sorted((level, y[piece.row_of[edge]]))
            layout.lines.append((edge, (across, low), (across, high)))
            if edge in piece.reads_previous[node]:
                side = x[node] - piece.sizes[node][0] / 2
                layout.lines.append((edge, (across, level), (side, level)))
            taps[edge].append(across)

    for edge, node in piece.row_of.items():
        half, kind, stops = piece.sizes[node][0] / 2, edges.kind(edge), sorted(taps[edge])
        start = x[LEFT] if kind == "previous" else x[node] + half
        if edge in piece.through:
            end = x[node] - half if kind == "previous" else x[RIGHT]
        else:  # The line turns into its last reader's wire.
            end = stops.pop() if stops else start + piece.label_widths[edge]
        layout.lines.append((edge, (start, y[node]), (end, y[node])))
        layout.junctions.extend((stop, y[node]) for stop in stops)
        layout.labels[edge] = (start, y[node])
    return layout


def _wire_ends(
    piece: _Slice, node: str, x: Mapping[Column, float], y: Mapping[str, float]
) -> list[tuple[str, float, float]]:
    """For each variable that a node reads, the point where its vertical wire leaves off."""
    ends = []
    read, previous = piece.reads[node], piece.reads_previous[node]
    rise = {edge: y[piece.row_of[edge]] - y[node] for edge in read + previous}
    for side in (1, -1):
        # Lines come from the left, so the nearest may end before the others' wires pass.
        straight = sorted((e for e in read if side * rise[e] > 0), key=lambda e: abs(rise[e]))
        border = y[node] + side * piece.sizes[node][1] / 2
        for place, edge in enumerate(straight):
            ends.append((edge, x[node] + PITCH * (place - (len(straight) - 1) / 2), border))
        # Wires that turn a corner nest, with the leftmost closest to the middle of the box.
        bent = sorted((e for e in previous if side * rise[e] > 0), key=lambda e: x[node, e])
        middle = sum(math.copysign(0.5, rise[edge]) for edge in previous)
        nearest = side if node in piece.outputs else side / 2 - middle
        for place, edge in enumerate(bent):
            ends.append((edge, x[node, edge], y[node] + SIDE_PITCH * (nearest + side * place)))
    return ends


def _compact(
    piece: _Slice, columns: list[Column], rows: list[str]
) -> tuple[dict[Column, float], dict[str, float]]:
    """Positions for the columns and rows that keep the crossings and make the lines short."""
    rows_in: dict[Column, list[str]] = dict.fromkeys((LEFT, RIGHT), piece.transitions)
    reach: dict[Column, Point] = {RIGHT: (0, 0)}
    previous = [w for edge, w in piece.label_widths.items() if edges.kind(edge) == "previous"]
    reach[LEFT] = (0, max(previous))
    for column in columns:
        if isinstance(column, tuple):
            rows_in[column] = [column[0], piece.row_of[column[1]]]
            reach[column] = (JUNCTION / 2, JUNCTION / 2)
        else:
            rows_in[column] = [column, *(piece.row_of[edge] for edge in piece.reads[column])]
            half = piece.sizes[column][0] / 2
            reach[column] = (half, half + piece.label_widths.get(piece.outputs.get(column, ""), 0))
    columns = [LEFT, *columns, RIGHT]
    columns_in = {row: [c for c in columns if row in rows_in[c]] for row in rows}
    halves = {row: piece.sizes[row][1] / 2 for row in rows}

    def row_span(row: str) -> Point:
        return columns.index(columns_in[row][0]), columns.index(columns_in[row][-1]) + 1

    y = _pack(rows[::-1], {r: (h, h) for r, h in halves.items()}, row_span, [*rows_in.values()])

    def column_span(column: Column) -> Point:
        touched = rows if column in (LEFT, RIGHT) else rows_in[column]
        low = min(y[row] - halves[row] for row in touched)
        return low, max(y[row] + halves[row] for row in touched) + GAP - 1

    return _pack(columns, reach, column_span, [*columns_in.values()]), y


def _pack(
    order: Sequence, reach: Mapping, span: Callable[..., Point], joined: Sequence[Sequence]
) -> dict:
    """Positions along one axis, as a linear program that minimises the length of the lines.

    Each item reaches some way back and ahead. Two items keep their order, and a gap between them,
    if their spans on the other axis overlap. A line runs through each group in `joined`.
    """
    spans, pairs, distances = [span(item) for item in order], [], []
    for i, j in itertools.combinations(range(len(order)), 2):
        if spans[i][0] < spans[j][1] and spans[j][0] < spans[i][1]:
            pairs.append((i, j))
            distances.append(reach[order[i]][1] + GAP + reach[order[j]][0])
    lengths = np.full(len(order), 0.1 / len(order))  # Among equals, line things up at the start.
    for group in joined:
        places = [order.index(item) for item in group]
        lengths[min(places)] -= 1
        lengths[max(places)] += 1
    entries = np.tile([1, -1], len(pairs)), (np.arange(2 * len(pairs)) // 2, np.ravel(pairs))
    matrix = sparse.coo_array(entries, (len(pairs), len(order))) if pairs else None
    result = optimize.linprog(lengths, matrix, -np.array(distances) if pairs else None)
    return dict(zip(order, result.x.tolist(), strict=True))
