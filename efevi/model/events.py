"""Read an observation or an action, given by index or by label."""

import math
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from efevi.errors import listing
from efevi.model import validation
from efevi.model.containers import is_pandas
from efevi.model.inputs import by_label
from efevi.model.labels import by_name, read_array
from efevi.model.structure import Structure, Variable, position
from efevi.probability import logs
from efevi.pytree import Record, is_traced

MISSING = -1
"""Stands for None in a traced observation or action."""
INVALID = -2


class Observation(Record):
    """An index for each modality, or `MISSING` and perhaps the log-weights of soft evidence."""

    indices: Any
    log_weights: tuple[Any, ...] | None = None

    def where(self, kept: Any) -> "Observation":
        """Leave out the modalities that are not `kept`, which is one bool or one for each."""
        kept = jnp.broadcast_to(kept, self.indices.shape)
        log_weights = self.log_weights and tuple(
            None if soft is None else jnp.where(kept[place], soft, 0)
            for place, soft in enumerate(self.log_weights)
        )
        return Observation(jnp.where(kept, self.indices, MISSING), log_weights)


def read_observation(structure: Structure, observation: Any) -> Observation:
    """Check an observation: a list with an entry per modality, or a dictionary by name."""
    if isinstance(observation, Observation):
        return observation
    modalities = structure.modalities
    if getattr(observation, "ndim", 0) == 1 and not is_traced(observation):
        is_row = is_pandas(observation)
        observation = by_name(observation) if is_row else np.asarray(observation).tolist()
    if type(observation) is list and _are_plain_indices(modalities, observation):
        return Observation(np.array(observation, np.int32))
    entries = _entries(modalities, observation)
    # A simulator gives −1 for a modality that needs an action, before there has been one.
    for place, controls in enumerate(structure.A_action_dependencies):
        if controls and _is_missing(entries[place]):
            entries[place] = None
    evidence = [_soft_evidence(m, entry) for m, entry in zip(modalities, entries, strict=True)]
    indices = [
        MISSING if entry is None or soft is not None else _index(modality, entry, "outcome")
        for modality, entry, soft in zip(modalities, entries, evidence, strict=True)
    ]
    return Observation(
        np.array(indices, np.int32) if all(type(i) is int for i in indices) else jnp.array(indices),
        tuple(evidence) if any(soft is not None for soft in evidence) else None,
    )


def _are_plain_indices(modalities: tuple[Variable, ...], entries: list[Any]) -> bool:
    """The usual observation, which the full reading would take longer over than the filter."""
    return len(entries) == len(modalities) and all(
        type(entry) is int and 0 <= entry < modality.size
        for entry, modality in zip(entries, modalities, strict=True)
    )


def _entries(modalities: tuple[Variable, ...], observation: Any) -> list[Any]:
    if observation is None or isinstance(observation, Mapping):
        entries = [None] * len(modalities)
        for key, value in (observation or {}).items():
            entries[position(modalities, key, "modality")] = value
        return entries
    is_list = isinstance(observation, list | tuple) or getattr(observation, "ndim", 0) > 0
    if not is_list or (len(modalities) == 1 and modalities[0].has_label(observation)):
        observation = [observation]
    if len(observation) != len(modalities):
        raise ValueError(
            f"The observation has {len(observation)} entries, but the model has {len(modalities)} "
            f"modalities: {listing([m.name for m in modalities])}. Use None for a missing one."
        )
    return list(observation)


def _soft_evidence(modality: Variable, entry: Any) -> Any:
    """The logs of a vector of weights, in which densities of any scale fit. None for an index."""
    entry = by_label(modality, entry) if isinstance(entry, dict) else entry
    is_vector = isinstance(entry, list) or getattr(entry, "size", 1) > 1
    if not is_vector or (math.prod(getattr(entry, "shape", [len(entry)])) == 1 < modality.size):
        return None
    title = f"The soft observation of {modality.name!r}"
    vector = read_array(title, entry, [modality], "Give one weight per outcome.")
    validation.check_entries(title, vector, [modality], sys.float_info.max)
    if is_traced(vector):
        return logs.log(jnp.asarray(vector, float))
    with np.errstate(divide="ignore"):
        return np.log(vector, dtype=float)


def _index(variable: Variable, value: Any, what: str) -> Any:
    if isinstance(value, list) and len(value) == 1:
        (value,) = value
    if not is_traced(value):
        return variable.index(np.asarray(value) if isinstance(value, jax.Array) else value, what)
    number = jnp.reshape(value, ())
    valid = (number >= MISSING) & (number < variable.size) & (number % 1 == 0)
    return jnp.where(valid, number, INVALID).astype(jnp.int32)


def read_action(structure: Structure, action: Any) -> Any:
    """The joint index of an action.

    It may be given as that index, as a label, as one value per control in a list or dictionary,
    or as pymdp gives it: one index per factor.
    """
    if type(action) in (int, np.int32):
        return structure.action.index(int(action))
    if isinstance(action := by_name(action), Mapping):
        chosen = {position(structure.controls, key, "control"): v for key, v in action.items()}
        controls = enumerate(structure.controls)
        action = [chosen.get(place, 0 if c.size == 1 else None) for place, c in controls]
    is_list = isinstance(action, list | tuple) or getattr(action, "size", 1) > 1
    if not is_list or structure.action.has_label(action) or len(action) == 1:
        return _index(structure.action, action, "value")
    if len(action) == len(structure.controls):
        joint = 0
        for control, value in zip(structure.controls, action, strict=True):
            joint = joint * control.size + _index(control, value, "action")
        return joint
    if len(action) == len(structure.factors) and not is_traced(action):
        matches = np.flatnonzero((structure.factor_actions == np.asarray(action)).all(1))
        if matches.size:
            return int(matches[0])
    raise ValueError(
        f"{action!r} is not an action. Give a joint index from 0 to {structure.num_actions - 1}, "
        f"or one value for each of the controls {listing([c.name for c in structure.controls])}."
    )


def read_action_if_any(structure: Structure, action: Any) -> Any:
    """As `read_action`, where None and `MISSING` also stand for no action."""
    return MISSING if _is_missing(action) else read_action(structure, action)


def _is_missing(value: Any) -> bool:
    if isinstance(value, jax.Array | np.ndarray) and value.size == 1 and not is_traced(value):
        value = value.item()
    return value is None or (isinstance(value, int | np.integer) and bool(value == MISSING))


def _rows(steps: Any) -> Any:
    """The rows of a DataFrame or the entries of a Series, with None for their gaps."""
    if not is_pandas(steps):
        return steps
    filled = steps.astype(object).where(steps.notna(), None)
    return filled.to_dict("records") if steps.ndim == 2 else filled.tolist()


def stack_actions(structure: Structure, actions: Any) -> Any:
    """Check a sequence of actions, and return their joint indices as a vector."""
    if isinstance(actions, jax.Array) and is_traced(actions):
        return jax.vmap(partial(read_action, structure))(actions)
    actions = _rows(actions)
    entries = np.asarray(actions) if hasattr(actions, "shape") else actions
    is_vector = isinstance(entries, np.ndarray) and entries.ndim == 1 and entries.dtype.kind in "iu"
    if is_vector and ((entries >= MISSING) & (entries < structure.num_actions)).all():
        return entries.astype(np.int32)
    read = [read_action_if_any(structure, action) for action in entries]
    return (jnp if is_traced(read) else np).array(read, np.int32)


def stack_observations(structure: Structure, observations: Any) -> Observation:
    """Check a sequence of observations, and put time on axis 0."""
    if isinstance(observations, Observation):
        return observations
    if isinstance(observations, jax.Array) and is_traced(observations):
        return jax.vmap(partial(read_observation, structure))(observations)
    observations = _rows(observations)
    if isinstance(observations, np.ndarray | jax.Array) and observations.dtype.kind in "iu":
        table = np.asarray(observations)
        table = table[:, None] if table.ndim == 1 else table
        sizes = [modality.size for modality in structure.modalities]
        if table.size and table.shape[1:] == (len(sizes),):
            for row in table[((table < MISSING) | (table >= sizes)).any(1)][:1].tolist():
                read_observation(structure, [None if index == MISSING else index for index in row])
            return Observation(table.astype(np.int32))
    read = [read_observation(structure, observation) for observation in observations]
    if not read:
        raise ValueError("A trial needs at least one observation.")
    stack: Callable[..., Any] = jnp.stack if is_traced(read) else np.stack
    indices = stack([observation.indices for observation in read])
    if not any(observation.log_weights for observation in read):
        return Observation(indices)

    def weights(m: int, size: int) -> Any:
        """A modality that is soft at any step is soft at all: an index is one-hot, or all ones."""
        soft = [observation.log_weights and observation.log_weights[m] for observation in read]
        hard = (indices[:, m, None] == np.arange(size)) | (indices[:, m, None] < 0)
        hard = (jnp if is_traced(hard) else np).where(hard, 0, -np.inf)
        rows = [hard[t] if given is None else given for t, given in enumerate(soft)]
        return None if all(given is None for given in soft) else stack(rows)

    evidence = tuple(weights(m, modality.size) for m, modality in enumerate(structure.modalities))
    return Observation(indices, evidence)
