"""Measure every benchmark, and write the results between the markers of the benchmark page."""

import importlib.metadata
import os
import platform
import re
from collections.abc import Callable
from pathlib import Path

import jax

from comparisons.benchmarks import (
    commands,
    fitting,
    hook,
    interfaces,
    process,
    sizes,
    smoothing,
    speed,
    study,
    tasks,
)
from comparisons.benchmarks.timing import markdown, prepare

PAGE = Path(__file__).parents[2] / "docs" / "benchmarks.md"


def _sections(out: Path) -> dict[str, Callable[[], str]]:
    return {
        "horizon": lambda: markdown(speed.main(out / "images")),
        "stochastic": lambda: markdown(sizes.stochastic()),
        "shapes": lambda: markdown(sizes.shapes()),
        "closed-loop": lambda: markdown(interfaces.closed_loop()),
        "calls": lambda: markdown(interfaces.calls()),
        "mixed": lambda: markdown(interfaces.mixed()),
        "smoothing": lambda: markdown(smoothing.measure()),
        "process": process.section,
        "hook": lambda: markdown(hook.measure()),
        "study": lambda: markdown(study.measure()),
        "fitting": lambda: markdown(fitting.measure()),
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


def _write(page: Path, name: str, content: str) -> None:
    text = (page if page.exists() else PAGE).read_text(encoding="utf-8")
    between = re.compile(rf"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    page.parent.mkdir(parents=True, exist_ok=True)
    page.write_text(
        between.sub(lambda found: f"{found[1]}\n{content}\n\n{found[2]}", text), encoding="utf-8"
    )


def main(out: Path, only: list[str]) -> None:
    """Each section is written as soon as it is measured."""
    sections = _sections(out)
    if unknown := [name for name in only if name not in sections]:
        raise ValueError(
            f"There is no benchmark {unknown[0]!r}. Choose from {', '.join(sections)}."
        )
    prepare()
    for name in only or sections:
        print(f"Measuring {name}...", flush=True)
        _write(out / PAGE.name, name, sections[name]())
        _write(out / PAGE.name, "machine", _machine())
    print(f"Wrote {out / PAGE.name}")
