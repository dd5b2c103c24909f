"""Run `efevi.solve` and SARSOP's `pomdpsol` in turn on each file of a folder."""

import concurrent.futures
import multiprocessing
import re
import resource
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

import efevi

PRECISION, EPISODES = 1e-3, 4000
HEADER = (
    *("File", "Reading: efevi, SARSOP", "SARSOP's bounds", "efevi's bounds"),
    *("efevi passed SARSOP's lower bound by", "Simulated return", "efevi's peak memory"),
)
_NUMBER = r"\s+(-?[\d.]+(?:e[-+]?\d+)?)"
_PROGRESS = re.compile(rf"^{_NUMBER * 8}\s*$", re.MULTILINE)
"""Time, trials, backups, the lower and the upper bound, and three more."""


class Run(NamedTuple):
    reading: float
    history: np.ndarray
    """Rows of the seconds since the file was read, the lower bound and the upper."""
    returns: np.ndarray | None = None
    peak_bytes: int = 0


def _efevi(file: Path, seconds: float) -> Run:
    started = time.perf_counter()
    model, discount = efevi.read_pomdp(file)
    reading = time.perf_counter() - started
    if discount == 1:
        return Run(reading, np.empty((0, 3)))
    policy = efevi.solve(model, discount=discount, seconds=seconds, precision=PRECISION)
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return Run(reading, policy.history, policy.simulate(EPISODES), peak)


def _efevi_from_cold(file: Path, seconds: float) -> Run:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_efevi, file, seconds).result()


def _sarsop(pomdpsol: Path, file: Path, seconds: float) -> Run | None:
    """By its own clock, which leaves out reading. None if it cannot solve the file."""
    with tempfile.TemporaryDirectory() as folder:
        options = ["--timeout", str(seconds), "--precision", str(PRECISION), "--output", "policy"]
        command = [str(pomdpsol.resolve()), str(file.resolve()), *options]
        output = subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout
    reading = re.search(r"loading time\s*:\s*([\d.]+)", output)
    rows = np.array(_PROGRESS.findall(output), float)
    return Run(float(reading[1]), rows[:, [0, 3, 4]]) if reading and len(rows) else None


def _bounds(run: Run | None) -> str:
    if run is None or not len(run.history):
        return "none"
    seconds, lower, upper = run.history[-1]
    return f"{lower:.4f} to {upper:.4f} at {seconds:.3g} s"


def _row(file: Path, ours: Run, theirs: Run | None, limit: float) -> list[str]:
    reading = f"{ours.reading:.2f} s, " + (f"{theirs.reading:.2f} s" if theirs else "none")
    passed = simulated = memory = ""
    if ours.returns is not None:
        margin = 1.96 * ours.returns.std() / np.sqrt(len(ours.returns))
        simulated = f"{ours.returns.mean():.3f} ± {margin:.3f}"
        memory = f"{ours.peak_bytes / 1e9:.2f} GB"
    if theirs and theirs.history[-1, 0] >= limit:
        seconds, lower, _ = theirs.history[-1]
        times = ours.history[ours.history[:, 1] >= lower, 0]
        passed = f"{times[0]:.1f} s ({seconds / times[0]:.0f}× sooner)" if len(times) else "never"
    return [file.name, reading, _bounds(theirs), _bounds(ours), passed, simulated, memory]


def run(folder: Path, pomdpsol: Path, seconds: float, only: list[str]) -> bool:
    """Print a Markdown table. Returns whether the two solvers' bounds overlap on every file."""
    files = [file for file in sorted(folder.glob("*.pomdp*")) if not only or file.name in only]
    if not files or not pomdpsol.is_file():
        raise ValueError(f"{folder} must hold .pomdp or .pomdpx files, and {pomdpsol} must exist.")
    print(f"| {' | '.join(HEADER)} |\n{'|---' * len(HEADER)}|")
    agree = True
    for file in files:
        ours = _efevi_from_cold(file, seconds)
        theirs = _sarsop(pomdpsol, file, seconds) if len(ours.history) else None
        print(f"| {' | '.join(_row(file, ours, theirs, seconds))} |", flush=True)
        if theirs:
            _, lower, upper = np.transpose([ours.history[-1], theirs.history[-1]])
            agree &= bool(lower.max() <= upper.min() + PRECISION)  # SARSOP prints six digits.
    return agree
