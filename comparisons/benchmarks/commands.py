"""Whole commands, each in a process of its own."""

import math
import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial

from comparisons.benchmarks.timing import Seconds, Timing, duration, table

REPEATS = 5


def start() -> str:
    """The T-maze and the import, beside `import jax`. The lines take turns, and keep medians."""
    lines = {
        "`import jax`": (["-c", "import jax"], ""),
        "`import efevi`": (["-c", "import efevi"], ""),
        "`efevi run tmaze`, with an empty cache": (["-m", "efevi", "run", "tmaze"], "cache"),
        "`efevi run tmaze`, with its code cached": (["-m", "efevi", "run", "tmaze"], "cache"),
    }
    turns = []
    for _ in range(REPEATS):
        with tempfile.TemporaryDirectory() as folder:
            turns.append([_python(line, folder, cache)[0] for line, cache in lines.values()])
    medians = [statistics.median(seconds) for seconds in zip(*turns, strict=True)]
    rows = [
        [name, duration(seconds), f"{seconds / medians[0]:.2f}"]
        for name, seconds in zip(lines, medians, strict=True)
    ]
    return table(["Process", "Time", "As a multiple of `import jax`"], rows)


def measure() -> list[Timing]:
    """Cold has an empty compilation cache, and warm reuses it."""
    repeated = [
        "efevi run stochastic-maze --episodes 100",
        "lexmaze reproduce --out study",
        "lexmaze simulate --participants 40 --trials 120 --seed 1 --out choices.csv",
    ]
    once = [
        "efevi run doorkey --size 8 --view 3 --episodes 100",
        "efevi run wumpus --episodes 2000",
        "efevi run search --episodes 100 --seed 2027",
    ]
    timings = []
    with tempfile.TemporaryDirectory() as folder:
        for number, line in enumerate(repeated + once):
            run = partial(_python, ["-m", *line.split()], folder, f"cache-{number}")
            cold, peak = run()
            warm = run()[0] if line in repeated else math.nan
            timings.append(Timing(f"`{line}`", Seconds(cold, warm), note=f"peak {peak:.2f} GB"))
    return timings


def _python(arguments: list[str], folder: str, cache: str) -> tuple[float, float]:
    """A process's seconds, and its peak memory in GB as Linux reports it."""
    settings = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{folder}/{cache}"}
    script = "import resource, subprocess, sys, time; t = time.perf_counter(); "
    script += "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL); "
    script += (
        "print(time.perf_counter() - t, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    # A small parent starts it, since a child's peak counts the memory of the process it came from.
    command = [sys.executable, "-c", script, sys.executable, *arguments]
    seconds, kilobytes = subprocess.check_output(command, cwd=folder, env=settings).split()
    return float(seconds), int(kilobytes) * 1024 / 1e9
