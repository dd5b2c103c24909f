"""The forward pass: find the posterior beliefs that a plan can reach, and keep those that matter.

While they fit the width, all are kept. Past it, a belief is ranked by how probably two policies
visit it: the best plan so far, with some random actions, and the MDP policy, which knows the state.
"""

from functools import partial
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Scalar

from efevi.planners import lattice
from efevi.planners.closed_loop.beliefs import BeliefSpace, SparseBelief, at, sum_by_branch
from efevi.planners.closed_loop.scores import Scores
from efevi.planners.closed_loop.state_policies import MdpPolicy
from efevi.planners.closed_loop.successors import (
    BLOCK_POLICY,
    Continuations,
    Successors,
    posteriors_of,
)
from efevi.planners.problem import Problem
from efevi.probability import logs
from efevi.probability.tables import column_probs, pick
from efevi.pytree import PyTree, zeros_if

RANDOM_ACTIONS = 0.2
ONLY_ROUND = 0.02
"""The weight of random actions when no later round can build on what they find."""
REVEALED = 0.1
"""The share of the earlier plan's visits that, at each step, go on as if told the state."""


class Layer(NamedTuple):
    """The decision points of one step, or of each. They are in the order of their blocks."""

    beliefs: SparseBelief
    blocks: Int[Array, "*steps nodes"]
    used: Int[Array, "*steps"]
    links: Int[Array, "*steps nodes actions branches"]
    """The next node, or `BLOCK_POLICY` if that belief was not kept."""
    picked: Int[Array, "*steps nodes actions branches"] | None
    """The outcomes of the branches, if they are only the likeliest."""
    overflowed: Bool[Array, "*steps"] | None
    """Whether a belief of the next step was left out. None if none can be."""
    dropped: Float[Array, "*steps"]
    """The share of visits to those beliefs."""


class Guide(NamedTuple):
    """The two policies that rank the beliefs after one step, or after each."""

    mdp_policy: MdpPolicy
    policy: Float[Array, "*steps nodes actions"]
    """That of the earlier plan."""
    successors: Successors | None
    """The earlier plan's nodes of the next step, if any round has one."""
    seed: Int[Array, "*steps"]


class _Node(NamedTuple):
    """One node, or a layer of them."""

    belief: SparseBelief
    block: Int[Array, "*nodes"]
    mdp_visits: Float[Array, "*nodes entries"]
    """The probability that the MDP policy comes here in each state of the belief."""
    plan_visits: Float[Array, "*nodes"]
    """The probability that the earlier plan comes here."""
    earlier_node: Int[Array, "*nodes"]
    """The node of that plan whose action it then takes."""


class _Candidates(NamedTuple):
    """For each branch of an action."""

    chances: Array
    mdp_visits: Array
    plan_visits: Array
    fingerprints: PyTree
    picked: Array | None
    misses_outcomes: Array


def search(
    scores: Scores, start: SparseBelief, width: int, guides: Guide | None
) -> tuple[Layer | None, Layer]:
    """Grow the lattice from the present belief, and return its root and its later layers.

    A root that lies within a block is instead the first of those layers, which compiles less code.
    Without `guides` for each step, every belief must fit.
    """
    problem, flat, zero = scores.problem, scores.flat, jnp.int32(0)
    space = BeliefSpace(flat, is_root=False)

    def grown(
        own: BeliefSpace, carry: tuple[_Node, Scalar], t: Scalar, guide: Guide | None
    ) -> PyTree:
        (nodes, used), growth = carry, _Growth(scores, own, width, guide)
        is_last = (problem.horizon == 2 and own is space) or t + 1 >= problem.steps_left
        following, *rest = zeros_if(is_last, growth.grow, nodes, used)
        return following, Layer(nodes.belief, nodes.block, used, *rest)

    def as_layer(belief: SparseBelief) -> _Node:
        root = _Node(belief, flat.block_holding(start), belief.weights, jnp.ones(()), zero)
        return jax.tree.map(itemgetter(None), root)

    if has_plain_root(problem):
        first = jax.tree.map(partial(_padded, width), as_layer(space.as_node(start, like=start)))
        return None, problem.scan(partial(grown, space), (first, zero + 1), guides)
    first_guide, later_guides = (jax.tree.map(itemgetter(part), guides) for part in (0, np.s_[1:]))
    second, root = grown(
        BeliefSpace(flat, is_root=True), (as_layer(start), zero + 1), zero, first_guide
    )
    return root, problem.scan(partial(grown, space), second, later_guides, first=1)


def has_plain_root(problem: Problem) -> bool:
    """Whether the root is a node like any other. In two steps, it is quicker to treat it apart."""
    return problem.horizon > 2 and (problem.blocks is None or problem.blocks.hold_root)


class _Growth:
    """From the nodes of one step, in `space`, to those of the next."""

    def __init__(self, scores: Scores, space: BeliefSpace, width: int, guide: Guide | None) -> None:
        self.scores, self.space, self.width, self.guide = scores, space, width, guide
        self.flat, self.problem = scores.flat, scores.problem

    def grow(self, layer: _Node, used: Scalar) -> tuple[PyTree, ...]:
        """The next layer with how much of it is used, and the last four fields of `Layer`."""

        def expand(node: _Node) -> _Candidates:
            return jax.vmap(partial(self._candidates, node))(self.problem.actions)

        found = self.space.map_used(expand, layer, used)
        shape, flat = found.chances.shape, jax.tree.map(jnp.ravel, found)
        number = jnp.arange(len(flat.chances), dtype=jnp.int32)
        is_used = number < used * shape[1] * shape[2]
        live = (flat.chances > 0) & is_used
        twin = lattice.first_twins(flat.fingerprints, live)
        choice, sources, visits, dropped = self._choose(flat, twin, live)

        def child(arc: tuple[Scalar, Array]) -> _Node:
            parent, action, branch = jnp.unravel_index(arc[0], shape)
            outcome = branch if flat.picked is None else pick(flat.picked, arc[0])
            node = jax.tree.map(lambda part: pick(part, parent), layer)
            return self._child(node, action, outcome, arc[1])

        following = self.space.map_used(child, (sources, visits), choice.used)
        following, links = self._by_block(following, choice.used, jnp.where(live, choice.node, -1))
        overflowed = choice.overflowed | jnp.any(flat.misses_outcomes & is_used)
        report = (None if self.guide is None else overflowed, dropped)
        return (following, choice.used), links.reshape(shape), found.picked, *report

    def _predicted(self, node: _Node, action: Scalar) -> tuple[SparseBelief, SparseBelief]:
        """A node's belief and its MDP visits after an action."""
        belief = self.flat.predict(node.belief, action)
        if self.guide is None:
            return belief, belief
        agrees = at(self.guide.mdp_policy.actions, node.belief.states) == action
        return belief, self.flat.predict(
            node.belief._replace(weights=node.mdp_visits * agrees), action
        )

    def _candidates(self, node: _Node, action: Scalar) -> _Candidates:
        space, (belief, mdp_visits) = self.space, self._predicted(node, action)
        picked, misses_outcomes = None, jnp.array(False)
        if space.sizes.picks_outcomes:
            every = space.branches(belief, action).chances
            picked = lattice.top(every, space.sizes.branches)[1]
            misses_outcomes = jnp.sum(every > 0) > len(picked)
        table, chances = space.branches(belief, action, picked)
        posteriors = column_probs(posteriors_of(table, belief.weights))
        states = at(jnp.arange(space.sizes.states, dtype=jnp.int32), belief.states)
        keys = tuple(sum_by_branch(table, key) for key in lattice.fingerprints(states, posteriors))
        taken, matters = jnp.array(RANDOM_ACTIONS / self.problem.num_actions), jnp.array(True)
        if self.guide is not None:
            planned = self.guide.policy[node.earlier_node, action]
            taken += (1 - RANDOM_ACTIONS) * planned * (node.earlier_node != BLOCK_POLICY)
            # A belief that the block policy already serves best, as after an ending, needs no node.
            may_gain = at(self.guide.mdp_policy.may_gain, belief.states)
            matters = sum_by_branch(table, posteriors * may_gain) > 0
        return _Candidates(
            chances,
            matters * space.branches(mdp_visits, action, picked).chances,
            matters * node.plan_visits * taken * chances,
            keys,
            picked,
            jnp.broadcast_to(misses_outcomes, chances.shape),
        )

    def _choose(
        self, found: _Candidates, twin: Array, live: Array
    ) -> tuple[lattice.Selection, Int[Array, " width"], Float[Array, "width 2"], Scalar]:
        """Which beliefs to keep, a candidate and the visits for each, and the share left out."""
        width, last = min(self.width, len(twin)), len(twin) - 1
        pad = partial(_padded, self.width)
        if (guide := self.guide) is None:
            choice = lattice.select(twin, live, jnp.zeros(len(twin)), width)
            return choice, pad(choice.kept), jnp.zeros((self.width, 2)), jnp.zeros(())

        visits = jnp.where(live, jnp.stack([found.mdp_visits, found.plan_visits]), 0)
        shares = np.array([[1], [ONLY_ROUND if guide.successors is None else 1]], visits.dtype)
        visits = logs.normalise(visits, 1) * shares
        totals = jax.ops.segment_sum(visits.T, twin, len(twin))
        rank = totals[:, 0] + totals[:, 1]
        # Priority sampling: a light belief that is kept takes on the weight of those that were not,
        # so that the path it starts is followed to its end.
        priority = rank / lattice.uniforms(found.fingerprints[0], guide.seed)
        choice = lattice.select(twin, live, priority, width)
        least = jnp.where(choice.overflowed, pick(priority, choice.kept).min(), 0)
        boost = jnp.maximum(1, least / logs.nonzero(pick(rank, choice.kept)))

        # Of equal beliefs, the heaviest passes on its place under the two policies.
        own = jnp.where(live & (choice.node >= 0), visits[0] + visits[1], -1)
        heaviest = own == pick(jax.ops.segment_max(own, choice.node, width), choice.node)
        numbers = jnp.where(heaviest, jnp.arange(len(twin), dtype=jnp.int32), last)
        sources = jnp.minimum(jax.ops.segment_min(numbers, choice.node, width), last)
        dropped = jnp.sum(jnp.where(choice.node < 0, rank, 0)) / logs.nonzero(rank.sum())
        return choice, pad(sources), pad(boost[:, None] * pick(totals, choice.kept)), dropped

    def _child(
        self, node: _Node, action: Scalar, outcome: Scalar, visits: Float[Array, "2"]
    ) -> _Node:
        """The node that one arc leads to, given its visits by the MDP policy and by the plan."""
        space = self.space
        joint, mdp = (space.conditioned(b, action, outcome) for b in self._predicted(node, action))
        belief, mdp = space.as_node(joint, like=joint), space.as_node(mdp, like=joint)
        belief = belief._replace(weights=logs.normalise(belief.weights))
        earlier_node = jnp.int32(0)
        if self.guide is not None and self.guide.successors is not None:
            earlier = Continuations(self.scores, self.guide.successors)
            # A node's plan is always preferred, since the block policy leads to no beliefs.
            earlier_node = earlier.best(belief.weights[None], belief.states, 1e6)[0]
        mdp_visits = visits[0] * logs.normalise(mdp.weights) + REVEALED * visits[1] * belief.weights
        return _Node(belief, self.flat.block_holding(joint), mdp_visits, visits[1], earlier_node)

    def _by_block(self, layer: _Node, used: Scalar, links: Array) -> tuple[_Node, Array]:
        """Sort a layer by block, keeping the order of priority within each, and mend the links."""
        count = self.space.sizes.blocks
        layer = layer._replace(block=jnp.where(jnp.arange(self.width) < used, layer.block, count))
        if count == 1:
            return layer, links
        order = jnp.argsort(layer.block, stable=True)
        places = (
            jnp.zeros(self.width, jnp.int32).at[order].set(jnp.arange(self.width, dtype=jnp.int32))
        )
        links = jnp.where(links >= 0, pick(places, links), BLOCK_POLICY)
        return jax.tree.map(lambda part: pick(part, order), layer), links


def _padded(length: int, array: Array) -> Array:
    return jnp.pad(array, [(0, length - len(array))] + [(0, 0)] * (array.ndim - 1))
