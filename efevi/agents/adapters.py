"""Take an environment of efevi, Gymnasium or pymdp, and match it to an agent's model."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from efevi.agents.environment import Environment, Percept
from efevi.agents.gym import GymEnvironment
from efevi.model.model import Model
from efevi.pytree import static


def read_environment(model: Model, environment: Any) -> Environment:
    """An environment whose actions and observations mean what they do in the model."""
    if not (hasattr(environment, "reset") and hasattr(environment, "step")):
        raise TypeError(
            f"environment must have reset and step methods, and {type(environment).__name__} has "
            "not. To act in a model, pass efevi.Simulator(model)."
        )
    if isinstance(environment, Environment):
        return environment.matched_to(model)
    if hasattr(environment, "action_space"):
        return GymEnvironment(environment).matched_to(model)
    if hasattr(environment, "generate_env_params"):
        return _PymdpEnvironment(environment, model.structure.factor_actions).matched_to(model)
    return environment


class _PymdpEnvironment(Environment):
    """One of pymdp's environments, which take an action for each factor and pay no reward."""

    env: Any = static()
    factor_actions: Any

    def matched_to(self, model: Model) -> Environment:
        ours = [table.shape[-1] for table in model.B]
        theirs = [table.shape[-1] for table in getattr(self.env, "B", None) or model.B]
        if ours != theirs:
            raise ValueError(
                f"The factors of the agent's model have {ours} actions, but those of the "
                f"environment have {theirs}. Give both the same, or write an efevi.Environment."
            )
        return self

    def reset(self, key: Array) -> Percept:
        return _percept(*self.env.reset(key))

    def step(self, key: Array, state: Any, action: Any) -> Percept:
        return _percept(*self.env.step(key, state, jnp.asarray(self.factor_actions)[action]))


def _percept(observation: list[Array], state: list[Array]) -> Percept:
    """Each outcome is an index in an array of its own, or with `categorical_obs` a one-hot one."""
    indices = [o.argmax() if o.size > 1 else o.reshape(()).astype(int) for o in observation]
    return Percept(state, jnp.stack(indices).astype(jnp.int32))
