"""Distributions over several named variables, held as a product of independent blocks."""

import collections
import functools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from efevi.probability import logs
from efevi.probability.tables import Sparse, Table, column_probs, pick, rearrange
from efevi.pytree import Record, static

Name = Any
"""Any hashable name of a variable: a factor's number in a belief, and an edge in the graph."""
Axes = tuple[Name, ...]
FEW_ENTRIES = 5
MAX_JOINT_STATES = 2**22
"""The most states that coupled variables may have, if they are to be held jointly."""


class Block(Record):
    """An array with one named axis per variable."""

    axes: Axes = static()
    values: Any
    """A JAX array, or a NumPy one on its way to the device."""

    def aligned(self, axes: Sequence[Name]) -> Array:
        """The values with `axes` in that order, and size 1 along those that the block lacks."""
        order = [self.axes.index(axis) for axis in axes if axis in self.axes]
        missing = [place for place, axis in enumerate(axes) if axis not in self.axes]
        values = jnp.transpose(self.values, order)
        # Under vmap, even adding no axes would move the batch to the front.
        return jnp.expand_dims(values, missing) if missing else values

    def given(self, known: Mapping[Name, Array]) -> "Block":
        """The slice at the known values of some variables."""
        return Block(*_slice(self.axes, self.values, known, first=0))


class Conditional(Record):
    """p(output | inputs), as a table with the output first."""

    output: Name = static()
    inputs: Axes = static()
    table: Table

    def given(self, known: Mapping[Name, Array]) -> "Conditional":
        """The columns at the known values of some inputs."""
        table = rearrange(self.table, lambda part: _slice(self.inputs, part, known, first=1)[1])
        return Conditional(self.output, tuple(a for a in self.inputs if a not in known), table)


def _slice(
    axes: Axes, values: Array, known: Mapping[Name, Array], first: int
) -> tuple[Axes, Array]:
    for place in reversed(range(len(axes))):
        if axes[place] in known:
            values = pick(values, known[axes[place]], first + place)
    return tuple(axis for axis in axes if axis not in known), values


def union(groups: Iterable[Iterable[Name]]) -> Axes:
    """Every member of the groups, once, in order of appearance."""
    return tuple(dict.fromkeys(member for group in groups for member in group))


def marginal(blocks: Iterable[Block], axes: Sequence[Name], in_logs: bool = False) -> Block:
    """The joint distribution of `axes` under a product of normalised blocks."""
    parts = []
    for block in blocks:
        kept = tuple(axis for axis in block.axes if axis in axes)
        if kept:
            others = tuple(place for place, axis in enumerate(block.axes) if axis not in axes)
            total = logs.logsumexp if in_logs else jnp.sum
            values = total(block.values, others) if others else block.values
            parts.append(Block(kept, values).aligned(axes))
    if not parts:
        return Block((), jnp.asarray(0.0 if in_logs else 1.0))
    return Block(tuple(axes), functools.reduce(jnp.add if in_logs else jnp.multiply, parts))


def push(step: Conditional, block: Block, keep: Collection[Name], in_logs: bool = False) -> Block:
    """Multiply a conditional into a block, and sum out its inputs except those in `keep`."""
    kept = tuple(axis for axis in step.inputs if axis in keep)
    dropped = tuple(axis for axis in step.inputs if axis not in keep)
    others = tuple(axis for axis in block.axes if axis not in step.inputs)
    result = (step.output, *kept, *others)
    if not isinstance(step.table, Sparse) and not in_logs:
        number = {axis: place for place, axis in enumerate((step.output, *block.axes))}
        left, right, out = (
            [number[axis] for axis in axes]
            for axes in ((step.output, *step.inputs), block.axes, result)
        )
        # Accelerators round matrix products to 10 bits unless told not to.
        return Block(
            result, jnp.einsum(step.table, left, block.values, right, out, precision="highest")
        )

    sizes = dict(zip(block.axes, block.values.shape, strict=True))
    flat = [math.prod(sizes[axis] for axis in axes) for axes in (kept, dropped, others)]
    order = [0, *(1 + step.inputs.index(axis) for axis in kept + dropped)]
    table = rearrange(step.table, lambda part: part.transpose(order).reshape(-1, *flat[:2], 1))
    values = _push_flat(table, block.aligned(kept + dropped + others).reshape(flat), in_logs)
    return Block(result, values.reshape(-1, *(sizes[axis] for axis in kept + others)))


def _push_flat(table: Table, values: Float[Array, "kept dropped others"], in_logs: bool) -> Array:
    """Sum over `dropped` against a table of shape (output, kept, dropped, 1)."""
    if not isinstance(table, Sparse):
        return logs.log_matmul(table[..., 0], values)
    kept, _, others = values.shape
    rows = table.indices * kept + jnp.arange(kept)[:, None, None]
    if in_logs:
        terms = (logs.log(table.probs) + values).reshape(-1, others)
        return logs.segment_logsumexp(terms, rows.reshape(-1), table.size * kept)
    # Taken one at a time, a few entries per column leave no slow sum over them in the gradient.
    entries = len(rows) if len(rows) <= FEW_ENTRIES else 1
    total = jnp.zeros((table.size * kept, others))
    for places, probs in zip(
        jnp.split(rows, entries), jnp.split(table.probs, entries), strict=True
    ):
        total = total.at[places.reshape(-1)].add((probs * values).reshape(-1, others), mode="clip")
    return total


def predict(
    steps: Sequence[Conditional],
    before: Iterable[Block],
    wanted: Sequence[Name],
    in_logs: bool = False,
) -> Block:
    """q(wanted) = Σ Π p(output | inputs) Π q(block), over every other variable.

    This is the forward message through some tables, which are given in generative order. Each
    variable is summed out as soon as nothing needs it.
    """
    outputs = [step.output for step in steps]
    touched = union([*(step.inputs for step in steps), wanted])
    block = marginal(before, [axis for axis in touched if axis not in outputs], in_logs)
    waiting = list(steps)
    while waiting:
        step = waiting.pop(_cheapest(waiting, block, wanted))
        block = push(step, block, union([wanted, *(later.inputs for later in waiting)]), in_logs)
    return marginal([block], wanted, in_logs)


def _cheapest(steps: Sequence[Conditional], block: Block, wanted: Sequence[Name]) -> int:
    """The place of the step that can come next and leaves the smallest block.

    A variable that others read should move last, or the block must hold its old and new values.
    """
    sizes = dict(zip(block.axes, block.values.shape, strict=True))
    readers = collections.Counter(axis for step in steps for axis in step.inputs)

    def growth(place: int) -> float:
        inputs = steps[place].inputs
        if not sizes.keys() >= set(inputs):
            return math.inf
        dropped = [sizes[axis] for axis in inputs if readers[axis] == 1 and axis not in wanted]
        return steps[place].table.shape[0] / math.prod(dropped)

    return min(range(len(steps)), key=growth)


def pull(step: Conditional, message: Block) -> Block:
    """Average a log-message over the output of a conditional, leaving one on its inputs."""
    is_large = not isinstance(step.table, Sparse) and step.table.size > logs.SMALL_TABLE
    if is_large and message.axes == (step.output,):
        return Block(step.inputs, logs.expect_table(column_probs(step.table), message.values))
    axes = union([[step.output], step.inputs, message.axes])
    values = message.aligned(axes)
    table = rearrange(step.table, lambda part: Block(axes[: part.ndim], part).aligned(axes))
    if isinstance(table, Sparse):
        values, table = jnp.take_along_axis(values, table.indices, 0, mode="clip"), table.probs
    return Block(axes[1:], logs.expect(table, values, 0))


def linked_groups(members: Sequence[Name], links: Iterable[Iterable[Name]]) -> tuple[Axes, ...]:
    """Partition `members` so that each link lies within one group."""
    group_of = {member: {member} for member in members}
    for link in links:
        merged = set().union(*(group_of[member] for member in link if member in group_of))
        group_of.update(dict.fromkeys(merged, merged))
    return union([[tuple(m for m in members if m in group_of[first]) for first in members]])


def fitting_groups(sizes: Mapping[Name, int], links: Sequence[Iterable[Name]]) -> tuple[Axes, ...]:
    """Link variables into groups, and fall back to single ones where a joint is too large."""
    fitted: list[Axes] = []
    for group in linked_groups(list(sizes), links):
        fits = math.prod(sizes[member] for member in group) <= MAX_JOINT_STATES
        fitted += [group] if fits else [(member,) for member in group]
    return tuple(fitted)


def coupled_groups(sizes: Mapping[Name, int], links: Sequence[Iterable[Name]]) -> tuple[Axes, ...]:
    """Link variables into groups, and refuse one whose joint is too large."""
    groups = linked_groups(list(sizes), links)
    for group in groups:
        states = math.prod(sizes[member] for member in group)
        if len(group) > 1 and states > MAX_JOINT_STATES:
            raise ValueError(
                f"{len(group)} coupled factors have {states:,} joint states, past the limit of "
                f"{MAX_JOINT_STATES:,}. Pass factorised=True to keep only their marginals, which "
                "loses their correlations, or couple fewer of them."
            )
    return groups


def within_groups(links: Iterable[Iterable[Name]], groups: Iterable[Axes]) -> bool:
    """Whether no link joins two groups, so that a product over the groups loses nothing."""
    number = {member: place for place, group in enumerate(groups) for member in group}
    return all(len({number[m] for m in link if m in number}) <= 1 for link in links)
