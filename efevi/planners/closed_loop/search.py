"""The forward pass: find the posterior beliefs that a plan can reach, and keep those that matter.

While they fit the width, all are kept. Past it, a belief is ranked by how probably two policies
visit it: the best plan so far, with some random actions, and the MDP policy, which knows the state.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Scalar

from efevi.planners import lattice
from efevi.planners.closed_loop.beliefs import BeliefSpace, SparseBelief
from efevi.planners.problem import Problem
from efevi.probability import logs
from efevi.probability.tables import as_sparse, pick
from efevi.pytree import PyTree, zeros_if

RANDOM_ACTIONS = 0.2
ONLY_ROUND = 0.02
"""The weight of random actions when no later round can build on what they find."""
REVEALED = 0.1
"""The share of the earlier plan's visits that, at each step, go on as if told the state."""


class Lattice(NamedTuple):
    """The decision points of one step, or of each."""

    beliefs: SparseBelief
    used: Int[Array, "*steps"]
    links: Int[Array, "*steps nodes actions outcomes"]
    """The next node, or −1 if that belief was not kept."""
    overflowed: Bool[Array, "*steps"]
    dropped: Float[Array, "*steps"]
    """The share of visits to the beliefs that were not kept."""


class Guide(NamedTuple):
    """The two policies that rank beliefs, at one step or at each."""

    mdp_policy: Int[Array, "*steps states"]
    policy: Float[Array, "*steps nodes actions"]
    """That of the earlier plan."""
    successor_scores: Float[Array, "*steps states nodes"] | None
    """How well each of its next nodes suits each state."""
    seed: Int[Array, "*steps"]


class _Node(NamedTuple):
    """One node, or a layer of them."""

    belief: SparseBelief
    mdp_visits: Float[Array, "*nodes entries"]
    """The probability that the MDP policy comes here in each state of the belief."""
    plan_visits: Float[Array, "*nodes"]
    """The probability that the earlier plan comes here."""
    earlier_node: Int[Array, "*nodes"]
    """The node of that plan whose action it then takes."""


class _Branches(NamedTuple):
    """For each outcome of an action."""

    chances: Array
    mdp_visits: Array
    plan_visits: Array
    fingerprints: PyTree


def search(
    problem: Problem, space: BeliefSpace, start: SparseBelief, width: int, guide: Guide
) -> Lattice:
    """Grow the lattice from the present belief."""
    root = jax.tree.map(lambda x: x[None], _Node(start, start.weights, jnp.ones(()), jnp.int32(0)))

    def widened(part: Array) -> Array:
        return jnp.pad(part, [(0, width - len(part))] + [(0, 0)] * (part.ndim - 1))

    def one_step(carry: tuple[_Node, Array], step: tuple[Array, Guide]) -> tuple[PyTree, Lattice]:
        (layer, used), (t, guide) = carry, step
        # In a plan of two steps, only the root has children.
        parents = root if problem.horizon <= 2 else layer
        following, (kept, links, *rest) = zeros_if(
            t + 1 >= problem.steps_left, lambda: _grow(problem, space, parents, used, width, guide)
        )
        return (following, kept), Lattice(layer.belief, used, widened(links), *rest)

    first = (jax.tree.map(widened, root), jnp.int32(1))
    return lax.scan(one_step, first, (problem.times, guide))[1]


def _predicted(space: BeliefSpace, guide: Guide, node: _Node, action: Scalar) -> list[SparseBelief]:
    """A node's belief and its MDP visits after an action, with each state listed once."""
    agrees = space.at(guide.mdp_policy, node.belief) == action
    belief = space.predict(node.belief, action)
    visits = space.predict(node.belief._replace(weights=node.mdp_visits * agrees), action)
    return [space.without_repeats(weights, like=belief) for weights in (belief, visits)]


def _branches(space: BeliefSpace, guide: Guide, node: _Node, action: Scalar) -> _Branches:
    belief, mdp_visits = _predicted(space, guide, node, action)
    chances, table = space.chances(belief, action), space.emissions(action, belief)
    entries = as_sparse(table)
    posterior = entries.probs * belief.weights / pick(logs.nonzero(chances), entries.indices)
    fingerprints = tuple(
        key.sum(1)
        if entries is not table
        else jnp.zeros(len(chances), key.dtype).at[entries.indices].add(key)
        for key in lattice.fingerprints(belief.states, posterior)
    )
    planned = guide.policy[node.earlier_node, action]
    taken = (1 - RANDOM_ACTIONS) * planned + RANDOM_ACTIONS / guide.policy.shape[1]
    plan_visits = node.plan_visits * taken * chances
    return _Branches(chances, space.chances(mdp_visits, action), plan_visits, fingerprints)


def _grow(
    problem: Problem, space: BeliefSpace, layer: _Node, used: Scalar, width: int, guide: Guide
) -> tuple[_Node, tuple[Array, ...]]:
    """The next layer, how much of it is used, and this step's last three fields of `Lattice`."""
    shape = (len(layer.plan_visits), problem.num_actions, space.sizes.outcomes)

    def expand(node: _Node) -> _Branches:
        return jax.vmap(partial(_branches, space, guide, node))(problem.actions)

    branches = jax.tree.map(jnp.ravel, space.map_used(expand, layer, used))
    number = jnp.arange(len(branches.chances), dtype=jnp.int32)
    live = (branches.chances > 0) & (number < used * shape[1] * shape[2])
    twin = lattice.first_twins(branches.fingerprints, live)
    visits = jnp.where(live, jnp.stack([branches.mdp_visits, branches.plan_visits]), 0)
    shares = np.array([[1], [ONLY_ROUND if guide.successor_scores is None else 1]], visits.dtype)
    visits = logs.normalise(visits, 1) * shares
    totals = jax.ops.segment_sum(visits.T, twin, len(twin))
    rank = totals[:, 0] + totals[:, 1]
    # Priority sampling: a light belief that is kept takes on the weight of those that were not,
    # so that the path it starts is followed to its end.
    priority = rank / lattice.uniforms(branches.fingerprints[0], guide.seed)
    choice = lattice.select(twin, live, priority, width)
    least = jnp.where(choice.overflowed, pick(priority, choice.kept).min(), 0)
    boost = jnp.maximum(1, least / logs.nonzero(pick(rank, choice.kept)))

    # Of equal beliefs, the heaviest passes on its place under the two policies.
    own = jnp.where(live & (choice.node >= 0), visits[0] + visits[1], -1)
    heaviest = own == pick(jax.ops.segment_max(own, choice.node, width), choice.node)
    sources = jax.ops.segment_min(jnp.where(heaviest, number, len(twin) - 1), choice.node, width)
    arcs = jnp.unravel_index(jnp.minimum(sources, len(twin) - 1), shape)
    kept = (*arcs, boost[:, None] * pick(totals, choice.kept))
    following = space.map_used(lambda arc: _child(space, guide, layer, *arc), kept, choice.used)
    links = jnp.where(live, choice.node, -1).reshape(shape)
    dropped = jnp.sum(jnp.where(choice.node < 0, rank, 0)) / logs.nonzero(rank.sum())
    return following, (choice.used, links, choice.overflowed, dropped)


def _child(
    space: BeliefSpace,
    guide: Guide,
    layer: _Node,
    parent: Scalar,
    action: Scalar,
    outcome: Scalar,
    visits: Float[Array, "2"],
) -> _Node:
    """The node that one arc leads to, given its total visits by the MDP policy and by the plan."""
    node = jax.tree.map(lambda part: pick(part, parent), layer)
    belief, mdp = (
        space.conditioned(b, action, outcome) for b in _predicted(space, guide, node, action)
    )
    belief, mdp = space.shortened(belief), space.shortened(mdp, belief.weights)
    posterior, scores = logs.normalise(belief.weights), guide.successor_scores
    return _Node(
        SparseBelief(belief.states, posterior),
        visits[0] * logs.normalise(mdp.weights) + REVEALED * visits[1] * posterior,
        visits[1],
        jnp.int32(0)
        if scores is None
        else lattice.best_column(
            jnp.matmul(posterior, space.at(scores, belief), precision="highest")
        ),
    )
