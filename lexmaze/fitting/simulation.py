"""Simulated participants, who choose with the probabilities that the likelihood uses."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from efevi.fitting import progress_bar
from lexmaze.fitting.choices import NO_DATA, Trials, lessons
from lexmaze.fitting.columns import CONDITIONS
from lexmaze.fitting.designs import read_design
from lexmaze.fitting.likelihood import Rival, probs_in, worth_in
from lexmaze.fitting.parameters import PARAMETERS, with_defaults
from lexmaze.limits import Range, check_product
from lexmaze.maze import INITIAL_COUNTS, READINGS

MAX_TRIALS = 2_000_000
"""The limit on participants × trials."""
SPREAD, BIAS_SPREAD = 0.6, 1.0
"""How much simulated people differ, as standard deviations on the fitted scales."""
SEED = Range(int, 0)


def simulate(
    participants: int = 40,
    trials: int = 120,
    *,
    seed: int = 0,
    model: str = "efe",
    design: str | Path | pd.DataFrame | None = None,
    variant: str = "one-hint",
    free: Sequence[str] | None = None,
    fixed: Mapping[str, float] | None = None,
    centres: Mapping[str, float] | None = None,
    progress: bool = False,
) -> pd.DataFrame:
    """Simulate an experiment, in the format that `fit` reads.

    Parameters
    ----------
    participants, trials, seed : int
    model : "efe", "no-info" or "voi"
    design : path or DataFrame, optional
        The conditions, which each participant meets equally often, in an order of their own.
    variant, free, fixed
        As for `fit`. The free parameters differ between participants.
    centres : dict, optional
        The median of a free parameter, in place of its typical value.
    progress : bool

    Returns
    -------
    DataFrame
        One row per trial. The columns that start with ``true_`` hold what generated it.
    """
    participants = Range(int, 1).read("participants", participants)
    trials = Range(int, 1).read("trials", trials)
    check_product(MAX_TRIALS, participants=participants, trials=trials)
    random = np.random.default_rng(SEED.read("seed", seed))
    rival, conditions = Rival.of(model, variant, free, fixed), read_design(design)
    people = _draw_people(rival, centres or {}, participants, random)
    table = _schedule(conditions, participants, trials, random)
    events = _play(rival, people, table, random, progress)

    table["asked"] = events.pop("asked")
    for name, codes in events.items():
        table[name] = pd.Categorical.from_codes(codes, READINGS).astype("string")
    truth = {f"true_{name}": values.repeat(trials) for name, values in people.items()}
    table["true_validity"] = table.pop("validity")
    return table.assign(true_model=model, **truth)


def _draw_people(
    rival: Rival, centres: Mapping[str, float], count: int, random: np.random.Generator
) -> dict[str, np.ndarray]:
    medians = with_defaults(centres, "efe")
    with np.errstate(divide="ignore"):
        means = {name: PARAMETERS[name].to_scale(np.float64(medians[name])) for name in rival.free}
    for name in centres:
        if name not in rival.free and (name != "curiosity" or rival.model == "efe"):
            raise ValueError(f"{name} is not free, so it has no centre. Fix it instead.")
        if not np.isfinite(means.get(name, 0)):
            raise ValueError(f"{name} cannot vary around {centres[name]}. Fix it instead.")
    spreads = [BIAS_SPREAD if name == "hint_bias" else SPREAD for name in rival.free]
    points = random.normal(list(means.values()), spreads, (count, len(rival.free)))
    return {name: PARAMETERS[name].from_scale(points[:, i]) for i, name in enumerate(rival.free)}


def _schedule(
    conditions: pd.DataFrame, participants: int, trials: int, random: np.random.Generator
) -> pd.DataFrame:
    def order() -> np.ndarray:
        return random.permutation(np.resize(random.permutation(len(conditions)), trials))

    rows = np.concatenate([order() for _ in range(participants)])
    table = conditions.iloc[rows].reset_index(drop=True)
    names = [f"sim{number:0{len(str(participants))}}" for number in range(1, participants + 1)]
    table.insert(0, "participant", np.repeat(names, trials))
    table.insert(1, "trial", np.tile(np.arange(1, trials + 1), participants))
    return table


def _play(
    rival: Rival,
    people: Mapping[str, np.ndarray],
    table: pd.DataFrame,
    random: np.random.Generator,
    progress: bool,
) -> dict[str, np.ndarray]:
    """Run everybody's first trial, then everybody's second, and so on."""
    values = {**rival.values, **people}
    learners = table.groupby(["participant", "cue"]).ngroup().to_numpy()
    experience = np.zeros((learners.max() + 1, *INITIAL_COUNTS.shape))
    conditions = {name: table[name].to_numpy(float) for name in CONDITIONS}

    def draw(chance: np.ndarray) -> np.ndarray:
        return (random.random(len(chance)) < chance).astype(int)

    def press(trials: Trials, button: int) -> np.ndarray:
        worth = worth_in(values, trials, closed_loop=rival.maze is None and button == 0)
        return draw(probs_in(rival.maze, values, trials, worth)[:, button, 1])

    intended = draw(1 - conditions["prior"])
    on_offer = np.where(draw(table["validity"].to_numpy()), intended, 1 - intended)
    asked, hint, response = np.full((3, len(table)), NO_DATA)
    steps = np.arange(len(table)).reshape(table["participant"].nunique(), -1).T
    for rows in progress_bar("Simulating", progress, steps):
        trials = Trials(
            **{name: column[rows] for name, column in conditions.items()},
            asked=asked[rows],
            hint=hint[rows],
            response=response[rows],
            experience=experience[learners[rows]],
        )
        asked[rows] = press(trials, 0)
        hint[rows] = np.where(asked[rows], on_offer[rows], NO_DATA)
        response[rows] = press(trials._replace(hint=hint[rows]), 1)
        taught = lessons()[on_offer[rows], intended[rows]]
        experience[learners[rows]] += asked[rows, None, None] * taught
    return {"asked": asked, "hint": hint, "response": response, "intended": intended}
