"""Turn what a user passes into arrays, and say exactly what is wrong with them if anything is.

Shapes are always checked. Values are checked only where no JAX transformation hides them.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from efevi.errors import LARGEST, check_memory, whole_number
from efevi.model.structure import Variable
from efevi.probability import logs
from efevi.probability.tables import Sparse, column_probs, map_probs
from efevi.pytree import float_dtype, is_traced

SUM_TOLERANCE = 1e-4
B_LAYOUT = "(next state, *current states, action)"
NO_TIME = (
    "A and B have no axis for time: to change one by step, add a clock factor that counts the "
    "steps, and let the table depend on it."
)
NO_NEXT_STATE = (
    "A factor cannot depend on another's next state: make the two one merged factor, whose states "
    "are their pairs."
)


def as_list(name: str, tables: Any, each: str) -> list[Any]:
    """One entry per factor or modality, from a list, a tuple or an object array."""
    tables = getattr(tables, "distributions", tables)  # As pymdp's compile_model gives them.
    if not (isinstance(tables, list | tuple) or _is_object_array(tables)):
        raise TypeError(
            f"{name} must be a list with one table per {each}, not {type(tables).__name__}. "
            f"If there is only one, pass [{name}]."
        )
    if len(tables) == 0:
        raise ValueError(f"{name} is empty. It needs one table per {each}.")
    return list(tables)


def _is_object_array(tables: Any) -> bool:
    return isinstance(tables, np.ndarray) and tables.dtype == object


def check_not_legacy_layout(C: Any) -> None:
    """Refuse a per-step C of legacy pymdp, if its shape does not show that it is transposed."""
    for place, table in enumerate(C if _is_object_array(C) else ()):
        if np.ndim(table) == 2 and len(table) == len(table[0]) > 1:
            raise ValueError(
                f"C[{place}] is square, in an object array. Legacy pymdp lays it out as (outcomes, "
                f"steps), but efevi as (steps, outcomes). Pass a list, with C[{place}].T if it is "
                "a legacy table."
            )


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
        return as_array(name, values)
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


def place_in(axes: Sequence[Variable], place: Sequence[int]) -> str:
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


def check_entries(name: str, table: Any, axes: Sequence[Variable], most: float = LARGEST) -> None:
    """Refuse an entry that is negative, not finite or above `most`."""
    if is_traced(table):
        return
    values = np.asarray(column_probs(table))
    if values.min() >= 0 and float(values.max()) <= most:
        return
    place = _first(~((values >= 0) & (values.astype(float) <= most)))
    value = values[place]
    if isinstance(table, Sparse):
        place = (int(table.indices[place]), *place[1:])
    allowed = "finite and not negative" if most > 1 else f"between 0 and {most:g}"
    raise ValueError(
        f"{name} holds {value:g} at {place_in(axes, place)}. Entries must be {allowed}."
    )


def as_distributions(
    name: str, table: Any, axes: Sequence[Variable], is_transition: bool = False
) -> Any:
    """The table with each column scaled to a sum of 1. One that is not close to 1 is refused.

    Even an error of 10⁻⁶ would matter, once multiplied by C, γ and the horizon.
    """
    if is_traced(column_probs(table)):
        return map_probs(table, lambda probs: logs.normalise(probs, 0))
    values = np.asarray(column_probs(table))
    with np.errstate(all="ignore"):
        sums = values.sum(0, dtype=float)
    error = np.abs(sums - 1)
    if not (error.max() <= SUM_TOLERANCE and values.min() >= 0):
        check_entries(name, table, axes)
        place = _first(~(error <= SUM_TOLERANCE))
        where = f"Column {place_in(axes[1:], place)} of {name}" if place else name
        fix = "Divide it by its sum, or fill in the missing probability."
        if is_transition and sums[place] == 0:
            fix = "If that state does not have that action, forbid it there with action_mask."
        fix = (is_transition and misplaced_axes(table)) or fix
        raise ValueError(f"{where} sums to {sums[place]:.6g}, not 1. {fix}")
    # Columns that are off only by rounding stay as they are, so that reading twice changes nothing.
    is_off = error > max(np.finfo(float_dtype()).eps, 1e-14)
    return (
        map_probs(table, lambda probs: probs / np.where(is_off, sums, 1)) if is_off.any() else table
    )


def check_preferences(name: str, table: Any, modality: Variable) -> None:
    """Refuse log-preferences of the wrong length, or with NaN or +inf."""
    if table.ndim not in (1, 2) or table.shape[-1] != modality.size or table.size == 0:
        raise ValueError(
            f"{name} has shape {table.shape}, but the modality has {modality.size} outcomes. "
            f"Give ({modality.size},), or (steps, {modality.size}) for one row per step, which is "
            "the transpose of legacy pymdp's layout."
        )
    check_log_weights(name, table, [Variable("step", len(table)), modality][-table.ndim :])


def check_log_weights(name: str, table: Any, axes: Sequence[Variable]) -> None:
    """Refuse NaN and +inf."""
    if not is_traced(table) and not (table < LARGEST).all():
        place = _first(~(table < LARGEST))
        raise ValueError(
            f"{name} holds {table[place]:g} at {place_in(axes, place)}. "
            "A preference must be finite, or -inf to forbid that entry."
        )


def misplaced_axes(table: Any) -> str:
    """Say which wrong layout a transition table looks like, or nothing."""
    if table.ndim != 3 or is_traced(table):
        return ""
    if isinstance(table, Sparse):
        rows = table.indices * table.shape[2] + np.arange(table.shape[2])
        sums = np.bincount(rows.ravel(), table.probs.ravel(), table.size * table.shape[2])
        is_transposed = bool(np.abs(sums - 1).max() <= SUM_TOLERANCE)
        return is_transposed * f"The layout must be {B_LAYOUT}: transpose each action's matrix."

    def sums_to_one(axis: int) -> bool:
        return bool(np.abs(table.sum(axis) - 1).max() <= SUM_TOLERANCE)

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
