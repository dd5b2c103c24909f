"""MiniGrid's DoorKey, played in the real package by an agent that knows only its rules."""

import functools
import itertools
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from efevi.agents.gym import GymEnvironment
from efevi.errors import check_option, whole_number
from efevi.model.belief import Belief
from efevi.model.functions import from_functions
from efevi.tasks.task import Cell, Look, Scene, Task

COMMANDS = {"left": 0, "right": 1, "forward": 2, "pick up": 3, "toggle": 5}
HEADINGS = ((1, 0), (0, 1), (-1, 0), (0, -1))
"""MiniGrid's directions. Its y grows downward."""
STEPS = {6: 25, 8: 35}
MAX_VIEW = 9

UNSEEN, EMPTY, WALL, KEY, GOAL, OPEN, CLOSED, LOCKED = "?.#kG_DL"
_SYMBOLS = {0: UNSEEN, 1: EMPTY, 2: WALL, 5: KEY, 8: GOAL}
"""By MiniGrid's object number. Number 4, a door, is told apart by its state."""


class State(NamedTuple):
    """Once the key is held, where it lay is forgotten, which makes the model five times smaller."""

    door: Cell
    door_state: str
    key: Cell | None
    agent: Cell
    direction: int


def doorkey(size: int = 6, view: int = 7) -> Task:
    """Find the key, open the door and reach the goal, seeing `view` × `view` cells ahead."""
    check_option("size", size, tuple(STEPS))
    if whole_number("view", view, 3) % 2 == 0 or view > MAX_VIEW:
        raise ValueError(f"view must be an odd number from 3 to {MAX_VIEW}, not {view}.")
    try:
        from minigrid.envs import DoorKeyEnv
    except ImportError:
        raise ImportError(
            'DoorKey needs MiniGrid. In a clone, run: pip install ".[minigrid]"'
        ) from None

    rules = Rules(int(size), int(view))
    model = from_functions(
        rules.starts(),
        list(COMMANDS),
        rules.step,
        rules.observe,
        reward=lambda seen: seen == "goal",
    )
    world = _DoorKey(
        DoorKeyEnv(size=rules.size, agent_view_size=rules.view),
        observe=read_view,
        act=list(COMMANDS.values()).__getitem__,
        snapshot=true_state,
    )
    scene = functools.partial(_scene, rules, model.factors[0].labels)
    return Task("doorkey", model, world, STEPS[size], scene)


class _DoorKey(GymEnvironment):
    """Reports reaching the goal as an outcome of its own, worth 1."""

    def step(self, key: Any, state: Any, action: Any) -> Any:
        percept = super().step(key, state, action)
        return percept._replace(observation="goal", reward=1.0) if percept.reward > 0 else percept


def read_view(observation: Any) -> tuple[int, str]:
    """MiniGrid's observation as a label: the direction, and the image, far row first."""
    cells = observation["image"].transpose(1, 0, 2).reshape(-1, 3).tolist()
    symbols = [_SYMBOLS.get(kind) or (OPEN, CLOSED, LOCKED)[state] for kind, _, state in cells]
    return int(observation["direction"]), "".join(symbols)


def true_state(env: Any) -> State:
    """Where everything really is, for drawing."""
    cells = itertools.product(range(env.width), range(env.height))
    things = {thing.type: (cell, thing) for cell in cells if (thing := env.grid.get(*cell))}
    place, door = things["door"]
    door_state = OPEN if door.is_open else LOCKED if door.is_locked else CLOSED
    agent = (int(env.agent_pos[0]), int(env.agent_pos[1]))
    return State(place, door_state, things.get("key", [None])[0], agent, int(env.agent_dir))


class Rules:
    """How layouts are drawn, what actions do, and what can be seen."""

    def __init__(self, size: int, view: int) -> None:
        self.size, self.view = size, view
        self.tiles, self._hide = functools.cache(self._tiles), functools.cache(self._hidden)

    def __reduce__(self) -> tuple[type, tuple[int, int]]:
        """Pickle cannot hold the caches."""
        return Rules, (self.size, self.view)

    def starts(self) -> dict[State, float]:
        """The wall, the door, the agent, its direction and the key are each drawn evenly."""
        walls, rows, starts = range(2, self.size - 2), range(1, self.size - 2), {}
        for wall in walls:
            room = list(itertools.product(range(1, wall), range(1, self.size - 1)))
            draws = list(itertools.product(rows, itertools.permutations(room, 2), range(4)))
            for row, (key, agent), direction in draws:
                starts[State((wall, row), LOCKED, key, agent, direction)] = (
                    1 / len(walls) / len(draws)
                )
        return starts

    def _tiles(self, door: Cell, door_state: str, key: Cell | None) -> dict[Cell, str]:
        """Everything that is not a wall."""
        inside = itertools.product(range(1, self.size - 1), repeat=2)
        tiles = {(x, y): EMPTY for x, y in inside if x != door[0]}
        tiles |= {door: door_state, (self.size - 2, self.size - 2): GOAL}
        return tiles | ({key: KEY} if key else {})

    def step(self, state: Any, action: str) -> Any:
        if isinstance(state, str):
            return "over"
        door, door_state, key, (x, y), direction = state
        if action in ("left", "right"):
            return State(
                door, door_state, key, (x, y), (direction + (1 if action == "right" else -1)) % 4
            )
        front = (x + HEADINGS[direction][0], y + HEADINGS[direction][1])
        ahead = self.tiles(door, door_state, key).get(front, WALL)
        if action == "forward" and ahead in (EMPTY, OPEN, GOAL):
            return "goal" if ahead == GOAL else state._replace(agent=front)
        if action == "pick up" and ahead == KEY:
            return state._replace(key=None)
        if action == "toggle" and front == door and key is None:
            return state._replace(door_state=CLOSED if ahead == OPEN else OPEN)
        return state

    def observe(self, state: Any) -> Any:
        if isinstance(state, str):
            return state
        tiles, half = self.tiles(*state[:3]), self.view // 2
        (x, y), (dx, dy) = state.agent, HEADINGS[state.direction]
        cells = [
            tiles.get((x + dx * far - dy * side, y + dy * far + dx * side), WALL)
            for far in reversed(range(self.view))
            for side in range(-half, half + 1)
        ]
        cells[-half - 1] = EMPTY if state.key else KEY  # The agent's own cell shows what it holds.
        return state.direction, self._hide("".join(cells))

    def _hidden(self, cells: str) -> str:
        """Light spreads from the agent along each row, then to the three cells ahead of each."""
        rows, lit = [], {self.view // 2}
        for start in reversed(range(0, len(cells), self.view)):
            row = cells[start : start + self.view]
            clear = {place for place, cell in enumerate(row) if cell not in (WALL, CLOSED, LOCKED)}
            for _ in row:
                ahead = {place + side for place in lit & clear for side in (-1, 0, 1)}
                lit |= ahead
            rows.append("".join(cell if place in lit else UNSEEN for place, cell in enumerate(row)))
            lit = ahead
        return "".join(reversed(rows))


def _scene(rules: Rules, states: Any, state: State, belief: Belief) -> Scene:
    def upright(cell: Cell) -> Cell:
        return cell[0], rules.size - 1 - cell[1]

    looks: dict[str, tuple[Look, str]] = {
        EMPTY: ("floor", ""),
        WALL: ("wall", ""),
        KEY: ("notable", "key"),
        GOAL: ("good", "goal"),
        OPEN: ("floor", "open"),
        CLOSED: ("notable", "door"),
        LOCKED: ("notable", "door"),
    }
    cells, things = itertools.product(range(rules.size), repeat=2), rules.tiles(*state[:3])
    tiles = {upright((x, y)): looks[things.get((x, y), WALL)] for x, y in cells}
    chances = np.asarray(belief.marginals[0])
    sought: dict[Cell, float] = defaultdict(float)
    for index in np.flatnonzero(chances):
        if not isinstance(possible := states[index], str):
            sought[upright(possible.key or possible.door)] += float(chances[index])
    dx, dy = HEADINGS[state.direction]
    question = "key" if state.key else "door"
    return Scene(tiles, upright(state.agent), str(state.agent), question, sought, (dx, -dy))
