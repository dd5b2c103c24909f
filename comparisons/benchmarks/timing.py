"""How every benchmark is timed."""

import dataclasses
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax

Setup = Callable[[], Callable[[], Any]]
"""Builds what a user would build, and returns the call that they would repeat."""

WARM_SECONDS = 0.4
WARM_CALLS = 3


@dataclasses.dataclass(frozen=True)
class Seconds:
    """`cold` is the set-up and the first call, with JAX's caches empty. `warm` is a later call."""

    cold: float
    warm: float


@dataclasses.dataclass(frozen=True)
class Timing:
    """One case. `pymdp` is None where it cannot run the case."""

    case: str
    efevi: Seconds
    pymdp: Seconds | None = None
    note: str = ""


def clock(call: Callable[[], Any]) -> float:
    """The seconds until a call's results are ready."""
    started = time.perf_counter()
    result = call()
    if isinstance(result, jax.Array):
        result.block_until_ready()
    else:
        jax.block_until_ready(result)
    return time.perf_counter() - started


def seconds(setup: Setup) -> Seconds:
    """Time a set-up and its first call, then take the median of further calls."""
    jax.clear_caches()
    started = time.perf_counter()
    call = setup()
    clock(call)
    cold, times = time.perf_counter() - started, []  # type: ignore[var-annotated]
    deadline = time.perf_counter() + WARM_SECONDS
    while len(times) < WARM_CALLS or time.perf_counter() < deadline:
        times.append(clock(call))
    return Seconds(cold, statistics.median(times))


def compare(case: str, ours: Setup, theirs: Setup | None = None, note: str = "") -> Timing:
    """Time efevi and, if it can run the case, pymdp."""
    return Timing(case, seconds(ours), seconds(theirs) if theirs else None, note)
