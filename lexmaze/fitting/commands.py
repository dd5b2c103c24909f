"""The options of `lexmaze simulate`, `fit` and `recover`."""

import argparse
import importlib
from pathlib import Path
from typing import Any

from lexmaze.fitting.parameters import FREE, MODELS, PARAMETERS
from lexmaze.maze import VARIANTS

_DEFAULT = " (default: %(default)s)"


def add_commands(commands: Any) -> None:
    """Add subparsers, each with `set_defaults(run=...)`."""
    simulate = _command(commands, "simulate", "Simulate participants, in the format that fit reads")
    simulate.add_argument("--out", type=Path, required=True, metavar="FILE.csv")
    simulate.add_argument("--model", choices=MODELS, default="efe", help="who chooses" + _DEFAULT)
    _add_experiment(simulate)
    _add_parameters(simulate)

    fit = _command(commands, "fit", "Fit the rival models to participants' choices")
    fit.add_argument("files", nargs="+", type=Path, metavar="FILE", help="CSV files or folders")
    fit.add_argument("--out", type=Path, required=True, metavar="DIR")
    _add_models(fit)
    _add_parameters(fit)
    _add_reading(fit.add_argument_group("reading files"))
    _add_sampling(fit.add_argument_group("the hierarchical model"))

    recover = _command(commands, "recover", "Simulate and refit, to see what a design can show")
    recover.add_argument("--out", type=Path, metavar="DIR", help="also write tables and a plot")
    recover.add_argument("--studies", type=int, default=10, help="per model" + _DEFAULT)
    _add_models(recover)
    _add_experiment(recover)
    _add_parameters(recover)


def _command(commands: Any, name: str, summary: str) -> argparse.ArgumentParser:
    def run(options: argparse.Namespace) -> None:
        getattr(importlib.import_module("lexmaze.fitting.runs"), f"run_{name}")(options)

    parser = commands.add_parser(name, help=summary, description=f"{summary}.")
    parser.set_defaults(run=run)
    return parser


def _add_pairs(parser: Any, flag: str, form: str, summary: str, kind: type = str) -> None:
    def pair(text: str) -> tuple[str, Any]:
        name, equals, value = text.partition("=")
        try:
            if name and (value or (equals and flag == "--only")):
                return name, kind(value)
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not {form}")

    parser.add_argument(
        flag, type=pair, action="append", default=[], metavar=form, help=f"{summary}; repeatable"
    )


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _add_models(parser: Any) -> None:
    parser.add_argument(
        "--models", type=_names, default=",".join(MODELS), metavar="A,B", help="rivals" + _DEFAULT
    )


def _add_parameters(parser: Any) -> None:
    parser.add_argument(
        "--free",
        type=_names,
        metavar="A,B",
        help=f"what differs between people, of {', '.join(PARAMETERS)} (default: {','.join(FREE)})",
    )
    _add_pairs(parser, "--fix", "NAME=NUMBER", "a parameter's value for everybody", float)
    parser.add_argument(
        "--variant", choices=VARIANTS, default="one-hint", help="the open-loop maze" + _DEFAULT
    )


def _add_experiment(parser: Any) -> None:
    parser.add_argument("--participants", type=int, default=40, metavar="N", help=_DEFAULT)
    parser.add_argument("--trials", type=int, default=120, metavar="N", help="each" + _DEFAULT)
    parser.add_argument("--seed", type=int, default=0, metavar="N", help=_DEFAULT)
    parser.add_argument("--design", type=Path, metavar="FILE.csv", help="one row per condition")
    _add_pairs(parser, "--centre", "NAME=NUMBER", "the median of a free parameter", float)


def _add_reading(group: Any) -> None:
    _add_pairs(
        group,
        "--column",
        "FIELD=HEADER",
        "where a field is; HEADER@OTHER=VALUE reads only the rows in which OTHER is VALUE",
    )
    _add_pairs(group, "--code", "MEANING=KEY", "the key that means hint, answer, R1 or R2")
    _add_pairs(group, "--only", "HEADER=VALUE", "keep only these rows; VALUE may be empty")
    group.add_argument("--encoding", default="utf-8", help=_DEFAULT)


def _add_sampling(group: Any) -> None:
    group.add_argument(
        "--hierarchical", action="store_true", help="also sample the best model with NUTS"
    )
    group.add_argument("--draws", type=int, default=500, metavar="N", help="per chain" + _DEFAULT)
    group.add_argument("--chains", type=int, default=2, metavar="N", help=_DEFAULT)
    group.add_argument("--seed", type=int, default=0, metavar="N", help=_DEFAULT)
