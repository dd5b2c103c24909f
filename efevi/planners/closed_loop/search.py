"""The forward pass: find the posterior beliefs that a plan can reach, and keep those that matter.

While they fit the width, all are kept. Past it, a belief is ranked by how probably two policies
reach it: the best plan so far, with some random actions, and one that knows the hidden state.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from efevi.planners import lattice
from efevi.planners.closed_loop.space import Row, Space, gathered
from efevi.planners.problem import Problem
from efevi.probability import logs
from efevi.probability.tables import as_sparse, pick
from efevi.pytree import unless

RANDOM_ACTIONS = 0.2
ONLY_ROUND = 0.02
"""The weight of random actions when no later round can build on what they find."""
REVEALED = 0.1
"""The share of the earlier plan's weight that, at each step, goes on as if told the state."""


class Lattice(NamedTuple):
    """The decision points of each step. Axis 0 is time and axis 1 the node."""

    beliefs: Row
    used: Array
    links: Array
    """For each (node, action, outcome), the next node, or −1 if that belief was not kept."""
    overflowed: Array
    dropped: Array
    """The share of rank on the beliefs that were not kept."""


class Guide(NamedTuple):
    """The two policies that rank beliefs."""

    informed_actions: Array
    """The best action in each state, were it known, shape (steps, states)."""
    policy: Array
    """The earlier plan's distribution over actions, shape (steps, nodes, actions)."""
    successor_scores: Array | None
    """How well each of its next nodes suits each state, shape (steps, states, nodes)."""
    seed: Array


class _Layer(NamedTuple):
    belief: Row
    informed: Array
    """The weight with which the informed policy brings each entry here."""
    followed: Array
    """The weight with which the earlier plan comes here."""
    earlier_node: Array


def search(problem: Problem, space: Space, start: Row, width: int, guide: Guide) -> Lattice:
    """Grow the lattice from the present belief."""
    root = jax.tree.map(lambda x: x[None], _Layer(start, start.weights, jnp.ones(()), jnp.int32(0)))

    def widened(part: Array) -> Array:
        return jnp.pad(part, [(0, width - len(part))] + [(0, 0)] * (part.ndim - 1))

    def one_step(carry: tuple[_Layer, Array], step: tuple[Array, Guide]) -> tuple[Any, Lattice]:
        (layer, count), (t, guide) = carry, step
        # In a plan of two steps, only the root has children.
        parents = root if problem.horizon <= 2 else layer
        following, (kept, links, *rest) = unless(
            t + 1 >= problem.steps_left, lambda: _grow(space, parents, count, width, guide)
        )
        return (following, kept), Lattice(layer.belief, count, widened(links), *rest)

    first = (jax.tree.map(widened, root), jnp.int32(1))
    return lax.scan(one_step, first, (problem.times, guide))[1]


def _predicted(space: Space, node: _Layer, action: Array, guide: Guide) -> tuple[Row, Row]:
    """A node's belief and its informed weights after an action, with each state listed once."""
    agrees = space.at(guide.informed_actions, node.belief) == action
    belief = space.predict(node.belief, action)
    informed = space.predict(node.belief._replace(weights=node.informed * agrees), action)
    owners = space.owners(belief)
    return (
        Row(belief.states, gathered(belief.weights, owners)),
        Row(belief.states, gathered(informed.weights, owners)),
    )


def _branches(space: Space, node: _Layer, action: Array, guide: Guide) -> tuple[Any, ...]:
    """For each outcome of an action: its chance, its two weights, and its belief's fingerprint."""
    belief, informed = _predicted(space, node, action, guide)
    chances = space.chances(belief)
    table = space.emitted(belief)
    entries = as_sparse(table)
    posterior = entries.probs * belief.weights / pick(logs.nonzero(chances), entries.indices)
    keys = tuple(
        key.sum(1)
        if entries is not table
        else jnp.zeros(len(chances), key.dtype).at[entries.indices].add(key)
        for key in lattice.fingerprints(belief.states, posterior)
    )
    planned = guide.policy[node.earlier_node, action]
    taken = (1 - RANDOM_ACTIONS) * planned + RANDOM_ACTIONS / space.num_actions
    return chances, space.chances(informed), node.followed * taken * chances, keys


def _grow(
    space: Space, layer: _Layer, count: Array, width: int, guide: Guide
) -> tuple[_Layer, tuple[Array, ...]]:
    shape = (len(layer.followed), space.num_actions, space.shape.outcomes)

    def expand(node: _Layer) -> tuple[Any, ...]:
        return space.states.over_actions(lambda u: _branches(space, node, u, guide))

    chances, informed, followed, keys = jax.tree.map(
        jnp.ravel, space.map_live(expand, layer, count)
    )
    number = jnp.arange(len(chances), dtype=jnp.int32)
    live = (chances > 0) & (number < count * shape[1] * shape[2])
    twin = lattice.first_twins(keys, live)
    weights = logs.normalise(jnp.where(live, jnp.stack([informed, followed]), 0), 1)
    weights *= np.array([[1], [ONLY_ROUND if guide.successor_scores is None else 1]], weights.dtype)
    totals = jax.ops.segment_sum(weights.T, twin, len(twin))
    rank = totals[:, 0] + totals[:, 1]
    # Priority sampling: a light belief that is kept takes on the weight of those that were not,
    # so that the path it starts is followed to its end.
    priority = rank / lattice.uniforms(keys[0], guide.seed)
    choice = lattice.select(twin, live, priority, width)
    least = jnp.where(choice.overflowed, pick(priority, choice.kept).min(), 0)
    boost = jnp.maximum(1, least / logs.nonzero(pick(rank, choice.kept)))
    kept_totals = boost[:, None] * pick(totals, choice.kept)

    # Of equal beliefs, the heaviest passes on its place under the two policies.
    own = jnp.where(live & (choice.node >= 0), weights[0] + weights[1], -1)
    heaviest = own == pick(jax.ops.segment_max(own, choice.node, width), choice.node)
    sources = jax.ops.segment_min(jnp.where(heaviest, number, len(twin)), choice.node, width)
    sources = jnp.minimum(sources, len(twin) - 1)

    def materialise(inputs: tuple[Array, Array]) -> _Layer:
        source, total = inputs
        parent, action, outcome = jnp.unravel_index(source, shape)
        node = jax.tree.map(lambda part: pick(part, parent), layer)
        belief, informed = (
            space.conditioned(row, outcome) for row in _predicted(space, node, action, guide)
        )
        belief, informed = space.shortened(belief), space.shortened(informed, belief.weights)
        posterior = logs.normalise(belief.weights)
        return _Layer(
            Row(belief.states, posterior),
            total[0] * logs.normalise(informed.weights) + REVEALED * total[1] * posterior,
            total[1],
            jnp.int32(0)
            if guide.successor_scores is None
            else lattice.best_column(posterior @ space.at(guide.successor_scores, belief)),
        )

    following = space.map_live(materialise, (sources, kept_totals), choice.used)
    links = jnp.where(live, choice.node, -1).reshape(shape)
    dropped = jnp.sum(jnp.where(choice.node < 0, rank, 0)) / logs.nonzero(rank.sum())
    return following, (choice.used, links, choice.overflowed, dropped)
