"""What every command needs: one message for an error, text that prints, and a Ctrl-C that stops."""

import contextlib
import io
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from efevi.compilation import prepare_for_a_command


@contextlib.contextmanager
def command(name: str) -> Iterator[None]:
    """Run the body of a command, and end it with one line if its input was wrong."""
    print_any_text()
    prepare_for_a_command()
    try:
        with interruptible():
            yield
    except (ValueError, OSError, ImportError) as error:
        sys.exit(f"{name}: {error}")
    except MemoryError:
        sys.exit(f"{name}: out of memory. Earlier results are unchanged.")
    except KeyboardInterrupt:
        sys.exit(f"{name}: interrupted. Earlier results are unchanged.")


def print_any_text() -> None:
    """Escape what the output's encoding lacks, as that of a pipe on Windows lacks γ."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Raise again a Ctrl-C that lands where Python ignores exceptions.

    JAX runs a callback at every garbage collection, which is such a place.
    """
    usual_hook = sys.unraisablehook

    def on_ignored(ignored: Any) -> None:
        if issubclass(ignored.exc_type, KeyboardInterrupt):
            sys.setprofile(interrupt)
        else:
            usual_hook(ignored)

    def interrupt(frame: FrameType, event: str, argument: object) -> None:
        """Python calls this at the next call or return, and drops it once it has raised."""
        if frame.f_code is not on_ignored.__code__:
            raise KeyboardInterrupt

    sys.unraisablehook = on_ignored
    try:
        yield
    finally:
        sys.unraisablehook = usual_hook
