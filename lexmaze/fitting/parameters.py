"""The parameters of a participant, and which of them are fitted."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from efevi.fitting import LogitNormal, LogNormal, Normal

MODELS = ("efe", "no-info", "voi")
"""Open-loop expected free energy, the same without information gain, and value of information."""


PARAMETERS = {
    "gamma": LogNormal(4.0, 1.0),
    "cost_weight": LogNormal(1.0, 1.0),
    "hint_bias": Normal(0.0, 2.0),
    "curiosity": LogNormal(1.0, 1.0),
    "learning_rate": LogNormal(1.0, 1.0),
    "initial_validity": LogitNormal(0.6, 1.0),
    "lapse": LogitNormal(0.02, 1.5),
}
"""The priors. A median is also the value when fixed, and the centre of simulated people."""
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
    complete = {name: values.get(name, known.median) for name, known in PARAMETERS.items()}
    return complete if model == "efe" else complete | {"curiosity": 0.0}


def _check_value(name: str, value: np.ndarray) -> None:
    low, high = PARAMETERS[name].limits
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
