"""The backward sweep through time, which sums over the actions of each step."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from efevi.probability import logs


class Backward(NamedTuple):
    """Backward log-messages, each shifted so that its largest entry is 0."""

    first: Array
    """On the nodes that the first step leaves, shape (nodes,)."""
    ahead: Array
    """On the nodes that each step reaches, shape (steps, nodes)."""
    offset: Array
    """What was subtracted from `first` in all."""


def sum_over_actions(values: Array) -> Array:
    return logs.logsumexp(values, -1)


def backward(action_values: Callable[[Array, Any], Array], steps: Any, num_nodes: int) -> Backward:
    """Sweep from the last step to the first.

    ``action_values(ahead, step)`` turns the message on the nodes reached into one on
    (nodes, actions). `steps` is a pytree with time on axis 0.
    """

    def one_step(ahead: Array, step: Any) -> tuple[Array, Any]:
        message = sum_over_actions(action_values(ahead, step))
        shift = logs.peak(message)
        return message - shift, (ahead, shift)

    first, (ahead, shifts) = lax.scan(one_step, jnp.zeros(num_nodes), steps, reverse=True)
    return Backward(first, ahead, shifts.sum())
