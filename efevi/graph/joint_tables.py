"""The tables of several factors as those of one, over their joint states."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Scalar

from efevi.graph import edges, scoring
from efevi.graph.nodes import Step
from efevi.graph.schedule import Schedule, Term
from efevi.probability import logs
from efevi.probability.joint import Block, Conditional
from efevi.probability.tables import Sparse, as_sparse, pick
from efevi.pytree import Result

Edge = Callable[[str], str]
"""`edges.state` or `edges.previous`."""


class StateScores(NamedTuple):
    """Terms as tables over joint states, for one step or for each."""

    on_action: Float[Array, "*steps #states #actions"]
    """Those that depend on the action or on the state that it is taken in."""
    on_state: Float[Array, "*steps states"]
    """Those that depend only on the state reached."""
    on_arrival: Float[Array, "*steps states actions"] | None = None
    """Those on the state reached and the action, unless they are averaged into `on_action`."""

    def plus(self, other: "StateScores") -> "StateScores":
        pairs = zip(self, other, strict=True)
        return StateScores._make(b if a is None else a if b is None else a + b for a, b in pairs)


class JointTables:
    """The joint states of some state edges, numbered with the first edge slowest.

    Attributes
    ----------
    moves : Sparse
        p(x' | x, u), with entries of shape (branches, states, actions). A *branch* is one of the
        next states that a column lists. In a dense table it is the next state itself.
    states : int array or None
        The joint states that the tables have columns for, if not all. The indices in `moves` are
        still joint numbers.
    sum_product : bool
        How log-messages are averaged over the moves (see `average`).
    """

    def __init__(
        self,
        schedule: Schedule,
        axes: Sequence[str],
        sum_product: bool = False,
        states: Array | None = None,
    ) -> None:
        self.schedule, self.axes, self.sum_product = schedule, tuple(axes), sum_product
        self.shape = tuple(schedule.sizes[edge] for edge in axes)
        self.states, self.size = states, math.prod(self.shape) if states is None else len(states)
        transitions = [schedule.transitions[edge] for edge in axes]
        self.moves = self.product(transitions, edges.previous, schedule.num_actions)

    def product(self, tables: Sequence[Conditional], edge: Edge, actions: int) -> Sparse:
        """The joint distribution of some tables' outputs, with axes (branches, states, actions)."""

        def column(known: dict[str, Array]) -> Sparse:
            indices, probs, size = jnp.zeros(1, jnp.int32), jnp.ones(1), 1
            for table in tables:
                part = as_sparse(table.given(known).table)
                indices = (indices[:, None] * part.size + part.indices).reshape(-1)
                probs = (probs[:, None] * part.probs).reshape(-1)
                size *= part.size
            return Sparse(indices, probs, size)

        return jax.tree.map(lambda x: jnp.moveaxis(x, 2, 0), self._tabulate(column, edge, actions))

    def scores(self, terms: Sequence[Term], context: Sequence[Block], step: Step) -> StateScores:
        """The score of some terms at every joint state, averaged over the blocks of context."""
        sizes, actions = self.schedule.sizes, self.schedule.num_actions

        def table(chosen: Sequence[Term], edge: Edge, actions: int) -> Array:
            def score(known: dict[str, Array]) -> Array:
                return scoring.score(chosen, scoring.LocalBelief(context, known, sizes), step)

            return self._tabulate(score, edge, actions)

        departing = [term for term in terms if term.departs]
        on_action = table(departing, edges.previous, actions) if departing else jnp.zeros((1, 1))
        acting = [term for term in terms if not (term.departs or term.arrives)]
        on_arrival = table(acting, edges.state, actions) if acting else None
        if on_arrival is not None and not self.sum_product:
            on_action += logs.expect(self.moves.probs, self.on_branches(0, on_arrival), 0)
            on_arrival = None
        arriving = [term for term in terms if term.arrives]
        return StateScores(on_action, table(arriving, edges.state, 1)[:, 0], on_arrival)

    def on_branches(
        self, on_state: Array | int, on_arrival: Float[Array, "states actions"] | None
    ) -> Float[Array, "branches states actions"]:
        """What each move meets of the values on the states reached, and on those and the action."""
        if on_arrival is None:
            return pick(jnp.asarray(on_state), self.moves.indices)
        actions = jnp.arange(on_arrival.shape[1])
        return (on_arrival.T + on_state)[actions, self.moves.indices]

    def before_moves(
        self, values: Float[Array, " states"], sum_product: bool
    ) -> Float[Array, "states actions"]:
        """Pass a log-message on the states reached back to the states left and the actions."""
        return average(self.moves.probs, pick(values, self.moves.indices), sum_product)

    def _tabulate(
        self, function: Callable[[dict[str, Array]], Result], edge: Edge, actions: int
    ) -> Result:
        """Call a function on the value of each edge, with results on axes (states, actions)."""

        def at(state: Scalar, action: Scalar) -> Result:
            known = {edges.ACTION: action}
            for axis, size in zip(self.axes[::-1], self.shape[::-1], strict=True):
                is_first = axis == self.axes[0]
                state, known[edge(edges.name(axis))] = (
                    (state, state) if is_first else (state // size, state % size)
                )
            return function(known)

        states, choices = (jnp.arange(count, dtype=jnp.int32) for count in (self.size, actions))
        return jax.vmap(jax.vmap(at, (None, 0)), (0, None))(
            states if self.states is None else self.states, choices
        )


def average(
    probs: Float[Array, "branches *#rest"],
    values: Float[Array, " branches *rest"],
    sum_product: bool,
) -> Float[Array, "*rest"]:
    """Average log-messages over chance: log E[exp values] if `sum_product`, and else E[values].

    Sum-product counts on luck, and so is right only for the probability of a goal.
    """
    if len(probs) == 1:
        return values[0]
    if sum_product:
        return logs.logsumexp(logs.log(probs) + values, 0)
    return logs.expect(probs, values, 0)
