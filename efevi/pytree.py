"""Frozen records that JAX can pass through `jit`, `vmap` and `grad`."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

PyTree = Any
"""Arrays in any nesting of tuples, lists, dictionaries and records."""
Result = TypeVar("Result")

SMALL_CALL, SMALLEST_BATCH = 4096, 3
_PLAIN = frozenset({int, float, np.int32, np.ndarray, type(None)})


def static(**options: Any) -> Any:
    """Mark a field as structure: it must be hashable, and a new value recompiles."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field, static))
class Record:
    """Base class whose subclasses are frozen dataclasses and pytrees."""

    def __init_subclass__(cls, kw_only: bool = False) -> None:
        dataclasses.dataclass(frozen=True, eq=False, kw_only=kw_only)(cls)
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        fixed = [field.name for field in fields if field.metadata.get("static")]
        traced = [field.name for field in fields if field.name not in fixed]

        def flatten(record: Record) -> tuple[list[Any], tuple[Any, ...]]:
            values = record.__dict__
            return [values[name] for name in traced], tuple([values[name] for name in fixed])

        def unflatten(structure: tuple[Any, ...], leaves: Any) -> Record:
            # JAX rebuilds records from placeholders, so the checks in __init__ must not run.
            record = object.__new__(cls)
            record.__dict__.update(zip(traced, leaves, strict=True))
            record.__dict__.update(zip(fixed, structure, strict=True))
            return record

        jax.tree_util.register_pytree_node(cls, flatten, unflatten)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some fields changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


def is_traced(tree: PyTree) -> bool:
    """Whether a JAX transformation hides any value in `tree` from the host."""
    if type(tree) in _PLAIN:
        return False
    if isinstance(tree, jax.Array):
        return isinstance(tree, jax.core.Tracer)
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def visible(array: ArrayLike) -> Array | np.ndarray:
    """The array on the host, where indexing is quick, unless it is traced."""
    return array if isinstance(array, jax.core.Tracer) else np.asarray(array)


def first_rows(array: Array, count: int, axis: int = 0) -> Array:
    """The first entries along an axis, cut on the host so that no length compiles anything."""
    if array.shape[axis] == count:
        return array
    rows = visible(array)[(slice(None),) * axis + (slice(count),)]
    return jax.device_put(rows) if isinstance(rows, np.ndarray) else rows


def map_alike(function: Callable[..., Result], *arguments: Iterable[PyTree]) -> list[Result]:
    """``map(function, *arguments)``, with small calls of one shape compiled as a single batch."""
    calls = list(zip(*arguments, strict=True))
    classes = collections.defaultdict(list)
    for place, call in enumerate(calls):
        leaves, layout = jax.tree.flatten(call)
        is_small = sum(leaf.size for leaf in leaves) <= SMALL_CALL
        classes[(layout, *(leaf.shape for leaf in leaves)) if is_small else place].append(place)
    results: dict[int, Result] = {}
    for places in classes.values():
        if len(places) < SMALLEST_BATCH:
            results |= {place: function(*calls[place]) for place in places}
            continue
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *(calls[p] for p in places))
        leaves, layout = jax.tree.flatten(jax.vmap(function)(*stacked))
        for place, *row in zip(places, *map(jnp.unstack, leaves), strict=True):
            results[place] = jax.tree.unflatten(layout, row)
    return [results[place] for place in range(len(calls))]


@jax.custom_batching.custom_vmap
def anywhere_in_batch(flag: Array) -> Array:
    """One flag for a whole `vmap`, so that a branch on it does not run both of its sides."""
    return flag


@anywhere_in_batch.def_vmap
def _over_batch(size: int, is_batched: list[bool], flag: Array) -> tuple[Array, bool]:
    return anywhere_in_batch(flag.any()), False


def zeros_if(skip: ArrayLike, function: Callable[..., Result], *inputs: PyTree) -> Result:
    """Zeros in the shape of a function's result if `skip`, at no cost, and else the result."""
    if skip is False:
        return function(*inputs)
    run = jax.jit(function)  # So that finding the shape and running share one trace.
    shapes = run.eval_shape(*inputs)
    zeros = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), shapes)
    return jax.lax.cond(skip, lambda *_: zeros, run, *inputs)


def as_vector(scalars: Sequence[ArrayLike]) -> Array:
    """Numbers as one vector of floats. Stacking them would compile a kernel for each."""
    vector = jnp.asarray([0 if is_traced(scalar) else scalar for scalar in scalars], float)
    for place, scalar in enumerate(scalars):
        if is_traced(scalar):
            filled = jnp.full(len(scalars), scalar, float)
            vector = jax.lax.select(np.arange(len(scalars)) == place, filled, vector)
    return vector


def float_dtype() -> np.dtype:
    """The floating type that JAX is set to."""
    return jax.dtypes.canonicalize_dtype(float)
