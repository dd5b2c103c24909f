"""Tasks from the literature, each a model with its environment. None knows of any planner."""

from efevi.tasks.doorkey import doorkey
from efevi.tasks.reactivity_maze import reactivity_maze
from efevi.tasks.rocksample import rocksample
from efevi.tasks.search import search
from efevi.tasks.stochastic_maze import stochastic_maze
from efevi.tasks.task import Scene, Task
from efevi.tasks.tmaze import tmaze
from efevi.tasks.wumpus import wumpus

__all__ = [
    "Scene",
    "Task",
    "doorkey",
    "reactivity_maze",
    "rocksample",
    "search",
    "stochastic_maze",
    "tmaze",
    "wumpus",
]
