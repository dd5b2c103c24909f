"""A policy's alpha vectors as a few flat arrays, and the search for the best one at a belief."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Scalar

from efevi.probability.tables import pick
from efevi.pytree import Record, static

ENTRIES_PER_PASS, MOST_VECTORS_PER_PASS = 2**16, 256


class AlphaVectors(Record):
    """Plans for the beliefs within some disjoint blocks of states.

    A plan earns ``values[offset : offset + block_size] @ belief`` from a belief in its block.
    """

    states: Int[Array, " states"]
    """Joint states, block by block."""
    block_starts: Int[Array, " blocks_and_end"]
    block_of: Int[Array, " joint_states"]
    """−1 for a state in none."""
    vector_starts: Int[Array, " blocks_and_end"]
    actions: Int[Array, " vectors"]
    offsets: Int[Array, " vectors"]
    values: Float[Array, " entries"]
    """With `largest` zeros at the end, so that every slice of that length is in range."""
    largest: int = static()

    def best(self, probs: Float[Array, " joint_states"]) -> tuple[Scalar, Scalar]:
        """The best plan's value and action. The value is −inf if no block holds the belief."""
        block = pick(self.block_of, jnp.argmax(probs))
        places = pick(self.block_starts, block) + jnp.arange(self.largest)
        is_member = (places < pick(self.block_starts, block + 1)) & (block >= 0)
        belief = jnp.where(is_member, pick(probs, pick(self.states, places)), 0)
        is_held = jnp.count_nonzero(belief) == jnp.count_nonzero(probs)
        end = jnp.where(is_held, pick(self.vector_starts, block + 1), 0)
        size = int(np.clip(ENTRIES_PER_PASS // self.largest, 1, MOST_VECTORS_PER_PASS))

        def vector(offset: Scalar) -> Array:
            return lax.dynamic_slice(self.values, (offset,), (self.largest,))

        def one_pass(state: tuple[Scalar, Scalar, Scalar]) -> tuple[Scalar, Scalar, Scalar]:
            first, value, action = state
            numbers = jnp.minimum(first + jnp.arange(size, dtype=first.dtype), end - 1)
            vectors = jax.vmap(vector)(pick(self.offsets, numbers))
            values = jnp.matmul(vectors, belief, precision="highest")
            best = pick(self.actions, pick(numbers, jnp.argmax(values)))
            action = jnp.where(values.max() > value, best, action)
            return first + size, jnp.maximum(values.max(), value), action

        start = (pick(self.vector_starts, block), jnp.array(-jnp.inf, float), jnp.int32(-1))
        return lax.while_loop(lambda state: state[0] < end, one_pass, start)[1:]

    def of_block(self, block: int) -> tuple[np.ndarray, np.ndarray]:
        """The actions of a block's plans and their values, one row each, on the host."""
        own = slice(*np.asarray(self.vector_starts)[block : block + 2])
        size = np.diff(np.asarray(self.block_starts)[block : block + 2]).item()
        windows = np.lib.stride_tricks.sliding_window_view(np.asarray(self.values), size)
        return np.asarray(self.actions)[own], windows[np.asarray(self.offsets)[own]]
