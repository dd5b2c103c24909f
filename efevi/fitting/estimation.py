"""`fit`: every model to every participant."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from tqdm import tqdm

from efevi.errors import listing, whole_number
from efevi.fitting.data import Data, Layout, Steps
from efevi.fitting.objective import Objective
from efevi.fitting.result import Fit, Fitted
from efevi.fitting.rivals import Rival, read_rivals, tasks_of
from efevi.fitting.search import find_posteriors
from efevi.model.model import Model


def fit(
    models: Rival | Mapping[str, Rival],
    data: pd.DataFrame,
    *,
    steps: Steps | None = None,
    participant: str = "participant",
    trial: str = "trial",
    held_out: str | None = None,
    starts: int = 3,
    progress: bool = True,
) -> Fit:
    """Find each participant's most probable parameters under each model.

    Every row is checked against every model before anything is fitted. The same data always give
    the same fit, and a participant's result does not depend on the others.

    Parameters
    ----------
    models : AgentModel or Likelihood, or a dict of them by name
    data : DataFrame
        Outcomes and actions are labels or indices, and an empty cell is a missing one. Without
        `steps` it has a row for each step, and the columns ``step``, ``action``, perhaps
        ``scored``, and ``NAME`` or ``outcome_NAME`` for each modality.
    steps : list of dict, optional
        For data with a row for each trial: the columns of each step, by the name of a modality,
        ``"action"`` or ``"scored"``. A step's outcomes come before its action, as in
        ``[{"action": "arm"}, {"reward": "won"}]``.
    participant, trial : str
        The columns that say whose trial it is, and that put a person's trials in order.
    held_out : str, optional
        A column that is true for trials whose choices are to be predicted, and not fitted.
    starts : int
        How many points each search starts from: the medians, and others drawn from the priors.
    progress : bool
        Show a progress bar on a terminal.
    """
    rivals, starts = read_rivals(models), whole_number("starts", starts)
    layout, tasks = Layout(data, participant, trial, steps), tasks_of(rivals)
    _check_modalities(layout, tasks.values())
    objectives = {
        name: Objective.of(rival, Data.read(layout, tasks[name], rival.columns, held_out))
        for name, rival in rivals.items()
    }
    fitted = {}
    with progress_bar("Compiling", progress, total=len(rivals) * len(layout.participants)) as bar:
        at_medians = {name: objective.check() for name, objective in objectives.items()}
        for name, objective in objectives.items():
            bar.set_description(f"Fitting {name}")
            points = _spread_over_prior(starts - 1, len(objective.rival.priors))
            found = find_posteriors(objective, at_medians[name], points, bar.update)
            fitted[name] = Fitted(objective, found)
    return Fit(fitted)


def _check_modalities(layout: Layout, tasks: Iterable[Model | None]) -> None:
    known = {modality.name: None for task in tasks if task for modality in task.modalities}
    for name in layout.modalities if known and layout.steps else ():
        if name not in known:
            wanted = listing(["action", "scored", *known])
            raise ValueError(f"steps names {name!r}, but its keys must be among {wanted}.")


def _spread_over_prior(count: int, size: int) -> np.ndarray:
    """Z-scores in opposite pairs, the same for everybody and at every call."""
    if not (count and size):
        return np.zeros((0, size))
    points = np.random.default_rng(0).normal(size=((count + 1) // 2, size))
    return np.stack([points, -points], 1).reshape(-1, size)[:count]


def progress_bar(title: str, wanted: bool, steps: Iterable[Any] | None = None, **more: Any) -> tqdm:
    """A bar that shows only if it is `wanted` and standard error is a terminal."""
    return tqdm(steps, title, disable=None if wanted else True, leave=False, unit="", **more)
