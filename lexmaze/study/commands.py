"""The commands of this package."""

from typing import Any


def add_commands(commands: Any) -> None:
    """Add subparsers, each with `set_defaults(run=...)`."""
