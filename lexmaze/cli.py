"""The `lexmaze` command."""

import argparse
import sys
from collections.abc import Sequence

import efevi
from lexmaze.fitting import commands as fitting
from lexmaze.study import commands as study


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="lexmaze", description="Reproduce, simulate and fit the lexical T-maze."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    study.add_commands(commands)
    fitting.add_commands(commands)
    options = parser.parse_args(arguments)
    efevi.enable_compile_cache()
    try:
        options.run(options)
    except (ValueError, OSError) as error:
        sys.exit(f"lexmaze: {error}")
    except MemoryError:
        sys.exit("lexmaze: out of memory. Earlier results are unchanged.")
    except KeyboardInterrupt:
        sys.exit("lexmaze: interrupted. Earlier results are unchanged.")
