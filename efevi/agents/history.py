"""What someone saw and did over many trials, and the checks that it could have happened."""

from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from efevi.agents.agent import Agent
from efevi.agents.by_trial import BadEntry, TrialTables, with_trial_tables
from efevi.errors import Status, check_type
from efevi.inference.filtering import filter_step, prior_belief
from efevi.model.events import INVALID, MISSING, Observation
from efevi.model.model import Model
from efevi.model.structure import Variable
from efevi.pytree import is_traced


class History(NamedTuple):
    """Arrays as `replay` takes them, for one trial or with leading axes."""

    observations: Any
    actions: Any
    scored: Any

    @property
    def is_active(self) -> Any:
        """For each observation, whether its trial has not yet ended."""
        arrays: Any = jnp if is_traced(self.actions) else np
        widths = [(0, 0)] * (self.actions.ndim - 1) + [(1, 0)]
        return arrays.pad(self.actions != MISSING, widths, constant_values=True)

    def misses_nothing(self, model: Model) -> bool:
        """Whether the host can see that every choice follows a whole observation."""
        if is_traced(self):
            return False
        is_missing = self.observations[..., :-1, :] == MISSING
        is_missing[..., 0, :] &= [not controls for controls in model.A_action_dependencies]
        return not (is_missing.any(-1) & (self.actions != MISSING)).any()


def read_history(agent: Agent, observations: Any, actions: Any, scored: Any) -> History:
    """Check the shapes, and whatever values the host can see."""
    check_type("agent", agent, Agent, "an efevi.Agent")
    model = agent.model
    observations, actions = _numbers("observations", observations), _numbers("actions", actions)
    if actions.ndim != 2 or not actions.size:
        raise ValueError(f"actions must have shape (trials, steps), not {actions.shape}.")
    wanted = (len(actions), actions.shape[1] + 1, len(model.A))
    if observations.shape != wanted:
        raise ValueError(
            f"observations must have shape (trials, steps + 1, modalities), which is {wanted} for "
            f"these actions, not {observations.shape}. Use -1 for a missing one."
        )
    seen = [_indices(observations[..., m], m, own) for m, own in enumerate(model.modalities)]
    observations = (jnp if is_traced(seen) else np).stack(seen, -1)
    actions = _indices(actions, None, model.action)
    history = History(observations, actions, _read_scored(scored, actions))
    if is_traced((observations, actions)):
        # What follows the end of a trial cannot be refused here, so it earns a status.
        has_ended = jnp.cumsum(~history.is_active[:, :-1], 1) > 0
        return history._replace(actions=jnp.where(has_ended & (actions >= 0), INVALID, actions))
    check_order(model, history)
    return history


def _numbers(name: str, values: Any) -> Any:
    array = jnp.asarray(values) if is_traced(values) else np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"{name} must be an array of indices, with -1 for none. Found {array.dtype}."
        )
    return array


def _indices(values: Any, modality: int | None, variable: Variable) -> Any:
    is_valid = (values >= MISSING) & (values < variable.size) & (values % 1 == 0)
    if is_traced(values):
        return jnp.where(is_valid, values, INVALID).astype(jnp.int32)
    for trial, step in np.argwhere(~is_valid)[:1]:
        raise BadEntry(
            trial,
            step,
            modality,
            f"{values[trial, step]} is not a value of {variable.name!r}. Use the whole numbers 0 "
            f"to {variable.size - 1}, or -1 for none.",
        )
    return values.astype(np.int32)


def _read_scored(scored: Any, actions: Any) -> Any:
    scored = _numbers("scored", True if scored is None else scored)
    if not is_traced(scored) and not np.isin(scored, (0, 1)).all():
        raise ValueError("scored must hold only True and False.")
    sizes = zip(scored.shape[::-1], actions.shape[::-1], strict=False)
    if scored.ndim > 2 or any(size not in (1, full) for size, full in sizes):
        raise ValueError(f"scored has shape {scored.shape}, but actions has {actions.shape}.")
    return (actions != MISSING) & (scored != 0)


def check_order(model: Model | None, history: History) -> None:
    """Refuse what comes after the end of its trial, or before the action that it depends on."""
    has_ended, is_seen = ~history.is_active, history.observations != MISSING
    problem = "this comes after a step without an action, which ends the trial."
    for trial, step in np.argwhere(has_ended[:, :-1] & (history.actions != MISSING))[:1]:
        raise BadEntry(trial, step, None, problem)
    for trial, step, modality in np.argwhere(has_ended[..., None] & is_seen)[:1]:
        raise BadEntry(trial, step, modality, problem)
    needs_action = [bool(controls) for controls in model.A_action_dependencies] if model else False
    for trial, modality in np.argwhere(is_seen[:, 0] & needs_action)[:1]:
        raise BadEntry(trial, 0, modality, "this depends on the last action, and there was none.")


def check_possible(
    model: Model, tables: TrialTables, history: History, status: Any, log_probs: Any
) -> None:
    """Refuse the first entry to which a replay gave probability zero."""
    for trial, step in np.argwhere(np.asarray(status) != Status.OK)[:1]:
        own, events = jax.tree.map(itemgetter(trial), (tables, history))
        place = _first_impossible(with_trial_tables(model, own), events, step)
        modality = model.modalities[place]
        raise BadEntry(
            trial,
            step,
            place,
            f"the outcome {modality.label(events.observations[step, place])!r} of "
            f"{modality.name!r} has probability zero after what came before it in the trial. "
            "Check the data, or give the model some probability there.",
        )
    for trial, step in np.argwhere(np.asarray(log_probs) == -np.inf)[:1]:
        raise BadEntry(
            trial,
            step,
            None,
            f"the agent could never choose {model.action.label(history.actions[trial, step])!r} "
            "here. Check the data, loosen the constraint, or mark the choice as not scored.",
        )


def _first_impossible(model: Model, trial: History, last_step: int) -> int:
    """The first modality that cannot be, at a step where some cannot."""
    belief, before = prior_belief(model), [MISSING, *trial.actions.tolist()]
    for step in range(last_step):
        belief = filter_step(model, belief, Observation(trial.observations[step]), before[step])
    seen, places = Observation(trial.observations[last_step]), np.arange(len(model.A))
    for place in places[:-1]:
        if filter_step(model, belief, seen.where(places <= place), before[last_step]).is_impossible:
            return int(place)
    return int(places[-1])
