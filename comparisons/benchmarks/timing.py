"""How every benchmark is timed."""

import dataclasses
import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

Setup = Callable[[], Callable[[], Any]]
"""Builds what a user would build, and returns the call that they would repeat."""

UNITS = {"s": 1, "ms": 1e-3, "µs": 1e-6}
TURNS = 3
SECONDS_PER_TURN = 0.1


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

    def ratio(self, kind: str) -> float:
        """pymdp's time over efevi's, "warm" or "cold"."""
        return getattr(self.pymdp, kind) / getattr(self.efevi, kind)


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
    cold = time.perf_counter() - started
    if isinstance(call, functools.partial) and hasattr(call.func, "lower"):
        # The code of a jitted function, held so that the next cold start does not drop it.
        call = functools.partial(call.func.lower(*call.args).compile(), *call.args)
    return call, cold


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
    return compare_each({case: ours}, theirs, note)[0]


def compare_each(cases: Mapping[str, Setup], theirs: Setup | None, note: str = "") -> list[Timing]:
    """Several ways to ask efevi, each beside the same timing of pymdp."""
    if theirs is None:
        return [compare(case, ours, None, note) for case, ours in cases.items()]
    pymdp, *efevi = seconds(theirs, *cases.values())
    return [Timing(case, ours, pymdp, note) for case, ours in zip(cases, efevi, strict=True)]


def prepare() -> None:
    """Start JAX and its compiler, which neither side should pay for, and keep cold calls cold."""
    jax.config.update("jax_enable_compilation_cache", False)
    jax.jit(lambda x: x + 1)(1.0).block_until_ready()


def duration(seconds: float) -> str:
    if math.isnan(seconds):
        return ""
    unit = next((unit for unit, size in UNITS.items() if seconds >= size), "µs")
    return f"{_rounded(seconds / UNITS[unit])} {unit}"


def times(ratio: float) -> str:
    """A ratio, in bold where efevi is slower."""
    return f"**{_rounded(ratio)}×**" if ratio < 1 else f"{_rounded(ratio)}×"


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
        return [duration(ours), duration(getattr(timing.pymdp, kind)), times(timing.ratio(kind))]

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


def read_markdown(text: str) -> list[Timing]:
    """The cases that both sides ran, from a table that `markdown` wrote."""

    def read(row: Mapping[str, str], side: str) -> Seconds:
        cells = (row[f"{side} {kind}"].replace(",", "").split() for kind in ("cold", "warm"))
        return Seconds(*(float(number) * UNITS[unit] for number, unit in cells))

    lines = [line.strip()[1:-1].split("|") for line in text.splitlines() if line.startswith("|")]
    cells = [[cell.strip() for cell in line] for line in lines]
    rows = [dict(zip(cells[0], line, strict=False)) for line in cells[2:]]
    return [
        Timing(row["Case"], read(row, "efevi"), read(row, "pymdp"), row.get("Note", ""))
        for row in rows
        if row.get("pymdp warm") and row.get("pymdp cold")
    ]
