"""The posterior over action sequences, on a lattice of predicted beliefs."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from efevi.errors import whole_number
from efevi.graph import edges, terms
from efevi.graph.states import average
from efevi.planners import lattice
from efevi.planners.chain import chain_of, has_goal
from efevi.planners.planner import Planner
from efevi.planners.problem import Problem, Report, Solution
from efevi.planners.trellis import Layers, Trellis, opening_sums, path_sums
from efevi.probability import joint, logs
from efevi.probability.joint import Block
from efevi.probability.tables import pick
from efevi.wiring import Form

UNMERGED_LEAVES = 16
"""A whole tree is scored as it is if it has at most this many leaves per unit of width."""
FEW_STATES, UNMERGED_LEAVES_IF_FEW = 64, 64
"""Over few states a larger tree is still quick to run, and far quicker to compile."""
MAX_GUIDE_MOVES = 2**22
GUIDE_GAMMA = 1e-2


@dataclasses.dataclass(frozen=True)
class OpenLoop(Planner):
    """pymdp's posterior over action sequences, on any model, in time linear in the horizon.

    Sequences that predict the same belief share a node. The answer is exact while the distinct
    beliefs of each step fit `width`. Past that, the least promising merge into their nearest
    kept belief, and `Plan.merged` says how much weight they held.

    Parameters
    ----------
    width : int
        The most beliefs kept at each step.
    """

    width: int = lattice.DEFAULT_WIDTH

    def __post_init__(self) -> None:
        self.__dict__["width"] = whole_number("width", self.width)

    def solve(self, problem: Problem, form: Form, support: int) -> Solution:
        count, horizon = problem.num_actions, problem.horizon
        is_small = problem.schedule.num_states(problem.schedule.steered) <= FEW_STATES
        most = self.width * (UNMERGED_LEAVES_IF_FEW if is_small else UNMERGED_LEAVES)
        depth = min(horizon, _depth_to_pass(count, self.width))
        if _depth_to_pass(count, most) > horizon:
            depth = horizon
        width = min(self.width, count**depth)
        if depth < horizon:
            problem = lattice.guarded(problem, _NO_GRADIENT, observations=False)
        search = _Search(problem, width)
        search.reserve(depth)
        leaves, openings = search.open(depth)
        if depth == horizon:
            return Trellis(problem, Report(search.exact), depth, openings, None)
        return search.extend(depth, leaves, openings)


def _depth_to_pass(actions: int, count: int) -> int:
    """The fewest steps that have more than `count` sequences. With one action, 1."""
    return next(d for d in itertools.count(1) if actions**d > count or actions == 1)


_NO_GRADIENT = (
    "OpenLoop merges equal beliefs at this horizon, so its gradient in B or in the belief would be "
    "wrong. Differentiate in A, C, gamma or epistemic, use VMP() where it is exact, or set width "
    f"to at least actions**horizon / {UNMERGED_LEAVES} so that nothing is merged."
)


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


class _Search:
    """Builds the lattice. Only blocks that actions can change are held per node.

    Nodes run along the last axis of each block, where the processor's vector units can use them.
    """

    def __init__(self, problem: Problem, width: int) -> None:
        self.problem, self.width = problem, width
        self.actions = jnp.arange(problem.num_actions, dtype=jnp.int32)
        groups, keeps_correlations = problem.groups(list(problem.schedule.transitions))
        self.exact: Any = keeps_correlations
        self.moving = [group for group in groups if set(group) & set(problem.schedule.steered)]
        self.still = [group for group in groups if group not in self.moving]

    def reserve(self, depth: int) -> None:
        problem, sizes = self.problem, self.problem.schedule.sizes
        count = problem.num_actions
        belief = sum(math.prod(sizes[edge] for edge in group) for group in self.moving)
        local = max(
            (
                math.prod(sizes[edge] for edge in axes if edge != edges.ACTION)
                for rule in problem.schedule.rules
                for axes in (rule.roots, rule.node.reads)
            ),
            default=0,
        )
        layered = depth < problem.horizon
        candidates = self.width * count if layered else 2 * count**depth
        problem.reserve(
            f"OpenLoop of width {self.width:,} on beliefs of {belief:,} numbers, with {count:,} "
            f"actions at horizon {problem.horizon:,},",
            candidates * (3 * belief + 2 * local + layered * (self.width + 5 * problem.horizon)),
            "Lower the width or the horizon, or raise memory_limit.",
        )
        self.context = problem.timeline(problem.blocks(self.still))

    def _expand(self, parents: list[Block], count: int, t: int | Array) -> list[Block]:
        """Each parent's belief after each action, with trailing axes (actions, parents)."""
        context = [
            Block(group, block.values[t])
            for group, block in zip(self.still, self.context, strict=False)
        ]

        def children(action: Array) -> list[Block]:
            def child(parent: list[Block]) -> list[Block]:
                return terms.predict(self.problem.schedule, parent + context, self.moving, action)

            return jax.vmap(child, -1, -1, axis_size=count)(parents)

        return jax.vmap(children, out_axes=-2)(self.actions)

    def _score(self, parents: list[Block], children: list[Block], t: Array, count: int) -> Array:
        """The score of each (action, parent). `t` is one step, or the step of each parent."""
        problem = self.problem

        def one(parent: list[Block], child: list[Block], t: Array, action: Array) -> Array:
            context = jax.tree.map(lambda x: pick(x, t), self.context)
            blocks = terms.as_previous(parent) + context + child
            local = terms.Local(blocks, {edges.ACTION: action}, problem.schedule.sizes)
            return terms.score(problem.schedule.rules, local, problem.step(t))

        each_parent = jax.vmap(one, (-1, -1, 0 if t.ndim else None, None), axis_size=count)
        return jax.vmap(each_parent, (None, -2, None, 0))(parents, children, t, self.actions)

    def open(self, depth: int) -> tuple[list[Block], Array]:
        """The belief and the score after every sequence of `depth` actions."""
        problem = self.problem
        counts = [problem.num_actions**t for t in range(depth)]
        layers = [jax.tree.map(lambda x: x[..., None], problem.blocks(self.moving))]
        expanded = []
        for t, count in enumerate(counts):
            expanded.append(self._expand(layers[-1], count, t))
            layers.append(_flatten(expanded[-1]))
        self.exact &= ~problem.may_miss_a_ban((layers, self.context))
        # One call scores all the levels, so that the rules are compiled once.
        times = jnp.asarray(np.repeat(np.arange(depth, dtype=np.int32), counts))
        scores = self._score(_concatenate(layers[:-1]), _concatenate(expanded), times, sum(counts))
        levels = enumerate(lax.split(scores, counts, 1))
        return layers[-1], path_sums([problem.weigh(jnp.int32(t), level) for t, level in levels])

    def extend(self, depth: int, leaves: list[Block], openings: Array) -> Trellis:
        """Merge, expand and score, one step at a time, from the opening to the horizon."""
        problem, count = self.problem, self.problem.num_actions
        capacity, used = self.width * count, len(openings)
        guide, log_priors = _Guide(problem), problem.log_priors

        def one_step(carry: tuple[list[Block], Array], t: Array) -> tuple[Any, Any]:
            parents, weights, merge = self._merge(*carry, guide, t)
            children = self._expand(parents, self.width, t)
            scores = problem.weigh(t, self._score(parents, children, t, self.width))
            weights = weights + logs.scale(problem.gamma, scores) + log_priors[t, :, None]
            weights = lax.stop_gradient(weights - logs.peak(weights)).reshape(-1)
            return (_flatten(children), weights), (scores, merge)

        weights = logs.scale(problem.gamma, openings) + opening_sums(log_priors, depth)
        start = (
            jax.tree.map(lambda x: _pad(x, capacity, 0), leaves),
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
        report = Report(self.exact & merges.exact.all(), merged=merges.merged.max())
        return _Approximate(problem, report, depth, openings + merges.correction[0, :used], layers)

    def _merge(
        self, candidates: list[Block], weights: Array, guide: "_Guide", t: Array
    ) -> tuple[list[Block], Array, _Merge]:
        """Choose a step's nodes among the candidates, and give them their forward weights."""
        problem, count = self.problem, len(weights)
        flat = lax.stop_gradient(_features(candidates, count))
        live = (weights > -jnp.inf) & (t < problem.steps_left)
        keys = lattice.fingerprints(jnp.arange(len(flat))[:, None], flat)
        twin = lattice.first_twins((keys[0].sum(0), keys[1].sum(0)), live)
        promise = guide.promise(candidates, self.context, count, t)
        rank = logs.segment_logsumexp(weights, twin, count) + promise
        choice = lattice.select(twin, live, rank, self.width)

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
        totals = logs.segment_logsumexp(weights + correction, node, self.width)
        parents = jax.tree.map(
            lambda x: logs.normalise(pick(x, choice.kept, -1), tuple(range(x.ndim - 1))), candidates
        )
        merged = lattice.share(weights + promise, moved)
        exact = ~moved.any() & ~problem.may_miss_a_ban(jnp.where(live, flat, 0))
        return parents, totals, _Merge(node, correction / guide.gamma, merged, exact)


class _Guide:
    """Backward messages on states, which estimate what a belief is worth from a step on."""

    def __init__(self, problem: Problem) -> None:
        self.gamma = jnp.maximum(problem.gamma, GUIDE_GAMMA)
        self.chain = None
        if problem.schedule.num_moves(problem.schedule.chain) <= MAX_GUIDE_MOVES:
            self.chain = chain_of(problem, problem.schedule.rules, has_goal(problem))[0]
            self.ahead = self.chain.backward(
                self.chain.gains(problem.gamma, problem.log_priors)
            ).ahead

    def promise(self, beliefs: list[Block], context: list[Block], count: int, t: Array) -> Array:
        """The log-message to each belief that step `t` starts from."""
        chain = self.chain
        if chain is None:
            return jnp.zeros(count)
        reached, ahead = jax.tree.map(lambda x: pick(x, t - 1), (context, self.ahead))

        def one(belief: list[Block]) -> Array:
            probs = joint.marginal(belief + reached, chain.states.axes).values.reshape(-1)
            return average(probs, ahead, chain.wishful)

        return jax.vmap(one, -1, axis_size=count)(beliefs)


def _flatten(children: list[Block]) -> list[Block]:
    return jax.tree.map(lambda x: x.reshape(*x.shape[:-2], -1), children)


def _concatenate(layers: Sequence[list[Block]]) -> list[Block]:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, -1), *layers)


def _features(beliefs: list[Block], count: int) -> Array:
    parts = [block.values.reshape(-1, count) for block in beliefs]
    return jnp.concatenate(parts) if parts else jnp.ones((1, count))


def _pad(array: Array, length: int, value: float) -> Array:
    widths = [(0, 0)] * (array.ndim - 1) + [(0, length - array.shape[-1])]
    return jnp.pad(array, widths, constant_values=value)
