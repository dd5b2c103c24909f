"""Whole commands, each in a process of its own."""

import math
import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial

from comparisons.benchmarks.timing import Seconds, Timing


def measure() -> list[Timing]:
    """Cold has an empty compilation cache, and warm reuses it."""
    repeated = [
        "efevi run tmaze",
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
        imports = [
            [_python(["-c", f"import {name}"], folder, "")[0] for name in ("efevi", "jax")]
            for _ in range(7)
        ]
    ours, bare = map(statistics.median, zip(*imports, strict=True))
    note = f"{ours / bare:.2f} times as long as `import jax`"
    return [*timings, Timing("`import efevi`", Seconds(imports[0][0], ours), note=note)]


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
