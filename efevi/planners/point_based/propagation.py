"""Value iteration on the upper bound's own beliefs, while they are few.

Once each posterior is written as a fixed mixture of corners and points, those form a finite problem
(Poupart, Kim and Kim, 2011). Its iterations are far cheaper than episodes, which matters most where
beliefs recur and the discount is close to 1.
"""

from typing import Any, NamedTuple

import numpy as np

from efevi.planners.point_based.upper import UpperBound

MOST_NUMBERS = 2**19
"""In the posteriors of all corners and points."""


class _System(NamedTuple):
    """A *node* is a corner or a point, and a *choice* is a node with an action."""

    rewards: np.ndarray
    """Shape (nodes, actions). It is −inf for a forbidden action."""
    mixtures: Any
    """A sparse matrix of shape (branches, nodes), for p(y) times the posterior."""
    choices: np.ndarray
    """The flat index of the choice that each branch belongs to."""


def propagate(upper: UpperBound, tolerance: float, most_steps: int) -> None:
    blocks = upper.blocks
    sources = [number for number in upper.numbers if blocks.is_built(number)]
    if sum(upper[n].count * blocks[n].width for n in sources) > MOST_NUMBERS or not sources:
        return
    targets = [way.target for number in sources for way in blocks[number].exits]
    numbers = list(dict.fromkeys(sources + targets))
    starts = np.cumsum([0, *(upper[number].count for number in numbers)])
    nodes = {n: slice(*starts[place : place + 2]) for place, n in enumerate(numbers)}
    values = np.full((starts[-1], blocks.pomdp.rewards.shape[1]), -np.inf)
    for number, own in nodes.items():
        values[own, upper[number].is_allowed] = upper[number].node_values
    rewards, mixtures, choices = _system(upper, sources, nodes, len(values))
    changing, is_allowed = values[: len(rewards)], rewards > -np.inf
    for _ in range(most_steps):
        blocks.budget.check()
        ahead = np.bincount(choices, (mixtures @ values).max(1), rewards.size)
        new = np.minimum(changing, rewards + blocks.pomdp.discount * ahead.reshape(rewards.shape))
        change = (changing[is_allowed] - new[is_allowed]).max()
        changing[:] = new
        if change <= tolerance:
            break
    for number in sources:
        upper[number].set_node_values(values[nodes[number], upper[number].is_allowed])


def _system(upper: UpperBound, sources: list[int], nodes: dict[int, slice], count: int) -> _System:
    from scipy.sparse import csr_array, vstack

    rewards, mixtures, choices = [], [], []
    for number in sources:
        block, beliefs = upper.blocks[number], upper[number].node_beliefs
        rewards.append(np.where(block.is_allowed, beliefs @ block.rewards, -np.inf))
        for target, (rows, branches), posteriors in block.posteriors(beliefs):
            weights, entries, places = upper[target].mixtures(posteriors)
            shape = (len(rows), count)
            mixtures.append(csr_array((weights, (entries, nodes[target].start + places)), shape))
            first_choices = (nodes[number].start + rows) * len(block.is_allowed)
            choices.append(first_choices + block.actions[branches])
    return _System(np.vstack(rewards), vstack(mixtures, "csr", float), np.concatenate(choices))
