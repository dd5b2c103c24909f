"""Run a compiled function over any number of rows, at one batch size."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np


def take(arrays: Any, rows: Any) -> Any:
    """These rows of every array in a pytree."""
    return jax.tree.map(lambda array: array[rows], arrays)


def in_batches(function: Callable[..., Any], *arguments: Any, size: int = 256) -> Any:
    """`function(*arguments)` as NumPy arrays. One size bounds the memory, and compiles once."""
    count = len(jax.tree.leaves(arguments)[0])
    padded = np.arange(count + -count % size).reshape(-1, size) % count
    pieces = [function(*take(arguments, rows)) for rows in padded]
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *pieces)
