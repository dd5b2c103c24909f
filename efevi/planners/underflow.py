"""Keep a probability that rounds to 0 from hiding a risk that is forbidden.

The chance that 60 moves in a row all fail is already too small for float32, yet a −inf forbids an
outcome however improbable it is.
"""

from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from efevi.graph.nodes import Goal, Potential
from efevi.graph.schedule import Schedule, Term
from efevi.probability import joint, logs
from efevi.probability.tables import column_probs
from efevi.pytree import PyTree, float_dtype

HIGHEST_FLOOR = 1e-9
"""`keep_possible` never raises a probability above this, so that it changes no value."""


class Guard(NamedTuple):
    schedule: Schedule
    has_bans: bool

    @property
    def forbids_any_risk(self) -> Array | bool:
        """Whether some outcome, state or action is forbidden, however improbable it is."""
        terms = [term for term in self.schedule.terms if not isinstance(term.node, Goal)]
        return self.has_bans and _holds_a_ban(terms)

    @property
    def _smallest_factor(self) -> float:
        """The least probability whose products within one step cannot round to 0."""
        # A step multiplies two probabilities, and a term's joint one for each edge that it reads.
        factors = max([2, *(len(term.roots) for term in self.schedule.terms)])
        return 2 * float(jnp.finfo(float_dtype()).tiny) ** (1 / factors)

    def keep_possible(self, probs: Array) -> Array:
        """Where any risk is forbidden, raise tiny probabilities to a floor. Zeros stay zeros."""
        if not self.has_bans:
            return probs
        floor = self.forbids_any_risk * min(self._smallest_factor, HIGHEST_FLOOR)
        return jnp.where((probs > 0) & (probs < floor), floor, probs)

    def may_miss_a_ban(self, beliefs: PyTree) -> Array:
        """Whether a −inf is in play while a probability is small enough to round to 0 next."""
        routes = [table for term in self.schedule.terms for table in term.via]
        used = [*self.schedule.transitions.values(), *self.schedule.observations, *routes]
        tables = [column_probs(table.table) for table in joint.union([used])]
        if not self.has_bans or not tables:
            return jnp.array(False)

        def has_tiny_entry() -> Array:
            arrays = lax.stop_gradient(jax.tree.leaves([beliefs, tables]))
            entries = logs.nonzero(jnp.concatenate([array.ravel() for array in arrays]))
            return entries.min() < 2 * self._smallest_factor

        return lax.cond(_holds_a_ban(self.schedule.terms), has_tiny_entry, lambda: False)


def _holds_a_ban(terms: Iterable[Term]) -> Array:
    """Whether the table of one of these terms holds a −inf."""
    nodes = [term.node for term in terms if not term.node.epistemic]
    bans = [jnp.min(node.table) == -jnp.inf for node in nodes if isinstance(node, Potential)]
    return jnp.array(bans, bool).any()
