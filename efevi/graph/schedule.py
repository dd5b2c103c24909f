"""Derive from a graph the order in which its messages are passed."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from jax import Array

from efevi.graph import edges
from efevi.graph.forney import ACTION_PRIOR, BRANCH, sources
from efevi.graph.nodes import Node, Observation, Transition
from efevi.probability.joint import Conditional, linked_groups, union
from efevi.probability.tables import column_probs

if TYPE_CHECKING:
    import networkx as nx


@dataclasses.dataclass(frozen=True)
class Term:
    """A term's node, and the tables that lie between it and the states, in generative order."""

    node: Node
    via: tuple[Conditional, ...]

    @property
    def roots(self) -> tuple[str, ...]:
        """The edges whose belief is given rather than generated on the way to the node."""
        generated = [table.output for table in self.via]
        touched = union([self.node.reads, *(table.inputs for table in self.via)])
        return tuple(edge for edge in touched if edge not in generated)

    @property
    def departs(self) -> bool:
        """Whether the node depends on where the step starts."""
        return any(edges.kind(edge) == "previous" for edge in self.node.reads)

    @property
    def arrives(self) -> bool:
        """Whether the node depends only on where the step ends."""
        return not self.departs and edges.ACTION not in self.roots


@dataclasses.dataclass(frozen=True)
class Schedule:
    """What a planner runs. Print it to see the order of the messages.

    Attributes
    ----------
    transitions : dict
        By state edge, only those that some term depends on.
    observations : tuple
        Those that the plan branches on, in the model's order.
    terms : tuple of Term
    steered : tuple of str
        The state edges that an action can change, now or through other factors.
    chain : tuple of str
        Those, and every state edge that their dynamics are linked to. The rest are context.
    links : tuple of tuples of str
        For each transition, the state edges that it ties together.
    passes : tuple of str
        What the planner did with the slices, in words, once it has run.
    """

    transitions: Mapping[str, Transition]
    observations: tuple[Observation, ...]
    terms: tuple[Term, ...]
    log_action_prior: Array | None
    steered: tuple[str, ...]
    chain: tuple[str, ...]
    links: tuple[tuple[str, ...], ...]
    sizes: Mapping[str, int]
    passes: tuple[str, ...] = ()

    @property
    def num_actions(self) -> int:
        return self.sizes[edges.ACTION]

    @property
    def context(self) -> tuple[str, ...]:
        return tuple(edge for edge in self.transitions if edge not in self.chain)

    def num_states(self, axes: Sequence[str]) -> int:
        return math.prod(self.sizes[edge] for edge in axes)

    def branching(self, axes: Sequence[str]) -> tuple[int, ...]:
        """How many next states the transition of each state edge lists in a column."""
        return tuple(len(column_probs(self.transitions[edge].table)) for edge in axes)

    def num_moves(self, axes: Sequence[str]) -> int:
        """The entries in the joint transition table of some state edges."""
        return math.prod(self.branching(axes)) * self.num_states(axes) * self.num_actions

    def __str__(self) -> str:
        lines = ["forward, at each step"]
        lines += [f"  {_describe(table)}" for table in self.transitions.values()]
        lines += [f"  {_describe(table)}, and branch on it" for table in self.observations]
        lines.append("terms, at each step")
        for term in self.terms:
            route = "".join(f" through {_title(table)}" for table in reversed(term.via))
            lines.append(f"  {term.node.name}: {', '.join(term.node.reads)}{route}")
        if self.passes:
            chain = ", ".join(_title(self.transitions[edge]) for edge in self.chain) or "no factor"
            lines.append("passes over the steps")
            lines += [f"  {line.format(chain=chain)}" for line in self.passes]
        return "\n".join(lines)


def _title(table: Conditional) -> str:
    return f"{type(table).__name__}({edges.name(table.output)})"


def _describe(table: Conditional) -> str:
    return f"{_title(table)}: {', '.join(table.inputs)} -> {table.output}"


def compile_schedule(graph: "nx.DiGraph") -> Schedule:
    """Order the graph's messages, and leave out those that reach no term."""
    import networkx as nx

    kinds = dict(graph.nodes(data="kind"))
    nodes = dict(graph.nodes(data="node"))
    terms = [vertex for vertex in graph if kinds[vertex] == "term"]

    # Closing each factor's ports on each other makes paths in the slice paths through time.
    rolled = nx.DiGraph(graph.edges)
    rolled.add_nodes_from(graph)
    ports = [vertex for vertex in graph if vertex.startswith("out(") and kinds[vertex] == "port"]
    rolled.add_edges_from((port, "in" + port.removeprefix("out")) for port in ports)
    is_branching = BRANCH in graph
    # A plan that branches holds the joint of all factors, whether or not a term reads them.
    needed = (
        set(graph) if is_branching else set().union(*(nx.ancestors(rolled, term) for term in terms))
    )
    moved = nx.descendants(rolled, ACTION_PRIOR)

    vertices = [v for v in graph if kinds[v] == "transition" and v in needed]
    transitions = {nodes[vertex].output: nodes[vertex] for vertex in vertices}
    steered = tuple(nodes[vertex].output for vertex in vertices if vertex in moved)
    links = tuple(
        (edge, *(edges.state(edges.name(e)) for e in table.inputs if e != edges.ACTION))
        for edge, table in transitions.items()
    )
    chain = union(g for g in linked_groups(list(transitions), links) if set(g) & set(steered))
    return Schedule(
        transitions=transitions,
        observations=tuple(nodes[v] for v in graph if is_branching and kinds[v] == "observation"),
        terms=tuple(_routed(graph, term) for term in terms),
        log_action_prior=nodes[ACTION_PRIOR],
        steered=steered,
        chain=chain,
        links=links,
        sizes=graph.graph["sizes"],
    )


def _routed(graph: "nx.DiGraph", vertex: str) -> Term:
    """The node at a vertex, with the tables that its belief must pass through."""

    def upstream(vertices: list[str], kind: str) -> list[str]:
        found = union(sources(graph, vertex).values() for vertex in vertices)
        return [vertex for vertex in found if graph.nodes[vertex]["kind"] == kind]

    node, route = graph.nodes[vertex]["node"], upstream([vertex], "observation")
    if Term(node, ()).departs:
        route = upstream([vertex, *route], "transition") + route
    return Term(node, tuple(graph.nodes[table]["node"] for table in route))
