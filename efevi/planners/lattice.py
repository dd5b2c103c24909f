"""What a lattice of beliefs needs: find the equal ones, and keep the best `width` of the rest."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from efevi.graph.schedule import Rule
from efevi.planners.problem import Problem
from efevi.probability import logs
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


def first_twins(keys: tuple[Array, Array], live: Array) -> Array:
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


def select(twin: Array, live: Array, rank: Array, width: int) -> Selection:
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


def top(rank: Array, count: int) -> tuple[Array, Array]:
    """The `count` highest ranks, from the highest down, and their places."""
    rank = lax.stop_gradient(rank).astype(jnp.float32)
    # Without the barrier, later slices can turn XLA's fast top-k into a full sort.
    return lax.optimization_barrier(lax.top_k(rank, count))


def guarded(problem: Problem, reason: str, observations: bool) -> Problem:
    """Refuse gradients in what shapes the beliefs: equal ones need not have equal derivatives."""
    schedule = problem.schedule
    merged = set(schedule.transitions if observations else schedule.chain)

    def guard(part: Any, axes: Any) -> Any:
        return _without_gradient(part, reason) if merged & set(axes) else part

    schedule = dataclasses.replace(
        schedule,
        transitions={
            edge: table.replace(table=guard(table.table, [edge]))
            for edge, table in schedule.transitions.items()
        },
        observations=tuple(guard(table, table.inputs) for table in schedule.observations),
    )
    belief = [guard(block, block.axes) for block in problem.belief]
    return dataclasses.replace(problem, schedule=schedule, belief=belief)


def frozen(problem: Problem) -> Problem:
    """The problem without gradients, for work that only chooses which beliefs to keep."""
    schedule = problem.schedule
    rules = tuple(Rule(*lax.stop_gradient((rule.node, rule.via))) for rule in schedule.rules)
    moves = {
        edge: table.replace(table=lax.stop_gradient(table.table))
        for edge, table in schedule.transitions.items()
    }
    prior = lax.stop_gradient(schedule.log_action_prior)
    schedule = dataclasses.replace(schedule, rules=rules, transitions=moves, log_action_prior=prior)
    belief, gamma, discount = lax.stop_gradient((problem.belief, problem.gamma, problem.discount))
    return dataclasses.replace(
        problem, schedule=schedule, belief=belief, gamma=gamma, discount=discount
    )


def _without_gradient(tree: Any, reason: str) -> Any:
    @jax.custom_jvp
    def guard(values: Any) -> Any:
        return values

    def refuse(primals: Any, tangents: Any) -> Any:
        if not all(isinstance(leaf, SymbolicZero) for leaf in jax.tree.leaves(tangents)):
            raise ValueError(reason)
        return primals[0], tangents[0]

    guard.defjvp(refuse, symbolic_zeros=True)
    return guard(tree)


def share(log_weights: Array, chosen: Array) -> Array:
    """The share of the total weight that the chosen entries hold."""
    return jnp.sum(jnp.where(chosen, logs.softmax(lax.stop_gradient(log_weights)), 0))
