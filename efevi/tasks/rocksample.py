"""RockSample(7, 8) of Smith and Simmons (2004): which rocks are worth the detour?"""

import itertools
import math
from typing import Any

import numpy as np

from efevi.agents.environment import Simulator
from efevi.model.belief import Belief
from efevi.model.model import Model
from efevi.probability.tables import Sparse
from efevi.tasks.task import Cell, Look, Scene, Task

SIDE, START, STEPS = 7, (0, 3), 60
ROCKS = ((2, 0), (0, 1), (3, 1), (6, 3), (2, 4), (3, 4), (5, 5), (1, 6))
NAMES = tuple(f"rock {number}" for number in range(1, len(ROCKS) + 1))
CELLS = tuple(itertools.product(range(SIDE), range(SIDE)))
MOVES = {"north": (0, 1), "east": (1, 0), "south": (0, -1), "west": (-1, 0)}
ACTIONS = (*MOVES, *(f"check {number}" for number in range(1, len(ROCKS) + 1)), "sample")
GONE, SAMPLE = len(CELLS), len(ACTIONS) - 1
PAY, PENALTY, HALF_EFFICIENCY_DISTANCE = 10.0, -100.0, 20


def rocksample() -> Task:
    """A rover checks eight rocks from afar, samples the good ones, and leaves to the east."""
    reached = np.tile(np.arange(GONE + 1)[:, None], len(ACTIONS))
    shape = (GONE + 1, *[2] * len(ROCKS), len(ACTIONS))
    reward, readings = np.zeros(shape), np.zeros((3, *shape))
    readings[0] = 1
    is_good = np.indices(shape[1:-1])
    for number, (x, y) in enumerate(CELLS):
        for action, (dx, dy) in enumerate(MOVES.values()):
            if (aim := (x + dx, y + dy)) in CELLS:
                reached[number, action] = CELLS.index(aim)
            else:
                reached[number, action] = GONE
                reward[number, ..., action] = PAY if dx == 1 else PENALTY
        if (x, y) in ROCKS:
            reward[number, ..., SAMPLE] = np.where(is_good[ROCKS.index((x, y))], PAY, -PAY)
        else:
            reached[number, SAMPLE], reward[number, ..., SAMPLE] = GONE, PENALTY
        for rock, place in enumerate(ROCKS):
            right = (1 + 2 ** (-math.dist((x, y), place) / HALF_EFFICIENCY_DISTANCE)) / 2
            good = np.where(is_good[rock], right, 1 - right)
            readings[:, number, ..., len(MOVES) + rock] = [0 * good, 1 - good, good]
    model = Model(
        A=[readings],
        B=[Sparse.deterministic(reached, GONE + 1), *map(_sampled, ROCKS)],
        D={"cell": START},
        A_action_dependencies=[[0]],
        B_dependencies=[["cell"], *([name, "cell"] for name in NAMES)],
        B_action_dependencies=[[0]] * (1 + len(ROCKS)),
        reward=reward,
        states={"cell": (*CELLS, "gone")} | dict.fromkeys(NAMES, ("bad", "good")),
        outcomes={"reading": ("none", "bad", "good")},
        actions=ACTIONS,
    )
    world = Simulator(model, terminal=lambda cell: cell == "gone")
    return Task("rocksample", model, world, STEPS, _scene)


def _sampled(rock: Cell) -> Sparse:
    """p(rock | rock, cell, action). A good rock turns bad once it is sampled."""
    after = np.indices((2, GONE + 1, len(ACTIONS)))[0]
    after[:, CELLS.index(rock), SAMPLE] = 0
    return Sparse.deterministic(after, 2)


def _scene(state: Any, belief: Belief) -> Scene:
    tiles: dict[Cell, tuple[Look, str]] = dict.fromkeys(CELLS, ("floor", ""))
    for number, (rock, is_good) in enumerate(zip(ROCKS, state[1:], strict=True), 1):
        tiles[rock] = ("good" if is_good else "bad", str(number))
    tiles[SIDE, START[1]] = ("notable", "gone")
    chances = {rock: float(belief[name][1]) for rock, name in zip(ROCKS, NAMES, strict=True)}
    cell = (SIDE, START[1]) if state[0] == GONE else CELLS[state[0]]
    return Scene(tiles, cell, "gone" if state[0] == GONE else str(cell), "good rock", chances)
