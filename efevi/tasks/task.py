"""What a task provides."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal

from efevi.agents.environment import Environment
from efevi.model.belief import Belief
from efevi.model.model import Model

Cell = tuple[int, int]
"""(x, y), with y growing upward."""
Look = Literal["floor", "wall", "good", "bad", "notable"]


@dataclasses.dataclass(frozen=True)
class Scene:
    """One moment of a task on a grid, ready to print or to draw.

    Attributes
    ----------
    tiles : dict
        The look and the caption of each cell that exists.
    agent : (x, y)
    place : str
        Where the agent is, in words.
    question : str
        What the agent is unsure of.
    belief : dict
        Its probability for each answer: a label, or a cell.
    heading : (dx, dy), optional
    """

    tiles: Mapping[Cell, tuple[Look, str]]
    agent: Cell
    place: str
    question: str
    belief: Mapping[Any, float]
    heading: Cell | None = None


@dataclasses.dataclass(frozen=True)
class Task:
    """A task. An episode succeeds if its last reward is positive.

    Attributes
    ----------
    steps : int
        The most actions in an episode.
    scene : callable
        Given the environment's state and the agent's belief, describes them.
    """

    name: str
    model: Model
    environment: Environment
    steps: int
    scene: Callable[[Any, Belief], Scene]
