"""Join nodes into a Forney graph, in which a variable that three nodes share gets an equality."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from jax import Array

from efevi.errors import listing
from efevi.graph import edges
from efevi.graph.nodes import Node, Observation, Transition

if TYPE_CHECKING:
    import networkx as nx

ACTION_PRIOR = "Action prior"
BRANCH = "Branch"


def connect(
    tables: Iterable[Transition | Observation],
    terms: Iterable[Node],
    log_action_prior: Array | None,
    sizes: Mapping[str, int],
    branch_on: Iterable[str] = (),
) -> "nx.DiGraph":
    """The graph of one time slice.

    Each vertex has a `kind` and most have a `node`. Each arc has a `variable`, and points from the
    node that generates it. Vertices of kind ``port`` end the half-edges to neighbouring slices.
    A vertex of kind ``branch`` reads the outcomes that later actions may depend on.
    """
    import networkx as nx  # It is slow to load, and code from the cache needs no graph.

    graph = nx.DiGraph(sizes=dict(sizes))
    graph.add_node(ACTION_PRIOR, kind="prior", node=log_action_prior)
    source, readers = {edges.ACTION: ACTION_PRIOR}, defaultdict(list)
    for table in tables:
        name = edges.name(table.output)
        vertex = f"{type(table).__name__}({name})"
        graph.add_node(vertex, kind=type(table).__name__.lower(), node=table)
        source[table.output] = vertex
        for edge in table.inputs:
            readers[edge].append(vertex)
        if isinstance(table, Transition):
            graph.add_nodes_from([f"in({name})", f"out({name})"], kind="port")
            source[edges.previous(name)] = f"in({name})"
            readers[table.output].append(f"out({name})")

    for term in terms:
        if term.name in graph:
            raise ValueError(f"Two nodes are named {term.name!r}. Give each its own name=.")
        graph.add_node(term.name, kind="term", node=term)
        for edge in term.reads:
            if edge not in source or term.reads.count(edge) > 1:
                raise ValueError(
                    f"Node {term.name!r} reads {edge!r}. It may read each of these edges once: "
                    f"{listing(list(source), most=40)}."
                )
            readers[edge].append(term.name)

    for edge in branch_on:
        graph.add_node(BRANCH, kind="branch")
        readers[edge].append(BRANCH)

    for edge, vertices in readers.items():
        origin = source[edge]
        if len(vertices) > 1:
            graph.add_node(f"={edge}", kind="equality")
            graph.add_edge(origin, f"={edge}", variable=edge)
            origin = f"={edge}"
        graph.add_edges_from((origin, vertex, {"variable": edge}) for vertex in vertices)
    return graph


def sources(graph: "nx.DiGraph", vertex: str) -> dict[str, str]:
    """For each variable that a vertex reads, the vertex that generates it, past any equality."""
    found = {}
    for origin, _, edge in graph.in_edges(vertex, data="variable"):
        is_equality = graph.nodes[origin]["kind"] == "equality"
        found[edge] = next(graph.predecessors(origin)) if is_equality else origin
    return found
