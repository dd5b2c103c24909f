"""Arithmetic in which a probability of zero gives neither a NaN nor an infinite gradient.

Some functions are jitted only so that each shape is traced once, which shortens compilation.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Scalar

from efevi.pytree import anywhere_in_batch

Axis = int | tuple[int, ...] | None
ROUNDING_ULPS = 16
SMALL_TABLE = 4096
LIFT = 2.0**90


def rounding(like: Array) -> float:
    """The relative error below which two results count as equal."""
    return ROUNDING_ULPS * float(jnp.finfo(like.dtype).eps)


def finite(logs: Array) -> Array:
    """Replace −inf by 0."""
    return lax.select(logs > -jnp.inf, logs, lax.full_like(logs, 0))


def nonzero(probs: Array) -> Array:
    """Replace 0 by 1, so that the result is safe to divide by or take the log of."""
    return probs + (probs == 0)  # Under vmap, a select would transpose its operands.


def log(probs: Array) -> Array:
    """log p, which is −inf at 0 with a gradient of 0 there."""
    return lax.select(probs > 0, lax.log(nonzero(probs)), lax.full_like(probs, -jnp.inf))


def surprisal(probs: Array) -> Array:
    """−log p, and 0 where p is 0, which no expectation under p can see."""
    return -lax.log(nonzero(probs))


def add_rows(values: Float[Array, " rows *rest"]) -> Float[Array, "*rest"]:
    """The sum along axis 0, as a matrix product.

    XLA would fuse a plain sum with whatever made the values, and then not vectorise either.
    """
    return jnp.tensordot(jnp.ones(len(values), values.dtype), values, 1, precision="highest")


def scale(weight: ArrayLike, logs: Array) -> Array:
    """weight × logs, in which −inf stays forbidden even at a weight of 0."""
    return jnp.where(logs > -jnp.inf, weight * finite(logs), -jnp.inf)


@partial(jax.jit, static_argnames="axis", inline=True)
def expect(probs: Array, logs: Array, axis: Axis = None) -> Array:
    """E_p[logs], which is −inf only if p gives weight to a −inf."""
    return jnp.sum(
        jnp.where((probs > 0) & (logs == -jnp.inf), -jnp.inf, probs * finite(logs)), axis
    )


def expect_table(probs: Array, logs: Array) -> Array:
    """`expect` over the axes that `logs` has, as a matrix product: quicker for many `probs`."""
    rows = jnp.stack([finite(logs), logs == -jnp.inf])
    total, risk = jnp.tensordot(rows, probs, logs.ndim, precision="highest")
    return jnp.where(risk > 0, -jnp.inf, total)


def peak(logs: Array, axis: Axis = None) -> Array:
    """The largest entry, with its axes kept, as a constant to subtract. 0 if all are −inf."""
    return finite(jnp.max(lax.stop_gradient(logs), axis, keepdims=True))


@partial(jax.jit, static_argnames="axis", inline=True)
def logsumexp(logs: Array, axis: Axis = None) -> Array:
    """log Σ exp, which is −inf when every term is."""
    shift = peak(logs, axis)
    return log(jnp.sum(jnp.exp(logs - shift), axis)) + jnp.squeeze(shift, axis)


def normalise(weights: Array, axis: Axis = None) -> Array:
    """Scale to a sum of 1. All zeros stay zeros."""
    return weights / nonzero(jnp.sum(weights, axis, keepdims=True))


@partial(jax.jit, static_argnames="axis", inline=True)
def softmax(logs: Array, axis: Axis = None) -> Array:
    """Probabilities in proportion to exp(logs). All −inf gives zeros."""
    return normalise(jnp.exp(logs - peak(logs, axis)), axis)


def log_matmul(table: Float[Array, "i k j"], logs: Float[Array, "k j r"]) -> Float[Array, "i k r"]:
    """log Σ_j table[i, k, j] exp(logs[k, j, r]), with no term lost to underflow."""

    def term_by_term() -> Array:
        terms = jnp.moveaxis(log(table[..., None]) + logs, 2, 0)
        largest = peak(terms, 0)
        return log(add_rows(jnp.exp(terms - largest))) + largest[0]

    # Each column of logs repeats the exponentials, and a few of them are still cheap.
    if table.size * max(1, logs.shape[-1] // 4) <= SMALL_TABLE:
        return term_by_term()
    shift = peak(logs, 1)
    # Lifted, every weight is 0 or at least 1, so its product with a table entry is safe.
    sums = jnp.einsum(
        "kij,kjr->kir", table.swapaxes(0, 1), jnp.exp(logs - shift) * LIFT, precision="highest"
    ).swapaxes(0, 1)
    is_large = sums > 1
    lowered = log(jnp.where(is_large, sums / LIFT, sums))
    product = lowered - jnp.where(is_large, 0, math.log(LIFT)) + shift[:, 0]
    may_underflow = jnp.min(finite(logs - shift)) <= -math.log(LIFT)
    return lax.cond(anywhere_in_batch(may_underflow), term_by_term, lambda: product)


def segment_logsumexp(
    logs: Float[Array, " rows *rest"], segments: Int[Array, " rows"], count: int
) -> Float[Array, " segments *rest"]:
    """log Σ exp over the rows that share a segment number."""
    shift = finite(jax.ops.segment_max(lax.stop_gradient(logs), segments, count))
    return log(jax.ops.segment_sum(jnp.exp(logs - shift[segments]), segments, count)) + shift


def near_largest(
    values: Float[Array, "*batch count"], terms: ArrayLike = 1
) -> tuple[Float[Array, "*batch"], Bool[Array, "*batch count"]]:
    """The largest value along the last axis, and which ones are within rounding of it.

    `terms` is how many numbers of size 1 each value's rounding error may come from.
    """
    largest = jnp.max(values, -1)
    return largest, values >= (largest - rounding(values) * (terms + jnp.abs(largest)))[..., None]


def first_true(flags: Bool[Array, "*batch count"]) -> Int[Array, "*batch"]:
    """The lowest index along the last axis at which `flags` holds."""
    count = flags.shape[-1]
    return jnp.min(jnp.where(flags, jnp.arange(count, dtype=jnp.int32), count - 1), -1)


def draw(probs: Float[Array, " values"], uniform: Scalar) -> Scalar:
    """The index that a uniform number in [0, 1) selects. It never has probability 0."""
    cumulative = jnp.cumsum(probs)
    return first_true((cumulative > uniform * cumulative[-1]) & (probs > 0))
