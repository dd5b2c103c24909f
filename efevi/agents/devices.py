"""Map a function over rows, on every device of every process, with JAX's own sharding."""

import functools
from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.stages import Traced

from efevi.compilation import compiled
from efevi.pytree import PyTree

ROWS = "rows"


def map_rows(function: Callable[[PyTree, PyTree], PyTree], shared: PyTree, rows: PyTree) -> PyTree:
    """``function(shared, row)`` for each row, stacked as NumPy arrays.

    `function` must be hashable, and the number of rows a multiple of the number of devices. Every
    process passes the same values and gets all of the results.
    """
    return jax.tree.map(np.asarray, _mapped(function, *_placed(shared, rows)))


def trace(function: Callable[[PyTree, PyTree], PyTree], shared: PyTree, rows: PyTree) -> Traced:
    """What a call of `map_rows` would run. The call itself reuses this trace and compilation."""
    return _mapped.trace(function, *_placed(shared, rows))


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


@compiled(static=1, group=lambda function, shared, rows: jax.tree.structure(shared))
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
