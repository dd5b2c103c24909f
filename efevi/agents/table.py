"""A rollout as a tidy table."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from efevi.agents.trial import Trajectory
from efevi.model.model import Model
from efevi.model.structure import Variable

if TYPE_CHECKING:
    import pandas as pd


def tidy_table(model: Model, trials: Any) -> "pd.DataFrame":
    """One row per active step of a `Trajectory`, or per trial of a dictionary of scalars."""
    import pandas as pd

    if isinstance(trials, Trajectory):
        rows = np.asarray(trials.active)
        columns = _step_columns(model, trials, rows)
    elif isinstance(trials, Mapping) and all(np.ndim(part) == 2 for part in trials.values()):
        rows = np.ones(next(iter(trials.values())).shape, bool)
        columns = {name: values[rows] for name, values in trials.items()}
    else:
        raise TypeError(
            "to_frame needs whole trajectories, or a record= that gives a dict of scalars."
        )
    places = dict(zip(("agent", "trial", "step"), np.nonzero(rows), strict=False))
    return pd.DataFrame(places | columns)


def _step_columns(model: Model, trials: Any, rows: np.ndarray) -> dict[str, Any]:
    import pandas as pd

    def labelled(variable: Variable, indices: np.ndarray) -> Any:
        labels = pd.Index(variable.labels or range(variable.size), tupleize_cols=False)
        return pd.Categorical.from_codes(indices, labels)

    columns = {
        f"outcome_{modality.name}": labelled(modality, trials.observation[rows, place])
        for place, modality in enumerate(model.modalities)
    }
    actions = trials.action[rows]
    columns |= {"reward": trials.reward[rows], "free_energy": trials.free_energy[rows]}
    columns["action"] = labelled(model.action, actions)
    columns["efe"] = np.where(actions >= 0, trials.efe[rows], np.nan)
    columns["exact"] = trials.exact[rows]
    for u, chances in enumerate(trials.action_probs[rows].T):
        columns[f"p_{model.action.label(u)}"] = np.where(actions >= 0, chances, np.nan)
    for factor, beliefs in zip(model.factors, trials.beliefs, strict=True):
        chances = beliefs[rows]
        columns[f"belief_{factor.name}"] = labelled(factor, chances.argmax(1))
        columns[f"confidence_{factor.name}"] = chances.max(1)
    return columns
