"""The posterior over action sequences, on a lattice of predicted beliefs."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from efevi.errors import whole_number
from efevi.graph import edges, terms
from efevi.graph.states import average
from efevi.planners import lattice
from efevi.planners.chain import chain_of, has_goal
from efevi.planners.planner import Planner
from efevi.planners.problem import Problem, Report, Solution
from efevi.planners.trellis import Layers, Trellis, path_sums
from efevi.probability import joint, logs
from efevi.probability.joint import Block
from efevi.probability.tables import pick
from efevi.wiring import Form

UNMERGED_LEAVES = 16
"""A whole tree is scored as it is if it has at most this many leaves per unit of width."""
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
        if count > 1 and horizon * math.log(count) <= math.log(UNMERGED_LEAVES * self.width) + 1e-9:
            depth = horizon
        else:
            depth = next(
                d
                for d in range(1, horizon + 1)
                if count**d > self.width or count == 1 or d == horizon
            )
        width = min(self.width, count**depth)
        if depth < horizon:
            problem = lattice.guarded(problem, _NO_GRADIENT, observations=False)
        search = _Search(problem, width)
        search.reserve(depth)
        leaves, openings = search.open(depth)
        if depth == horizon:
            return Trellis(problem, Report(search.exact), depth, openings, None)
        return search.extend(depth, leaves, openings)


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
    """Builds the lattice. Only blocks that actions can change are held per node."""

    def __init__(self, problem: Problem, width: int) -> None:
        self.problem, self.width = problem, width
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

    def _expand(self, parents: list[Block], count: int, t: Any) -> list[Block]:
        """Each parent's belief after each action, with leading axes (parents, actions)."""
        context = [
            Block(group, block.values[t])
            for group, block in zip(self.still, self.context, strict=False)
        ]

        def child(parent: list[Block], action: Array) -> list[Block]:
            return terms.predict(self.problem.schedule, parent + context, self.moving, action)

        actions = jnp.arange(self.problem.num_actions, dtype=jnp.int32)
        return jax.vmap(lambda p: jax.vmap(lambda u: child(p, u))(actions), axis_size=count)(
            parents
        )

    def _score(self, parent: list[Block], children: list[Block], t: Array) -> Array:
        """The score of each action from one parent."""
        problem = self.problem
        fixed = terms.as_previous(parent) + jax.tree.map(lambda x: pick(x, t), self.context)

        def one(child: list[Block], action: Array) -> Array:
            local = terms.Local(fixed + child, {edges.ACTION: action}, problem.schedule.sizes)
            return problem.weigh(t, terms.score(problem.schedule.rules, local, problem.step(t)))

        return jax.vmap(one)(children, jnp.arange(problem.num_actions, dtype=jnp.int32))

    def open(self, depth: int) -> tuple[list[Block], Array]:
        """The belief and the score after every sequence of `depth` actions."""
        counts = [self.problem.num_actions**t for t in range(depth)]
        layers = [jax.tree.map(lambda x: x[None], self.problem.blocks(self.moving))]
        expanded = []
        for t, count in enumerate(counts):
            expanded.append(self._expand(layers[-1], count, t))
            layers.append(_flatten(expanded[-1]))
        self.exact &= ~self.problem.may_miss_a_ban((layers, self.context))
        # One call scores all the levels, so that the rules are compiled once.
        times = jnp.concatenate([jnp.full(n, t, jnp.int32) for t, n in enumerate(counts)])
        scores = jax.vmap(self._score)(_concatenate(layers[:-1]), _concatenate(expanded), times)
        return layers[-1], path_sums(lax.split(scores, counts))

    def extend(self, depth: int, leaves: list[Block], openings: Array) -> Trellis:
        """Merge, expand and score, one step at a time, from the opening to the horizon."""
        problem, count = self.problem, self.problem.num_actions
        capacity, used = self.width * count, len(openings)
        guide, log_priors = _Guide(problem), problem.log_priors

        def one_step(carry: tuple[list[Block], Array], t: Array) -> tuple[Any, Any]:
            parents, weights, merge = self._merge(*carry, guide, t)
            children = self._expand(parents, self.width, t)
            scores = jax.vmap(self._score, (0, 0, None), axis_size=self.width)(parents, children, t)
            weights = weights[:, None] + logs.scale(problem.gamma, scores) + log_priors[t]
            weights = lax.stop_gradient(weights - logs.peak(weights)).reshape(-1)
            return (_flatten(children), weights), (scores, merge)

        weights = logs.scale(problem.gamma, openings) + path_sums(list(problem.log_priors[:depth]))
        start = (
            jax.tree.map(lambda x: _pad(x, capacity, 0), leaves),
            _pad(lax.stop_gradient(weights), capacity, -jnp.inf),
        )
        _, (scores, merges) = lax.scan(one_step, start, problem.times[depth:])

        def into_next_step(part: Array) -> Array:
            return _pad(part[1:], len(part), 0).reshape(scores.shape)

        layers = Layers(
            merges.node[0, :used],
            scores + into_next_step(merges.correction),
            into_next_step(merges.node),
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
        keys = lattice.fingerprints(jnp.arange(flat.shape[1]), flat)
        twin = lattice.first_twins((keys[0].sum(1), keys[1].sum(1)), live)
        promise = guide.promise(candidates, self.context, count, t)
        rank = logs.segment_logsumexp(weights, twin, count) + promise
        choice = lattice.select(twin, live, rank, self.width)

        def nearest() -> tuple[Array, Array]:
            points = jnp.sqrt(flat)
            kept = pick(points, choice.kept)
            closeness = (
                jnp.matmul(points, kept.T, precision="highest") - (points**2).sum(1)[:, None]
            )
            node = jnp.where(choice.node >= 0, choice.node, lattice.best_column(closeness))
            return node, live & ~lattice.are_equal(flat, pick(flat, pick(choice.kept, node)))

        node, moved = lax.cond(
            choice.overflowed,
            nearest,
            lambda: (jnp.maximum(choice.node, 0), jnp.zeros(count, bool)),
        )
        gap = logs.finite(promise) - pick(logs.finite(promise), pick(choice.kept, node))
        correction = jnp.where(moved, gap, 0)
        totals = logs.segment_logsumexp(weights + correction, node, self.width)
        parents = jax.tree.map(lambda x: jax.vmap(logs.normalise)(pick(x, choice.kept)), candidates)
        merged = lattice.share(weights + promise, moved)
        exact = ~moved.any() & ~problem.may_miss_a_ban(jnp.where(live[:, None], flat, 0))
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

        return jax.vmap(one, axis_size=count)(beliefs)


def _flatten(children: list[Block]) -> list[Block]:
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), children)


def _concatenate(layers: Sequence[list[Block]]) -> list[Block]:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *layers)


def _features(beliefs: list[Block], count: int) -> Array:
    parts = [block.values.reshape(count, -1) for block in beliefs]
    return jnp.concatenate(parts, 1) if parts else jnp.ones((count, 1))


def _pad(array: Array, length: int, value: float) -> Array:
    widths = [(0, length - len(array))] + [(0, 0)] * (array.ndim - 1)
    return jnp.pad(array, widths, constant_values=value)
