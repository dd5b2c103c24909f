"""The spatial T-maze of the RxInfer tutorial "T-Maze Active Inference".

3 4 5     left arm, junction, right arm
  2       start
  1       cue
"""

from typing import Any

import numpy as np

from efevi.agents.environment import Simulator
from efevi.model.belief import Belief
from efevi.model.rules import from_rules
from efevi.tasks.task import Cell, Look, Scene, Task

POSITIONS = {"cue": (1, 0), "start": (1, 1), "left": (0, 2), "junction": (1, 2), "right": (2, 2)}
HEADINGS = {"North": (0, 1), "East": (1, 0), "South": (0, -1), "West": (-1, 0)}
CELLS, SIDES = tuple(POSITIONS), ("left", "right")
PAY = {"none": 0, "win": 1, "loss": -1}


def tmaze(paying: bool = False) -> Task:
    """One arm is rewarded, and only the cue, a step the wrong way, tells which.

    By default the model has a goal on its last step. With `paying`, an arm instead pays +1 or −1
    once, through C, and then leads to an absorbing cell.
    """
    cells = (*CELLS, "done") if paying else CELLS
    at = {position: cell for cell, position in POSITIONS.items()}

    def move(cell: str, action: str) -> str:
        if paying and cell in (*SIDES, "done"):
            return "done"
        (x, y), (dx, dy) = POSITIONS[cell], HEADINGS[action]
        return at.get((x + dx, y + dy), cell)

    def cue(cell: str, reward: str) -> Any:
        return reward if cell == "cue" else dict.fromkeys(SIDES, 0.5)

    def pay(cell: str, reward: str) -> str:
        return "none" if cell not in SIDES else "win" if cell == reward else "loss"

    outcomes: dict[str, Any] = {"cell": cells, "cue": SIDES}
    observations: dict[str, Any] = {"cell": lambda cell: cell, "cue": cue}
    if paying:
        outcomes["pay"], observations["pay"] = tuple(PAY), pay
    model = from_rules(
        states={"cell": cells, "reward": SIDES},
        outcomes=outcomes,
        actions=tuple(HEADINGS),
        transitions={"cell": move},
        observations=observations,
        prior={"cell": "start"},
        preferences={"pay": PAY} if paying else None,
        goal=None if paying else lambda cell, reward: cell == reward,
    )
    reward = np.array([[PAY[pay(cell, side)] for side in SIDES] for cell in cells])
    return Task("tmaze", model, Simulator(model, reward, reward != 0), 4, _scene)


def _scene(state: Any, belief: Belief) -> Scene:
    cell, rewarded = CELLS[state[0]], SIDES[state[1]]
    tiles: dict[Cell, tuple[Look, str]] = dict.fromkeys(POSITIONS.values(), ("floor", ""))
    tiles[POSITIONS["cue"]] = ("notable", "cue")
    for side in SIDES:
        tiles[POSITIONS[side]] = ("good", "+1") if side == rewarded else ("bad", "−1")
    place = f"{state[0] + 1} {cell}"
    return Scene(tiles, POSITIONS[cell], place, "rewarded arm", belief.named()["reward"])
