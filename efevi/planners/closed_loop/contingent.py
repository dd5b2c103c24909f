"""A plan that branches on outcomes, to inspect, to draw or to follow."""

from functools import cached_property
from typing import Any

import jax
import networkx as nx
import numpy as np
from jax import Array

from efevi.model.events import read_observation
from efevi.model.structure import Structure
from efevi.pytree import Record, static


class ContingentPlan(Record):
    """Decision points, numbered within each step. The plan starts at node 0 of step 0.

    Attributes
    ----------
    actions : int array, shape (steps, nodes)
        −1 where there is no decision point.
    efe : array, shape (steps, nodes)
        G from that point on, discounted to the first step.
    """

    actions: Array
    efe: Array
    links: Array
    chances: Array
    states: tuple[Array, ...]
    """For each factor, its value in each entry of each node's belief."""
    weights: Array
    outcomes: Array
    """The outcome of each modality in each column of `links` and `chances`."""
    structure: Structure = static()

    @cached_property
    def _host(self) -> "ContingentPlan":
        return jax.tree.map(np.asarray, self)

    @cached_property
    def _columns(self) -> dict[tuple[int, ...], int]:
        listed = list(enumerate(self._host.outcomes.tolist()))
        return {tuple(outcomes): column for column, outcomes in reversed(listed)}

    def action(self, step: int, node: int) -> int:
        """The action at a decision point."""
        return int(self._host.actions[step, node])

    def next_node(self, step: int, node: int, observation: Any) -> int:
        """The decision point of the next step, once the action has led to `observation`."""
        seen = tuple(read_observation(self.structure, observation).indices.tolist())
        if seen not in self._columns:
            raise ValueError(
                f"The plan has no branch for the observation {list(seen)}. It needs one possible "
                "outcome of every modality, so plan again after a missing or a soft one."
            )
        return int(self._host.links[step, node, self._columns[seen]])

    def belief(self, step: int, node: int) -> list[np.ndarray]:
        """The marginal of each factor at a decision point."""
        host = self._host
        return [
            np.bincount(states[step, node], host.weights[step, node], factor.size)
            for factor, states in zip(self.structure.factors, host.states, strict=True)
        ]

    def to_networkx(self, min_probability: float = 0.0) -> nx.DiGraph:
        """The decision points that the plan reaches with more than `min_probability`.

        Vertices are (step, node), with `action`, `belief`, `efe` and `probability`. Each arc has
        the `outcomes` that lead along it, as tuples of labels, and their total `chance`.
        """
        graph, layer = nx.DiGraph(), {0: 1.0}
        for step in range(int((self._host.actions[:, 0] >= 0).sum())):
            for node, probability in layer.items():
                self._describe(graph, step, node, probability)
            layer = self._branch(graph, step, layer, min_probability)
        return graph.subgraph(
            [v for v, action in graph.nodes(data="action") if action is not None]
        ).copy()

    def _describe(self, graph: nx.DiGraph, step: int, node: int, probability: float) -> None:
        belief = {
            factor.name: {factor.label(state): float(q[state]) for state in np.flatnonzero(q)}
            for factor, q in zip(self.structure.factors, self.belief(step, node), strict=True)
        }
        action = self.structure.action.label(self.action(step, node))
        efe = float(self._host.efe[step, node])
        graph.add_node((step, node), action=action, belief=belief, efe=efe, probability=probability)

    def _branch(
        self, graph: nx.DiGraph, step: int, layer: dict[int, float], least: float
    ) -> dict[int, float]:
        host, reached = self._host, {}  # type: ignore[var-annotated]
        for node, probability in layer.items():
            for column in np.flatnonzero(host.chances[step, node]):
                chance, target = (
                    float(host.chances[step, node, column]),
                    int(host.links[step, node, column]),
                )
                reached[target] = reached.get(target, 0) + probability * chance
                ends = ((step, node), (step + 1, target))
                arc = graph.get_edge_data(*ends, default={"chance": 0, "outcomes": []})
                pairs = zip(self.structure.modalities, host.outcomes[column], strict=True)
                outcome = tuple(modality.label(index) for modality, index in pairs)
                graph.add_edge(
                    *ends, chance=arc["chance"] + chance, outcomes=[*arc["outcomes"], outcome]
                )
        return {node: probability for node, probability in reached.items() if probability > least}
