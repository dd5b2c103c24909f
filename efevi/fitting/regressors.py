"""What a fitted model expected and believed at every step, as a table."""

from typing import Any

import numpy as np
import pandas as pd
from jax import Array
from scipy.special import entr

from efevi.fitting.data import Trials
from efevi.fitting.objective import Objective
from efevi.fitting.rivals import AgentModel, Setup
from efevi.fitting.search import Posteriors
from efevi.model.structure import Variable

MOST_STATES = 16
"""A factor with more states gets no column for each."""


def predictions(objective: Objective, found: Posteriors) -> pd.DataFrame:
    """One row for each step that a trial reached, its last observation included."""
    data, layout = objective.data, objective.data.layout
    is_reached = data.trials.history.is_active
    trials, steps = np.nonzero(is_reached)
    actions = _at_steps(objective, data.trials.actions, -1)
    columns = {
        "participant": layout.participants[layout.owners[trials]],
        "trial": layout.trial_names[trials],
        "step": steps,
    }
    for place, modality in enumerate(data.modalities):
        seen = data.trials.observations[is_reached, place]
        columns[f"outcome_{modality.name}"] = labelled(modality, seen)
    columns["action"] = labelled(data.action, actions)
    columns["scored"] = _at_steps(objective, data.trials.scored, False)
    if data.held_out.any():
        columns["held_out"] = _at_steps(objective, data.held_out, False)
    if (options := found.scores.action_log_probs) is not None:
        options = _at_choices(objective, options)
        columns["log_prob"] = options[np.arange(len(actions)), actions]
        for action, chances in enumerate(np.exp(options).T):
            columns[f"p_{data.action.label(action)}"] = chances
    elif found.scores.log_probs is not None:
        log_probs = _at_choices(objective, found.scores.log_probs[..., None])[:, 0]
        columns["log_prob"] = np.where(columns["scored"], log_probs, np.nan)
    return pd.DataFrame(columns)


def regressors(objective: Objective, found: Posteriors) -> pd.DataFrame:
    table, data, rival = predictions(objective, found), objective.data, objective.rival
    if not isinstance(rival, AgentModel):
        return table
    beliefs, surprises, terms = objective.map(_inner_states, objective.everybody, found.modes)
    is_reached = data.trials.history.is_active
    columns = {name: data.unpadded(values)[is_reached] for name, values in surprises.items()}
    for factor, belief in zip(rival.task.factors, beliefs, strict=True):
        chances = data.unpadded(belief)[is_reached]
        columns[f"entropy_{factor.name}"] = entr(chances).sum(1)
        for state in range(factor.size) if factor.size <= MOST_STATES else ():
            columns[f"belief_{factor.name}_{factor.label(state)}"] = chances[:, state]
    for name, values in terms.items():
        for action, shares in enumerate(_at_choices(objective, values).T):
            columns[f"{name}_{data.action.label(action)}"] = shares
    return pd.concat([table, pd.DataFrame(columns)], axis=1)


def _inner_states(rival: AgentModel, setup: Setup, point: Array, trials: Trials) -> Any:
    run = rival.replay(setup, point, trials)
    surprises = {"surprise": run.surprise, "bayesian_surprise": run.bayesian_surprise}
    return run.beliefs, surprises, {"efe": run.efe, **run.terms}


def _at_steps(objective: Objective, values: np.ndarray, at_end: Any) -> np.ndarray:
    """Values of each choice, on the rows of the table."""
    widths = [(0, 0), (0, 1)] + [(0, 0)] * (values.ndim - 2)
    return np.pad(values, widths, constant_values=at_end)[objective.data.trials.history.is_active]


def _at_choices(objective: Objective, values: np.ndarray) -> np.ndarray:
    """The same for an array (participants, trials, steps, actions). NaN where nothing is chosen."""
    data = objective.data
    is_choice = data.trials.actions[..., None] >= 0
    return _at_steps(objective, np.where(is_choice, data.unpadded(values), np.nan), np.nan)


def labelled(variable: Variable, indices: np.ndarray) -> Any:
    """Indices as labels, or as themselves if there are none. −1 becomes an empty cell."""
    if variable.labels is None:
        return pd.arrays.IntegerArray(indices.astype(int), indices < 0)
    return pd.Categorical.from_codes(indices, pd.Index(variable.labels, tupleize_cols=False))
