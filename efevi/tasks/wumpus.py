"""A Wumpus world after Nuijten et al. (arXiv 2606.04935): sense before you step."""

import functools
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from efevi.agents.environment import Simulator
from efevi.errors import check_number
from efevi.model.belief import Belief
from efevi.model.functions import from_functions
from efevi.tasks.task import Cell, Look, Scene, Task

SIDE, SLIP, HIT, FALSE_ALARM = 5, 0.01, 0.9, 0.01
MOVES = {"left": (0, -1), "down": (1, 0), "right": (0, 1), "up": (-1, 0)}

# Four pits, the wumpus and the gold, drawn by the paper's rule. Cells are numbered row by row.
LAYOUTS = (
    (6, 8, 11, 13, 1, 17), (11, 16, 17, 18, 13, 22), (1, 9, 13, 24, 19, 23),
    (1, 2, 7, 17, 24, 12), (1, 12, 15, 24, 14, 6), (8, 15, 19, 24, 21, 23),
    (9, 11, 12, 15, 8, 18), (7, 8, 14, 18, 15, 11), (6, 7, 8, 15, 20, 23),
    (6, 7, 9, 17, 16, 20), (10, 11, 19, 20, 4, 21), (5, 8, 15, 20, 3, 21),
    (2, 4, 9, 16, 17, 21), (5, 9, 11, 22, 18, 10), (1, 7, 13, 20, 21, 12),
    (5, 7, 11, 17, 2, 10), (3, 4, 17, 21, 24, 23), (2, 9, 19, 23, 21, 17),
    (5, 8, 11, 17, 23, 6), (6, 9, 11, 12, 15, 4), (1, 11, 18, 22, 4, 13),
    (2, 10, 18, 20, 6, 12), (5, 14, 19, 22, 9, 4), (3, 17, 19, 21, 23, 5),
    (11, 13, 15, 17, 7, 2),
)  # fmt: skip


class State(NamedTuple):
    layout: int
    cell: int
    sensing: bool = False

    @property
    def ending(self) -> str | None:
        *dangers, gold = LAYOUTS[self.layout]
        return "gold" if self.cell == gold else "dead" if self.cell in dangers else None


def wumpus(death_cost: float = 1.0) -> Task:
    """Gold pays 1, and a pit or the wumpus costs `death_cost`. The layout is one of 25."""
    check_number("death_cost", death_cost, 0)
    pay = {"gold": 1.0, "dead": -death_cost}
    model = from_functions(
        start={State(layout, 0): 1 / len(LAYOUTS) for layout in range(len(LAYOUTS))},
        actions=[*MOVES, "sense"],
        step=_step,
        observe=_observe,
        reward=lambda outcome: pay.get(outcome, 0.0),
    )
    states: Any = model.factors[0].labels
    endings = [None if state == "over" else state.ending for state in states]
    reward = [pay.get(ending or "", 0.0) for ending in endings]
    world = Simulator(model, reward, [ending is not None for ending in endings])
    return Task("wumpus", model, world, 16, functools.partial(_scene, states))


def _neighbour(cell: int, move: str) -> int:
    row, column = cell // SIDE + MOVES[move][0], cell % SIDE + MOVES[move][1]
    return row * SIDE + column if 0 <= row < SIDE and 0 <= column < SIDE else cell


def _step(state: Any, action: str) -> Any:
    if state == "over" or state.ending:
        return "over"
    if action == "sense":
        return state._replace(sensing=True)
    reached: dict[State, float] = defaultdict(float)
    for move in MOVES:
        chance = 1 - SLIP if move == action else SLIP / (len(MOVES) - 1)
        reached[State(state.layout, _neighbour(state.cell, move))] += chance
    return reached


def _observe(state: Any) -> Any:
    if state == "over" or state.ending:
        return state if state == "over" else state.ending
    if not state.sensing:
        return (state.cell,)
    *pits, monster, _ = LAYOUTS[state.layout]
    around = {_neighbour(state.cell, move) for move in MOVES}
    breeze, stench = (HIT if around & set(cause) else FALSE_ALARM for cause in (pits, [monster]))
    return {
        (state.cell, air, smell): p_air * p_smell
        for air, p_air in (("breeze", breeze), ("calm", 1 - breeze))
        for smell, p_smell in (("stench", stench), ("fresh", 1 - stench))
    }


def _position(cell: int) -> Cell:
    return cell % SIDE, SIDE - 1 - cell // SIDE


def _scene(states: Any, index: Any, belief: Belief) -> Scene:
    state = states[index[0]]
    *pits, monster, gold = LAYOUTS[state.layout]
    tiles: dict[Cell, tuple[Look, str]] = {_position(c): ("floor", "") for c in range(SIDE**2)}
    tiles.update({_position(pit): ("bad", "pit") for pit in pits})
    tiles.update({_position(monster): ("bad", "wumpus"), _position(gold): ("good", "gold")})
    danger, chances = dict.fromkeys(tiles, 0.0), np.asarray(belief.marginals[0])
    for possible in np.flatnonzero(chances):
        for cell in LAYOUTS[states[possible].layout][:-1]:
            danger[_position(cell)] += float(chances[possible])
    return Scene(tiles, _position(state.cell), f"cell {state.cell}", "danger", danger)
