"""What a lattice of beliefs needs: find the equal ones, and keep the best `width` of the rest."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt

from efevi.probability.tables import pick

DEFAULT_WIDTH = 256
DROPPED_BITS = {4: 6, 8: 16}
"""By the bytes in a float, how many of its last bits may differ between equal probabilities."""


def mix(bits: Array) -> Array:
    """Scramble integers, so that sums of the results collide only by chance."""
    for multiplier, shift in ((0x9E3779B1, 15), (0x85EBCA77, 13)):
        bits *= np.array(multiplier, bits.dtype)
        bits ^= bits >> shift
    return bits


def fingerprints(states: Array, probs: Array) -> tuple[Array, Array]:
    """Two integers per entry. Summed over a belief, they match those of equal beliefs.

    The leading bits of a float are its log, so this compares supports and logs.
    """
    unsigned, dropped = f"uint{8 * probs.dtype.itemsize}", DROPPED_BITS[probs.dtype.itemsize]
    bits = lax.bitcast_convert_type(lax.stop_gradient(probs), unsigned)
    rounded = (bits + (1 << (dropped - 1))) >> dropped
    first = jnp.where(probs > 0, mix(rounded ^ mix(states.astype(unsigned) + 1)), 0)
    return first, mix(first)


def uniforms(keys: Array, seed: Array) -> Array:
    """A number in (0, 1] for each fingerprint, as good as random and far cheaper."""
    return ((mix(keys + mix(seed.astype(keys.dtype) + 1)) & 0xFFFFFF) + 1) / 2**24


def first_twins(
    keys: tuple[UInt[Array, " candidates"], UInt[Array, " candidates"]],
    live: Bool[Array, " candidates"],
) -> Int[Array, " candidates"]:
    """For each live candidate, the first one with the same fingerprint, through a hash table."""
    count = len(live)
    number = jnp.arange(count, dtype=jnp.int32)
    slots = 2 ** (2 * count).bit_length()

    def settle(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        twin, waiting, key = carry
        slot = (key % slots).astype(jnp.int32)
        table = jnp.full(slots, count, jnp.int32).at[slot].min(jnp.where(waiting, number, count))
        winner = pick(table, slot)
        same = waiting & (pick(keys[0], winner) == keys[0]) & (pick(keys[1], winner) == keys[1])
        return jnp.where(same, winner, twin), waiting & ~same, mix(key + 1)

    return lax.while_loop(lambda carry: carry[1].any(), settle, (number, live, keys[0]))[0]


class Selection(NamedTuple):
    """The candidates that make the next layer."""

    kept: Array
    """Their numbers, shape (width,). Only the first `used` mean anything."""
    used: Array
    node: Array
    """For each candidate, the place in `kept` of its equal, or −1."""
    overflowed: Array


def select(
    twin: Int[Array, " candidates"],
    live: Bool[Array, " candidates"],
    rank: Float[Array, " candidates"],
    width: int,
) -> Selection:
    """Keep the `width` distinct candidates of highest rank."""
    distinct = live & (twin == jnp.arange(len(twin)))
    rank = jnp.maximum(rank, jnp.finfo(jnp.float32).min)
    kept = top(jnp.where(distinct, rank, -jnp.inf), width)[1]
    places = jnp.full(len(twin), -1, jnp.int32).at[kept].set(jnp.arange(width, dtype=jnp.int32))
    total = distinct.sum(dtype=jnp.int32)
    return Selection(kept, jnp.minimum(total, width), pick(places, twin), total > width)


def best_column(scores: Array, axis: int = -1) -> Array:
    """The index that `best_entry` finds."""
    return best_entry(scores, axis)[0]


def best_entry(scores: Array, axis: int) -> tuple[Array, Array]:
    """An argmax and a max that may confuse values within a few parts in 10,000.

    XLA vectorises a max but not an argmax, so the index rides in each score's last bits.
    """
    mask = 2 ** (scores.shape[axis] - 1).bit_length() - 1
    # Zero would become a denormal and −inf a NaN, and either would lose the index.
    scores = jnp.maximum(lax.stop_gradient(scores).astype(jnp.float32) + 1e-30, -1e38)
    bits = lax.bitcast_convert_type(scores, jnp.int32)
    numbers = lax.broadcasted_iota(jnp.int32, scores.shape, axis % scores.ndim)
    best = jnp.max(lax.bitcast_convert_type((bits & ~mask) | (mask ^ numbers), jnp.float32), axis)
    return mask ^ (lax.bitcast_convert_type(best, jnp.int32) & mask), best


def top(
    rank: Float[Array, " candidates"], count: int
) -> tuple[Float[Array, " count"], Int[Array, " count"]]:
    """The `count` highest ranks, from the highest down, and their places."""
    rank = lax.stop_gradient(rank).astype(jnp.float32)
    # Without the barrier, later slices can turn XLA's fast top-k into a full sort.
    return lax.optimization_barrier(lax.top_k(rank, count))
