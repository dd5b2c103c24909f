"""The parameters of a participant, and which of them are fitted."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

MODELS = ("efe", "no-info", "voi")
"""Open-loop expected free energy, the same without information gain, and value of information."""


@dataclasses.dataclass(frozen=True)
class Parameter:
    """`typical` is the value when fixed, and the centre of the prior and of simulated people.

    Both spreads are standard deviations on `scale`, which is where the parameter is fitted.
    """

    typical: float
    scale: Literal["linear", "log", "logit"]
    prior_spread: float
    simulated_spread: float

    def to_scale(self, value: Any) -> Any:
        if self.scale == "linear":
            return value
        return np.log(value / (1 - value) if self.scale == "logit" else value)

    def from_scale(self, value: Any) -> Any:
        if self.scale == "linear":
            return value
        exp = jnp.exp if isinstance(value, jax.Array) else np.exp
        return 1 / (1 + exp(-value)) if self.scale == "logit" else exp(value)

    @property
    def centre(self) -> float:
        return float(self.to_scale(self.typical))


PARAMETERS = {
    "gamma": Parameter(4.0, "log", 1.0, 0.6),
    "cost_weight": Parameter(1.0, "log", 1.0, 0.6),
    "hint_bias": Parameter(0.0, "linear", 2.0, 1.0),
    "curiosity": Parameter(1.0, "log", 1.0, 0.6),
    "learning_rate": Parameter(1.0, "log", 1.0, 0.6),
    "initial_validity": Parameter(0.6, "logit", 1.0, 0.6),
    "lapse": Parameter(0.02, "logit", 1.5, 0.6),
}
FREE = ("gamma", "hint_bias")
LEARNING = ("learning_rate", "initial_validity")


def check_models(models: str | Sequence[str]) -> tuple[str, ...]:
    """The named models, each once and in the usual order."""
    return _check_names("model", models, MODELS)


def _check_names(kind: str, names: Any, known: Sequence[str]) -> tuple[str, ...]:
    names = [names] if isinstance(names, str) else list(names)
    for name in names:
        if name not in known:
            raise ValueError(f"There is no {kind} {name!r}. Choose from {', '.join(known)}.")
    if not names:
        raise ValueError(f"Name at least one {kind} of {', '.join(known)}.")
    return tuple(name for name in known if name in names)


def with_defaults(values: Mapping[str, Any], model: str) -> dict[str, Any]:
    """Every parameter: those in `values`, which may be traced, and typical ones for the rest."""
    check_models(model)
    for name, value in values.items():
        _check_names("parameter", name, list(PARAMETERS))
        if not isinstance(value, jax.core.Tracer):
            _check_value(name, np.asarray(value, float))
    complete = {name: values.get(name, known.typical) for name, known in PARAMETERS.items()}
    return complete if model == "efe" else complete | {"curiosity": 0.0}


def _check_value(name: str, value: np.ndarray) -> None:
    scale = PARAMETERS[name].scale
    low, high = -math.inf if scale == "linear" else 0, 1 if scale == "logit" else math.inf
    allowed = np.isfinite(value) & (low <= value) & (value <= high)
    if name == "initial_validity":  # A count of 0 could never be learned from.
        allowed &= (low < value) & (value < high)
    if not allowed.all():
        raise ValueError(f"{name} must lie between {low} and {high}, not {value[~allowed][0]}.")


def free_in(model: str, free: Sequence[str] | None, fixed: Mapping[str, float]) -> tuple[str, ...]:
    """The parameters to fit in a model. By default, those of `FREE` that are not in `fixed`."""
    with_defaults(fixed, model)
    if free is None:
        free = [name for name in FREE if name not in fixed]
    names = _check_names("parameter", free, list(PARAMETERS))
    if both := [name for name in names if name in fixed]:
        raise ValueError(f"{both[0]} cannot be both free and fixed.")
    return tuple(name for name in names if name != "curiosity" or model == "efe")


def from_scales(names: Sequence[str], point: Any) -> dict[str, Any]:
    """Parameters by name, from their fitted scales along the last axis of `point`."""
    return {name: PARAMETERS[name].from_scale(point[..., i]) for i, name in enumerate(names)}
