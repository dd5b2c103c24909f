"""Several state edges seen as one edge over their joint states, and the messages on it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from efevi.graph import edges, terms
from efevi.graph.nodes import Step
from efevi.graph.schedule import Rule, Schedule
from efevi.probability import logs
from efevi.probability.joint import Block, Conditional
from efevi.probability.tables import Sparse, as_sparse, pick


class JointStates:
    """The joint states of some state edges, numbered with the first edge slowest.

    Attributes
    ----------
    branching : tuple of int
        How many next states each factor's table lists in a column.
    moves : Sparse
        p(x' | x, u), with entries of shape (branches, states, actions).
    """

    def __init__(self, schedule: Schedule, axes: Sequence[str]) -> None:
        self.schedule, self.axes = schedule, tuple(axes)
        self.shape = tuple(schedule.sizes[edge] for edge in axes)
        self.size = math.prod(self.shape)
        self.branching = schedule.branching(axes)
        self.moves = self._joint_moves()

    def values_at(self, number: Array, rename: Callable[[str], str]) -> dict[str, Array]:
        """The value of each factor in a joint state."""
        values = {}
        for edge, size in reversed(list(zip(self.axes, self.shape, strict=True))):
            is_first = edge == self.axes[0]
            number, values[rename(edges.name(edge))] = (
                (number, number) if is_first else (number // size, number % size)
            )
        return values

    def over_states(self, function: Callable[[Array], Any]) -> Any:
        return jax.vmap(function)(jnp.arange(self.size, dtype=jnp.int32))

    def over_actions(self, function: Callable[[Array], Any]) -> Any:
        return jax.vmap(function)(jnp.arange(self.schedule.num_actions, dtype=jnp.int32))

    def _joint_moves(self) -> Sparse:
        tables = [self.schedule.transitions[edge] for edge in self.axes]

        def column(number: Array, action: Array) -> Sparse:
            return joint_column(
                tables, {**self.values_at(number, edges.previous), edges.ACTION: action}
            )

        table = self.over_states(lambda x: self.over_actions(lambda u: column(x, u)))
        return jax.tree.map(lambda part: jnp.moveaxis(part, 2, 0), table)

    def messages(
        self, rules: Sequence[Rule], context: Sequence[Block], step: Step
    ) -> tuple[Array, Array]:
        """Each rule's term at every joint state, averaged over the blocks of context.

        Returns
        -------
        on_action : array, shape (states, actions), or a scalar 0
            The terms that depend on the action or on the state that it is taken in.
        on_state : array, shape (states,)
            The terms that depend only on the state reached.
        """

        def term(chosen: Sequence[Rule], rename: Callable[[str], str], x: Array, u: Array) -> Array:
            known = {**self.values_at(x, rename), edges.ACTION: u}
            return terms.score(chosen, terms.Local(context, known, self.schedule.sizes), step)

        def table(chosen: Sequence[Rule], rename: Callable[[str], str]) -> Array:
            return self.over_states(
                lambda x: self.over_actions(lambda u: term(chosen, rename, x, u))
            )

        departing = [rule for rule in rules if rule.departs]
        acting = [rule for rule in rules if not (rule.departs or rule.arrives)]
        arriving = [rule for rule in rules if rule.arrives]
        on_action = table(departing, edges.previous) if departing else jnp.zeros(())
        if acting:
            reached = table(acting, edges.state)[
                self.moves.indices, jnp.arange(self.moves.shape[2])
            ]
            on_action += logs.expect(self.moves.probs, reached, 0)
        return on_action, self.over_states(lambda x: term(arriving, edges.state, x, jnp.int32(0)))

    def arrive(self, values: Array, wishful: bool) -> Array:
        """Pass a log-message on the states reached back to (states, actions)."""
        return average(self.moves.probs, pick(values, self.moves.indices), wishful)


def joint_column(tables: Sequence[Conditional], known: dict[str, Array]) -> Sparse:
    """The joint distribution of the outputs of several tables whose inputs are all known."""
    indices, probs, size = jnp.zeros(1, jnp.int32), jnp.ones(1), 1
    for table in tables:
        column = as_sparse(table.given(known).table)
        indices = (indices[:, None] * column.size + column.indices).reshape(-1)
        probs = (probs[:, None] * column.probs).reshape(-1)
        size *= column.size
    return Sparse(indices, probs, size)


def average(probs: Array, values: Array, wishful: bool) -> Array:
    """Average log-messages over chance, along axis 0.

    Sum-product, log E[exp], counts on luck, and so is right only for the probability of a goal.
    """
    if len(probs) == 1:
        return values[0]
    return logs.logsumexp(logs.log(probs) + values, 0) if wishful else logs.expect(probs, values, 0)
