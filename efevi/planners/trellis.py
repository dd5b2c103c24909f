"""Sweeps over layers of nodes that actions join deterministically.

The nodes are states for `VMP` and beliefs for `OpenLoop`. A trellis starts with *prefixes*, which
are every sequence of its first few actions. In a whole tree they reach the horizon.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Scalar

from efevi.graph import sweep
from efevi.planners.problem import Problem
from efevi.planners.solution import Solution
from efevi.probability import logs
from efevi.probability.tables import pick


class Prefixes(NamedTuple):
    """In pymdp's order. What breaks ties between them (see `ties`) is None where it cannot."""

    scores: Float[Array, " prefixes"]
    goal_chances: Float[Array, " prefixes"] | None
    earliness: Float[Array, " prefixes"] | None


class Layers(NamedTuple):
    """The steps after the prefixes."""

    entries: Int[Array, " prefixes"]
    """The node that each prefix leads to."""
    scores: Float[Array, "steps nodes actions"]
    goal_chances: Float[Array, "steps nodes actions"] | None
    successors: Int[Array, "*steps_if_they_differ nodes actions"]


class Trellis(Solution):
    """Its messages are `Prefixes`, and then `Layers` or None."""

    def __init__(self, problem: Problem, messages: tuple[Prefixes, Layers | None]) -> None:
        super().__init__(problem, messages)
        self.prefixes, self.layers = messages
        self.depth = problem.horizon - (0 if self.layers is None else len(self.layers.scores))

    def first_messages(self, gamma: Array, log_priors: Array) -> tuple[Array, Array]:
        totals, offset = logs.scale(gamma, self.prefixes.scores), jnp.zeros(())
        if (layers := self.layers) is not None:

            def action_values(ahead: Array, step: tuple[Array, Array]) -> Array:
                t, gains = step
                return gains + pick(ahead, _successors_at(layers, t))

            gains = logs.scale(gamma, layers.scores) + log_priors[self.depth :, None]
            messages = sweep.backward(action_values, (self._steps, gains), gains.shape[1])
            totals, offset = totals + pick(messages.first, layers.entries), messages.offset
        totals += _prefix_sums(log_priors, self.depth)
        return logs.logsumexp(totals.reshape(self.problem.num_actions, -1), 1), offset

    def first_merits(self) -> Array:
        return self.problem.order.best(self._prefix_merits)

    def sequence(self, first: Array) -> tuple[Array, Array]:
        policy, scores, _ = self.best_path(first)
        return policy, scores.sum()

    def best_path(self, first: Scalar) -> tuple[Int[Array, " steps"], Array, Array | None]:
        """The best sequence that starts with an action, with its scores and its goal chances.

        These have one entry for the prefix, and one for each later step.
        """
        order, count, layers = self.problem.order, self.problem.num_actions, self.layers
        merits = self._prefix_merits
        prefix = first * merits.shape[2] + pick(order.first_best(merits), first)
        # Python's // and % would add code for negative numbers.
        strides = count ** np.arange(self.depth, dtype=np.int32)[::-1]
        actions = lax.rem(lax.div(prefix.astype(jnp.int32), strides), np.int32(count))
        heads = jax.tree.map(lambda part: pick(part, prefix)[None], self.prefixes[:2])
        if layers is None:
            return actions, heads[0], heads[1]

        def follow(node: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
            t, ahead = step
            tables = (layers.successors, layers.scores, layers.goal_chances)
            reached, *own = jax.tree.map(lambda table: _row(table, t, node), tables)
            action = order.first_best(self._arc_merits(t, *own) + pick(ahead, reached, 1))
            return pick(reached, action), node * count + action

        def along(head: Array, table: Array) -> Array:
            return jnp.concatenate([head, jax.vmap(pick)(table.reshape(len(arcs), -1), arcs)])

        arcs = lax.scan(follow, pick(layers.entries, prefix), (self._steps, self._max_sweep[1]))[1]
        scores, goal_chances = jax.tree.map(along, heads, (layers.scores, layers.goal_chances))
        return (
            jnp.concatenate([actions, lax.rem(arcs, jnp.asarray(count, arcs.dtype))]),
            scores,
            goal_chances,
        )

    @property
    def _steps(self) -> Array:
        return jnp.arange(self.problem.horizon - self.depth, dtype=jnp.int32)

    def _arc_merits(self, t: Array, scores: Array, goal_chances: Array | None) -> Array:
        prior = pick(self.problem.prior_scores, self.depth + t)
        return self.problem.order.merit(scores + prior, goal_chances)

    @functools.cached_property
    def _max_sweep(self) -> tuple[Array, Array]:
        """The merits of the first layer's nodes, and of those that each of its steps reaches."""
        order, layers = self.problem.order, self.layers
        assert layers is not None

        def back_up(ahead: Array, step: tuple[Array, Array, Array | None]) -> tuple[Array, Array]:
            later = pick(ahead, _successors_at(layers, step[0]), 1)
            return order.best(self._arc_merits(*step) + later), ahead

        steps = (self._steps, layers.scores, layers.goal_chances)
        return order.backward(back_up, steps, layers.scores.shape[1])

    @functools.cached_property
    def _prefix_merits(self) -> Array:
        """Of the best plan through each prefix, shape (entries, first actions, the rest)."""
        problem, prefixes, priors = self.problem, self.prefixes, self.problem.prior_scores
        delays = _prefix_sums(problem.times[:, None] * logs.finite(priors), self.depth)
        merits = problem.order.merit(
            prefixes.scores + _prefix_sums(priors, self.depth),
            prefixes.goal_chances,
            (0 if prefixes.earliness is None else prefixes.earliness) - delays,
        )
        if self.layers is not None:
            merits += pick(self._max_sweep[0], self.layers.entries, 1)
        return merits.reshape(len(merits), problem.num_actions, -1)


def trellis_from(
    problem: Problem,
    start: Scalar,
    scores: Float[Array, "steps nodes actions"],
    goal_chances: Float[Array, "steps nodes actions"],
    successors: Int[Array, "*steps_if_they_differ nodes actions"],
) -> Trellis:
    """The trellis whose first step leaves the node `start`."""
    first, later = (successors[0], successors[1:]) if successors.ndim == 3 else (successors,) * 2
    has_goal = bool(problem.goals)
    prefixes = Prefixes(
        pick(scores[0], start), pick(goal_chances[0], start) if has_goal else None, None
    )
    layers = Layers(pick(first, start), scores[1:], goal_chances[1:] if has_goal else None, later)
    return Trellis(problem, (prefixes, layers if len(scores) > 1 else None))


def _prefix_sums(per_step: Float[Array, " steps #actions"], depth: int) -> Array:
    """Add up a table along each prefix. One column stands for equal ones, and gives a scalar."""
    if per_step.shape[1] == 1:
        return per_step[:depth].sum()
    return functools.reduce(
        lambda later, row: (row[:, None] + later).ravel(), per_step[:depth][::-1]
    )


def _successors_at(layers: Layers, t: Scalar) -> Int[Array, "nodes actions"]:
    table = layers.successors
    return table if table.ndim == 2 else lax.dynamic_index_in_dim(table, t, keepdims=False)


def _row(table: Array, t: Scalar, node: Scalar) -> Array:
    """One node's entries at one step, from a table that may be the same at all steps."""
    if table.ndim == 2:
        return pick(table, node)
    return lax.dynamic_slice(table, (t, node, jnp.int32(0)), (1, 1, table.shape[2]))[0, 0]
