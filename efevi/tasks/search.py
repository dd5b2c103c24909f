"""A robot searches four rooms for an object, with a noisy detector and wheels that slip."""

import functools
import itertools
from typing import Any

import numpy as np

from efevi.agents.environment import Simulator
from efevi.errors import check_number, whole_number
from efevi.model.belief import Belief
from efevi.model.model import Model
from efevi.probability.tables import Sparse
from efevi.tasks.task import Cell, Look, Scene, Task

SIDE, WALL, STEPS = 12, 6, 60
GAPS = ((2, 6), (6, 2), (6, 9), (9, 6), (4, 6), (6, 4), (6, 11), (11, 6))
SPOTS = (
    *((0, 4), (4, 0), (4, 4), (0, 8), (1, 11), (4, 10)),
    *((8, 0), (11, 1), (10, 4), (8, 8), (11, 8), (10, 11)),
)
CELLS = tuple(
    cell for cell in itertools.product(range(SIDE), repeat=2) if WALL not in cell or cell in GAPS
)
"""(row, column), from the top left."""
MOVES = {"stay": (0, 0), "up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
DETECTOR_RANGE, HIT, FALSE_ALARM, OPEN, PAY = 2, 0.8, 0.1, 0.7, 4.0


def search(doors: int = 0, slip: float = 0.1) -> Task:
    """Find an object on a 12 × 12 floor, where the first `doors` gaps in the walls may be shut."""
    if (doors := whole_number("doors", doors, 0)) > len(GAPS):
        raise ValueError(f"doors must be from 0 to {len(GAPS)}, not {doors}.")
    check_number("slip", slip, 0, 1)
    names = [f"door {number}" for number in range(1, doors + 1)]
    distances = _distances(SPOTS)
    fires = np.where(distances <= DETECTOR_RANGE, HIT, FALSE_ALARM)
    sightings = [np.eye(3)[:, (_distances([gap]) <= 1) * np.array([1, 2])] for gap in GAPS[:doors]]
    model = Model(
        A=[np.eye(len(CELLS)), [1 - fires, fires], [distances > 0, distances == 0], *sightings],
        B=[_moves(doors, slip), np.eye(len(SPOTS)), *[np.eye(2)] * doors],
        C={"found": {"yes": PAY}},
        D={"cell": (0, 0)} | dict.fromkeys(names, (1 - OPEN, OPEN)),
        A_dependencies=[["cell"], ["cell", "object"], ["cell", "object"]]
        + [["cell", name] for name in names],
        B_dependencies=[["cell", *names], ["object"], *([name] for name in names)],
        B_action_dependencies=[[0]] + [[]] * (1 + doors),
        states={"cell": CELLS, "object": SPOTS} | dict.fromkeys(names, ("shut", "open")),
        outcomes={"cell": CELLS, "detector": ("quiet", "fires"), "found": ("no", "yes")}
        | dict.fromkeys(names, ("unseen", "shut", "open")),
        actions=list(MOVES),
    )

    def is_found(cell: Cell, object: Cell) -> bool:
        return cell == object

    world = Simulator(model, is_found, is_found)
    return Task("search", model, world, STEPS, functools.partial(_scene, doors))


def _distances(places: Any) -> np.ndarray:
    """The moves from each cell to each place, if there were no walls."""
    return np.abs(np.array(CELLS)[:, None] - np.array(places)).sum(-1)


def _moves(doors: int, slip: float) -> Sparse:
    """p(next cell | cell, doors, action). A move into a wall or a shut door stays put."""
    numbers = {cell: number for number, cell in enumerate(CELLS)}
    stays = np.indices((len(CELLS), *[2] * doors, len(MOVES)))[0]
    reached = stays.copy()
    for (number, (row, column)), (action, (down, right)) in itertools.product(
        enumerate(CELLS), enumerate(MOVES.values())
    ):
        aim = (row + down, column + right)
        when_open = [1 if gap == aim else slice(None) for gap in GAPS[:doors]]
        reached[number, *when_open, action] = numbers.get(aim, number)
    chances = np.where(reached == stays, 0, 1 - slip)
    return Sparse(np.stack([reached, stays]), np.stack([chances, 1 - chances]), len(CELLS))


def _position(cell: Cell) -> Cell:
    return cell[1], SIDE - 1 - cell[0]


def _scene(doors: int, state: Any, belief: Belief) -> Scene:
    tiles: dict[Cell, tuple[Look, str]] = {
        _position(cell): ("floor" if cell in CELLS else "wall", "")
        for cell in itertools.product(range(SIDE), range(SIDE))
    }
    for gap, is_open in zip(GAPS[:doors], state[2:], strict=True):
        tiles[_position(gap)] = ("notable" if is_open else "bad", "")
    tiles[_position(SPOTS[state[1]])] = ("good", "")
    chances = dict(zip(map(_position, SPOTS), belief["object"].tolist(), strict=True))
    cell = _position(CELLS[state[0]])
    return Scene(tiles, cell, str(cell), "object", chances)
