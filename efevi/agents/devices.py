"""Map a rollout's program over rows, on every device of every process, with JAX's own sharding."""

import functools

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.stages import Traced

from efevi.agents.program import Program
from efevi.compilation import compiled
from efevi.pytree import PyTree

ROWS = "rows"


def map_rows(program: Program, shared: PyTree, rows: PyTree) -> PyTree:
    """``program(shared, row)`` for each row, stacked as NumPy arrays.

    The number of rows must be a multiple of the number of devices. Every
    process passes the same values and gets all of the results.
    """
    return jax.tree.map(np.asarray, _mapped(program, *_placed(shared, rows)))


def trace(program: Program, shared: PyTree, rows: PyTree) -> Traced:
    """What a call of `map_rows` would run. The call itself reuses this trace and compilation."""
    return _mapped.trace(program, *_placed(shared, rows))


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


@compiled(static=1, group=lambda program, shared, rows: jax.tree.structure(shared))
def _mapped(program: Program, shared: PyTree, rows: PyTree) -> PyTree:
    def batched(shared: PyTree, rows: PyTree) -> PyTree:
        if len(jax.tree.leaves(rows)[0]) > 1:
            if program.one_by_one:
                return jax.lax.map(functools.partial(program, shared), rows)
            return jax.vmap(program, (None, 0))(shared, rows)
        # Without vmap, a lone row takes only its own side of each branch.
        return jax.tree.map(lambda x: x[None], program(shared, jax.tree.map(lambda x: x[0], rows)))

    if jax.device_count() == 1:
        return batched(shared, rows)
    return jax.shard_map(
        lambda *inputs: jax.lax.all_gather(batched(*inputs), ROWS, tiled=True),
        mesh=_mesh(),
        in_specs=(PartitionSpec(), PartitionSpec(ROWS)),
        out_specs=PartitionSpec(),
        check_vma=False,
    )(shared, rows)
