"""The Reactivity Maze of Nuijten, van de Laar and de Vries (2026): only a reacting plan wins."""

from typing import Any

import numpy as np

from efevi.agents.environment import Simulator
from efevi.model.belief import Belief
from efevi.model.model import Model
from efevi.model.rules import from_rules
from efevi.tasks.task import Cell, Look, Scene, Task

RING = tuple(f"ring {place}" for place in range(5))
POSITIONS = dict(
    zip(
        (*RING, "sink", "cue"),
        [(1, 2), (2, 1), (2, 0), (0, 0), (0, 1), (1, 0), (3, 2)],
        strict=True,
    )
)
PAYING, TOP_KNOB, STEPS = RING[:2], 4, 5
TURNS = {f"go {far}": far for far in range(len(RING))}
KNOB_TURNS = {"lower": -1, "raise": 1}
ACTIONS = (*TURNS, *KNOB_TURNS, "cue")
CUE_PRIOR = 1 / 9.6


def reactivity_maze() -> Task:
    """Ask which place pays, be dropped anywhere on the ring, and still get there."""
    utilities = np.full((len(POSITIONS), TOP_KNOB + 1, len(PAYING)), -1.0)
    utilities[list(POSITIONS).index("sink")] = 0.33
    utilities[[0, 1], TOP_KNOB, [0, 1]] = 1
    others = [(1 - CUE_PRIOR) / (len(ACTIONS) - 1)] * (len(ACTIONS) - 1)
    model = _model().replace(
        goal=np.exp(utilities) / np.exp(utilities).sum((0, 1)), action_prior=[*others, CUE_PRIOR]
    )

    def succeeds(place: str, knob: int, paying: str, clock: int) -> bool:
        return place == paying and knob == TOP_KNOB and clock == STEPS

    # Only the world counts the steps. The agent is told how many it has.
    world = _model({"clock": range(STEPS + 1)}, {"clock": lambda clock: min(clock + 1, STEPS)})
    world = world.replace(D={"clock": {0: 1}})
    return Task("reactivity-maze", model, Simulator(world, succeeds), STEPS, _scene)


def _model(more_states: Any = (), more_transitions: Any = ()) -> Model:
    states = {"place": tuple(POSITIONS), "knob": range(TOP_KNOB + 1), "paying": PAYING}
    return from_rules(
        states=states | dict(more_states),
        outcomes={"place": tuple(POSITIONS), "cue": ("nothing", *PAYING)},
        actions=ACTIONS,
        transitions={"place": _move, "knob": _turn_knob} | dict(more_transitions),
        observations={
            "place": lambda place: place,
            "cue": lambda place, paying: paying if place == "cue" else "nothing",
        },
        prior={"place": dict.fromkeys(RING, 1 / len(RING)), "knob": {TOP_KNOB: 1}},
    )


def _move(place: str, knob: int, action: str) -> Any:
    if place == "cue":
        return dict.fromkeys(RING, 1 / len(RING))
    if place == "sink" or action == "cue":
        return place if place == "sink" else "cue"
    aim = RING[(RING.index(place) + TURNS.get(action, 0)) % len(RING)]
    return {aim: knob / TOP_KNOB, "sink": 1 - knob / TOP_KNOB}


def _turn_knob(place: str, knob: int, action: str) -> int:
    return int(np.clip(knob + KNOB_TURNS.get(action, 0) * (place in RING), 0, TOP_KNOB))


def _scene(state: Any, belief: Belief) -> Scene:
    place, paying = list(POSITIONS)[state[0]], PAYING[state[2]]
    tiles: dict[Cell, tuple[Look, str]] = {POSITIONS[name]: ("floor", name) for name in RING}
    tiles[POSITIONS["sink"]], tiles[POSITIONS["cue"]] = ("bad", "sink"), ("notable", "cue")
    tiles[POSITIONS[paying]] = ("good", paying)
    return Scene(tiles, POSITIONS[place], place, "paying place", belief.named()["paying"])
