"""`lexmaze reproduce`."""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

from lexmaze.maze import VARIANTS
from lexmaze.study.entry import reproduce
from lexmaze.study.settings import Settings

_OTHER_NAMES = {"gamma": ["--precision"]}


def add_commands(commands: Any) -> None:
    """Add `reproduce`, with one option for each field of `Settings`."""
    summary = "run the lexical T-maze study, and write its tables, figures and report"
    parser = commands.add_parser(
        "reproduce", help=summary, description=f"R{summary[1:]}. The defaults are the paper's."
    )
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="the results folder")
    for field in dataclasses.fields(Settings):
        if field.metadata:
            kind, meaning = field.metadata["allowed"].kind, field.metadata["meaning"]
            parser.add_argument(
                "--" + field.name.replace("_", "-"),
                *_OTHER_NAMES.get(field.name, []),
                type=kind,
                default=field.default,
                metavar="N" if kind is int else "X",
                help=meaning if field.default is None else f"{meaning} (default: %(default)s)",
            )
    parser.add_argument(
        "--variants",
        nargs="+",
        default=VARIANTS,
        metavar="NAME",
        help=f"any of {', '.join(VARIANTS)}. The first is decomposed and mapped (default: all)",
    )
    parser.add_argument("--quiet", action="store_true", help="show no progress")
    parser.set_defaults(run=_reproduce)


def _reproduce(options: argparse.Namespace) -> None:
    given = {field.name: getattr(options, field.name) for field in dataclasses.fields(Settings)}
    study = reproduce(options.out, Settings(**given), progress=not options.quiet)
    from lexmaze.study.report import verdict

    print(f"{verdict(study)}\nSee {options.out / 'report.md'}")
