"""The sum-product sweep back through time, which is soft value iteration."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Scalar

from efevi.probability import logs
from efevi.pytree import PyTree


class Backward(NamedTuple):
    """Backward log-messages, each shifted so that its largest entry is 0."""

    first: Float[Array, " nodes"]
    """On the nodes that the first step leaves."""
    ahead: Float[Array, "steps nodes"]
    """On the nodes that each step reaches."""
    offset: Scalar
    """What was subtracted from `first` in all."""


def backward(
    action_values: Callable[[Array, PyTree], Array], steps: PyTree, num_nodes: int
) -> Backward:
    """V_t(x) = log Σ_u exp Q_t(x, u), from the last step to the first.

    ``action_values(V_{t+1}, step)`` gives Q_t, with shape (nodes, actions). The arrays of `steps`
    have time on axis 0.
    """

    def one_step(ahead: Array, step: PyTree) -> tuple[Array, PyTree]:
        message = logs.logsumexp(action_values(ahead, step), -1)
        shift = logs.peak(message)
        return message - shift, (ahead, shift)

    first, (ahead, shifts) = lax.scan(one_step, jnp.zeros(num_nodes), steps, reverse=True)
    return Backward(first, ahead, shifts.sum())
