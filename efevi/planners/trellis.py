"""Sweeps over layers of nodes that actions join deterministically.

The nodes are states for `VMP` and beliefs for `OpenLoop`.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from efevi.graph import sweep
from efevi.planners.problem import Problem, Report, Solution
from efevi.probability import logs
from efevi.probability.tables import pick


@dataclasses.dataclass
class Openings:
    """Every sequence of the first `depth` actions, in pymdp's order.

    Attributes
    ----------
    score : array, shape (sequences,)
    goal_chance, earliness : arrays of the same shape
        What breaks ties between them (see `ties`). One step has no earliness.
    """

    depth: int
    score: Array
    goal_chance: Array
    earliness: Array | float = 0.0


@dataclasses.dataclass
class Layers:
    """The steps after the opening.

    Attributes
    ----------
    entry : int array, shape (openings,)
        The node that each opening leads to.
    score, goal_chance : arrays, shape (steps, nodes, actions)
    successor : int array, shape (steps, nodes, actions), or (nodes, actions) if it never changes
    """

    entry: Array
    score: Array
    goal_chance: Array
    successor: Array


@dataclasses.dataclass
class Trellis(Solution):
    """Openings, and then layers unless the openings reach the horizon."""

    problem: Problem
    report: Report
    openings: Openings
    layers: Layers | None

    def first_messages(self, gamma: Array, log_priors: Array) -> tuple[Array, Array]:
        depth, layers = self.openings.depth, self.layers
        totals, offset = logs.scale(gamma, self.openings.score), jnp.zeros(())
        if layers is not None:

            def action_values(ahead: Array, step: tuple[Array, Array | None]) -> Array:
                return step[0] + pick(ahead, self._successor(step[1]))

            gains = logs.scale(gamma, layers.score) + log_priors[depth:, None]
            messages = sweep.backward(action_values, (gains, self._successors), gains.shape[1])
            totals, offset = totals + pick(messages.first, layers.entry), messages.offset
        totals += opening_sums(log_priors, depth)
        return logs.logsumexp(totals.reshape(self.problem.num_actions, -1), 1), offset

    def first_merits(self) -> Array:
        return self.problem.order.best(self._opening_merits)

    def sequence(self, first: Array) -> tuple[Array, Array]:
        policy, (scores, _) = self.path(first)
        return policy, scores.sum()

    def path(self, first: Array) -> tuple[Array, tuple[Array, Array]]:
        """The best sequence that starts with an action, with its scores and its goal chances.

        These have one entry for the opening, and one for each later step.
        """
        order, count, layers = self.problem.order, self.problem.num_actions, self.layers
        merits = pick(self._opening_merits, first, 1)
        chosen = first * merits.shape[1] + order.first_best(merits)
        actions = chosen // count ** np.arange(self.openings.depth, dtype=np.int32)[::-1] % count
        opening = [pick(x, chosen)[None] for x in (self.openings.score, self.openings.goal_chance)]
        if layers is None:
            return actions, (opening[0], opening[1])

        def follow(node: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
            t, ahead = step
            is_fixed = self._successors is None
            reached = pick(layers.successor, node) if is_fixed else _row(layers.successor, t, node)
            own = self._arc_merits(
                t, *(_row(x, t, node) for x in (layers.score, layers.goal_chance))
            )
            action = order.first_best(own + pick(ahead, reached, 1))
            return pick(reached, action), node * count + action

        arcs = lax.scan(follow, pick(layers.entry, chosen), (self._steps, self._max_sweep[1]))[1]
        scores, goal_chances = (
            jnp.concatenate([head, jax.vmap(pick)(table.reshape(len(arcs), -1), arcs)])
            for head, table in zip(opening, (layers.score, layers.goal_chance), strict=True)
        )
        return jnp.concatenate([actions, arcs % count]), (scores, goal_chances)

    @property
    def _steps(self) -> Array:
        return jnp.arange(self.problem.horizon - self.openings.depth, dtype=jnp.int32)

    @property
    def _successors(self) -> Array | None:
        """The successors of each step, or None if they never change."""
        assert self.layers is not None
        return self.layers.successor if self.layers.successor.ndim == 3 else None

    def _successor(self, of_step: Array | None) -> Array:
        assert self.layers is not None
        return self.layers.successor if of_step is None else of_step

    def _arc_merits(self, t: Array, score: Array, goal_chance: Array) -> Array:
        prior = pick(self.problem.prior_scores, self.openings.depth + t)
        return self.problem.order.merit(score + prior, goal_chance)

    @functools.cached_property
    def _max_sweep(self) -> tuple[Array, Array]:
        """The max-product messages, as `PlanOrder.backward` gives them."""
        order, layers = self.problem.order, self.layers
        assert layers is not None

        def node_merits(ahead: Array, step: tuple[Array, Array, Array, Array | None]) -> Array:
            t, score, goal_chance, successor = step
            later = pick(ahead, self._successor(successor), 1)
            return order.best(self._arc_merits(t, score, goal_chance) + later)

        steps = (self._steps, layers.score, layers.goal_chance, self._successors)
        return order.backward(node_merits, steps, layers.score.shape[1])

    @functools.cached_property
    def _opening_merits(self) -> Array:
        """Of the best plan through each opening, shape (entries, first actions, openings)."""
        problem, openings, priors = self.problem, self.openings, self.problem.prior_scores
        delays = problem.times[:, None] * logs.finite(priors)
        merits = problem.order.merit(
            openings.score + opening_sums(priors, openings.depth),
            openings.goal_chance,
            openings.earliness - opening_sums(delays, openings.depth),
        )
        if self.layers is not None:
            merits += pick(self._max_sweep[0], self.layers.entry, 1)
        return merits.reshape(len(merits), problem.num_actions, -1)


def trellis_from(
    problem: Problem,
    report: Report,
    start: Array,
    score: Array,
    goal_chance: Array,
    successor: Array,
) -> Trellis:
    """The trellis whose first step leaves the node `start`. The arrays are as in `Layers`."""
    goal_chance = jnp.broadcast_to(goal_chance, score.shape)
    openings = Openings(1, pick(score[0], start), pick(goal_chance[0], start))
    first, later = (successor[0], successor[1:]) if successor.ndim == 3 else (successor, successor)
    layers = Layers(pick(first, start), score[1:], goal_chance[1:], later)
    return Trellis(problem, report, openings, layers if len(score) > 1 else None)


def opening_sums(per_step: Array, depth: int) -> Array:
    """Add up a (steps, actions) table along each opening. One column stands for equal ones."""
    if per_step.shape[1] == 1:
        return per_step[:depth].sum()
    return functools.reduce(
        lambda later, row: (row[:, None] + later).ravel(), per_step[:depth][::-1]
    )


def _row(table: Array, t: Array, node: Array) -> Array:
    return lax.dynamic_slice(table, (t, node, jnp.int32(0)), (1, 1, table.shape[2]))[0, 0]
