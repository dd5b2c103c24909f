"""Refuse a number that is out of range, or a job that is too large, before any work."""

import dataclasses
import math
import numbers
from typing import Any


@dataclasses.dataclass(frozen=True)
class Range:
    """The numbers that a setting allows."""

    kind: type
    least: float
    most: float = math.inf
    with_ends: bool = True

    def read(self, name: str, value: Any) -> Any:
        """`value` as a plain int or float, if it is allowed."""
        message = f"{name} must be {self}, not {value!r}."
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(message)
        if not self._holds(value):
            raise ValueError(message)
        return self.kind(value)

    def _holds(self, number: Any) -> bool:
        if self.kind is int and number % 1 != 0:
            return False
        if self.with_ends:
            return self.least <= number <= self.most
        return self.least < number < self.most

    def __str__(self) -> str:
        noun = "a whole number" if self.kind is int else "a number"
        if not self.with_ends:
            return f"{noun} above {self.least:,} and below {self.most:,}"
        if self.most == math.inf:
            return f"{noun} of at least {self.least:,}"
        return f"{noun} from {self.least:,} to {self.most:,}"


JAX_SEED = Range(int, 0, 2**63 - 1)


def check_product(limit: int, **sizes: int) -> None:
    """Refuse sizes whose product, to which the memory is proportional, passes `limit`."""
    if (product := math.prod(sizes.values())) > limit:
        raise ValueError(
            f"{' × '.join(sizes)} is {product:,}, past the limit of {limit:,}. Use fewer."
        )
