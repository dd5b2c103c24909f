"""How every benchmark is timed."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Sequence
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


def prepare() -> None:
    """Start JAX and its compiler, which neither side should pay for, and keep cold calls cold."""
    jax.config.update("jax_enable_compilation_cache", False)
    jax.jit(lambda x: x + 1)(1.0).block_until_ready()


def duration(seconds: float) -> str:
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
