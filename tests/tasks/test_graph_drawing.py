"""The drawn graph is read back from its figure's lines and boxes, and compared with the graph."""

import itertools
import random

import networkx as nx
import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg

import efevi
from efevi import wiring
from efevi.graph import forney
from efevi.graph.nodes import Observation, Transition

TOUCH = 1e-3


def graph_of(transitions, observations, terms):
    """A slice without numbers, from what each of its nodes reads."""
    tables = [
        *(Transition(f"state:{f}", tuple(read), None, None) for f, read in transitions.items()),
        *(Observation(f"outcome:{m}", tuple(read), None, None) for m, read in observations.items()),
    ]
    variables = ["action", *(t.output for t in tables), *(f"previous:{f}" for f in transitions)]
    nodes = [efevi.Node(reads=read, name=name) for name, read in terms.items()]
    return forney.connect(tables, nodes, None, dict.fromkeys(variables, 2))


def random_graph(seed):
    chance = random.Random(seed)

    def some(variables):
        return chance.sample(variables, chance.randint(1, min(3, len(variables))))

    factors = [f"f{'x' * chance.randint(0, 20)}{f}" for f in range(chance.randint(1, 4))]
    before = ["action", *(f"previous:{f}" for f in factors)]
    after = ["action", *(f"state:{f}" for f in factors)]
    observations = {f"m{m}": some(after) for m in range(chance.randint(1, 3))}
    everything = [*before, *after[1:], *(f"outcome:{m}" for m in observations)]
    terms = {f"Term({t})": some(everything) for t in range(chance.randint(0, 5))}
    return graph_of({f: some(before) for f in factors}, observations, terms)


def overlap(first, second):
    """On each axis, the length that two rectangles (left, bottom, right, top) share."""
    return np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2])


def touches(first, second):
    return overlap(first, second).min() > -TOUCH


def crossings_in_drawing_of(graph):
    """Check that the drawing is clean and shows this graph, and count where its lines cross."""
    figure = efevi.plots.draw_graph(graph)
    (axes,) = figure.axes
    lines = [(line.get_gid(), np.sort(line.get_xydata(), 0).ravel()) for line in axes.lines]
    boxes = [(box.get_gid(), box.get_bbox().extents) for box in axes.patches]
    assert all(left == right or bottom == top for _, (left, bottom, right, top) in lines)
    assert not any(touches(a, b) for (_, a), (_, b) in itertools.combinations(boxes, 2))

    for node, box in boxes:
        met = [(variable, line) for variable, line in lines if touches(line, box)]
        if node is None:  # An equality node, where a wire leaves its variable's line.
            assert len(met) == 2 and met[0][0] == met[1][0]
            continue
        arcs = [*graph.in_edges(node, data="variable"), *graph.out_edges(node, data="variable")]
        made = getattr(graph.nodes[node].get("node"), "output", None)
        made = "action" if node == forney.ACTION_PRIOR else made
        assert sorted(v for v, _ in met) == sorted({v for *_, v in arcs} | {made} - {None})
        assert all(overlap(line, box).max() < TOUCH for _, line in met)

    crossings, joined = 0, nx.empty_graph(len(lines))
    for (i, (first, a)), (j, (second, b)) in itertools.combinations(enumerate(lines), 2):
        if touches(a, b):
            assert overlap(a, b).max() < TOUCH
            ends = [np.tile(end, 2) for end in (a[:2], a[2:], b[:2], b[2:])]
            if any(touches(end, a) and touches(end, b) for end in ends):
                assert first == second
                joined.add_edge(i, j)
            else:
                crossings += 1
    assert nx.number_connected_components(joined) == len(graph.graph["sizes"])

    renderer = FigureCanvasAgg(figure).get_renderer()
    for text in (text for text in axes.texts if text.get_text() != "="):
        area = text.get_window_extent(renderer).transformed(axes.transData.inverted()).extents
        assert not any(touches(area, line) for _, line in lines)
        around = [box for _, box in boxes if touches(area, box)]
        assert all(np.allclose(overlap(area, box), area[2:] - area[:2]) for box in around)
    return crossings


@pytest.mark.parametrize("form", ["state", "outcome", "contingent"])
def test_the_tmaze_has_no_crossing(form):
    model = efevi.tasks.tmaze().model
    graph = wiring.factor_graph(model, form, epistemic=1.0, novelty=None, extra=(), without=())
    assert crossings_in_drawing_of(graph) == 0


def test_factors_are_reordered_so_that_those_of_one_sensor_are_neighbours():
    still = {f: [f"previous:{f}"] for f in "abcd"}
    sensors = {pair: [f"state:{f}" for f in pair] for pair in ("ac", "cb", "ad")}
    assert crossings_in_drawing_of(graph_of(still, sensors, {})) == 0


def test_two_factors_that_drive_each_other_cross_once():
    coupled = dict.fromkeys("ab", ("previous:a", "previous:b"))
    assert crossings_in_drawing_of(graph_of(coupled, {"y": ["state:a"]}, {})) == 1


@pytest.mark.parametrize("seed", range(4))
def test_any_graph_is_drawn_cleanly(seed, monkeypatch):
    monkeypatch.setattr("efevi.plots.orthogonal.SEARCH_STEPS", 300)
    graph = random_graph(seed)
    assert crossings_in_drawing_of(graph) > 0 or nx.is_planar(graph)
