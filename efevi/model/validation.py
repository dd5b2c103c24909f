"""Turn what a user passes into arrays, and say exactly what is wrong with them if anything is.

Shapes are always checked. Values are checked only where no JAX transformation hides them.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from efevi.errors import LARGEST, check_memory, whole_number
from efevi.model.structure import Variable
from efevi.probability.tables import Sparse, column_probs
from efevi.pytree import is_traced

SUM_TOLERANCE = 1e-4
B_LAYOUT = "(next state, *current states, action)"


def as_list(name: str, tables: Any, each: str) -> list[Any]:
    """One entry per factor or modality, from a list, a tuple or an object array."""
    is_object_array = isinstance(tables, np.ndarray) and tables.dtype == object
    if not (isinstance(tables, list | tuple) or is_object_array):
        raise TypeError(
            f"{name} must be a list with one table per {each}, not {type(tables).__name__}. "
            f"If there is only one, pass [{name}]."
        )
    if len(tables) == 0:
        raise ValueError(f"{name} is empty. It needs one table per {each}.")
    return list(tables)


def as_array(name: str, values: Any) -> Any:
    """A NumPy array of floats, or a traced array."""
    if isinstance(values, jax.core.Tracer):
        return values
    if isinstance(values, list | tuple) and is_traced(values):
        return jax.numpy.asarray(values)
    check_memory(name, 4 * getattr(values, "size", 0), "Store it as an efevi.Sparse table.")
    try:
        array = np.asarray(values)
        if array.dtype.kind in "cUS" or values is None:
            raise TypeError(f"it holds {values if values is None else array.dtype}")
        return array if array.dtype.kind == "f" else array.astype(float)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a rectangular array of numbers: {error}") from None


def as_table(name: str, values: Any) -> Any:
    """An array as `as_array` gives, or a sparse table of such arrays."""
    if not isinstance(values, Sparse):
        table = as_array(name, values)
        if table.ndim == 0 or table.size == 0:
            raise ValueError(f"{name} must be a table, but it has shape {table.shape}.")
        return table
    size, probs = whole_number(f"The size of {name}", values.size), as_array(name, values.probs)
    indices = values.indices if is_traced(values.indices) else np.asarray(values.indices)
    if indices.shape != probs.shape:
        raise ValueError(f"{name} has indices of shape {indices.shape} but probs {probs.shape}.")
    if not is_traced((indices, probs)):
        _check_indices(name, indices, probs, size)
    return Sparse(indices.astype(np.int32), probs, size)


def _check_indices(name: str, indices: np.ndarray, probs: np.ndarray, size: int) -> None:
    wrong = ~((indices >= 0) & (indices < size) & (indices % 1 == 0))
    if wrong.any():
        place = _first(wrong)
        raise ValueError(
            f"{name} lists the index {indices[place]} at {list(place)}. "
            f"Use the whole numbers 0 to {size - 1}."
        )
    if len(indices) > 1:
        padding = -1 - np.arange(len(indices)).reshape(-1, *[1] * (indices.ndim - 1))
        repeated = (np.diff(np.sort(np.where(probs != 0, indices, padding), 0), axis=0) == 0).any(0)
        if repeated.any():
            raise ValueError(
                f"Column {list(_first(repeated))} of {name} lists an index twice. "
                "Add the two probabilities into one entry."
            )


def _first(wrong: np.ndarray) -> tuple[int, ...]:
    return tuple(int(index) for index in np.unravel_index(np.argmax(wrong), wrong.shape))


def _place(axes: Sequence[Variable], place: Sequence[int]) -> str:
    """Indices into a table, by label where there is one."""
    names = [
        f"{axis.name}={axis.label(index)!r}" if axis.labels else str(index)
        for axis, index in zip(axes, place, strict=True)
    ]
    return f"[{', '.join(names)}]"


def check_shape(name: str, table: Any, axes: Sequence[Variable], fix: str = "") -> None:
    """Refuse a table whose axes are not the sizes of `axes`."""
    expected = tuple(axis.size for axis in axes)
    if table.shape != expected:
        raise ValueError(
            f"{name} has shape {table.shape}, but it must be {expected}. {fix}".strip()
        )


def check_entries(name: str, table: Any, axes: Sequence[Variable], most: float = math.inf) -> None:
    """Refuse an entry that is negative, not finite or above `most`."""
    if is_traced(table):
        return
    values = np.asarray(column_probs(table))
    if values.min() >= 0 and values.max() <= min(most, LARGEST):
        return
    place = _first(~((values >= 0) & (values <= min(most, LARGEST))))
    value = values[place]
    if isinstance(table, Sparse):
        place = (int(table.indices[place]), *place[1:])
    allowed = "finite and not negative" if most == math.inf else f"between 0 and {most:g}"
    raise ValueError(f"{name} holds {value:g} at {_place(axes, place)}. Entries must be {allowed}.")


def check_distributions(name: str, table: Any, axes: Sequence[Variable], fix: str = "") -> None:
    """Refuse a table whose columns are not probability distributions."""
    if is_traced(table):
        return
    values = np.asarray(column_probs(table))
    with np.errstate(all="ignore"):
        # Rounding cannot build up in short columns, so they are summed in the table's own type.
        sums = values.sum(0, dtype=np.result_type(values, "f4" if len(values) <= 1024 else "f8"))
    wrong = ~(np.abs(sums - 1) <= SUM_TOLERANCE)
    if wrong.any() or values.min() < 0:
        check_entries(name, table, axes)
        place = _first(wrong)
        where = f"Column {_place(axes[1:], place)} of {name}" if place else name
        fix = fix or "Divide it by its sum, or fill in the missing probability."
        raise ValueError(f"{where} sums to {sums[place]:.6g}, not 1. {fix}")


def check_preferences(name: str, table: Any, modality: Variable) -> None:
    """Refuse log-preferences of the wrong length, or with NaN or +inf."""
    if table.ndim not in (1, 2) or table.shape[-1] != modality.size or table.size == 0:
        raise ValueError(
            f"{name} has shape {table.shape}, but the modality has {modality.size} outcomes. "
            f"Give ({modality.size},), or (steps, {modality.size}) for one row per step."
        )
    check_log_weights(name, table, [Variable("step", len(table)), modality][-table.ndim :])


def check_log_weights(name: str, table: Any, axes: Sequence[Variable]) -> None:
    """Refuse NaN and +inf."""
    if not is_traced(table) and not (table < LARGEST).all():
        place = _first(~(table < LARGEST))
        raise ValueError(
            f"{name} holds {table[place]:g} at {_place(axes, place)}. "
            "A preference must be finite, or -inf to forbid that entry."
        )


def misplaced_axes(table: Any) -> str:
    """Say which wrong layout a transition table looks like, or nothing."""
    if isinstance(table, Sparse) or table.ndim != 3:
        return ""

    def sums_to_one(axis: int) -> bool:
        return not is_traced(table) and bool(np.abs(table.sum(axis) - 1).max() <= SUM_TOLERANCE)

    first, second, third = table.shape
    if first == second and sums_to_one(0):
        return ""
    if first == second and sums_to_one(1):
        layout, order = "(from, to, action)", "1, 0, 2"
    elif second == third and sums_to_one(2):
        layout, order = "(action, from, to)", "2, 1, 0"
    elif second == third and sums_to_one(1):
        layout, order = "(action, to, from)", "1, 2, 0"
    else:
        return ""
    return f"The layout must be {B_LAYOUT}, and this looks like {layout}: use .transpose({order})."
