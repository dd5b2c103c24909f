"""`efevi solve FILE`."""

import argparse
import json
import math
from pathlib import Path
from typing import Any

import efevi
from efevi.errors import whole_number
from efevi.formats.files import check_target

STOPS = {
    "precision": "the bounds met",
    "seconds": "the time was up",
    "memory": "the memory limit was reached",
    "interrupt": "it was interrupted",
}


def add_to(commands: Any) -> None:
    parser = commands.add_parser("solve", help="find a policy for a .pomdp or .pomdpx file")
    parser.set_defaults(command=_solve)
    add = parser.add_argument
    add("file", type=Path, metavar="FILE")
    add("--seconds", type=float, default=60.0, help="the time limit (default 60)")
    add("--precision", type=float, default=1e-3, help="a gap that is enough (default 0.001)")
    add("--discount", type=float, help="in place of the file's")
    add("--memory", type=float, default=4.0, metavar="GIB", help="the memory limit (default 4)")
    add("--seed", type=int, default=0)
    add("--episodes", type=int, help="then simulate the policy this many times")
    add("--out", type=Path, metavar="PATH", help="save the policy, for efevi.load")
    add("--plot", type=Path, metavar="PATH", help="plot the bounds over time")
    add("--json", action="store_true", help="print only the result, as JSON")


def _solve(options: argparse.Namespace) -> None:
    _check_before_any_work(options)
    model, discount = efevi.read_pomdp(options.file)
    policy = efevi.solve(
        model,
        discount=discount if options.discount is None else options.discount,
        seconds=options.seconds,
        precision=options.precision,
        seed=options.seed,
        memory_limit=options.memory * 2**30,
    )
    if options.out:
        efevi.save(policy, options.out)
    if options.plot:
        efevi.plots.save(efevi.plots.plot_bounds(policy), options.plot)
    result = {"lower": policy.lower, "upper": policy.upper, "seconds": policy.seconds}
    if not options.json:
        print(
            f"The best value lies between {policy.lower:.6g} and {policy.upper:.6g}, and the "
            f"policy earns at least the first.\nThe search stopped after {policy.seconds:.1f} s, "
            f"because {STOPS[policy.stopped_by]}.",
            flush=True,
        )
    if options.episodes and policy.stopped_by != "interrupt":
        returns = policy.simulate(options.episodes, options.seed)
        result["mean_return"] = float(returns.mean())
        if not options.json:
            margin = 1.96 * returns.std() / math.sqrt(max(len(returns) - 1, 1))
            print(
                f"{len(returns):,} simulated episodes earned {returns.mean():.6g} on average"
                + f", ± {margin:.2g} at 95%" * (len(returns) > 1)
                + "."
            )
    if options.json:
        print(json.dumps(result))


def _check_before_any_work(options: argparse.Namespace) -> None:
    if options.episodes is not None:
        whole_number("--episodes", options.episodes)
    if options.plot:
        efevi.plots.check_path(options.plot)
    if options.out:
        check_target(options.out)
    paths = [path.resolve() for path in (options.file, options.out, options.plot) if path]
    if len(set(paths)) < len(paths):
        raise ValueError("FILE, --out and --plot must differ, or one would replace another.")
