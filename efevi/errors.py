"""What can go wrong, as a status from compiled code and as an exception on the host."""

import contextlib
import enum
import math
import numbers
import sys
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import numpy as np

from efevi.pytree import is_traced

LARGEST = 3.4e38
"""Anything larger is infinite in float32."""
MEMORY_LIMIT = 4 * 2**30
"""Bytes that one table or one plan may need, unless `plan(memory_limit=...)` says otherwise."""


class Status(enum.IntEnum):
    """The outcome of compiled code, which cannot raise. Eager calls raise instead."""

    OK = 0
    NO_PLAN = 1
    IMPOSSIBLE_OBSERVATION = 2
    OUT_OF_RANGE = 3


class NoPlanError(ValueError):
    """Every action sequence, or every one that a search tried, is forbidden or misses a goal."""


def check_memory(what: str, estimate: float, fix: str, limit: float = MEMORY_LIMIT) -> None:
    """Refuse a job of `estimate` bytes that passes `limit`."""
    if estimate > limit:
        raise ValueError(
            f"{what} would need about {float(f'{estimate / 2**30:.3g}'):,.12g} GiB of memory, "
            f"past the limit of {limit / 2**30:.3g} GiB. {fix}"
        )


def whole_number(name: str, value: Any, least: int = 1) -> int:
    """Return `value` as an int, accepting 2.0 but not 2.5."""
    if type(value) in (int, np.int32) and value >= least:
        return int(value)
    number = value.item() if getattr(value, "shape", None) == () else value
    message = f"{name} must be a whole number of at least {least}, not {value!r}."
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        raise TypeError(message)
    if not float(number).is_integer() or float(number) < least:
        raise ValueError(message)
    return int(float(number))


def check_number(name: str, value: Any, least: float, most: float = math.inf) -> None:
    """Refuse anything but one finite number in a range. Of a traced value, only the shape shows."""
    is_scalar = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
    if is_scalar and (is_traced(value) or least <= float(value) <= min(most, LARGEST)):
        return
    allowed = f"between {least} and {most}" if most < math.inf else f"of at least {least}"
    error = ValueError if is_scalar else TypeError
    raise error(f"{name} must be one finite number {allowed}, not {value!r}.")


def check_type(name: str, value: Any, kind: Any, wanted: str) -> None:
    """Refuse a value that is not of a kind. `wanted` says what to pass."""
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be {wanted}, not {type(value).__name__}.")


def check_option(name: str, value: Any, allowed: Sequence[Any]) -> None:
    """Refuse a value that is not one of `allowed`."""
    if value not in allowed:
        raise ValueError(f"{name} must be one of {listing(allowed)}, not {value!r}.")


def listing(items: Sequence[Any], most: int = 12) -> str:
    """Spell out valid choices, cut short if there are many."""
    shown = ", ".join(repr(item) for item in items[:most])
    return shown if len(items) <= most else f"{shown}, ... ({len(items)} in all)"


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
