"""Run an agent in a Gymnasium environment."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from efevi.agents.environment import Environment, Percept
from efevi.errors import listing
from efevi.model.model import Model
from efevi.model.structure import Structure, Variable
from efevi.pytree import is_traced, static


class GymEnvironment(Environment):
    """A Gymnasium environment, for `run_episodes`. It keeps its own state, so it cannot be traced.

    By default each number in a discrete space is one modality or one control. The parts of a Dict
    space are matched to the model's by name, and all others by position.

    Parameters
    ----------
    env : gymnasium.Env
    observe : callable, optional
        Turns its observation into one that `update` accepts.
    act : callable, optional
        Turns a joint action index into its action.
    snapshot : callable, optional
        Given the environment, returns what `Percept.state` should record. The agent never sees it.
    """

    env: Any = static()
    observe: Callable[[Any], Any] | None = static(default=None)
    act: Callable[[int], Any] | None = static(default=None)
    snapshot: Callable[[Any], Any] | None = static(default=None)
    structure: Structure | None = static(default=None, repr=False)
    """That of the agent's model, once `matched_to` has checked it."""

    def matched_to(self, model: Model) -> "GymEnvironment":
        if not self.act:
            _check_actions(self.env.action_space, model.structure.controls)
        if not self.observe:
            _check_observations(self.env.observation_space, model.modalities)
        return self.replace(structure=model.structure)

    def reset(self, key: Array) -> Percept:
        if is_traced(key):
            raise TypeError("A Gymnasium environment cannot be compiled. Use efevi.run_episodes.")
        # Environments pass their seed on to generators that take only 32 bits, with a sign.
        seed = int(np.bitwise_xor.reduce(np.asarray(jax.random.key_data(key)))) % 2**31
        return self._percept(self.env.reset(seed=seed)[0], 0.0, False)

    def step(self, key: Array, state: Any, action: Any) -> Percept:
        command = (self.act or self._command)(int(action))
        observation, reward, terminated, truncated, _ = self.env.step(command)
        return self._percept(observation, float(reward), bool(terminated or truncated))

    def _command(self, action: int) -> Any:
        space = self.env.action_space
        parts = _parts(space, "act", self.structure.controls if self.structure else ())
        indices = iter(np.unravel_index(action, _sizes(parts)))
        return _assembled(space, {part.path: part.value_of(indices) for part in parts})

    def _percept(self, observation: Any, reward: float, done: bool) -> Percept:
        if self.observe:
            seen = self.observe(observation)
        else:
            modalities = self.structure.modalities if self.structure else ()
            parts = _parts(self.env.observation_space, "observe", modalities)
            seen = [index for part in parts for index in part.indices_in(observation)]
        return Percept(self.snapshot and self.snapshot(self.env), seen, reward, done)


class _Part(NamedTuple):
    """A Discrete, MultiDiscrete or MultiBinary space, and the keys that lead to it."""

    path: tuple[Any, ...]
    space: Any

    @property
    def sizes(self) -> list[int]:
        space = self.space
        if not hasattr(space, "start"):
            return [2] * math.prod(space.shape)
        return np.ravel(space.nvec if hasattr(space, "nvec") else space.n).tolist()

    def indices_in(self, observation: Any) -> list[int]:
        for key in self.path:
            observation = observation[key]
        return np.ravel(np.asarray(observation, int) - getattr(self.space, "start", 0)).tolist()

    def value_of(self, indices: Any) -> Any:
        """The member of the space that the next few indices stand for."""
        own = np.reshape([next(indices) for _ in self.sizes], self.space.shape)
        value = (own + getattr(self.space, "start", 0)).astype(self.space.dtype)
        return value if self.space.shape else int(value)


def _parts(space: Any, hook: str, variables: Sequence[Variable]) -> list[_Part]:
    """The parts of a space, in the order of the variables if those have the same names."""
    parts = _leaves(space, hook, ())
    keys = [part.path[-1] if part.path else None for part in parts]
    named = [variable.name for variable in variables if variable.name in keys]
    if not named:
        return parts
    if len(named) < len(keys):
        raise ValueError(
            f"The space has the parts {listing(keys)}, and the model has only some of those names: "
            f"{listing([v.name for v in variables])}. Use the same names, or pass {hook}=."
        )
    return [parts[keys.index(name)] for name in named]


def _leaves(space: Any, hook: str, path: tuple[Any, ...]) -> list[_Part]:
    if (inner := getattr(space, "spaces", None)) is not None:
        pairs = inner.items() if isinstance(inner, Mapping) else enumerate(inner)
        return [leaf for key, part in pairs for leaf in _leaves(part, hook, (*path, key))]
    if not (hasattr(space, "n") or hasattr(space, "nvec")):
        raise TypeError(
            f"The space {space} is not discrete. Pass {hook}= to efevi.GymEnvironment to "
            "translate it."
        )
    return [_Part(path, space)]


def _assembled(
    space: Any, values: Mapping[tuple[Any, ...], Any], path: tuple[Any, ...] = ()
) -> Any:
    if path in values:
        return values[path]
    if isinstance(space.spaces, Mapping):
        return {key: _assembled(part, values, (*path, key)) for key, part in space.spaces.items()}
    return tuple(_assembled(part, values, (*path, key)) for key, part in enumerate(space.spaces))


def _sizes(parts: Sequence[_Part]) -> list[int]:
    return [size for part in parts for size in part.sizes]


def _check_actions(space: Any, controls: Sequence[Variable]) -> None:
    """Either side may have one control that stands for all of the other's."""
    theirs = [size for size in _sizes(_parts(space, "act", controls)) if size > 1]
    ours = [control.size for control in controls if control.size > 1]
    if ours != theirs and [math.prod(ours)] != theirs and ours != [math.prod(theirs)]:
        raise ValueError(
            f"The model's controls have sizes {ours}, but the action space is {space}. Give the "
            "model the same controls in the same order, or pass act= to efevi.GymEnvironment."
        )


def _check_observations(space: Any, modalities: Sequence[Variable]) -> None:
    """A model may have outcomes that the space lacks, or leave out those that never occur."""
    theirs = _sizes(_parts(space, "observe", modalities))
    ours = [modality.size for modality in modalities]
    if len(ours) != len(theirs) or (ours != theirs and sorted(ours) == sorted(theirs)):
        raise ValueError(
            f"The model's modalities have sizes {ours}, but the observation space is {space}. Give "
            "the model the same ones in the same order, or pass observe= to efevi.GymEnvironment."
        )
