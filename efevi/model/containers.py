"""Take a table out of another library's container, and keep the labels of its axes.

Containers are known by their attributes, so that none of those libraries is imported.
"""

import dataclasses
import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from efevi.errors import listing
from efevi.model import validation
from efevi.probability.tables import Sparse, as_dense, rearrange
from efevi.pytree import is_traced

KnownLabels = Sequence[Collection[Hashable] | None]
"""The labels of some of the model's variables."""


class Axis(NamedTuple):
    name: Hashable = None
    labels: tuple[Hashable, ...] | None = None


@dataclasses.dataclass(frozen=True)
class Labelled:
    """An array or a `Sparse`, with an `Axis` for each of its axes, or with none."""

    values: Any
    axes: tuple[Axis, ...] = ()
    names_variables: bool = False
    """Whether the names of the axes are those of the model's variables, as they are in pymdp."""


def is_pandas(given: Any) -> bool:
    return hasattr(given, "axes") and hasattr(given, "to_numpy")


def unwrap(title: str, given: Any, known: KnownLabels = ()) -> Labelled:
    """Read a table of pandas, xarray, SciPy, JAX or pymdp, or one given action by action."""
    if isinstance(given, Labelled):
        return given
    if isinstance(given, Mapping):
        return _stacked(title, list(given.values()), Axis(None, tuple(given)), -1, known)
    if isinstance(given, list | tuple) and any(map(_is_container, given)):
        # Vectors are rows, as in a nested list, and matrices stand for one action each.
        axis = 0 if len(getattr(given[0], "shape", (0,))) == 1 else -1
        return _stacked(title, given, Axis(), axis, known)
    if is_pandas(given):
        return _from_pandas(title, given, known)
    if hasattr(given, "dims") and hasattr(given, "indexes"):
        labels = {dim: tuple(index) for dim, index in given.indexes.items()}
        return Labelled(given.values, tuple(Axis(dim, labels.get(dim)) for dim in given.dims))
    if hasattr(given, "event") and hasattr(given, "batch"):
        named = [*given.event.items(), *given.batch.items()]
        return Labelled(given.data, tuple(Axis(n, tuple(values)) for n, values in named), True)
    if hasattr(given, "tocoo"):
        return Labelled(_from_entries(given.tocoo().coords, given.tocoo().data, given.shape))
    if hasattr(given, "nse"):
        return Labelled(_from_jax_sparse(given))
    return Labelled(given)


def _is_container(given: Any) -> bool:
    marks = ("to_numpy", "event", "tocoo", "nse", "to_dense")
    return type(given) not in (float, int, list) and any(hasattr(given, mark) for mark in marks)


def _from_pandas(title: str, table: Any, known: KnownLabels) -> Labelled:
    """Each level of a MultiIndex is an axis, unless its tuples are labels of the model."""
    axes: list[Axis] = []
    places = []
    for index in table.axes:
        if not index.is_unique:
            repeated = index[index.duplicated()][0]
            raise ValueError(f"{title} lists {repeated!r} twice. Give each label once.")
        is_one_axis = index.nlevels == 1 or any(
            index[0] in list(labels) for labels in known if labels is not None
        )
        levels = [index] if is_one_axis else list(map(index.get_level_values, range(index.nlevels)))
        codes, labels = zip(
            *(level.factorize(use_na_sentinel=False) for level in levels), strict=True
        )
        axes += [Axis(level.name, tuple(own)) for level, own in zip(levels, labels, strict=True)]
        places.append(np.ravel_multi_index(codes, list(map(len, labels))))
    shape = [len(axis.labels or ()) for axis in axes]
    if math.prod(shape) != table.size:
        raise ValueError(f"{title} lacks some combinations of its labels. Give an entry for each.")
    values = validation.as_array(title, table.to_numpy())[np.ix_(*map(np.argsort, places))]
    return Labelled(values.reshape(shape), tuple(axes))


def _from_jax_sparse(table: Any) -> Any:
    if is_traced(table):
        return table.todense()
    flat = (table.to_bcoo() if hasattr(table, "to_bcoo") else table).update_layout(
        n_batch=0, n_dense=0, on_inefficient=None
    )
    indices = np.asarray(flat.indices)
    is_entry = (indices < flat.shape).all(1)  # JAX pads with indices that are out of bounds.
    return _from_entries(indices[is_entry].T, np.asarray(flat.data)[is_entry], flat.shape)


def _from_entries(coords: Any, probs: np.ndarray, shape: tuple[int, ...]) -> Sparse:
    from scipy.sparse import csc_array

    columns = np.ravel_multi_index(coords[1:], shape[1:]) if shape[1:] else 0 * coords[0]
    matrix = csc_array((probs, (coords[0], columns)), (shape[0], math.prod(shape[1:])), float)
    matrix.eliminate_zeros()
    return Sparse.from_columns(np.diff(matrix.indptr), matrix.indices, matrix.data, shape)


def _stacked(
    title: str, given: Sequence[Any], new: Axis, axis: int, known: KnownLabels
) -> Labelled:
    """Join tables along a new first or last axis, in the order of the first one's labels."""
    parts = [unwrap(title, part, known) for part in given]
    tables = [validation.as_table(title, part.values) for part in parts]
    if len(shapes := {table.shape for table in tables}) != 1:
        raise ValueError(f"The parts of {title} must have one shape, not {listing(list(shapes))}.")
    axes = parts[0].axes
    if any(bool(part.axes) != bool(axes) for part in parts):
        raise ValueError(f"Only some parts of {title} have labels. Give them to all, or to none.")
    if not axes and axis == -1 and any(isinstance(table, Sparse) for table in tables):
        values = _stacked_sparse(tables)
    else:
        tables = [
            _in_order(title, np.asarray(as_dense(table)), part.axes, axes) if axes else table
            for table, part in zip(tables, parts, strict=True)
        ]
        values = (jnp if is_traced(tables) else np).stack(list(map(as_dense, tables)), axis)
    axes = axes or (Axis(),) * (values.ndim - 1)
    return Labelled(values, (*axes, new) if axis else (new, *axes))


def _in_order(
    title: str, table: np.ndarray, axes: Sequence[Axis], wanted: Sequence[Axis]
) -> np.ndarray:
    for number, ((_, labels), (_, order)) in enumerate(zip(axes, wanted, strict=False)):
        if labels and order and labels != order:
            if set(labels) != set(order):
                raise ValueError(
                    f"One part of {title} has the labels {listing(order)}, and another has "
                    f"{listing(labels)}. Give all of them the same."
                )
            places = {label: place for place, label in enumerate(labels)}
            table = table.take([places[label] for label in order], number)
    return table


def _stacked_sparse(tables: Sequence[Any]) -> Sparse:
    parts: list[Any] = [t if isinstance(t, Sparse) else Sparse.from_dense(t) for t in tables]
    most = max(len(part.indices) for part in parts)

    def padded(array: Any) -> Any:
        return np.pad(array, [(0, most - len(array))] + [(0, 0)] * (array.ndim - 1))

    parts = [rearrange(part, padded) for part in parts]
    indices, probs = ([getattr(part, field) for part in parts] for field in ("indices", "probs"))
    return Sparse(np.stack(indices, -1), np.stack(probs, -1), parts[0].size)
