"""A plan that branches on outcomes, to inspect, to draw or to follow."""

from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from efevi.model.events import read_observation
from efevi.model.structure import Structure
from efevi.probability.tables import Sparse
from efevi.pytree import PyTree, Record, static

if TYPE_CHECKING:
    import networkx as nx


class Choices(NamedTuple):
    """What is done at one decision point, or at each (step, node) after the first step."""

    action: Any
    efe: Any
    links: Any
    """For each branch, the next node, or −1 to go on by the block alone."""
    picked: Any
    """The outcome of each branch, if they are only the likeliest."""


class ContingentArrays(NamedTuple):
    """A plan as compiled code hands it over. States and outcomes are those that can occur."""

    steps: Any
    start: Any
    root: Choices
    choices: Choices | None
    beliefs: PyTree
    node_blocks: Any
    block_actions: Any
    """By step after the first, and block."""
    state_efe: Any
    """By step after the first, and state, if each block's action is taken from there on."""
    moves: Sparse
    emissions: Sparse
    block_of: Any
    branch_of: Any
    states: Any
    """The joint number of each state, and in a `ContingentPlan` its value of each factor."""
    outcomes: Any
    """The same for outcomes and modalities."""


class ContingentPlan(Record):
    """Decision points, numbered within each step. The plan starts at node 0 of step 0.

    A later step has a node for each belief that was kept. After those comes one for each block of
    states, which any other belief in that block follows.
    """

    arrays: ContingentArrays
    structure: Structure = static()
    horizon: int = static()

    @cached_property
    def _host(self) -> ContingentArrays:
        return jax.tree.map(np.asarray, self.arrays)

    @cached_property
    def _outcome_numbers(self) -> dict[tuple[int, ...], int]:
        listed = list(enumerate(zip(*(part.tolist() for part in self._host.outcomes), strict=True)))
        return {outcomes: number for number, outcomes in reversed(listed)}

    @property
    def _width(self) -> int:
        return 0 if self._host.node_blocks is None else self._host.node_blocks.shape[1]

    @cached_property
    def actions(self) -> np.ndarray:
        """Shape (steps, nodes), with −1 where there is no decision point."""
        host = self._host
        return self._by_node(
            host.root.action, host.choices and host.choices.action, host.block_actions, -1
        )

    @cached_property
    def efe(self) -> np.ndarray:
        """G from each decision point on, discounted to the first step. Shape (steps, nodes)."""
        host, by_block = self._host, None
        if host.state_efe is not None:
            sizes = np.bincount(host.block_of)
            by_block = np.add.reduceat(host.state_efe, np.cumsum(sizes) - sizes, 1) / sizes
        return self._by_node(host.root.efe, host.choices and host.choices.efe, by_block, 0)

    def _by_node(self, root: Any, nodes: Any, blocks: Any, nothing: int) -> np.ndarray:
        host = self._host
        if nodes is not None:
            nodes = np.where(host.node_blocks <= host.block_of[-1], nodes, nothing)
        later = [part[: self.horizon - 1] for part in (nodes, blocks) if part is not None]
        table = np.full((self.horizon, max(1, sum(p.shape[1] for p in later))), nothing, root.dtype)
        table[0, 0] = root
        if later:
            table[1 : host.steps] = np.hstack(later)[: host.steps - 1]
        return table

    def action(self, step: int, node: int) -> int:
        """The action at a decision point."""
        return int(self.actions[step, node])

    def next_node(self, step: int, node: int, observation: Any) -> int:
        """The decision point of the next step, once the action has led to `observation`."""
        seen = tuple(read_observation(self.structure, observation).indices.tolist())
        outcome = self._outcome_numbers.get(seen)
        if outcome is None or (following := self._next_node(step, node, outcome)) is None:
            raise ValueError(
                f"The plan has no branch for the observation {list(seen)}. It needs one possible "
                "outcome of every modality, so plan again after a missing or a soft one."
            )
        return following

    def _next_node(self, step: int, node: int, outcome: int) -> int | None:
        host = self._host
        if step == 0:
            link = _link(host.root.links, host.root.picked, outcome)
        elif node < self._width and host.choices is not None:
            _, _, links, picked = host.choices
            picked = None if picked is None else picked[step - 1, node]
            link = _link(links[step - 1, node], picked, host.branch_of[outcome])
        else:
            link = -1
        if link >= 0 or host.block_actions is None:
            return link if link >= 0 else None
        if step == 0:
            states = np.flatnonzero(host.start)
        else:
            block = node - self._width if node >= self._width else host.node_blocks[step - 1, node]
            states = np.arange(*np.searchsorted(host.block_of, [block, block + 1]))
        reached, outcomes, probs = self._arcs(states, self.action(step, node))
        possible = reached[(outcomes == outcome) & (probs > 0)]
        return self._width + int(host.block_of[possible[0]]) if possible.size else None

    def _arcs(self, states: np.ndarray, action: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The next states, outcomes and their probabilities, with a last axis for `states`."""
        moves, emissions = self._host.moves, self._host.emissions
        reached, column = moves.indices[:, states, action], action % emissions.indices.shape[2]
        outcomes = emissions.indices[:, reached, column]
        probs = emissions.probs[:, reached, column] * moves.probs[:, states, action]
        return np.broadcast_to(reached, outcomes.shape), outcomes, probs

    def _joint_belief(self, step: int, node: int) -> tuple[np.ndarray, np.ndarray]:
        """Some states, and their probabilities. A block's node is evenly unsure within it."""
        host = self._host
        if step == 0:
            states, weights = None, host.start
        elif node < self._width:
            states, weights = jax.tree.map(lambda part: part[step - 1, node], host.beliefs)
        else:
            states, weights = None, 1.0 * (host.block_of == node - self._width)
        places = np.flatnonzero(weights)
        return places if states is None else states[places], weights[places] / weights.sum()

    def belief(self, step: int, node: int) -> list[np.ndarray]:
        """The marginal of each factor at a decision point."""
        states, weights = self._joint_belief(step, node)
        return [
            np.bincount(values[states], weights, factor.size)
            for factor, values in zip(self.structure.factors, self._host.states, strict=True)
        ]

    def to_networkx(self, min_probability: float = 0.0) -> "nx.DiGraph":
        """The decision points that the plan reaches with more than `min_probability`.

        Vertices are (step, node), with `action`, `belief`, `efe` and `probability`. Each arc has
        the `outcomes` that lead along it, as tuples of labels, and their total `chance`.
        """
        import networkx as nx

        graph, layer = nx.DiGraph(), {0: 1.0}
        for step in range(int(self._host.steps)):
            for node, probability in layer.items():
                self._describe(graph, step, node, probability)
            if step + 1 < self._host.steps:
                layer = self._branch(graph, step, layer, min_probability)
        return graph.subgraph(
            [v for v, action in graph.nodes(data="action") if action is not None]
        ).copy()

    def _describe(self, graph: "nx.DiGraph", step: int, node: int, probability: float) -> None:
        belief = {
            factor.name: {factor.label(state): float(q[state]) for state in np.flatnonzero(q)}
            for factor, q in zip(self.structure.factors, self.belief(step, node), strict=True)
        }
        action = self.structure.action.label(self.action(step, node))
        efe = float(self.efe[step, node])
        graph.add_node((step, node), action=action, belief=belief, efe=efe, probability=probability)

    def _branch(
        self, graph: "nx.DiGraph", step: int, layer: dict[int, float], least: float
    ) -> dict[int, float]:
        reached: dict[int, float] = {}
        for node, probability in layer.items():
            states, weights = self._joint_belief(step, node)
            _, outcomes, probs = self._arcs(states, self.action(step, node))
            chances = np.bincount(outcomes.ravel(), (probs * weights).ravel())
            for number in np.flatnonzero(chances).tolist():
                chance, target = float(chances[number]), self._next_node(step, node, number)
                assert target is not None
                reached[target] = reached.get(target, 0) + probability * chance
                ends = ((step, node), (step + 1, target))
                arc = graph.get_edge_data(*ends, default={"chance": 0, "outcomes": []})
                pairs = zip(self.structure.modalities, self._host.outcomes, strict=True)
                outcome = tuple(modality.label(values[number]) for modality, values in pairs)
                graph.add_edge(
                    *ends, chance=arc["chance"] + chance, outcomes=[*arc["outcomes"], outcome]
                )
        return {node: probability for node, probability in reached.items() if probability > least}


def _link(links: np.ndarray, picked: np.ndarray | None, branch: int) -> int:
    return int(links[branch] if picked is None else links[picked == branch].max(initial=-1))
