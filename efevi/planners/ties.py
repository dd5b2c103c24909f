"""The order among plans whose values are equal within rounding.

An agent whose horizon recedes can put a reward off by one step at no cost, and would do so for
ever if waiting won the tie. So plans are compared by their *merit*, an array whose axis 0 holds:

1. the value, Σ_t r_t;
2. if the model has a goal, its probability summed over the steps;
3. the earliness, −Σ_t t r_t, which is what a discount just below 1 would add to the value.

Each entry decides only among plans that tie on those before it, and the lowest index comes last.
Merits add up along a plan, so a backward sweep can maximise them as it does values.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, Scalar

from efevi.errors import check_option
from efevi.probability import logs
from efevi.pytree import PyTree

Ties = Literal["soonest", "index"]


def check_ties(ties: object) -> None:
    check_option("ties", ties, ("soonest", "index"))


class PlanOrder(NamedTuple):
    """Builds and compares merits. Unless `prefers_soonest`, a merit is the value alone."""

    prefers_soonest: bool
    has_goal: bool
    steps: Array | int

    def merit(
        self, value: ArrayLike, goal_chance: ArrayLike | None = 0, earliness: ArrayLike = 0
    ) -> Array:
        """Stack the entries that are in use, which broadcast against each other."""
        tie_breaks = [goal_chance, earliness] if self.has_goal else [earliness]
        entries = [value, *tie_breaks] if self.prefers_soonest else [value]
        return lax.stop_gradient(jnp.stack(jnp.broadcast_arrays(*entries), dtype=float))

    def first_best(self, merits: Float[Array, "entries *batch plans"]) -> Int[Array, "*batch"]:
        """The index of the best plan along the last axis."""
        return logs.first_true(self._compare(merits)[1])

    def best(self, merits: Float[Array, "entries *batch plans"]) -> Float[Array, " entries *batch"]:
        """The merit of the best plan along the last axis."""
        return self._compare(merits)[0]

    def first_and_mode(
        self, probs: Float[Array, " plans"], merits: Float[Array, "entries plans"]
    ) -> tuple[Scalar, Scalar]:
        """`first_best`, and the most probable plan, with equal ones ordered by their `merits`."""
        log_probs = logs.log(lax.stop_gradient(probs))
        # Compared side by side, the two share their kernels.
        if not self.prefers_soonest:
            return tuple(self.first_best(jnp.vstack([merits, log_probs])[None]))
        is_mode = np.array([False, True])
        tied = logs.near_largest(log_probs)[1] | ~is_mode[:, None]
        for place, entry in enumerate(merits):
            terms = self.steps if place else jnp.where(is_mode, self.steps, 1)
            tied = logs.near_largest(jnp.where(tied, entry, -jnp.inf), terms)[1]
        return tuple(logs.first_true(tied))

    def _compare(self, merits: Array) -> tuple[Array, Array]:
        largest, tied = logs.near_largest(merits[0])
        best = [largest]
        for entry in merits[1:]:
            # A sum over the steps gathers the rounding error of each.
            largest, tied = logs.near_largest(jnp.where(tied, entry, -jnp.inf), self.steps)
            best.append(largest)
        return jnp.stack(best), tied

    def delayed(self, merits: Array) -> Array:
        """The merits of the same plans if they began one step later."""
        return merits + self.merit(0, earliness=-logs.finite(merits[0]))

    def backward(
        self, back_up: Callable[[Array, PyTree], tuple[Array, PyTree]], steps: PyTree, nodes: int
    ) -> tuple[Float[Array, "entries nodes"], PyTree]:
        """Value iteration on merits, from the last step to the first: the max-product sweep.

        ``back_up(ahead, step)`` turns the merits of the nodes that a step reaches into those of the
        nodes that it leaves, and also returns what to keep of that step. Values are shifted to a
        maximum of 0 at each step. The result is the first step's merits, and all that was kept.
        """

        def one_step(ahead: Array, step: PyTree) -> tuple[Array, PyTree]:
            merits, kept = back_up(ahead, step)
            return self.delayed(merits - self.merit(logs.peak(merits[0]))), kept

        return lax.scan(one_step, self.merit(jnp.zeros(nodes)), steps, reverse=True)
