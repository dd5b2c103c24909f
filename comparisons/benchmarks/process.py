"""A long-lived process: what new labels, horizons and shapes cost it. Linux only."""

import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import jax
import numpy as np

import efevi
from comparisons.benchmarks.timing import duration, table
from comparisons.models import random_model
from lexmaze import lexical_model

Job = tuple[efevi.Model, int]
"""A model and a horizon."""


def section() -> str:
    """Each row goes on in the same process, and the first starts with JAX's caches empty."""
    jax.clear_caches()
    jobs: dict[str, Iterable[Job]] = {
        "2,000 models that differ in labels": map(_labelled, range(2000)),
        "Every horizon from 1 to 500": zip([lexical_model()] * 500, range(1, 501), strict=True),
        **{f"Shapes {n + 1} to {n + 100}": _shapes(n, n + 100) for n in range(0, 500, 100)},
    }
    header = ["Plans", "Time", "Compilations", "Memory after", "Memory maps after"]
    return table(header, [[name, *_measured(plans)] for name, plans in jobs.items()])


def _labelled(number: int) -> Job:
    model = efevi.Model(
        [np.eye(2)],
        [np.stack([np.eye(2), np.eye(2)[::-1]], -1)],
        [[0, 1]],
        states={f"lamp {number}": [f"off {number}", f"on {number}"]},
        actions=[f"leave {number}", f"switch {number}"],
    )
    return model, 4


def _shapes(first: int, last: int) -> Iterator[Job]:
    for number in range(first, last):
        states, outcomes = divmod(number, 20)
        yield random_model(number, (2 + states,), (2 + outcomes,)), 3


def _measured(jobs: Iterable[Job]) -> list[str]:
    events: list[str] = []

    def listen(event: str, duration_secs: float, **about: str | int) -> None:
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    started = time.perf_counter()
    for model, horizon in jobs:
        efevi.plan(model, horizon=horizon).policy.block_until_ready()
    seconds = time.perf_counter() - started
    jax.monitoring.unregister_event_duration_listener(listen)
    compilations = sum(event.endswith("backend_compile_duration") for event in events)
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    gigabytes = int(status["VmRSS"].split()[0]) * 1024 / 1e9
    maps = len(Path("/proc/self/maps").read_text().splitlines())
    return [duration(seconds), str(compilations), f"{gigabytes:.2f} GB", f"{maps:,}"]
