"""The `lexmaze` command."""

import argparse
from collections.abc import Sequence

from efevi import console
from lexmaze.fitting import commands as fitting
from lexmaze.study import commands as study


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="lexmaze", description="Reproduce, simulate and fit the lexical T-maze."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    study.add_commands(commands)
    fitting.add_commands(commands)
    with console.command("lexmaze"):
        options = parser.parse_args(arguments)
        options.run(options)
