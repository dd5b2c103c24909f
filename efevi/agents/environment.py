"""What an agent acts in: the contract, and a simulator of any model."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from efevi.compilation import compiled
from efevi.errors import check_type, listing
from efevi.model.events import MISSING
from efevi.model.inputs import to_device
from efevi.model.labels import read_array
from efevi.model.model import Model, without_labels
from efevi.model.rules import state_table
from efevi.probability import logs
from efevi.probability.tables import Table, as_sparse, pick, rearrange
from efevi.pytree import Record


class Percept(NamedTuple):
    """An environment's new state, and what comes of it. The agent sees only `observation`."""

    state: Any
    observation: Any
    reward: Any = 0.0
    done: Any = False


class Environment(Record):
    """Two pure functions of a random key. Subclasses are frozen dataclasses and pytrees."""

    def reset(self, key: Array) -> Percept:
        """Start an episode."""
        raise NotImplementedError

    def step(self, key: Array, state: Any, action: Any) -> Percept:
        """Take a joint action."""
        raise NotImplementedError

    def matched_to(self, model: Model) -> "Environment":
        """The environment for an agent with this model. Raises if that agent would misread it."""
        return self

    def on_trial(self, trial: Any) -> "Environment":
        """The environment of one of a rollout's trials, whose number from 0 may be traced."""
        return self


class ByTrial(Environment):
    """One environment for each trial, with their arrays stacked."""

    stacked: Environment

    def on_trial(self, trial: Any) -> Environment:
        own = jax.tree.map(lambda leaf: jnp.asarray(leaf)[trial], self.stacked)
        return own.on_trial(trial) if isinstance(own, Environment) else own


class Simulator(Environment):
    """Draws states and outcomes from a model, which need not be the agent's own.

    Its state holds one index per factor, and its observation one per modality. That is −1 at the
    start for a modality that depends on the last action.

    Parameters
    ----------
    model : Model
    reward : array with one axis per factor, or a rule as in `from_rules`, optional
        The reward for reaching each state. By default the model's own `reward` is paid, for the
        state that a step leaves and its action, or else 0.
    terminal : bool array with one axis per factor, or a rule, optional
        The states that end an episode.
    """

    model: Model
    reward: Any = None
    terminal: Any = None

    def __post_init__(self) -> None:
        check_type("model", self.model, Model, "an efevi.Model")
        for name in ("reward", "terminal"):
            if (given := getattr(self, name)) is not None:
                if callable(given):
                    given = state_table(name, given, self.model.factors)
                table = read_array(name, given, self.model.factors, "It has one axis per factor.")
                self.__dict__[name] = to_device(table)

    def matched_to(self, model: Model) -> "Simulator":
        _check_indices_agree(model, self.model)
        return self

    def reset(self, key: Array) -> Percept:
        return _reset(without_labels(self.model), self.terminal, key)

    def step(self, key: Array, state: Array, action: Any) -> Percept:
        return _step(without_labels(self.model), self.reward, self.terminal, key, state, action)


@compiled(group=lambda model, *_: model.structure)
def _reset(model: Model, terminal: Array | None, key: Array) -> Percept:
    uniforms = jax.random.uniform(key, (len(model.B) + len(model.A),))
    state = jnp.stack([logs.draw(prior, uniforms[f]) for f, prior in enumerate(model.D)])
    return _percept(model, terminal, state, None, uniforms, reward=jnp.zeros(()))


@compiled(group=lambda model, *_: model.structure)
def _step(
    model: Model,
    on_arrival: Array | None,
    terminal: Array | None,
    key: Array,
    state: Array,
    action: Array,
) -> Percept:
    uniforms = jax.random.uniform(key, (len(model.B) + len(model.A),))
    columns = pick(jnp.asarray(model.structure.factor_actions), action)
    reached = [
        _draw(table, [*(state[p] for p in model.B_dependencies[f]), columns[f]], uniforms[f])
        for f, table in enumerate(model.B)
    ]
    reward = jnp.zeros(())
    if on_arrival is not None:
        reward = on_arrival[tuple(reached)]
    elif model.reward is not None:
        reward = model.reward[(*(state[f] for f in model.structure.reward_dependencies), action)]
    return _percept(model, terminal, jnp.stack(reached), action, uniforms, reward)


def _percept(
    model: Model,
    terminal: Array | None,
    state: Array,
    action: Array | None,
    uniforms: Array,
    reward: Array,
) -> Percept:
    """Draw each modality's outcome, by the last of the `uniforms`."""
    outcomes = []
    for m, controls in enumerate(model.structure.A_action_dependencies):
        parents = [state[f] for f in model.A_dependencies[m]]
        if controls and action is None:
            outcomes.append(jnp.int32(MISSING))
            continue
        if controls and action is not None:
            parents.append(pick(jnp.asarray(model.structure.modality_actions[:, m]), action))
        outcomes.append(_draw(model.A[m], parents, uniforms[len(model.B) + m]))
    done = jnp.array(False) if terminal is None else terminal[tuple(state)] != 0
    return Percept(state, jnp.stack(outcomes), reward, done)


def _check_indices_agree(model: Model, world: Model) -> None:
    """Refuse a simulator's model whose indices an agent with this model would misread."""
    if world.num_actions != model.num_actions:
        raise ValueError(
            f"The agent's model has {model.num_actions} joint actions, but the simulator's has "
            f"{world.num_actions}. Give both the same, and rule some out with action_prior."
        )
    sensors = zip(model.A_action_dependencies, world.A_action_dependencies, strict=False)
    for m, (needs_action, waits_for_one) in enumerate(sensors):
        if needs_action and not waits_for_one:
            raise ValueError(
                f"Modality {model.modalities[m].name!r} depends on the last action in the agent's "
                "model, but the simulator shows it before any. Give both A_action_dependencies."
            )
    names = ([m.name for m in side.modalities] for side in (model, world))
    _check_order("modalities", *names)
    pairs = zip((model.action, *model.modalities), (world.action, *world.modalities), strict=False)
    for ours, theirs in pairs:
        _check_order(f"values of {ours.name!r}", ours.labels or (), theirs.labels or ())


def _check_order(what: str, ours: Sequence[Any], theirs: Sequence[Any]) -> None:
    places = {label: place for place, label in enumerate(theirs)}
    if any(places.get(label, place) != place for place, label in enumerate(ours)):
        raise ValueError(
            f"The agent's model lists the {what} as {listing(ours)}, but the simulator's as "
            f"{listing(theirs)}. They are matched by position, so give both the same order."
        )


def _draw(table: Table, parents: list[Array], uniform: Array) -> Array:
    column = as_sparse(rearrange(table, lambda part: part[:, *parents]))
    return pick(column.indices, logs.draw(column.probs, uniform))
