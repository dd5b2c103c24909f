"""What a model keeps about its Dirichlet counts, besides the counts themselves."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from efevi.model.inputs import to_device
from efevi.pytree import is_traced

COUNTS = ("pA", "pB", "pD")


class CountHistory(NamedTuple):
    """Two arrays shaped like a table's counts."""

    first: Any
    """The counts before any learning, to which forgetting returns."""
    remainder: Any
    """What rounding has left out of the counts, so that small updates add up however many."""


History = Mapping[str, tuple[CountHistory | None, ...]]
"""By the name of the counts, then by modality or factor."""


def new_history(tables: Mapping[str, Any]) -> History:
    """The history of those `tables` that are counts, if they have learned nothing yet."""

    def start(counts: Any) -> CountHistory:
        is_hidden = is_traced(counts)
        return CountHistory(
            counts, jnp.zeros_like(counts) if is_hidden else to_device(np.zeros(counts.shape))
        )

    return {
        name: tuple(None if counts is None else start(counts) for counts in tables[name])
        for name in COUNTS
        if tables.get(name) is not None
    }


def first_counts(history: History | None) -> dict[str, tuple[Any, ...]]:
    """pA, pB and pD as they were before any learning, if the model has them."""
    return {
        name: tuple(h and h.first for h in entries) for name, entries in (history or {}).items()
    }
