"""How every benchmark is timed."""

import dataclasses
import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax

Setup = Callable[[], Callable[[], Any]]
"""Builds what a user would build, and returns the call that they would repeat."""

TURNS = 3
SECONDS_PER_TURN = 0.15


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


def _cold(setup: Setup) -> tuple[Callable[[], Any], float]:
    jax.clear_caches()
    started = time.perf_counter()
    call = setup()
    clock(call)
    return call, time.perf_counter() - started


def _warm(call: Callable[[], Any]) -> list[float]:
    deadline = time.perf_counter() + SECONDS_PER_TURN
    times = [clock(call)]
    while time.perf_counter() < deadline:
        times.append(clock(call))
    return times


def seconds(*setups: Setup) -> list[Seconds]:
    """Time each set-up with its first call. Then let them take turns, and keep each median."""
    calls, colds = zip(*map(_cold, setups), strict=True)
    for call in calls[:-1]:
        clock(call)  # A later cold start has emptied the caches.
    turns = [[_warm(call) for call in calls] for _ in range(TURNS)]
    warms = [statistics.median(itertools.chain(*side)) for side in zip(*turns, strict=True)]
    return [Seconds(*pair) for pair in zip(colds, warms, strict=True)]


def compare(case: str, ours: Setup, theirs: Setup | None = None, note: str = "") -> Timing:
    """Time efevi and, if it can run the case, pymdp."""
    if theirs is None:
        return Timing(case, seconds(ours)[0], None, note)
    pymdp, efevi = seconds(theirs, ours)
    return Timing(case, efevi, pymdp, note)


def prepare() -> None:
    """Start JAX and its compiler, which neither side should pay for, and keep cold calls cold."""
    jax.config.update("jax_enable_compilation_cache", False)
    jax.jit(lambda x: x + 1)(1.0).block_until_ready()


def duration(seconds: float) -> str:
    if math.isnan(seconds):
        return ""
    unit, scale = next((u for u in (("s", 1), ("ms", 1e3)) if seconds * u[1] >= 1), ("µs", 1e6))
    return f"{_rounded(seconds * scale)} {unit}"


def _rounded(number: float) -> str:
    return f"{float(f'{number:.3g}'):,g}"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def markdown(timings: Sequence[Timing]) -> str:
    """A table of timings. A ratio is pymdp's time over efevi's, in bold where efevi is behind."""

    def cells(timing: Timing, kind: str) -> list[str]:
        ours = getattr(timing.efevi, kind)
        if timing.pymdp is None:
            return [duration(ours), "", ""]
        theirs = getattr(timing.pymdp, kind)
        ratio = f"{_rounded(theirs / ours)}×"
        return [duration(ours), duration(theirs), f"**{ratio}**" if theirs < ours else ratio]

    header = [
        "Case",
        "efevi warm",
        "pymdp warm",
        "Ratio",
        "efevi cold",
        "pymdp cold",
        "Ratio",
        "Note",
    ]
    rows = [[t.case, *cells(t, "warm"), *cells(t, "cold"), t.note] for t in timings]
    used = [column for column in range(len(header)) if any(row[column] for row in rows)]
    return table([header[c] for c in used], [[row[c] for c in used] for row in rows])
