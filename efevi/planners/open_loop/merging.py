"""Carry a tree on to the horizon as a lattice, in which equal and surplus beliefs merge."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from efevi.graph.states import average
from efevi.planners import lattice
from efevi.planners.chain import chain_of, has_goal
from efevi.planners.open_loop import tree
from efevi.planners.open_loop.beliefs import Beliefs, Layer, flatten
from efevi.planners.problem import Problem, Report
from efevi.planners.trellis import Layers, Trellis, opening_sums
from efevi.probability import joint, logs
from efevi.probability.joint import Block
from efevi.probability.tables import pick

MAX_GUIDE_MOVES = 2**22
GUIDE_GAMMA = 1e-2
SOFTENING = 1 / 3
"""A guide reacts to chance and a sequence cannot, so under chance it acts at this share of γ."""


class _Merge(NamedTuple):
    """How the candidates of one step became its nodes."""

    node: Array
    correction: Array
    merged: Array
    exact: Array


class _Approximate(Trellis):
    """A trellis whose scores may be those of other beliefs, so its best sequence is rescored."""

    def best(self, opening: Array) -> tuple[Array, Array]:
        return self.rescored(super().best(opening)[0])


def solve(beliefs: Beliefs, depth: int, width: int) -> Trellis:
    """Open with a tree of `depth` actions. Then merge, expand and score, one step at a time."""
    problem, (root, context) = beliefs.problem, beliefs.start()
    opening = tree.grow(beliefs, root, context, depth)
    capacity, used = width * problem.num_actions, len(opening.scores)
    guide, log_priors = _Guide(problem, context), problem.log_priors

    def one_step(carry: tuple[Layer, Array], t: Array) -> tuple[Any, Any]:
        parents, weights, merge = _merge(*carry, width, guide, t)
        children = beliefs.expand(parents, width, context, t)
        scores = problem.weigh(t, beliefs.score(parents, children, width, context, t))
        weights = weights + logs.scale(problem.gamma, scores) + log_priors[t, :, None]
        weights = lax.stop_gradient(weights - logs.peak(weights)).reshape(-1)
        return (flatten(children), weights), (scores, merge)

    weights = logs.scale(problem.gamma, opening.scores) + opening_sums(log_priors, depth)
    start = (
        jax.tree.map(lambda x: _pad(x, capacity, 0), opening.leaves),
        _pad(lax.stop_gradient(weights), capacity, -jnp.inf),
    )
    _, (scores, merges) = lax.scan(one_step, start, problem.times[depth:])

    def into_next_step(part: Array) -> Array:
        return jnp.concatenate([part[1:], jnp.zeros_like(part[:1])]).reshape(scores.shape)

    layers = Layers(
        merges.node[0, :used],
        (scores + into_next_step(merges.correction)).swapaxes(1, 2),
        into_next_step(merges.node).swapaxes(1, 2),
    )
    exact = beliefs.keeps_correlations & ~opening.may_miss_a_ban & merges.exact.all()
    report, corrected = Report(exact, merges.merged.max()), merges.correction[0, :used]
    return _Approximate(problem, report, depth, opening.scores + corrected, layers)


def _merge(
    candidates: Layer, weights: Array, width: int, guide: "_Guide", t: Array
) -> tuple[Layer, Array, _Merge]:
    """Choose a step's nodes among the candidates, and give them their forward weights."""
    problem, count = guide.problem, len(weights)
    flat = lax.stop_gradient(_features(candidates, count))
    live = (weights > -jnp.inf) & (t < problem.steps_left)
    keys = lattice.fingerprints(jnp.arange(len(flat))[:, None], flat)
    twin = lattice.first_twins((keys[0].sum(0), keys[1].sum(0)), live)
    promise = guide.promise(candidates, count, t)
    rank = logs.segment_logsumexp(weights, twin, count) + promise
    choice = lattice.select(twin, live, rank + guide.luck(count, t), width)

    def nearest() -> tuple[Array, Array]:
        # Each block's root has length 1, so this is minus the squared Hellinger distance.
        roots = lax.optimization_barrier(jnp.sqrt(flat).T)
        overlap = jnp.matmul(roots, pick(roots, choice.kept).T, precision="highest")
        closest = lattice.best_column(overlap - len(candidates))
        node = jnp.where(choice.node >= 0, choice.node, closest)
        return node, live & ~lattice.are_equal(flat, pick(flat, pick(choice.kept, node), 1))

    def as_chosen() -> tuple[Array, Array]:
        return jnp.maximum(choice.node, 0), jnp.zeros(count, bool)

    node, moved = lax.cond(choice.overflowed, nearest, as_chosen)
    replacement = pick(promise, pick(choice.kept, node))
    comparable = moved & (promise > -jnp.inf) & (replacement > -jnp.inf)
    correction = jnp.where(comparable, logs.finite(promise) - logs.finite(replacement), 0)
    totals = logs.segment_logsumexp(weights + correction, node, width)
    parents = jax.tree.map(
        lambda x: logs.normalise(pick(x, choice.kept, -1), tuple(range(x.ndim - 1))), candidates
    )
    merged = lattice.share(weights + promise, moved)
    exact = ~moved.any() & ~problem.may_miss_a_ban(jnp.where(live, flat, 0))
    return parents, totals, _Merge(node, correction / guide.gamma, merged, exact)


class _Guide:
    """Backward messages on states, which estimate what a belief is worth from a step on."""

    def __init__(self, problem: Problem, context: list[Block]) -> None:
        self.problem, self.context = problem, context
        self.gamma = jnp.maximum(problem.gamma, GUIDE_GAMMA)
        self.chain = None
        self.is_rough: Array | bool = False
        if problem.schedule.num_moves(problem.schedule.chain) <= MAX_GUIDE_MOVES:
            self.chain = chain = chain_of(problem, problem.schedule.rules, has_goal(problem))[0]
            self.is_rough = not chain.wishful and ~chain.has_sure_moves
            share = jnp.where(self.is_rough, SOFTENING, 1)
            gains = chain.gains(share * problem.gamma, problem.log_priors)
            self.ahead = chain.backward(gains).ahead / share

    def luck(self, count: int, t: Array) -> Array:
        """Noise on the ranks, since a rough guide's favourites are alike, and far from others."""
        draws = lattice.uniforms(jnp.arange(count, dtype=jnp.uint32), t)
        return jnp.where(self.is_rough, -jnp.log(draws), 0)

    def promise(self, beliefs: Layer, count: int, t: Array) -> Array:
        """The log-message to each belief that step `t` starts from."""
        chain = self.chain
        if chain is None:
            return jnp.zeros(count)
        reached, ahead = jax.tree.map(lambda x: pick(x, t - 1), (self.context, self.ahead))

        def one(belief: list[Block]) -> Array:
            probs = joint.marginal(belief + reached, chain.states.axes).values.reshape(-1)
            return average(probs, ahead, chain.wishful)

        return jax.vmap(one, -1, axis_size=count)(beliefs)


def _features(beliefs: Layer, count: int) -> Array:
    parts = [block.values.reshape(-1, count) for block in beliefs]
    return jnp.concatenate(parts) if parts else jnp.ones((1, count))


def _pad(array: Array, length: int, value: float) -> Array:
    widths = [(0, 0)] * (array.ndim - 1) + [(0, length - array.shape[-1])]
    return jnp.pad(array, widths, constant_values=value)
