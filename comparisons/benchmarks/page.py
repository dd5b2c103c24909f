"""Measure every benchmark, and write the results between the markers of the benchmark page."""

import importlib.metadata
import os
import platform
import re
import time
from collections.abc import Callable
from pathlib import Path

import jax

import efevi
from comparisons.benchmarks import (
    commands,
    fitting,
    hook,
    interfaces,
    overview,
    process,
    sizes,
    smoothing,
    speed,
    study,
    tasks,
)
from comparisons.benchmarks.timing import markdown, prepare, read_markdown

PAGE = Path(__file__).parents[2] / "docs" / "benchmarks.md"
BESIDE_PYMDP = (
    *("start", "horizon", "calls", "jit", "fresh", "mixed"),
    *("stochastic", "shapes", "hook", "study", "closed-loop", "smoothing"),
)
"""The sections that ``--only pymdp`` stands for."""


def _sections(out: Path) -> dict[str, Callable[[], str]]:
    return {
        "horizon": lambda: markdown(speed.main(out / "images")),
        "stochastic": lambda: markdown(sizes.stochastic()),
        "long": lambda: markdown(sizes.long_horizons()),
        "shapes": lambda: markdown(sizes.shapes()),
        "sparse": lambda: markdown(sizes.sparse()),
        "closed-loop": lambda: markdown(interfaces.closed_loop()),
        "calls": lambda: markdown(interfaces.calls()),
        "mixed": lambda: markdown(interfaces.mixed()),
        "jit": lambda: markdown(interfaces.in_jit()),
        "fresh": lambda: markdown(interfaces.fresh()),
        "smoothing": lambda: markdown(smoothing.measure()),
        "process": process.section,
        "hook": lambda: markdown(hook.measure()),
        "study": lambda: markdown(study.measure()),
        "fitting": lambda: markdown(fitting.measure()),
        "start": commands.start,
        "commands": lambda: markdown(commands.measure()),
        "tasks": tasks.section,
    }


def _machine() -> str:
    versions = {name: importlib.metadata.version(name) for name in ("jax", "inferactively-pymdp")}
    return (
        f"Measured on {os.cpu_count()} {platform.machine()} cores, "
        f"on JAX's `{jax.default_backend()}` backend, "
        f"in float32, with Python {platform.python_version()}, JAX {versions['jax']} and "
        f"pymdp {versions['inferactively-pymdp']}."
    )


def _between_markers(name: str) -> re.Pattern[str]:
    return re.compile(rf"(<!-- {name} -->\n)(.*?)(<!-- end -->)", re.DOTALL)


def _read(page: Path) -> str:
    return (page if page.exists() else PAGE).read_text(encoding="utf-8")


def _write(page: Path, name: str, content: str) -> None:
    text = _between_markers(name).sub(lambda old: f"{old[1]}\n{content}\n\n{old[3]}", _read(page))
    page.parent.mkdir(parents=True, exist_ok=True)
    page.write_text(text, encoding="utf-8")


def write_overview(out: Path) -> None:
    """Sum up the page's own tables, so that sections that were not measured again still count."""
    page = out / PAGE.name
    found = {name: _between_markers(name).search(_read(page)) for name in _sections(out)}
    timings = overview.named_by_call({n: read_markdown(f[2]) for n, f in found.items() if f})
    _write(page, "summary", overview.summary(timings))
    for kind in ("warm", "cold"):
        _write(page, f"behind-{kind}", overview.behind(timings, kind))
    efevi.plots.save(overview.plot(timings), out / "images" / "benchmarks.png")


def main(out: Path, only: list[str]) -> None:
    """Each section is written as soon as it is measured."""
    sections = _sections(out)
    names = [each for name in only for each in (BESIDE_PYMDP if name == "pymdp" else [name])]
    if unknown := [name for name in names if name not in sections]:
        raise ValueError(
            f"There is no benchmark {unknown[0]!r}. Choose from {', '.join(sections)}, or pymdp."
        )
    prepare()
    for name in names or sections:
        print(f"Measuring {name}...", end=" ", flush=True)
        started = time.perf_counter()
        _write(out / PAGE.name, name, sections[name]())
        _write(out / PAGE.name, "machine", _machine())
        write_overview(out)
        print(f"{time.perf_counter() - started:.0f} s", flush=True)
    print(f"Wrote {out / PAGE.name}")
