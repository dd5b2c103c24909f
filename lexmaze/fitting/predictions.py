"""What the rival models predict before any fitting."""

from typing import Any

import numpy as np

from lexmaze.fitting.choices import NO_DATA, Trials, lessons
from lexmaze.fitting.columns import CONDITIONS
from lexmaze.fitting.likelihood import maze_of, probs_in, worth_in
from lexmaze.fitting.parameters import with_defaults

SURE = 1e12
"""So many trials of experience that the initial counts no longer matter."""


def hint_probability(
    model: str = "efe", *, validity: Any, variant: str = "one-hint", **settings: Any
) -> np.ndarray:
    """P(hint | hint or answer) for a participant who has learned the cue's `validity`.

    Parameters
    ----------
    model, variant : str
    validity : float or array
    **settings : float or array
        Parameters, and the conditions `prior`, `cost`, `payoff_correct` and `payoff_incorrect`.
        They default to the study's values, with no lapses, and broadcast against each other.
    """
    given = {**CONDITIONS, "lapse": 0.0, **settings, "validity": validity}
    arrays = np.broadcast_arrays(*(np.asarray(value, float) for value in given.values()))
    flat = {name: array.ravel() for name, array in zip(given, arrays, strict=True)}
    for name in ("validity", "prior"):
        if not np.all((flat[name] >= 0) & (flat[name] <= 1)):
            raise ValueError(f"{name} must lie between 0 and 1.")
    chance, none = flat.pop("validity")[:, None, None], np.full(arrays[0].size, NO_DATA)
    agree, disagree = (lessons()[[0, 1], intended].sum(0) for intended in ([0, 1], [1, 0]))
    experience = SURE * (chance * agree + (1 - chance) * disagree)
    conditions = {name: flat.pop(name) for name in CONDITIONS}
    trials = Trials(**conditions, asked=none, hint=none, response=none, experience=experience)
    maze, values = maze_of(model, variant), with_defaults(flat, model)
    worth = worth_in(values, trials, closed_loop=maze is None)
    return probs_in(maze, values, trials, worth)[:, 0, 1].reshape(arrays[0].shape)
