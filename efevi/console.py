"""What every command needs: one message for an error, text that prints, and a Ctrl-C that stops."""

import contextlib
import io
import sys
from collections.abc import Iterator

from efevi.compilation import prepare_for_a_command
from efevi.errors import interruptible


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
