"""Run an agent in a Gymnasium environment."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from efevi.agents.environment import Environment, Percept
from efevi.pytree import is_traced, static


class GymEnvironment(Environment):
    """A Gymnasium environment, for `run_episodes`. It keeps its own state, so it cannot be traced.

    Parameters
    ----------
    env : gymnasium.Env
    observe : callable, optional
        Turns its observation into one that `update` accepts. By default, a Discrete or
        MultiDiscrete space, or a Tuple of Discrete spaces, gives one index per modality.
    act : callable, optional
        Turns a joint action index into its action. By default its action space is Discrete or
        MultiDiscrete, and in the model's order.
    snapshot : callable, optional
        Given the environment, returns what `Percept.state` should record. The agent never sees it.
    """

    env: Any = static()
    observe: Callable[[Any], Any] | None = static(default=None)
    act: Callable[[int], Any] | None = static(default=None)
    snapshot: Callable[[Any], Any] | None = static(default=None)

    def reset(self, key: Array) -> Percept:
        if is_traced(key):
            raise TypeError("A Gymnasium environment cannot be compiled. Use efevi.run_episodes.")
        seed = int.from_bytes(np.asarray(jax.random.key_data(key)).tobytes())
        return self._percept(self.env.reset(seed=seed)[0], 0.0, False)

    def step(self, key: Array, state: Any, action: Any) -> Percept:
        command = (
            self.act(int(action)) if self.act else _command(self.env.action_space, int(action))
        )
        observation, reward, terminated, truncated, _ = self.env.step(command)
        return self._percept(observation, float(reward), bool(terminated or truncated))

    def _percept(self, observation: Any, reward: float, done: bool) -> Percept:
        space = self.env.observation_space
        seen = self.observe(observation) if self.observe else _indices(space, observation)
        return Percept(self.snapshot and self.snapshot(self.env), seen, reward, done)


def _starts(space: Any, hook: str) -> Any:
    if not hasattr(space, "start"):
        raise TypeError(f"The space {space} is not discrete. Pass {hook}= to translate it.")
    return space.start


def _indices(space: Any, observation: Any) -> list[int]:
    parts = space.spaces if isinstance(getattr(space, "spaces", None), tuple) else [space]
    starts = np.hstack([_starts(part, "observe") for part in parts])
    return (np.ravel(observation) - starts).tolist()


def _command(space: Any, action: int) -> Any:
    start = _starts(space, "act")
    return (
        start + np.unravel_index(action, space.nvec)
        if hasattr(space, "nvec")
        else int(start) + action
    )
