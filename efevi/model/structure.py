"""Everything about a model that is not a number: its variables, labels and dependencies."""

import dataclasses
import itertools
import math
import numbers
import re
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from efevi.errors import listing
from efevi.probability.joint import linked_groups, union

Dependencies = tuple[tuple[int, ...], ...]
_NUMERAL = re.compile(r"[+-]?\d+(\.\d*)?")


@dataclasses.dataclass(frozen=True)
class Variable:
    """A factor, a modality or a control: a name, a size and perhaps a label for each value."""

    name: str
    size: int
    labels: tuple[Hashable, ...] | None = None

    @cached_property
    def _positions(self) -> dict[Hashable, int]:
        return {label: place for place, label in enumerate(self.labels or ())}

    def label(self, index: Any) -> Any:
        """The label of a value, or its index if there are no labels."""
        return int(index) if self.labels is None else self.labels[int(index)]

    def has_label(self, value: Any) -> bool:
        return isinstance(value, str | tuple) and _hashable(value) and value in self._positions

    def index(self, value: Any, what: str = "value") -> int:
        """The index of a value given by label or by index. A number is always an index."""
        if type(value) is int and 0 <= value < self.size:
            return value
        if self.has_label(value):
            return self._positions[value]
        number = value.item() if getattr(value, "size", None) == 1 else value
        if isinstance(number, numbers.Real) and float(number) in range(self.size):
            return int(float(number))
        valid = f"the whole numbers 0 to {self.size - 1}"
        valid += f", or the labels {listing(self.labels)}" if self.labels else ""
        error = ValueError if isinstance(number, numbers.Real | str | tuple) else TypeError
        raise error(f"{number!r} is not a valid {what} of {self.name!r}. Use {valid}.")

    @cached_property
    def _has_numerals(self) -> bool:
        return any(
            isinstance(label, str) and _NUMERAL.fullmatch(label) for label in self._positions
        )

    def index_of_label(self, value: Any) -> int:
        """`index` where a label is expected, so that 2 is never taken for the label "3"."""
        if isinstance(value, numbers.Real) and self._has_numerals:
            meant = [
                self._positions.get(text) for text in (f"{float(value):.15g}", str(float(value)))
            ]
            if float(value) not in meant:
                raise ValueError(
                    f"The number {value} is ambiguous, since a number is an index and the labels "
                    f"of {self.name!r} are {listing(self.labels or ())}. Give the label, in quotes."
                )
        return self.index(value)


def joint_variable(controls: Sequence[Variable]) -> Variable:
    """Several controls as one, the first slowest, labelled by those that offer a choice."""
    free = [control for control in controls if control.size > 1] or controls[:1]
    size = math.prod(control.size for control in controls)
    if len(free) == 1:
        return Variable("action", size, free[0].labels)
    if all(control.labels is None for control in free):
        return Variable("action", size)
    values = (control.labels or range(control.size) for control in free)
    return Variable("action", size, tuple(itertools.product(*values)))


def _hashable(value: Any) -> bool:
    return all(map(_hashable, value)) if isinstance(value, tuple) else isinstance(value, Hashable)


def variables(keyword: str, labels: Any, sizes: Sequence[int]) -> tuple[Variable, ...]:
    """Name variables of the given sizes from a mapping of names to labels, or by number."""
    if labels is None:
        return tuple(Variable(str(number), size) for number, size in enumerate(sizes))
    if not isinstance(labels, Mapping):
        raise TypeError(f"{keyword} must map each name to its labels, not {labels!r}.")
    if len(labels) != len(sizes):
        raise ValueError(
            f"{keyword} names {len(labels)} variables ({listing(list(labels))}), "
            f"but the tables have {len(sizes)}."
        )
    named = []
    for (name, values), size in zip(labels.items(), sizes, strict=True):
        named.append(Variable(str(name), size, _labels(f"{keyword}[{name!r}]", values, size)))
    return tuple(named)


def _labels(where: str, values: Any, size: int) -> tuple[Hashable, ...] | None:
    if values is None:
        return None
    labels = tuple(values)
    if len(labels) != size:
        raise ValueError(f"{where} has {len(labels)} labels, but the tables have {size} values.")
    if not any(isinstance(label, str | tuple) for label in labels) and labels == tuple(range(size)):
        return None
    if not all(isinstance(label, str | tuple) for label in labels):
        raise TypeError(
            f"The labels of {where} must be strings or tuples, because a number always means an "
            f"index. Found {listing(labels)}."
        )
    if len(set(labels)) != size:
        raise ValueError(f"{where} repeats a label: {listing(labels)}.")
    return labels


def position(named: Sequence[Variable], key: Any, kind: str) -> int:
    """Where a factor, modality or control stands, given its name or number."""
    names = [variable.name for variable in named]
    if isinstance(key, str) and key in names:
        return names.index(key)
    if isinstance(key, numbers.Integral) and 0 <= int(key) < len(names):
        return int(key)
    raise ValueError(f"There is no {kind} {key!r}. The model has {listing(names)}.")


@dataclasses.dataclass(frozen=True)
class Structure:
    """The static part of a model. Models whose structures differ only in labels share code."""

    factors: tuple[Variable, ...]
    modalities: tuple[Variable, ...]
    controls: tuple[Variable, ...]
    A_dependencies: Dependencies
    A_action_dependencies: Dependencies
    B_dependencies: Dependencies
    B_action_dependencies: Dependencies
    goal_dependencies: tuple[int, ...]
    mask_dependencies: tuple[int, ...]
    reward_dependencies: tuple[int, ...]

    def __getstate__(self) -> dict[str, Any]:
        """The fields alone. The hash of a string differs from one process to the next."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @cached_property
    def _hash(self) -> int:
        return hash(tuple(self.__getstate__().values()))

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def without_labels(self) -> "Structure":
        """Every variable named by its number, and no value labelled."""
        numbered: dict[str, Any] = {
            kind: variables(kind, None, [variable.size for variable in getattr(self, kind)])
            for kind in ("factors", "modalities", "controls")
        }
        return _first_equal(dataclasses.replace(self, **numbered))

    @cached_property
    def num_actions(self) -> int:
        return math.prod(control.size for control in self.controls)

    @cached_property
    def control_values(self) -> np.ndarray:
        """The value of each control under each joint action, the first control slowest."""
        values = np.empty((self.num_actions, len(self.controls)), np.int32)
        rest = np.arange(self.num_actions)
        for column in reversed(range(len(self.controls))):
            rest, values[:, column] = np.divmod(rest, self.controls[column].size)
        return values

    @cached_property
    def factor_actions(self) -> np.ndarray:
        """The index into the last axis of each B under each joint action."""
        return self._columns(self.B_action_dependencies)

    @cached_property
    def modality_actions(self) -> np.ndarray:
        """The same for each A, and 0 for one that has no action axis."""
        return self._columns(self.A_action_dependencies)

    def _columns(self, dependencies: Dependencies) -> np.ndarray:
        columns = np.zeros((self.num_actions, len(dependencies)), np.int32)
        for table, controls in enumerate(dependencies):
            for control in controls:
                columns[:, table] *= self.controls[control].size
                columns[:, table] += self.control_values[:, control]
        return columns

    @cached_property
    def action(self) -> Variable:
        return joint_variable(self.controls)

    @cached_property
    def dynamic_links(self) -> Dependencies:
        """For each factor, itself and the factors that its transition reads."""
        return tuple((factor, *parents) for factor, parents in enumerate(self.B_dependencies))

    @cached_property
    def chain(self) -> tuple[int, ...]:
        """The controlled factors, and all that their dynamics are linked to."""
        groups = linked_groups(range(len(self.factors)), self.dynamic_links)
        return union(group for group in groups if self.factor_actions[:, group].any())


@lru_cache(maxsize=256)
def _first_equal(structure: Structure) -> Structure:
    """One object for equal structures, which compiled code then recognises without comparing."""
    return structure
