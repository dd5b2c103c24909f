"""Work out a model's structure from the shapes of its tables and its dependency lists."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from efevi.errors import listing, whole_number
from efevi.model.structure import Dependencies, Variable, position, variables
from efevi.model.validation import B_LAYOUT, misplaced_axes

MAX_ACTIONS = 2**20


def parents(where: str, keys: Any, named: Sequence[Variable], kind: str) -> tuple[int, ...]:
    """One list of dependencies, given by name or by number."""
    if isinstance(keys, str) or not hasattr(keys, "__iter__"):
        raise TypeError(f"{where} must be a list of {kind}s, not {keys!r}.")
    try:
        found = tuple(
            position(named, key if isinstance(key, str) else whole_number(kind, key, 0), kind)
            for key in keys
        )
    except ValueError as error:
        raise ValueError(f"{where} is {list(keys)}. {error}") from None
    if len(set(found)) != len(found):
        raise ValueError(f"{where} is {list(keys)}, which names a {kind} twice.")
    return found


def dependencies(
    name: str, given: Any, default: Dependencies, named: Sequence[Variable], kind: str = "factor"
) -> Dependencies:
    """One list of dependencies per table."""
    if given is None:
        return default
    if len(given) != len(default):
        raise ValueError(
            f"{name} has {len(given)} lists, but {name[0]} has {len(default)} tables. "
            "Give one list per table."
        )
    return tuple(parents(f"{name}[{i}]", keys, named, kind) for i, keys in enumerate(given))


def check_transition_axes(name: str, table: Any, parent_sizes: tuple[int, ...]) -> None:
    """Refuse a transition table whose state axes do not match its dependencies."""
    if table.shape[1 : 1 + len(parent_sizes)] != parent_sizes:
        expected = f"({', '.join(map(str, (table.shape[0], *parent_sizes)))}, actions)"
        fix = misplaced_axes(table) or f"The layout is {B_LAYOUT}; check B_dependencies."
        raise ValueError(f"{name} has shape {table.shape}, but it must be {expected}. {fix}")


def controls_of(
    action_shapes: Sequence[tuple[int, ...]], given: Any, labels: Any, sizes: Any
) -> tuple[tuple[Variable, ...], Dependencies]:
    """The controls, and which of them drive each factor.

    `action_shapes` holds the axes of each B that follow its state axes.
    """
    if labels is not None and not isinstance(labels, Mapping):
        labels = {"action": labels}
    if given is None:
        return _one_control_per_factor(action_shapes, labels)

    if sizes is None and labels is not None and None not in labels.values():
        sizes = [len(values) for values in labels.values()]
    numbered = [key for keys in given for key in keys if not isinstance(key, str)]
    count = len(sizes or labels or ()) or 1 + int(max(numbered, default=0))
    named = [Variable(str(name), 0) for name in labels or range(count)]
    drivers = dependencies(
        "B_action_dependencies", given, ((),) * len(action_shapes), named, "control"
    )
    if sizes is None:
        found = {
            control: size
            for controls, shape in zip(drivers, action_shapes, strict=True)
            if len(controls) == len(shape)
            for control, size in zip(controls, shape, strict=True)
        }
        sizes = [found.get(control, 1) for control in range(count)]
    sizes = [whole_number("num_controls", size) for size in sizes]
    for factor, (controls, shape) in enumerate(zip(drivers, action_shapes, strict=True)):
        expected = tuple(sizes[control] for control in controls)
        if shape not in (expected, (math.prod(expected),)):
            raise ValueError(
                f"B[{factor}] has action axes of shape {shape}, but "
                f"B_action_dependencies[{factor}] = {list(controls)} needs {expected}."
            )
    return _counted(variables("actions", labels, sizes)), drivers


def _one_control_per_factor(
    action_shapes: Sequence[tuple[int, ...]], labels: Mapping[str, Any] | None
) -> tuple[tuple[Variable, ...], Dependencies]:
    for factor, shape in enumerate(action_shapes):
        if len(shape) != 1:
            looks = (
                f"has no action axis: use B[{factor}][..., None] if no action moves it"
                if not shape
                else f"has {len(shape)} axes after its states: check B_dependencies, "
                "or give B_action_dependencies"
            )
            raise ValueError(f"B[{factor}] must be laid out as {B_LAYOUT}, but it {looks}.")
    sizes = [shape[0] for shape in action_shapes]
    if labels is not None and len(labels) != len(sizes):
        # Only the factors that offer a choice need to be labelled.
        free = [factor for factor, size in enumerate(sizes) if size > 1] or [0]
        drivers = tuple((free.index(f),) if f in free else () for f in range(len(sizes)))
        return _counted(variables("actions", labels, [sizes[f] for f in free])), drivers
    drivers = tuple((factor,) for factor in range(len(sizes)))
    return _counted(variables("actions", labels, sizes)), drivers


def _counted(controls: tuple[Variable, ...]) -> tuple[Variable, ...]:
    sizes = [control.size for control in controls]
    if math.prod(sizes) > MAX_ACTIONS:
        raise ValueError(
            f"Controls of sizes {listing(sizes)} make {math.prod(sizes):,} joint actions, past "
            f"the limit of {MAX_ACTIONS:,}. Let factors share a control with B_action_dependencies."
        )
    return controls
