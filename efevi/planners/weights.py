"""The weights of the objective: γ, the discount, and those of novelty and the epistemic terms."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from efevi.errors import check_number
from efevi.model.inputs import per_variable, to_device
from efevi.model.labels import by_name
from efevi.model.model import Model
from efevi.pytree import is_traced

GAMMA, DISCOUNT, NOVELTY, EPISTEMIC = 0, 1, 2, slice(3, None)
"""Places in `Weights.packed`."""
_PLAIN = frozenset({int, float})


class Weights(NamedTuple):
    """The weights that hints are read from, and all of them as one array."""

    novelty: float
    epistemic: tuple[float, ...]
    """One for all modalities, or one for each."""
    packed: ArrayLike
    """Each argument of a compiled call costs as much as a short plan, so they travel as one."""


def read_weights(model: Model, gamma: Any, discount: Any, novelty: Any, epistemic: Any) -> Weights:
    """Check the weights as `plan` takes them."""
    scalars = (gamma, discount, novelty, epistemic)
    if _PLAIN.issuperset(map(type, scalars)):
        return _on_device(scalars, jax.enable_x64.value)
    if isinstance(epistemic := by_name(epistemic), Mapping):
        epistemic = per_variable(model.structure, "A", epistemic, [1.0] * len(model.A))
    if not isinstance(epistemic, list | tuple) and getattr(epistemic, "shape", ()) == ():
        return _checked(*scalars)
    if len(epistemic) != len(model.A):
        raise ValueError(
            f"epistemic has {len(epistemic)} weights, but the model has {len(model.A)} modalities. "
            "Give one number, or one for each."
        )
    is_array = isinstance(epistemic, jax.Array) and not is_traced(epistemic)
    return _checked(gamma, discount, novelty, *(np.asarray(epistemic) if is_array else epistemic))


def _checked(*values: float) -> Weights:
    names = ["gamma", "discount", "novelty", *["epistemic"] * len(values[EPISTEMIC])]
    for name, value in zip(names, values, strict=True):
        check_number(name, value, 0, 1 if name == "discount" else math.inf)
    packed = jnp.array(values, float) if is_traced(values) else np.array(values, float)
    return Weights(values[NOVELTY], values[EPISTEMIC], packed)


@functools.lru_cache(maxsize=1024)
def _on_device(values: tuple[float, ...], x64: bool) -> Weights:
    """Copying even four numbers to the device takes as long as a short plan, so do it once."""
    weights = _checked(*values)
    return weights._replace(packed=to_device(weights.packed))
