"""Work out a model's structure from the shapes of its tables and its dependency lists."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from efevi.errors import listing, whole_number
from efevi.model import validation
from efevi.model.structure import Dependencies, Structure, Variable, position, variables
from efevi.model.validation import B_LAYOUT, NO_NEXT_STATE, NO_TIME, misplaced_axes

MAX_ACTIONS = 2**20


class Keywords(NamedTuple):
    """The arguments of `Model` that are not tables, as they were given."""

    states: Any
    outcomes: Any
    actions: Any
    num_controls: Any
    A_dependencies: Any
    A_action_dependencies: Any
    B_dependencies: Any
    B_action_dependencies: Any
    goal_dependencies: Any
    mask_dependencies: Any
    reward_dependencies: Any

    @property
    def labels(self) -> list[Any]:
        """Each variable's labels, or None."""
        given = (self.states, self.outcomes, self.actions)
        return [v for g in given for v in (g.values() if isinstance(g, Mapping) else [g])]

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Keywords":
        """Fill in what was not given. The controls are taken from one side only."""
        missing = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        if self.actions is not None or self.B_action_dependencies is not None:
            missing = {name: value for name, value in missing.items() if "action" not in name}
        return self._replace(**missing)


def structure_of(A: Sequence[Any], B: Sequence[Any], given: Keywords) -> Structure:
    """The variables and dependencies that the shapes of A and B and the keywords amount to."""
    A, B = _tables("A", A), _tables("B", B)
    if given.B_dependencies is None:
        for f, table in enumerate(B):
            check_transition_axes(f"B[{f}]", table, table.shape[:1])
    factors = variables("states", given.states, [table.shape[0] for table in B])
    every = tuple(range(len(B)))

    def sizes(chosen: Sequence[int]) -> tuple[int, ...]:
        return tuple(factors[f].size for f in chosen)

    def read_by(name: str) -> tuple[int, ...]:
        keys = getattr(given, name)
        return every if keys is None else parents(name, keys, factors, "factor")

    itself = tuple((f,) for f in every)
    moved_by = dependencies("B_dependencies", given.B_dependencies, itself, factors)
    for f, table in enumerate(B):
        check_transition_axes(f"B[{f}]", table, sizes(moved_by[f]))
    seen_by = dependencies("A_dependencies", given.A_dependencies, (every,) * len(A), factors)
    controls, drivers, sensed = controls_of(
        ActionAxes.of("B", B, moved_by, given.B_action_dependencies),
        ActionAxes.of("A", A, seen_by, given.A_action_dependencies),
        given.actions,
        given.num_controls,
    )
    for m, table in enumerate(A):
        if not sensed[m]:
            check_sensor_axes(f"A[{m}]", table, sizes(seen_by[m]))
    return Structure(
        factors=factors,
        modalities=variables("outcomes", given.outcomes, [table.shape[0] for table in A]),
        controls=controls,
        A_dependencies=seen_by,
        A_action_dependencies=sensed,
        B_dependencies=moved_by,
        B_action_dependencies=drivers,
        goal_dependencies=read_by("goal_dependencies"),
        mask_dependencies=read_by("mask_dependencies"),
        reward_dependencies=read_by("reward_dependencies"),
    )


def _tables(name: str, given: Sequence[Any]) -> list[Any]:
    tables = [validation.as_table(f"{name}[{place}]", table) for place, table in enumerate(given)]
    for place, table in enumerate(tables):
        if table.ndim == 0 or 0 in table.shape:
            raise ValueError(f"{name}[{place}] must be a table, but it has shape {table.shape}.")
    return tables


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
        fix = f" {NO_NEXT_STATE}" if where.startswith("B_dependencies") else ""
        raise ValueError(f"{where} is {list(keys)}. {error}{fix}") from None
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
        if table.ndim > 2 + len(parent_sizes):
            fix += f" {NO_TIME} {NO_NEXT_STATE}"
        raise ValueError(f"{name} has shape {table.shape}, but it must be {expected}. {fix}")


def check_sensor_axes(name: str, table: Any, parent_sizes: tuple[int, ...]) -> None:
    """Refuse a table of A that has axes to spare."""
    if table.ndim > 1 + len(parent_sizes):
        raise ValueError(
            f"{name} has shape {table.shape}, but by A_dependencies it must be (outcomes, "
            f"{', '.join(map(str, parent_sizes))}). An axis for the last action needs "
            f"A_action_dependencies. {NO_TIME}"
        )


class ActionAxes(NamedTuple):
    """The axes that follow the state axes in each A or each B, and the controls given for them."""

    name: str
    shapes: list[tuple[int, ...]]
    given: Any

    @classmethod
    def of(cls, name: str, tables: Sequence[Any], states: Dependencies, given: Any) -> "ActionAxes":
        pairs = zip(tables, states, strict=True)
        return cls(name, [table.shape[1 + len(parents) :] for table, parents in pairs], given)

    def controls(self, named: Sequence[Variable]) -> Dependencies:
        nothing = ((),) * len(self.shapes)
        return dependencies(
            f"{self.name}_action_dependencies", self.given, nothing, named, "control"
        )

    def check(self, controls: Dependencies, sizes: Sequence[int]) -> None:
        """A table has one axis for each of its controls, or one for all of them."""
        for place, (own, shape) in enumerate(zip(controls, self.shapes, strict=True)):
            expected = tuple(sizes[control] for control in own)
            if (own or self.name == "B") and shape not in (expected, (math.prod(expected),)):
                raise ValueError(
                    f"{self.name}[{place}] has action axes of shape {shape}, but "
                    f"{self.name}_action_dependencies[{place}] = {list(own)} needs {expected}."
                    + f" {NO_TIME} {NO_NEXT_STATE}"
                    * (len(shape) > len(expected))
                )


def controls_of(
    B: ActionAxes, A: ActionAxes, labels: Any, sizes: Any
) -> tuple[tuple[Variable, ...], Dependencies, Dependencies]:
    """The controls, which of them drive each factor, and which each modality depends on."""
    if labels is not None and not isinstance(labels, Mapping):
        labels = {"action": labels}
    stated = sizes
    if is_default := B.given is None:
        B, sizes = B._replace(given=_one_control_per_factor(B.shapes, labels)), None
    elif sizes is None and labels is not None and None not in labels.values():
        sizes = [len(values) for values in labels.values()]
    lists = [
        keys for keys in (*B.given, *(() if A.given is None else A.given)) if np.iterable(keys)
    ]
    numbered = [key for keys in lists for key in keys if not isinstance(key, str)]
    count = 1 + int(max(numbered, default=0))
    if not is_default:
        count = len(sizes or labels or ()) or count
    named = [Variable(str(name), 0) for name in labels or range(count)]
    drivers = B.given if is_default else B.controls(named)
    sensed = A.controls(named)
    if sizes is None:
        sizes = _sizes_shown([*sensed, *drivers], [*A.shapes, *B.shapes], count)
    sizes = [whole_number("num_controls", size) for size in sizes]
    if is_default:
        # A factor with one action does not follow a control that only a sensor depends on.
        pairs = zip(drivers, B.shapes, strict=True)
        drivers = tuple(own if own and (sizes[own[0]],) == shape else () for own, shape in pairs)
    if is_default and stated is not None:
        _check_stated_sizes(np.ravel(stated).tolist(), sizes, [size for (size,) in B.shapes])
    B.check(drivers, sizes)
    A.check(sensed, sizes)
    return _counted(variables("actions", labels, sizes)), drivers, sensed


def _check_stated_sizes(stated: list[int], by_control: list[int], by_factor: list[int]) -> None:
    if stated not in (by_control, by_factor):
        raise ValueError(
            f"num_controls is {stated}, but the last axes of B have sizes {by_factor}. Leave it "
            "out, or say with B_action_dependencies which of those controls drive each factor."
        )


def _sizes_shown(
    controls: Sequence[tuple[int, ...]], shapes: Sequence[tuple[int, ...]], count: int
) -> list[int]:
    """Each control's size in the last table that has a longer axis than 1 for it alone."""
    found = {
        control: size
        for own, shape in zip(controls, shapes, strict=True)
        if len(own) == len(shape)
        for control, size in zip(own, shape, strict=True)
        if size > 1
    }
    return [found.get(control, 1) for control in range(count)]


def _one_control_per_factor(
    action_shapes: Sequence[tuple[int, ...]], labels: Mapping[str, Any] | None
) -> Dependencies:
    for factor, shape in enumerate(action_shapes):
        if len(shape) != 1:
            looks = (
                f"has no action axis: use B[{factor}][..., None] if no action moves it"
                if not shape
                else f"has {len(shape)} axes after its states: check B_dependencies, "
                "or give B_action_dependencies"
            )
            fix = f"{NO_TIME} {NO_NEXT_STATE}" if shape else "Matrices by action go in one list."
            raise ValueError(f"B[{factor}] must be laid out as {B_LAYOUT}, but it {looks}. {fix}")
    factors = range(len(action_shapes))
    if labels is None or len(labels) == len(factors):
        return tuple((factor,) for factor in factors)
    # Only the factors that offer a choice need to be labelled.
    free = [factor for factor in factors if action_shapes[factor] != (1,)] or [0]
    return tuple((free.index(factor),) if factor in free else () for factor in factors)


def _counted(controls: tuple[Variable, ...]) -> tuple[Variable, ...]:
    sizes = [control.size for control in controls]
    if math.prod(sizes) > MAX_ACTIONS:
        raise ValueError(
            f"Controls of sizes {listing(sizes)} make {math.prod(sizes):,} joint actions, past "
            f"the limit of {MAX_ACTIONS:,}. Let factors share a control with B_action_dependencies."
        )
    return controls
