"""Sweeps over layers of nodes that actions join deterministically.

The nodes are states for `VMP` and beliefs for `OpenLoop`.
"""

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from efevi.graph import sweep
from efevi.planners.problem import Problem, Report, Solution
from efevi.probability import logs
from efevi.probability.tables import pick


@dataclasses.dataclass
class Layers:
    """The steps after the opening.

    Attributes
    ----------
    entry : int array, shape (openings,)
        The node that each opening leads to.
    score : array, shape (steps, nodes, actions)
    successor : int array, shape (steps, nodes, actions), or (nodes, actions) if it never changes
    """

    entry: Array
    score: Array
    successor: Array


@dataclasses.dataclass
class Trellis(Solution):
    """Every sequence of the first `depth` actions, scored in pymdp's order, and then layers."""

    problem: Problem
    report: Report
    depth: int
    openings: Array
    layers: Layers | None

    def first_messages(self, gamma: Array, log_priors: Array) -> tuple[Array, Array]:
        totals, offset = logs.scale(gamma, self.openings), jnp.zeros(())
        if self.layers is not None:
            gains = logs.scale(gamma, self.layers.score) + log_priors[self.depth :, None]
            messages = self._backward(self.layers, gains, sweep.sum_over_actions)
            totals, offset = totals + pick(messages.first, self.layers.entry), messages.offset
        totals += opening_sums(log_priors, self.depth)
        return logs.logsumexp(totals.reshape(self.problem.num_actions, -1), 1), offset

    def best(self, opening: Array) -> tuple[Array, Array]:
        count, priors = self.problem.num_actions, self.problem.prior_scores
        totals = (self.openings + opening_sums(priors, self.depth)).reshape(count, -1)
        totals = (totals + opening[:, None]).reshape(-1)
        if self.layers is None:
            chosen, actions = self._best_opening(totals)
            return actions, pick(self.openings, chosen)

        layers = self.layers
        gains = lax.stop_gradient(layers.score + priors[self.depth :, None])
        messages = self._backward(layers, gains, sweep.max_over_actions)
        chosen, actions = self._best_opening(totals + pick(messages.first, layers.entry))
        successors = jnp.broadcast_to(layers.successor, gains.shape)

        def follow(node: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
            t, ahead = step
            reached = (
                _row(successors, t, node)
                if layers.successor.ndim == 3
                else pick(layers.successor, node)
            )
            action = logs.first_best(_row(gains, t, node) + pick(ahead, reached))
            return pick(reached, action), node * count + action

        steps = (jnp.arange(len(gains), dtype=jnp.int32), messages.ahead)
        arcs = lax.scan(follow, pick(layers.entry, chosen), steps)[1]
        scores = jnp.take_along_axis(
            layers.score.reshape(len(arcs), -1), arcs[:, None], 1, mode="clip"
        )
        policy = jnp.concatenate([actions, arcs % count])
        return policy, pick(self.openings, chosen) + scores.sum()

    @staticmethod
    def _backward(layers: Layers, gains: Array, reduce: sweep.Reduction) -> sweep.Backward:
        def action_values(ahead: Array, step: tuple[Array, Array | None]) -> Array:
            gain, successor = step
            return gain + pick(ahead, layers.successor if successor is None else successor)

        varying = layers.successor if layers.successor.ndim == 3 else None
        return sweep.backward(action_values, (gains, varying), gains.shape[1], reduce)

    def _best_opening(self, totals: Array) -> tuple[Array, Array]:
        """The number and the actions of the best opening."""
        count, chosen = self.problem.num_actions, logs.first_best(totals)
        return chosen, chosen // count ** np.arange(self.depth, dtype=np.int32)[::-1] % count


def opening_sums(per_step: Array, depth: int) -> Array:
    """Add up a (steps, actions) table along each opening. One column stands for equal ones."""
    if per_step.shape[1] == 1:
        return per_step[:depth].sum()
    return functools.reduce(
        lambda later, row: (row[:, None] + later).ravel(), per_step[:depth][::-1]
    )


def _row(table: Array, t: Array, node: Array) -> Array:
    return lax.dynamic_slice(table, (t, node, jnp.int32(0)), (1, 1, table.shape[2]))[0, 0]
