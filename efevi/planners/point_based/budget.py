"""The time and the memory that a search may use."""

import math
import time
from collections.abc import Callable
from typing import Any, Literal

from threadpoolctl import threadpool_limits

Reason = Literal["precision", "seconds", "memory", "interrupt"]


def one_thread() -> Any:
    """The matrix products are small, and their threads would stall whenever a core is busy."""
    return threadpool_limits(1, "blas")


class BudgetError(Exception):
    """Ends a search wherever it stands."""

    def __init__(self, reason: Reason) -> None:
        self.reason = reason


class Budget:
    def __init__(self, seconds: float | None, memory_limit: float) -> None:
        self._started = time.perf_counter()
        self.seconds = math.inf if seconds is None else seconds
        self.bytes_left = memory_limit
        """After the tables. The bounds grow and shrink, and are counted by `watch`."""
        self.watch: Callable[[float], bool] = lambda room: True
        """Called at each check, to say whether the bounds fit into so many bytes."""

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self._started

    def lift(self) -> None:
        """Let the little work that is left run to its end."""
        self.seconds, self.watch = math.inf, lambda room: True

    def spend(self, nbytes: float) -> None:
        self.bytes_left -= nbytes

    def check(self, extra_bytes: float = 0) -> None:
        if self.elapsed >= self.seconds:
            raise BudgetError("seconds")
        if not self.watch(self.bytes_left - extra_bytes):
            raise BudgetError("memory")
