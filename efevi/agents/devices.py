"""Map a function over rows, on every device of every process, with JAX's own sharding."""

import functools
from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from efevi.pytree import PyTree

ROWS = "rows"


def map_rows(function: Callable[[PyTree, PyTree], PyTree], shared: PyTree, rows: PyTree) -> PyTree:
    """``function(shared, row)`` for each row, stacked as NumPy arrays.

    `function` must be hashable, and the number of rows a multiple of the number of devices. Every
    process passes the same values and gets all of the results.
    """
    return jax.tree.map(np.asarray, _mapped(function, *_placed(shared, rows)))


class Footprint:
    """What a call of `map_rows` would take. The call itself reuses this trace and compilation."""

    def __init__(
        self, function: Callable[[PyTree, PyTree], PyTree], shared: PyTree, rows: PyTree
    ) -> None:
        self._traced = _mapped.trace(function, *_placed(shared, rows))
        self.results = self._traced.out_info

    @functools.cached_property
    def working_memory(self) -> int:
        """In bytes, on each device."""
        analysis: PyTree = self._traced.lower().compile().memory_analysis()
        return analysis.temp_size_in_bytes


_footprints: dict[PyTree, Footprint] = {}


def footprint(
    function: Callable[[PyTree, PyTree], PyTree], shared: PyTree, rows: PyTree
) -> Footprint:
    """Remembered by shapes and types, since asking JAX again takes longer than a small rollout."""
    leaves, layout = jax.tree.flatten((shared, rows))
    key = (function, layout, jax.enable_x64.value, *map(jax.typeof, leaves))
    if key not in _footprints:
        _footprints[key] = Footprint(function, shared, rows)
    return _footprints[key]


def _placed(shared: PyTree, rows: PyTree) -> tuple[PyTree, PyTree]:
    if jax.device_count() == 1:
        return shared, rows
    return _place(shared, PartitionSpec()), _place(rows, PartitionSpec(ROWS))


@functools.cache
def _mesh() -> Mesh:
    return Mesh(np.array(jax.devices()), (ROWS,))


def _place(tree: PyTree, layout: PartitionSpec) -> PyTree:
    def place(leaf: PyTree) -> jax.Array:
        whole = np.asarray(leaf)
        sharding = NamedSharding(_mesh(), layout)
        return jax.make_array_from_callback(whole.shape, sharding, lambda part: whole[part])

    return jax.tree.map(place, tree)


@functools.partial(jax.jit, static_argnums=0)
def _mapped(function: Callable[[PyTree, PyTree], PyTree], shared: PyTree, rows: PyTree) -> PyTree:
    def batched(shared: PyTree, rows: PyTree) -> PyTree:
        if len(jax.tree.leaves(rows)[0]) > 1:
            return jax.vmap(function, (None, 0))(shared, rows)
        # Without vmap, a lone row takes only its own side of each branch.
        return jax.tree.map(lambda x: x[None], function(shared, jax.tree.map(lambda x: x[0], rows)))

    if jax.device_count() == 1:
        return batched(shared, rows)
    return jax.shard_map(
        lambda *inputs: jax.lax.all_gather(batched(*inputs), ROWS, tiled=True),
        mesh=_mesh(),
        in_specs=(PartitionSpec(), PartitionSpec(ROWS)),
        out_specs=PartitionSpec(),
        check_vma=False,
    )(shared, rows)
