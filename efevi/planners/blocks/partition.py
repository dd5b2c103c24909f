"""The graph algorithms behind blocks, in NumPy. They see only which entries are not 0."""

from typing import NamedTuple

import numpy as np

from efevi.planners.reach import reachable
from efevi.probability.tables import Sparse

MOST_PASSES = 64
"""The search for blocks gives up once it has read each state's columns this many times over."""


class Support(NamedTuple):
    """The next states and outcomes that are possible. A column may list one more than once."""

    successors: np.ndarray
    """Shape (moves, states, actions)."""
    outcomes: np.ndarray
    """Shape (emissions, states, actions or 1)."""

    def arcs(self, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What can follow some states: the next states, and a number for the action and outcome.

        Both have the shape (emissions, moves, states, actions).
        """
        reached, actions = self.successors[:, states], np.arange(self.successors.shape[2])
        outcomes = self.outcomes[:, reached, actions % self.outcomes.shape[2]]
        return np.broadcast_to(reached, outcomes.shape), outcomes.astype(int) * len(
            actions
        ) + actions


class ReachablePart(NamedTuple):
    """What a start can lead to, numbered anew."""

    states: np.ndarray
    outcomes: np.ndarray
    """The joint numbers of both, in order."""
    support: Support
    start: np.ndarray


def reachable_part(moves: Sparse, emissions: Sparse, start: np.ndarray) -> ReachablePart:
    """The tables are those of `efevi.model.flat`, and `start` lists joint states."""
    states = np.flatnonzero(reachable(moves, start))
    outcomes = np.unique(emitted := emissions.indices[:, states])
    numbers = places(states, moves.size)
    support = Support(numbers[moves.indices[:, states]], np.searchsorted(outcomes, emitted))
    return ReachablePart(states, outcomes, support, numbers[start])


def places(members: np.ndarray, count: int) -> np.ndarray:
    """For each number below `count`, its place in `members`, or −1."""
    found = np.full(count, -1, np.int32)
    found[members] = np.arange(len(members))
    return found


def finest_blocks(support: Support, start: np.ndarray, largest_share: float) -> np.ndarray | None:
    """Number the blocks of the finest partition in which every posterior lies within one.

    The states that can follow one block, by one action and with one outcome, are joined, until
    nothing changes. `start` counts as a further block. None if a block would hold more than
    `largest_share` of the states.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    count = support.successors.shape[1]
    blocks, work = np.arange(count), 0
    # A state whose every move is certain joins nothing by itself.
    random = np.flatnonzero((support.successors != support.successors[:1]).any((0, 2)))
    sources, owners = np.r_[random, start], np.r_[random, np.full(len(start), count)]
    while sources.size:
        reached, events = support.arcs(sources)
        groups = (events * (count + 1) + owners[:, None]).ravel()
        order = np.argsort(groups, kind="stable")
        members, same_group = blocks[reached.ravel()[order]], np.diff(groups[order]) == 0
        joins = same_group & (members[:-1] != members[1:])
        ends = (members[:-1][joins], members[1:][joins])
        graph = coo_array((np.ones(len(ends[0]), bool), ends), (blocks.max() + 1,) * 2)
        joined = connected_components(graph, directed=False)[1]
        blocks = joined[blocks]
        work += len(sources)
        if np.bincount(blocks).max() > max(1, count * largest_share) or work > MOST_PASSES * count:
            return None
        # Only a block that has just grown can join anything new.
        sources = np.flatnonzero(np.bincount(joined)[blocks] > 1)
        owners = blocks[sources]
    return blocks


def ranks_within(groups: np.ndarray, members: np.ndarray) -> np.ndarray:
    """Number the distinct members of each group from 0. Both arrays have an entry per mention."""
    span = int(members.max()) + 1
    pairs, mentions = np.unique(groups.astype(int) * span + members, return_inverse=True)
    firsts = np.searchsorted(pairs, pairs - pairs % span)
    return (np.arange(len(pairs)) - firsts)[mentions].reshape(members.shape)


def colouring(groups: np.ndarray, members: np.ndarray, count: int) -> np.ndarray:
    """A small number for each of `count` members, such that no two in one group share theirs.

    Each colour goes to a maximal independent set, which Luby's algorithm finds.
    """
    groups, members = np.divmod(np.unique(groups.astype(int) * count + members), count)
    groups = np.unique(groups, return_inverse=True)[1]
    priorities = np.random.default_rng(0).permutation(count)
    colours, colour = np.zeros(count, np.int32), 0
    while members.size:
        is_coloured = np.zeros(count, bool)
        open_groups, candidates = groups, members
        while candidates.size:
            highest = np.zeros(groups.max() + 1, int)
            np.maximum.at(highest, open_groups, priorities[candidates])
            wins = np.zeros(count, bool)
            wins[candidates] = True
            wins[candidates[priorities[candidates] < highest[open_groups]]] = False
            is_coloured |= wins
            is_settled = np.zeros(count, bool)
            is_settled[
                candidates[np.isin(open_groups, open_groups[wins[candidates]], kind="table")]
            ] = True
            open_groups, candidates = (
                part[~is_settled[candidates]] for part in (open_groups, candidates)
            )
        colours[is_coloured], colour = colour, colour + 1
        groups, members = (part[~is_coloured[members]] for part in (groups, members))
    return colours
