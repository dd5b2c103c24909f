"""`efevi.smooth`, beside pymdp's exact smoother for one factor."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import efevi
from comparisons.benchmarks.timing import Timing, compare
from comparisons.models import random_model

CASES = ((8, 10), (8, 1_000), (8, 10_000), (8, 100_000), (100, 1_000))
"""States and steps."""


def measure() -> list[Timing]:
    return [_case(states, steps) for states, steps in CASES]


def _case(states: int, steps: int) -> Timing:
    from pymdp.algos import hmm_smoother_scan_colstoch

    model, rng = random_model(0, (states,)), np.random.default_rng(0)
    seen, actions = rng.integers(6, size=(steps, 1)), rng.integers(4, size=steps - 1)

    def theirs() -> Callable[[], Any]:
        A, B = jnp.asarray(model.A[0]), jnp.moveaxis(jnp.asarray(model.B[0]), -1, 0)

        def smooth(seen: jax.Array, actions: jax.Array) -> jax.Array:
            return hmm_smoother_scan_colstoch(model.D[0], B[actions], jnp.log(A[seen[:, 0]]))[3]

        return partial(jax.jit(smooth), seen, actions)

    def ours() -> jax.Array:
        return efevi.smooth(model, seen, actions).marginals[0]

    gap = np.abs(np.asarray(ours()) - np.asarray(theirs()())).max()
    return compare(
        f"{states} states, {steps:,} steps", lambda: ours, theirs, f"differ by {gap:.0e}"
    )
