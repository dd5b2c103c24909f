"""The order among plans whose values are equal within rounding.

An agent whose horizon recedes can put a reward off by one step at no cost, and would do so for
ever if waiting won the tie. So plans are compared by their *merit*, an array whose axis 0 holds:

1. the value, Σ_t r_t;
2. if the model has a goal, its probability summed over the steps;
3. the earliness, −Σ_t t r_t, which is what a discount just below 1 would add to the value.

Each entry decides only among plans that tie on those before it, and the lowest index comes last.
Merits add up along a plan, so a backward sweep can maximise them as it does values.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, get_args

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from efevi.errors import check_option
from efevi.probability import logs

Ties = Literal["soonest", "index"]


def check_ties(ties: Any) -> None:
    check_option("ties", ties, get_args(Ties))


@dataclasses.dataclass(frozen=True)
class PlanOrder:
    """Builds and compares merits. Unless `prefers_soonest`, a merit is the value alone."""

    prefers_soonest: bool
    has_goal: bool
    horizon: int

    def merit(
        self, value: ArrayLike, goal_chance: ArrayLike = 0, earliness: ArrayLike = 0
    ) -> Array:
        """Stack the entries that are in use, which broadcast against each other."""
        tie_breaks = [goal_chance, earliness] if self.has_goal else [earliness]
        entries = [value, *tie_breaks] if self.prefers_soonest else [value]
        return lax.stop_gradient(jnp.stack(jnp.broadcast_arrays(*entries), dtype=float))

    def first_best(self, merits: Array) -> Array:
        """The index of the best plan along the last axis."""
        return logs.first_true(self._compare(merits)[1])

    def best(self, merits: Array) -> Array:
        """The merit of the best plan along the last axis."""
        return self._compare(merits)[0]

    def mode(self, probs: Array, merits: Array) -> Array:
        """The most probable first action. Equally probable ones are ordered by their `merits`."""
        log_probs = logs.log(lax.stop_gradient(probs))[None]
        return self.first_best(
            jnp.vstack([log_probs, merits]) if self.prefers_soonest else log_probs
        )

    def _compare(self, merits: Array) -> tuple[Array, Array]:
        largest, tied = logs.near_largest(merits[0])
        best = [largest]
        for entry in merits[1:]:
            # A sum over the steps gathers the rounding error of each.
            largest, tied = logs.near_largest(jnp.where(tied, entry, -jnp.inf), self.horizon)
            best.append(largest)
        return jnp.stack(best), tied

    def delayed(self, merits: Array) -> Array:
        """The merits of the same plans if they began one step later."""
        return merits + self.merit(0, earliness=-logs.finite(merits[0]))

    def backward(
        self, node_merits: Callable[[Array, Any], Array], steps: Any, num_nodes: int
    ) -> tuple[Array, Array]:
        """Sweep from the last step to the first, as `sweep.backward` does for log-messages.

        ``node_merits(ahead, step)`` turns the merits of the nodes that a step reaches into those
        of the nodes that it leaves.

        Returns
        -------
        first : array, shape (entries, nodes)
            The merits of the nodes that the first step leaves.
        ahead : array, shape (steps, entries, nodes)
            Those of the nodes that each step reaches. Each step's are known up to a constant.
        """

        def one_step(ahead: Array, step: Any) -> tuple[Array, Array]:
            merits = node_merits(ahead, step)
            return self.delayed(merits - self.merit(logs.peak(merits[0]))), ahead

        return lax.scan(one_step, self.merit(jnp.zeros(num_nodes)), steps, reverse=True)
