"""Read a table of many participants' trials into arrays, and say where a bad entry came from."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from efevi.agents.by_trial import BadEntry
from efevi.agents.history import History, check_order
from efevi.errors import check_type, listing
from efevi.model.events import MISSING
from efevi.model.model import Model
from efevi.model.structure import Variable

ACTION, SCORED, STEP, OUTCOME = "action", "scored", "step", "outcome_"
Steps = Sequence[Mapping[str, str]]
_FLAG = Variable("flag", 2)
_UNLABELLED = 2**31 - 1


class Trials(NamedTuple):
    """One participant's trials, in order. Any that pad them to a common length are not scored.

    Attributes
    ----------
    observations, actions, scored
        As `replay` takes them.
    columns : dict of float arrays, shape (trials,)
        The columns that the model asked for.
    """

    observations: Any
    actions: Any
    scored: Any
    columns: dict[str, Any]

    @property
    def history(self) -> History:
        return History(self.observations, self.actions, self.scored)


class Layout:
    """Which row of the table holds each step of each trial, with the trials of all in order."""

    def __init__(self, table: Any, participant: str, trial: str, steps: Steps | None) -> None:
        check_type("data", table, pd.DataFrame, "a pandas DataFrame")
        if table.empty:
            raise ValueError("data has no rows.")
        if steps is not None and (
            not isinstance(steps, Sequence) or not all(isinstance(s, Mapping) for s in steps)
        ):
            raise TypeError(f"steps must be a list with a dictionary for each step, not {steps!r}.")
        self.table, self.steps = table.reset_index(drop=True), steps
        self._names = participant, trial
        people, self.participants = pd.factorize(self._key(participant, "participant="))
        keys = [people, self._number(trial, "trial=")]
        if steps is None:
            keys.append(self._number(STEP, "steps=, if a row is a whole trial"))
        order = np.lexsort(keys[::-1])
        changes = np.diff(np.stack(keys)[:, order], prepend=np.nan) != 0
        for row in order[~changes.any(0)][:1]:
            raise self.error(row, trial, "an earlier row has the same place in this trial order.")
        is_first = changes[:2].any(0)
        self.first_rows = order[is_first]
        self.trial_names = self.table[trial].to_numpy()[self.first_rows]
        self.owners = people[self.first_rows]
        self.starts = np.searchsorted(self.owners, np.arange(len(self.participants) + 1))
        if steps is None:
            self.rows = self._by_step(order, is_first, keys[2])
        else:
            self.rows = np.repeat(order[:, None], len(steps), 1)

    def _by_step(self, order: np.ndarray, is_first: np.ndarray, steps: np.ndarray) -> np.ndarray:
        trials = is_first.cumsum() - 1
        places = np.arange(len(order)) - np.flatnonzero(is_first)[trials]
        for row in order[steps[order] != places + steps.min()][:1]:
            raise self.error(row, STEP, "the step before this one has no row.")
        rows = np.full((trials[-1] + 1, places.max() + 1), MISSING)
        rows[trials, places] = order
        return rows

    def column(self, name: str, option: str = "") -> pd.Series:
        if (count := list(self.table).count(name)) != 1:
            raise ValueError(
                f"data has {count or 'no'} column{'s' * bool(count)} {name!r}. Its columns are "
                f"{listing(list(self.table), 30)}.{f' See {option}.' * bool(option)}"
            )
        return self.table[name]

    def _key(self, name: str, option: str) -> pd.Series:
        for row in np.flatnonzero(self.column(name, option).isna())[:1]:
            raise ValueError(f"Row {row} of data, counted from 0, has no value for {name!r}.")
        return self.table[name]

    def _number(self, name: str, option: str) -> np.ndarray:
        self._key(name, option)
        return self.numbers(name, self.table.index.to_numpy())

    def numbers(self, name: str, rows: np.ndarray) -> np.ndarray:
        given = self.column(name).iloc[rows]
        values = pd.to_numeric(given.astype(object), errors="coerce").to_numpy(float)
        for row in rows[~np.isfinite(values)][:1]:
            raise self.error(row, name, f"{given.astype(object)[row]!r} is not a finite number.")
        return values

    def by_trial(self, name: str) -> np.ndarray:
        """A column of numbers, which must be the same at every step of a trial."""
        values = self.numbers(name, self.table.index.to_numpy())
        differs = (values[self.rows] != values[self.first_rows, None]) & (self.rows >= 0)
        for row in self.rows[differs][:1]:
            raise self.error(row, name, "this must be the same at every step of a trial.")
        return values[self.first_rows]

    def by_participant(self, name: str) -> pd.Series:
        """A column that has one value for each participant, with the row of each as its index."""
        values, people = (
            self.column(name),
            self.participants.get_indexer(self.table[self._names[0]]),
        )
        for row in np.flatnonzero(values.isna())[:1]:
            raise self.error(row, name, "there is no value.")
        own = values.iloc[self.first_rows[self.starts[:-1]]]
        for row in np.flatnonzero(values.to_numpy() != own.to_numpy()[people])[:1]:
            raise self.error(row, name, "this must be the same in all of a participant's rows.")
        return own

    def error(self, row: int, column: str | None, problem: str) -> ValueError:
        who, trial = (self.table[name].iloc[row] for name in self._names)
        place = f"Participant {who}, trial {trial}"
        if self.steps is None and STEP in self.table:
            place += f", step {self.table[STEP].iloc[row]}"
        return ValueError(f"{place}{f', column {column!r}' * bool(column)}: {problem}")

    def source(self, field: str, step: int) -> str | None:
        """The column that holds a modality, the action or `scored` at a step."""
        if self.steps is not None:
            return self.steps[step].get(field) if step < len(self.steps) else None
        if field == SCORED and field not in self.table:
            return None
        is_plain = field in (ACTION, SCORED) or OUTCOME + field not in self.table
        return field if is_plain else OUTCOME + field

    @property
    def modalities(self) -> list[str]:
        """The names that the table or `steps` give, in order."""
        if self.steps is None:
            return [c.removeprefix(OUTCOME) for c in self.table if str(c).startswith(OUTCOME)]
        fields = dict.fromkeys(field for step in self.steps for field in step)
        return [field for field in fields if field not in (ACTION, SCORED)]

    def indices(self, field: str, variable: Variable, absent: int = MISSING) -> np.ndarray:
        """A field's values as indices, for each trial and one more step than the table has."""
        found = np.full((len(self.rows), self.rows.shape[1] + 1), absent, np.int32)
        for step, rows in enumerate(self.rows.T):
            if (name := self.source(field, step)) is not None:
                found[rows >= 0, step] = self._coded(name, rows[rows >= 0], variable)
        return found

    def _coded(self, name: str, rows: np.ndarray, variable: Variable) -> np.ndarray:
        codes, values = pd.factorize(self.column(name).iloc[rows])
        indices = []
        for code, value in enumerate(values):
            try:
                indices.append(_index(variable, value))
            except (ValueError, TypeError) as error:
                raise self.error(rows[codes == code][0], name, str(error)) from None
        return np.array([*indices, MISSING])[codes]


def _index(variable: Variable, value: Any) -> int:
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, str) and not variable.has_label(value):
        value = value.strip() or MISSING
    if variable.labels is None and isinstance(value, str):
        with contextlib.suppress(ValueError):
            value = float(value)
    if value == MISSING and not variable.has_label(str(MISSING)):
        return MISSING
    if variable is _FLAG and value not in (0, 1):
        raise ValueError(f"{value!r} is neither true nor false. Use True and False, or 1 and 0.")
    if variable.size == _UNLABELLED:
        if isinstance(value, int | float) and value % 1 == 0 and 0 <= value < _UNLABELLED:
            return int(value)
        raise ValueError(f"{value!r} is not an index. To read labels, give the Likelihood a task.")
    return variable.index_of_label(value)


@dataclasses.dataclass(frozen=True, eq=False)
class Data:
    """A table as one model reads it. `trials` holds those of all participants, end to end."""

    layout: Layout
    modalities: Sequence[Variable]
    action: Variable
    trials: Trials
    held_out: np.ndarray
    """The free choices that are left out of `trials.scored`."""

    @classmethod
    def read(
        cls, layout: Layout, task: Model | None, columns: Sequence[str], held_out: str | None
    ) -> "Data":
        unlabelled = [Variable(name, _UNLABELLED) for name in (*layout.modalities, ACTION)]
        *modalities, action = (*task.modalities, task.action) if task else unlabelled
        actions = layout.indices(ACTION, action)
        seen = np.empty((*actions.shape, len(modalities)), np.int32)
        for place, modality in enumerate(modalities):
            seen[..., place] = layout.indices(modality.name, modality)
        if actions.max() == MISSING:
            raise ValueError(f"data holds no action. With steps=, name its column by {ACTION!r}.")
        flags = layout.indices(SCORED, _FLAG, absent=1)
        whole = History(seen, actions[:, :-1], (flags == 1)[:, :-1] & (actions[:, :-1] >= 0))
        for trial, step in np.argwhere((flags == MISSING) & (actions >= 0))[:1]:
            column = layout.source(SCORED, step)
            raise layout.error(layout.rows[trial, step], column, "say if this choice is scored.")

        steps = 1 + np.flatnonzero((actions >= 0).any(0))[-1]
        is_held = np.zeros(len(actions)) if held_out is None else layout.by_trial(held_out)
        for trial in np.flatnonzero(~np.isin(is_held, (0, 1)))[:1]:
            raise layout.error(
                layout.first_rows[trial], held_out, "this is neither true nor false."
            )
        scored, is_held = whole.scored[:, :steps], is_held[:, None] == 1
        numbers = {name: layout.by_trial(name) for name in columns}
        trials = Trials(seen[:, : steps + 1], actions[:, :steps], scored & ~is_held, numbers)
        if not task:
            action = Variable(ACTION, int(actions.max()) + 1)
        data = cls(layout, modalities, action, trials, scored & is_held)
        with data.naming_entries():
            check_order(task, whole)
        return data

    @contextlib.contextmanager
    def naming_entries(self, participant: int = 0) -> Iterator[None]:
        """Report an entry by its row and column. Trials are counted from a participant's first."""
        try:
            yield
        except BadEntry as bad:
            layout = self.layout
            rows = layout.rows[layout.starts[participant] + bad.trial]
            field = ACTION if bad.modality is None else self.modalities[bad.modality].name
            column = None if bad.step is None else layout.source(field, bad.step)
            raise layout.error(rows[bad.step or 0], column, bad.problem) from None

    @property
    def length(self) -> int:
        """The trials that everybody is padded to: one of few numbers, so that code is shared."""
        most = int(np.diff(self.layout.starts).max())
        return most + -most % 2 ** max(most.bit_length() - 4, 0)

    def of(self, people: np.ndarray) -> Trials:
        """The trials of some participants, each padded with copies of their last."""
        places = self.layout.starts[people, None] + np.arange(self.length)
        last = self.layout.starts[people + 1, None] - 1
        own = jax.tree.map(lambda array: array[np.minimum(places, last)], self.trials)
        return own._replace(scored=own.scored & (places <= last)[..., None])

    def unpadded(self, array: np.ndarray) -> np.ndarray:
        """An array with axes (participants, trials), laid out as `trials` is."""
        return array[np.arange(self.length) < np.diff(self.layout.starts)[:, None]]

    def count(self, choices: np.ndarray) -> np.ndarray:
        """How many of the marked choices each participant made."""
        return np.add.reduceat(choices.sum(1), self.layout.starts[:-1])
