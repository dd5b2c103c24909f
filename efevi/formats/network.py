"""What both POMDP formats describe, a dynamic Bayesian network, and the model that equals it."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from efevi.errors import LARGEST
from efevi.formats.entries import Entries, LineError
from efevi.model.model import Model
from efevi.model.structure import Variable
from efevi.probability.draws import draw_all
from efevi.probability.joint import Conditional, linked_groups, union
from efevi.probability.tables import Sparse, Table, column_probs, rearrange

MOST_VALUES = 2**22
"""Of one state or observation variable."""
MOST_ACTIONS = 2**20
MOST_CHOICES = 2**25
"""Of the values of one state variable times the actions."""
SMALL_TABLE = 2**16
"""A flat model's table with up to this many cells is dense. Joint tables would multiply zeros."""


class Slot(NamedTuple):
    """A variable at one moment of a step."""

    when: Literal["before", "action", "after", "outcome"]
    variable: Variable


class FileTable(NamedTuple):
    slots: Sequence[Slot]
    """One for each axis."""
    entries: Entries


@dataclasses.dataclass
class Network:
    states: list[Variable]
    controls: list[Variable]
    seen: list[Variable]
    """The state variables that the agent always sees."""
    start: list[FileTable]
    transitions: list[FileTable]
    sensors: list[FileTable]
    rewards: list[FileTable]
    """These add up."""


def read_numbers(words: Sequence[str], line: int) -> np.ndarray:
    try:
        numbers = np.array(words, float)
    except ValueError as error:
        raise LineError(line, f"A number was expected: {error}.") from None
    if not (is_finite := np.abs(numbers) < LARGEST).all():
        raise LineError(line, f"{words[is_finite.argmin()]} is not a finite number.")
    return numbers


def read_discount(words: Sequence[str], line: int) -> float:
    if len(words) != 1 or not 0 <= (discount := float(read_numbers(words, line)[0])) <= 1:
        raise LineError(line, f"The discount must be one number from 0 to 1, not {words}.")
    return discount


def is_count(word: str) -> bool:
    return word.isascii() and word.isdigit() and len(word) < 100


def declared(name: str, size: int, labels: Sequence[str] | None, line: int) -> Variable:
    """A variable, refused at once if it is too large."""
    if not 1 <= size <= MOST_VALUES:
        raise LineError(line, f"{name} must have 1 to {MOST_VALUES:,} values, not {size:,}.")
    if labels is not None and (len(set(labels)) < size or {"*", "-"} & set(labels)):
        raise LineError(line, f"The names of {name} must all differ, and be neither * nor -.")
    return Variable(name, size, None if labels is None else tuple(labels))


def check_choices(states: Sequence[Variable], controls: Sequence[Variable], line: int) -> None:
    actions, largest = math.prod(c.size for c in controls), max(s.size for s in states)
    if actions > MOST_ACTIONS or largest * actions > MOST_CHOICES:
        raise LineError(
            line,
            f"{largest:,} states with {actions:,} actions are past the limits of "
            f"{MOST_ACTIONS:,} actions and {MOST_CHOICES:,} pairs of a state and an action.",
        )


def model_of(network: Network) -> Model:
    """Each state variable is a factor, unless chance ties it to another within one step."""
    builder = _Builder(network)
    B = [builder.transition(factor) for factor in builder.factors]
    A = {table.slots[-1].variable: builder.sensor(table.slots[-1]) for table in network.sensors}
    A |= {variable: builder.view_of(variable) for variable in network.seen}
    A = A or {Variable("nothing", 1): builder.blank_sensor()}
    reward, paid_by = builder.reward()
    small = SMALL_TABLE if len(B) == 1 else 0
    return Model(
        [_stored(part.table, small) for part in A.values()],
        [_stored(part.table, small) for part in B],
        D=[builder.prior(factor) for factor in builder.factors],
        A_dependencies=[part.factors for part in A.values()],
        A_action_dependencies=[part.controls for part in A.values()],
        B_dependencies=[part.factors for part in B],
        B_action_dependencies=[part.controls for part in B],
        num_controls=[control.size for control in network.controls],
        reward=reward,
        reward_dependencies=paid_by,
        states=dict(map(_named, builder.factors)),
        outcomes={variable.name: variable.labels for variable in A},
        actions={control.name: control.labels for control in network.controls},
    )


Factor = tuple[Variable, ...]
"""The state variables that make one factor of the model."""


class _ModelTable(NamedTuple):
    table: Table
    factors: list[int]
    controls: list[int]


class _Builder:
    def __init__(self, network: Network) -> None:
        self.network = network
        self.start = dict(map(_conditional, network.start))
        self.step = dict(map(_conditional, [*network.transitions, *network.sensors]))
        links = [
            (slot.variable, parent.variable)
            for tables in (self.start, self.step)
            for slot, table in tables.items()
            for parent in table.inputs
            if parent.when == slot.when and len(column_probs(tables[parent].table)) > 1
        ]
        self.factors: list[Factor] = list(linked_groups(network.states, links))
        self.factor_of = {v: f for f, factor in enumerate(self.factors) for v in factor}

    def prior(self, factor: Factor) -> np.ndarray:
        slots = {Slot("before", variable): variable.size for variable in factor}
        table = draw_all(_in_drawing_order(self.start, list(slots)), {}).joint(slots)
        return np.bincount(table.indices, table.probs, table.size)

    def transition(self, factor: Factor) -> _ModelTable:
        slots = {Slot("after", variable): variable.size for variable in factor}
        tables = _in_drawing_order(self.step, list(slots))
        read = [Slot("before", factor[0]), *(slot for table in tables for slot in table.inputs)]
        return self._table(tables, slots, "before", read)

    def sensor(self, slot: Slot) -> _ModelTable:
        """It depends on an action even if its numbers do not, so that it is silent before one."""
        read = list((table := self.step[slot]).inputs)
        for when, first in (("action", self.network.controls), ("after", self.network.states)):
            if not any(parent.when == when for parent in read):
                read.append(Slot(when, first[0]))  # type: ignore[arg-type]
        return self._table([table], {slot: slot.variable.size}, "after", read)

    def view_of(self, variable: Variable) -> _ModelTable:
        factor = self.factor_of[variable]
        values = self._grid("after", [factor], [])[Slot("after", variable)]
        return _ModelTable(Sparse.deterministic(values, variable.size), [factor], [])

    def blank_sensor(self) -> _ModelTable:
        return _ModelTable(Sparse.deterministic(np.zeros(_size(self.factors[0]), int), 1), [0], [])

    def reward(self) -> tuple[np.ndarray, list[int]]:
        """A reward on the next state or the observation is replaced by its expectation."""
        read = [[t.slots[axis] for axis in t.entries.axes_read] for t in self.network.rewards]
        needed = [_in_drawing_order(self.step, slots) for slots in read]
        inputs = [slot for tables in needed for table in tables for slot in table.inputs]
        factors = sorted(self._factors_in("before", [*union(read), *inputs])) or [0]
        grid = self._grid("before", factors, range(len(self.network.controls)))
        total = draw_all([], grid).mean(np.zeros(()))
        for (slots, entries), tables in zip(self.network.rewards, needed, strict=True):
            draws = draw_all(tables, grid)
            total = total + draws.mean(
                entries.at([draws.values.get(s, np.zeros((), int)) for s in slots])
            )
        return total.reshape(*total.shape[: len(factors)], -1), factors

    def _factors_in(self, when: str, slots: Sequence[Slot]) -> list[int]:
        return list(union([self.factor_of[s.variable]] for s in slots if s.when == when))

    def _grid(self, when: Any, factors: Sequence[int], controls: Sequence[int]) -> dict[Slot, Any]:
        """The values of the variables, with one axis for each factor and control."""
        axes = [(when, self.factors[f]) for f in factors]
        axes += [("action", (self.network.controls[c],)) for c in controls]
        grid = {}
        for (moment, variables), index in zip(
            axes, np.indices([_size(variables) for _, variables in axes], sparse=True), strict=True
        ):
            for variable in reversed(variables):
                index, grid[Slot(moment, variable)] = np.divmod(index, variable.size)
        return grid

    def _table(
        self, tables: list[Conditional], drawn: dict[Slot, int], when: str, read: list[Slot]
    ) -> _ModelTable:
        factors = self._factors_in(when, read)
        controls = [c for c, v in enumerate(self.network.controls) if Slot("action", v) in read]
        draws = draw_all(tables, self._grid(when, factors, controls))
        table = rearrange(
            draws.joint(drawn), lambda part: part.reshape(*part.shape[: 1 + len(factors)], -1)
        )
        return _ModelTable(table, factors, controls)


def _conditional(table: FileTable) -> tuple[Slot, Conditional]:
    parents, probs = table.entries.distributions()
    drawn = table.slots[-1]
    return drawn, Conditional(drawn, tuple(table.slots[axis] for axis in parents), probs)


def _in_drawing_order(tables: dict[Slot, Conditional], slots: Sequence[Slot]) -> list[Conditional]:
    """The tables of these slots, each after those of its parents."""
    order: dict[Slot, Conditional] = {}
    for slot in slots:
        if slot in tables:
            order |= {t.output: t for t in _in_drawing_order(tables, tables[slot].inputs)}
            order[slot] = tables[slot]
    return list(order.values())


def _size(factor: Factor) -> int:
    return math.prod(variable.size for variable in factor)


def _named(factor: Factor) -> tuple[str, Any]:
    if len(factor) == 1:
        return factor[0].name, factor[0].labels
    labels = itertools.product(*(v.labels or range(v.size) for v in factor))
    return " and ".join(variable.name for variable in factor), list(labels)


def _stored(table: Any, small: int) -> Any:
    """Dense if it is small or has few zeros."""
    if math.prod(table.shape) > max(small, 1.5 * table.probs.size):
        return table
    columns = table.probs[0].size
    cells = table.indices.reshape(-1, columns).astype(int) * columns + np.arange(columns)
    dense = np.bincount(cells.ravel(), table.probs.ravel(), table.size * columns)
    return dense.reshape(table.shape)
