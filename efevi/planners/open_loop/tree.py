"""Score every sequence of actions up to some depth, merging nothing."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from efevi.planners.open_loop.beliefs import Beliefs, Layer, flatten
from efevi.probability import logs
from efevi.probability.joint import Block
from efevi.probability.tables import pick


class Tree(NamedTuple):
    """Sequences are in pymdp's order: the first action changes slowest."""

    scores: Array
    leaves: Layer
    may_miss_a_ban: Array


def depth_to_pass(actions: int, count: float) -> int:
    """The fewest steps that have more than `count` sequences. With one action, 1."""
    return next(d for d in itertools.count(1) if actions**d > count or actions == 1)


def grow(
    beliefs: Beliefs, root: Layer, context: list[Block], depth: int, trunk: Sequence[Array] = ()
) -> Tree:
    """All sequences of `depth` actions that begin with those of `trunk`."""
    problem, actions = beliefs.problem, beliefs.problem.num_actions
    counts = [actions ** max(t - len(trunk), 0) for t in range(depth)]
    parents, children = [root], []
    for t, count in enumerate(counts):
        children.append(beliefs.expand(parents[-1], count, context, t))
        taken = trunk[t] if t < len(trunk) else None
        parents.append(flatten(children[-1]) if taken is None else _after(children[-1], taken))

    # One call scores all the levels, so that the rules are compiled once.
    times = jnp.asarray(np.repeat(np.arange(depth, dtype=np.int32), counts))
    scores = beliefs.score(_joined(parents[:-1]), _joined(children), len(times), context, times)
    moves, nodes = _paths(actions, depth - len(trunk))
    steps = pick(scores.reshape(-1), moves * len(times) + len(trunk) + nodes[:-1])
    totals = logs.add_rows(problem.weigh(problem.times[len(trunk) : depth, None], steps))
    for t, action in enumerate(trunk):
        totals += problem.weigh(problem.times[t], pick(scores[:, t], action))
    return Tree(
        totals,
        jax.tree.map(lambda x: pick(x, nodes[-1] - nodes[-1, 0], -1), parents[-1]),
        problem.may_miss_a_ban((parents, context)),
    )


def score_all(
    beliefs: Beliefs, root: Layer, context: list[Block], branch_depth: int
) -> tuple[Array, Array]:
    """The whole tree's scores, a branch at a time so that its beliefs never fill memory."""
    horizon, actions = beliefs.problem.horizon, beliefs.problem.num_actions

    def branch(trunk: Sequence[Array]) -> tuple[Array, Array]:
        tree = grow(beliefs, root, context, horizon, trunk)
        return tree.scores, tree.may_miss_a_ban

    if branch_depth >= horizon:
        return branch(())
    scores, doubts = lax.map(branch, list(_paths(actions, horizon - branch_depth)[0]))
    return scores.reshape(-1), doubts.any()


def _paths(actions: int, depth: int) -> tuple[np.ndarray, np.ndarray]:
    """For each sequence, its action at each step, and its node before and after each step.

    Nodes are numbered level by level, and within a level as `flatten` leaves them.
    """
    widths = actions ** np.arange(depth, dtype=np.int32)[:, None]
    moves = np.arange(actions**depth, dtype=np.int32) // widths[::-1] % actions
    return moves, np.pad(((moves + 1) * widths).cumsum(0, dtype=np.int32), ((1, 0), (0, 0)))


def _after(children: Layer, action: Array) -> Layer:
    return jax.tree.map(lambda values: pick(values, action, -2), children)


def _joined(layers: Sequence[Layer]) -> Layer:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, -1), *layers)
