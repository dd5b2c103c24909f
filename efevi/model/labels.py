"""Match the labels that a user's tables carry to those of the model."""

import dataclasses
import operator
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from efevi.errors import listing
from efevi.model import validation
from efevi.model.containers import Axis, Labelled, is_pandas, unwrap
from efevi.model.structure import Structure, Variable
from efevi.probability.tables import as_dense, rearrange
from efevi.pytree import visible


def read_array(title: str, given: Any, axes: Sequence[Variable], fix: str) -> Any:
    """A dense array with these axes, from any container."""
    table = aligned(title, unwrap(title, given, [axis.labels for axis in axes]), axes)
    validation.check_shape(title, table, axes, fix)
    return visible(as_dense(table))


def aligned(title: str, given: Labelled, axes: Sequence[Variable | None]) -> Any:
    """The table with its axes and entries in the model's order. None is an axis of steps."""
    table = validation.as_table(title, given.values)
    if len(given.axes) != len(axes):
        return table
    order = _axis_order(given.axes, axes)
    if order != sorted(order):
        table = table.transpose(order)
    for number, variable in enumerate(axes):
        labels = given.axes[order[number]].labels
        if variable is None or labels is None or len(labels) == variable.size == 1:
            continue
        places = np.argsort(_indices(title, labels, variable))
        table = rearrange(table, operator.methodcaller("take", places, number))
    return table


def _axis_order(given: Sequence[Axis], axes: Sequence[Variable | None]) -> list[int]:
    """Which given axis stands for each variable, where their names or labels show it."""
    names, wanted = [axis.name for axis in given], [axis and axis.name for axis in axes]
    # The variable drawn may have the name of a parent, so it is also tried in its usual place.
    for first in (0, 1):
        distinct = set(wanted[first:])
        if len(distinct) == len(wanted[first:]) and distinct == set(names[first:]):
            return [*range(first), *(names.index(name, first) for name in wanted[first:])]
    if len(axes) == 2 and given[0].labels:
        fits = [
            axis is not None and set(axis.labels or ()) == set(given[0].labels) for axis in axes
        ]
        if fits == [False, True]:
            return [1, 0]
    return list(range(len(axes)))


def _indices(title: str, labels: Sequence[Hashable], variable: Variable) -> Sequence[int]:
    """The value that each label stands for. Each must be there once."""
    if tuple(labels) == tuple(range(variable.size)):
        return range(variable.size)
    try:
        indices = [variable.index_of_label(label) for label in labels]
    except (TypeError, ValueError):
        indices = []
    if sorted(indices) == list(range(variable.size)):
        return indices
    theirs = f"the labels {listing(variable.labels)}" if variable.labels else "no labels"
    raise ValueError(
        f"{title} has the labels {listing(labels)}, but {variable.name!r} has {variable.size} "
        f"values, with {theirs}. Use the same labels in both, or pass a plain array to go by "
        "position."
    )


def by_name(given: Any) -> Any:
    """A pandas Series as a dictionary, or as a list if its index only counts. Else unchanged."""
    if not (is_pandas(given) and given.ndim == 1):
        return given
    return given.tolist() if list(given.index) == [*range(len(given))] else dict(given.items())


def with_labels_from(
    structure: Structure, tables: Iterable[tuple[Labelled, Sequence[Variable | None]]]
) -> Structure:
    """Give each variable that has no labels those of the first table that has some for it."""
    found: dict[int, tuple[Hashable, ...]] = {}
    for table, axes in tables:
        if len(table.axes) == len(axes):
            for place, variable in zip(_axis_order(table.axes, axes), axes, strict=True):
                labels = table.axes[place].labels or ()
                is_text = all(isinstance(label, str | tuple) for label in labels)
                if variable and is_text and len(set(labels)) == len(labels) == variable.size:
                    # By identity, since an unnamed factor can equal an unnamed modality.
                    found.setdefault(id(variable), labels)
    relabelled: dict[str, Any] = {
        kind: tuple(
            dataclasses.replace(v, labels=v.labels or found.get(id(v)))
            for v in getattr(structure, kind)
        )
        for kind in ("factors", "modalities", "controls")
    }
    return dataclasses.replace(structure, **relabelled) if found else structure


def described_by(A: Sequence[Labelled], B: Sequence[Labelled]) -> Mapping[str, Any]:
    """The keywords of `Model` that pymdp's Distributions imply by the names of their axes."""
    if not all(table.names_variables for table in (*A, *B)):
        return {}
    factors, modalities = ([table.axes[0].name for table in tables] for tables in (B, A))
    sensed, moved = ([[axis.name for axis in t.axes[1:]] for t in tables] for tables in (A, B))
    is_consistent = (
        len(set(factors)) == len(B)
        and len(set(modalities)) == len(A)
        and all(set(names) <= set(factors) for names in sensed)
        and all(set(names) & set(factors) for names in moved)
    )
    if not is_consistent:
        return {}
    controls = list(dict.fromkeys(n for names in moved for n in names if n not in factors))

    def numbered(parents: Sequence[Sequence[Hashable]], among: list[Hashable]) -> list[list[int]]:
        return [[among.index(name) for name in names if name in among] for names in parents]

    return {
        "states": dict.fromkeys(factors),
        "outcomes": dict.fromkeys(modalities),
        "actions": dict.fromkeys(controls) or None,
        "A_dependencies": numbered(sensed, factors),
        "B_dependencies": numbered(moved, factors),
        "B_action_dependencies": numbered(moved, controls),
    }
