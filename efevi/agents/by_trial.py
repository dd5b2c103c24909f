"""Tables that change from trial to trial."""

from collections.abc import Mapping
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from efevi.agents.agent import Agent
from efevi.errors import check_option, check_type
from efevi.model.inputs import SINGLE_TABLES, per_variable
from efevi.model.model import Model
from efevi.pytree import PyTree, is_traced

TrialTables = dict[str, PyTree]
"""By name, as a `Model` holds them, with None for each entry that does not change."""
CHANGEABLE = ("A", "B", "C", "D", *SINGLE_TABLES)


class BadEntry(ValueError):
    """An observation or an action that cannot be.

    `modality` is None for an action, and `step` too for a trial's tables.
    """

    def __init__(self, trial: int, step: int | None, modality: int | None, problem: str) -> None:
        super().__init__(trial, step, modality, problem)
        self.trial, self.step, self.modality, self.problem = trial, step, modality, problem

    def __str__(self) -> str:
        place = f"{self.trial}, {self.step}"
        entry = f"observations[{place}, {self.modality}]"
        entry = f"actions[{place}]" if self.modality is None else entry
        entry = "per_trial" if self.step is None else entry
        return f"In trial {self.trial}, at {entry}: {self.problem}"


def read_trial_tables(agent: Agent, given: Mapping[str, Any] | None, trials: int) -> TrialTables:
    """Check tables that have a leading axis of trials, as `Model.replace` checks one of each."""
    check_type("per_trial", given, Mapping | None, "a dictionary of tables by name")
    model, arrays = agent.model, {}
    for name, value in (given or {}).items():
        check_option("A key of per_trial", name, CHANGEABLE)
        if name in SINGLE_TABLES:
            arrays[name] = _by_trial(name, value, trials)
            continue
        entries = enumerate(per_variable(model.structure, name, value))
        arrays[name] = {
            place: _by_trial(f"{name}[{place}]", entry, trials)
            for place, entry in entries
            if entry is not None
        }
    _check_not_learned(agent, arrays)

    def read(tables: dict[str, Any]) -> TrialTables:
        checked = model.replace(**tables)
        return {
            name: getattr(checked, name)
            if name in SINGLE_TABLES
            else tuple(t if p in own else None for p, t in enumerate(getattr(checked, name)))
            for name, own in tables.items()
        }

    if not jax.tree.leaves(arrays):
        return {}
    if is_traced(arrays):
        return jax.vmap(read)(arrays)
    # Most designs repeat a few conditions, and each needs checking only once.
    numbers = np.hstack([leaf.reshape(trials, -1) for leaf in jax.tree.leaves(arrays)])
    _, firsts, conditions = np.unique(numbers, True, True, axis=0)
    checked = {}
    for trial in np.sort(firsts):
        try:
            checked[trial] = read(jax.tree.map(itemgetter(trial), arrays))
        except ValueError as error:
            raise BadEntry(trial, None, None, str(error)) from None
    return jax.tree.map(lambda *t: np.stack(t)[conditions], *map(checked.get, firsts))


def _by_trial(title: str, value: Any, trials: int) -> PyTree:
    """An array with a row for each trial, or a dictionary of such arrays by label."""
    if isinstance(value, Mapping):
        return {label: _by_trial(title, part, trials) for label, part in value.items()}
    array = jnp.asarray(value) if is_traced(value) else np.asarray(value)
    if array.shape[:1] != (trials,):
        raise ValueError(
            f"per_trial gives {title} the shape {array.shape}, but its first axis must run over "
            f"the {trials} trials."
        )
    return array


def _check_not_learned(agent: Agent, tables: Mapping[str, Any]) -> None:
    learned = {} if agent.learning is None else agent.learning.masks(agent.model, "ABD")
    for name, masks in learned.items():
        for place in masks.keys() & tables.get(name, {}).keys():
            raise ValueError(
                f"{name}[{place}] is learned, so per_trial would erase what the agent has learned. "
                "Give the part that changes a factor or modality of its own."
            )


def with_trial_tables(model: Model, tables: TrialTables) -> Model:
    """The model with the tables of one trial."""
    changed = {}
    for name, new in tables.items():
        if name not in SINGLE_TABLES:
            old = getattr(model, name) or [None] * len(new)
            new = tuple(kept if own is None else own for own, kept in zip(new, old, strict=True))
        changed[name] = new
    return model.with_tables(**changed) if changed else model


def covering_model(model: Model, tables: TrialTables) -> Model:
    """One model that allows whatever any trial allows, and holds a −inf if any trial does."""

    def merged(table: Any) -> Any:
        table = table if is_traced(table) else np.asarray(table)
        return table.any(0) if table.dtype == bool else table.mean(0)

    return with_trial_tables(model, jax.tree.map(merged, tables))
