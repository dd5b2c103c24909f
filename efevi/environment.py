"""What an agent acts in: the contract, and a simulator of any model."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from efevi.model import checks
from efevi.model.model import Model
from efevi.model.reading import to_device
from efevi.probability import logs
from efevi.probability.joint import Conditional
from efevi.probability.tables import Table, as_sparse, pick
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


class Simulator(Environment):
    """Draws states and outcomes from a model, which need not be the agent's own.

    Its state holds one index per factor, and its observation one per modality.

    Parameters
    ----------
    model : Model
    reward : array with one axis per factor, optional
        The reward for reaching each state. 0 by default.
    terminal : bool array with one axis per factor, optional
        The states that end an episode.
    """

    model: Model
    reward: Any = None
    terminal: Any = None

    def __post_init__(self) -> None:
        for name in ("reward", "terminal"):
            if (given := getattr(self, name)) is not None:
                table = checks.as_array(name, given)
                checks.check_shape(name, table, self.model.factors, "It has one axis per factor.")
                self.__dict__[name] = to_device(table)

    @jax.jit
    def reset(self, key: Array) -> Percept:
        uniforms = self._uniforms(key)
        state = jnp.stack([logs.draw(prior, uniforms[f]) for f, prior in enumerate(self.model.D)])
        return self._perceive(state, uniforms)._replace(reward=jnp.zeros(()))

    @jax.jit
    def step(self, key: Array, state: Array, action: Any) -> Percept:
        model, uniforms = self.model, self._uniforms(key)
        columns = pick(jnp.asarray(model.structure.factor_actions), action)
        reached = [
            _draw(table, [*(state[p] for p in model.B_dependencies[f]), columns[f]], uniforms[f])
            for f, table in enumerate(model.B)
        ]
        return self._perceive(jnp.stack(reached), uniforms)

    def _uniforms(self, key: Array) -> Array:
        return jax.random.uniform(key, (len(self.model.B) + len(self.model.A),))

    def _perceive(self, state: Array, uniforms: Array) -> Percept:
        model = self.model
        outcomes = [
            _draw(table, [state[p] for p in model.A_dependencies[m]], uniforms[len(model.B) + m])
            for m, table in enumerate(model.A)
        ]
        reward = jnp.zeros(()) if self.reward is None else self.reward[tuple(state)]
        done = jnp.array(False) if self.terminal is None else self.terminal[tuple(state)] != 0
        return Percept(state, jnp.stack(outcomes), reward, done)


def _draw(table: Table, parents: list[Array], uniform: Array) -> Array:
    known = dict(enumerate(parents))
    column = as_sparse(Conditional(None, tuple(known), table).given(known).table)
    return pick(column.indices, logs.draw(column.probs, uniform))
