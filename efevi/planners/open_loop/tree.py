"""Score every sequence of actions, merging nothing."""

import itertools
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from efevi.planners.methods import Method
from efevi.planners.open_loop.beliefs import Beliefs, Layer, flatten
from efevi.planners.solution import Report
from efevi.planners.trellis import Prefixes, Trellis
from efevi.probability import logs
from efevi.probability.joint import Block
from efevi.probability.tables import pick


def depth_to_pass(actions: int, count: float) -> int:
    """The fewest steps that have more than `count` sequences. With one action, 1."""
    return next(d for d in itertools.count(1) if actions**d > count or actions == 1)


def solve(beliefs: Beliefs, branch_depth: int) -> tuple[Trellis, Report]:
    """Score the whole tree, a branch at a time so that its beliefs never fill memory."""
    problem, (root, context) = beliefs.problem, beliefs.start()
    if branch_depth >= problem.horizon:
        prefixes, may_miss_a_ban = _score_branch(beliefs, root, context, ())
    else:
        trunks = list(_paths(problem.num_actions, problem.horizon - branch_depth)[0])
        prefixes, may_miss_a_ban = lax.map(partial(_score_branch, beliefs, root, context), trunks)
    report = Report(Method.TREE, ~may_miss_a_ban.any())
    return Trellis(problem, (jax.tree.map(jnp.ravel, prefixes), None)), report


def _score_branch(
    beliefs: Beliefs, root: Layer, context: list[Block], trunk: Sequence[Array]
) -> tuple[Prefixes, Array]:
    """The sequences that begin with the actions of `trunk`, and whether a ban may be missed."""
    problem, actions = beliefs.problem, beliefs.problem.num_actions
    counts = [actions ** max(t - len(trunk), 0) for t in range(problem.horizon)]
    parents, children = [root], []
    for t, count in enumerate(counts):
        children.append(beliefs.expand(parents[-1], count, context, t))
        parents.append(
            jax.tree.map(partial(pick, index=trunk[t], axis=-2), children[-1])
            if t < len(trunk)
            else flatten(children[-1])
        )

    times = jnp.asarray(np.repeat(np.arange(problem.horizon, dtype=np.int32), counts))
    moves, nodes = _paths(actions, problem.horizon - len(trunk))
    arcs = moves * len(times) + len(trunk) + nodes

    def by_step(scorer: Beliefs) -> tuple[Array, Array]:
        """The discounted scores of the trunk's steps, and of each (later step, sequence)."""
        # One call scores all the levels, so that the terms are compiled once.
        scores = scorer.score(_joined(parents[:-1]), _joined(children), len(times), context, times)
        scores = scorer.problem.discounted(times, scores)
        shared = jnp.array([pick(scores[:, t], action) for t, action in enumerate(trunk)])
        return shared, pick(scores.reshape(-1), arcs)

    def total(shared: Array, later: Array) -> Array:
        return shared.sum() + logs.add_rows(later)

    shared, later = by_step(beliefs)
    earliness = -total(
        problem.times[: len(trunk)] * logs.finite(shared),
        problem.times[len(trunk) :, None] * logs.finite(later),
    )
    goal_chances = total(*by_step(Beliefs(problem.reaching_goal))) if problem.goals else None
    prefixes = Prefixes(total(shared, later), goal_chances, earliness)
    return prefixes, problem.underflow.may_miss_a_ban((parents, context))


def _paths(actions: int, depth: int) -> tuple[np.ndarray, np.ndarray]:
    """For each (step, sequence), the action and the node that it leaves.

    Sequences are in pymdp's order: the first action changes slowest. Nodes are numbered level by
    level, and within a level as `flatten` leaves them.
    """
    widths = actions ** np.arange(depth, dtype=np.int32)[:, None]
    moves = np.arange(actions**depth, dtype=np.int32) // widths[::-1] % actions
    strides = (moves + 1) * widths
    return moves, strides.cumsum(0, dtype=np.int32) - strides


def _joined(layers: Sequence[Layer]) -> Layer:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, -1), *layers)
