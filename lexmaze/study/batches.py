"""Run a compiled function over any number of rows, at one batch size."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

BATCH = 256


def in_batches(function: Callable[..., Any], *columns: np.ndarray) -> Any:
    """`function(*columns)` as NumPy arrays. One size bounds the memory, and compiles only once."""
    count = len(columns[0])
    batches = (
        np.minimum(np.arange(first, first + BATCH), count - 1) for first in range(0, count, BATCH)
    )
    pieces = [jax.device_get(function(*(column[rows] for column in columns))) for rows in batches]
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *pieces)
