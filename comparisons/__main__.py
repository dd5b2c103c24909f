"""`python -m comparisons`: check efevi against pymdp, and time the two."""

import argparse
import importlib
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from efevi import console

CHECKS = {
    "lexical": "the lexical T-maze at horizons 1 to 7, in float32 and float64 (the default)",
    "environments": "pymdp's bundled environments, by plan and through pymdp's rollout",
    "random": "seeded random models whose tree of sequences is scored whole",
    "lattice": "OpenLoop's lattice, both exact and merging, against pymdp",
    "merged": "random models and slippery grids at horizon 8, where beliefs are merged",
    "long": "horizons 30 to 200, against a beam search and a particle estimate",
    "convergence": "how often the state form converges",
    "sophisticated": "ClosedLoop against pymdp's sophisticated inference",
    "cue-chain": "a large cue-chaining grid, with pymdp's own agent and through the hook",
}


def _at_least(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, not {text}")
        return int(text)

    return whole_number


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m comparisons",
        description="Check efevi against pymdp. A check exits with 1 if the two disagree.",
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    checks = {name: commands.add_parser(name, help=text) for name, text in CHECKS.items()}
    checks["merged"].add_argument("--models", type=_at_least(1), default=argparse.SUPPRESS)
    checks["long"].add_argument(
        "--cases", type=_at_least(1), default=argparse.SUPPRESS, help="per family"
    )
    checks["long"].add_argument(
        "--tuned", action="store_true", help="the families that the planner was tuned on"
    )
    for name in ("merged", "long"):
        checks[name].add_argument("--seed", type=_at_least(0), default=argparse.SUPPRESS)
    commands.add_parser("all", help="every check above")
    speed = commands.add_parser("speed", help="plot time and memory over the horizon")
    speed.add_argument("--out", type=Path, default=Path("results"), help="default: results/")
    page = commands.add_parser("benchmarks", help="measure every timing, and write their page")
    page.add_argument("--out", type=Path, default=Path("docs"), help="default: docs/")
    page.add_argument("--only", nargs="+", default=[], metavar="NAME", help="just these benchmarks")
    real = commands.add_parser("choices", help="fit rival models to real choices in a folder")
    real.add_argument("folder", type=Path, help="holds uncertainty_*.csv")
    real.add_argument("--only", metavar="MODEL", help="time the fit of just this model")
    real.add_argument("--copies", type=_at_least(1), default=1, help="of each person, for timing")
    groups = commands.add_parser("groups", help="find a known difference between simulated groups")
    groups.add_argument("--seed", type=_at_least(0), default=0)
    sarsop = commands.add_parser("sarsop", help="solve POMDP files beside SARSOP")
    agents = commands.add_parser("agents", help="what planning agents earn beside solved policies")
    for solving in (sarsop, agents):
        solving.add_argument("folder", type=Path, help="holds .pomdp and .pomdpx files")
        solving.add_argument("--only", nargs="+", default=[], metavar="NAME")
    sarsop.add_argument("pomdpsol", type=Path, help="SARSOP's solver")
    sarsop.add_argument("--seconds", type=_at_least(1), default=60, help="for each solver")
    agents.add_argument("--episodes", type=_at_least(2), default=1000)
    return parser


def _run(command: str, options: dict[str, object]) -> bool:
    if command in ("speed", "benchmarks"):
        module = {"speed": "speed", "benchmarks": "page"}[command]
        importlib.import_module(f"comparisons.benchmarks.{module}").main(**options)
        return True
    if command in ("choices", "groups"):
        module = {"choices": "real", "groups": "groups"}[command]
        return importlib.import_module(f"comparisons.choices.{module}").run(**options)
    if command in ("sarsop", "agents"):
        return importlib.import_module(f"comparisons.solving.{command}").run(**options)
    if command == "all":
        failed = [name for name in CHECKS if not _run(name, {})]
        print(f"Failed: {', '.join(failed)}." if failed else "Every check passed.")
        return not failed
    check = importlib.import_module(f"comparisons.parity.{command.replace('-', '_')}")
    return check.run(**options)


def main(arguments: Sequence[str] | None = None) -> int:
    console.print_any_text()
    options = vars(_parser().parse_args(arguments))
    try:
        return 0 if _run(options.pop("command") or "lexical", options) else 1
    except ModuleNotFoundError as error:
        print(f'error: {error}. Install the extra: pip install -e ".[pymdp]"', file=sys.stderr)
        return 2
    except (ValueError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
