"""Priors on parameters. Each is normal on the scale on which its parameter is fitted."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import numpy as np
from scipy import special

from efevi.errors import check_number


@dataclasses.dataclass(frozen=True)
class Normal:
    """The prior of a parameter that may be any number, such as a bias.

    Parameters
    ----------
    median : float
    spread : float
        The standard deviation, on the fitted scale.
    """

    median: float
    spread: float

    scale: ClassVar[str] = "linear"
    limits: ClassVar[tuple[float, float]] = (-math.inf, math.inf)

    def __post_init__(self) -> None:
        for name, (low, high) in {"median": self.limits, "spread": (0, math.inf)}.items():
            check_number(name, value := getattr(self, name), -math.inf)
            if not low < value < high:
                raise ValueError(
                    f"The {name} of a {type(self).__name__} must lie strictly between {low} and "
                    f"{high}, not {value}."
                )

    def to_scale(self, value: Any) -> Any:
        """A value of the parameter, on the fitted scale."""
        return value

    def from_scale(self, value: Any) -> Any:
        """The inverse of `to_scale`. The value may be traced."""
        return value

    def at(self, z_score: Any) -> Any:
        """The parameter's value at so many standard deviations from the median."""
        return self.from_scale(float(self.to_scale(self.median)) + self.spread * z_score)


class LogNormal(Normal):
    """The prior of a positive parameter, such as a precision. `spread` is that of its log."""

    scale, limits = "log", (0, math.inf)

    def to_scale(self, value: Any) -> Any:
        return np.log(value)

    def from_scale(self, value: Any) -> Any:
        return jax.numpy.exp(value) if isinstance(value, jax.Array) else np.exp(value)


class LogitNormal(Normal):
    """The prior of a parameter between 0 and 1. `spread` is that of its log-odds."""

    scale, limits = "logit", (0, 1)

    def to_scale(self, value: Any) -> Any:
        return special.logit(value)

    def from_scale(self, value: Any) -> Any:
        return jax.nn.sigmoid(value) if isinstance(value, jax.Array) else special.expit(value)


Priors = Mapping[str, Normal]


def check_priors(priors: Any) -> None:
    if not isinstance(priors, Mapping) or not all(isinstance(p, Normal) for p in priors.values()):
        raise TypeError(
            "priors must map each parameter's name to a Normal, LogNormal or LogitNormal of "
            f"efevi.fitting, not {priors!r}."
        )


def parameters_at(priors: Priors, point: Any) -> dict[str, Any]:
    """The parameters by name. A *point* holds their z-scores under the priors, on its last axis."""
    return {name: prior.at(point[..., i]) for i, (name, prior) in enumerate(priors.items())}
