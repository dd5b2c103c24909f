"""The stochastic maze of Nuijten et al. (arXiv 2508.02197): the short way is risky and murky."""

from typing import Any

import numpy as np

from efevi.agents.environment import Simulator
from efevi.model.belief import Belief
from efevi.model.rules import from_rules
from efevi.tasks.task import Cell, Look, Scene, Task
from efevi.tasks.tmaze import HEADINGS

CELLS = tuple((x, y) for y in range(1, 6) for x in range(1, 6))
START, GOAL, SINKS = (1, 3), (5, 3), ((4, 2), (4, 4))
SLIPPERY = ((2, 3), (3, 3), (4, 3))
SLIPS = {
    "North": (1 / 4, 1 / 4, 1 / 2, 0),
    "East": (2 / 5, 1 / 5, 2 / 5, 0),
    "South": (1 / 2, 1 / 4, 1 / 4, 0),
    "West": (1 / 3, 1 / 6, 1 / 3, 1 / 6),
}
"""In a slippery cell, the chance that each action moves North, East, South and West."""
NOISE = {
    **dict.fromkeys([(1, 5), (2, 5), (4, 5)], 0.1),
    (4, 3): 0.2,
    (2, 2): 0.3,
    **dict.fromkeys([(3, 5), (2, 3), (2, 4), (3, 2), (3, 3), (3, 4)], 0.4),
}
"""The chance of seeing a neighbouring cell in place of the true one."""


def stochastic_maze() -> Task:
    """A 5 × 5 grid whose direct route to the goal runs between two sinks."""
    model = from_rules(
        states={"cell": CELLS},
        outcomes={"cell": CELLS},
        actions=tuple(HEADINGS),
        transitions={"cell": _move},
        observations={"cell": _see},
        prior={"cell": START},
        goal=lambda cell: cell == GOAL,
    )
    reward = np.array([(cell == GOAL) - (cell in SINKS) for cell in CELLS])
    return Task("stochastic-maze", model, Simulator(model, reward, reward != 0), 10, _scene)


def _neighbour(cell: Cell, direction: str) -> Cell:
    reached = (cell[0] + HEADINGS[direction][0], cell[1] + HEADINGS[direction][1])
    return reached if reached in CELLS else cell


def _move(cell: Cell, action: str) -> Any:
    if cell in SLIPPERY:
        return {_neighbour(cell, way): p for way, p in zip(HEADINGS, SLIPS[action], strict=True)}
    return cell if cell in SINKS else _neighbour(cell, action)


def _see(cell: Cell) -> dict[Cell, float]:
    around = [c for c in CELLS if max(abs(c[0] - cell[0]), abs(c[1] - cell[1])) == 1]
    noise = NOISE.get(cell, 0)
    return {cell: 1 - noise, **dict.fromkeys(around, noise / len(around))}


def _scene(state: Any, belief: Belief) -> Scene:
    tiles: dict[Cell, tuple[Look, str]] = {
        cell: ("notable" if cell in SLIPPERY else "floor", "?" if cell in NOISE else "")
        for cell in CELLS
    }
    tiles[GOAL] = ("good", "+1")
    tiles.update(dict.fromkeys(SINKS, ("bad", "−1")))
    cell = CELLS[state[0]]
    return Scene(tiles, cell, str(cell), "own cell", belief.named()["cell"])
