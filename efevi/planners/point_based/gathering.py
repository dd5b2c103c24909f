"""Gather a search's vectors into the arrays of a policy."""

import numpy as np

from efevi.model.inputs import to_device
from efevi.planners.point_based.lower import AlphaVector
from efevi.planners.point_based.search import Search
from efevi.planners.point_based.vectors import AlphaVectors
from efevi.pytree import float_dtype


def gather(search: Search, joint_states: int) -> tuple[AlphaVectors, ...]:
    """The vectors of the blocks, with the initial ones of all, and then those of the start."""
    blocks, pomdp, initial = search.blocks, search.blocks.pomdp, search.initial
    found = search.vectors()
    policies, states = initial.values.shape
    firsts = pomdp.starts[:-1]
    in_blocks = _Listing(
        blocks=np.tile(np.arange(pomdp.num_blocks), policies),
        actions=initial.actions[:, firsts].ravel(),
        offsets=(states * np.arange(policies)[:, None] + firsts).ravel(),
        values=initial.values.ravel(),
    )
    in_blocks.add([vector for vector in found if vector.block != blocks.start])
    gathered = [in_blocks.arrays(pomdp.joint_states, pomdp.starts, joint_states)]
    at_start = [vector for vector in found if vector.block == blocks.start]
    if at_start := at_start + search.lower.initial_vectors(blocks.start):
        listing, start = _Listing(*np.empty((4, 0), int)), blocks.states(blocks.start)
        listing.add(at_start, block=0)
        gathered.append(
            listing.arrays(pomdp.joint_states[start], np.r_[0, len(start)], joint_states)
        )
    return tuple(gathered)


class _Listing:
    """Vectors in any order, with their values end to end."""

    def __init__(
        self, blocks: np.ndarray, actions: np.ndarray, offsets: np.ndarray, values: np.ndarray
    ) -> None:
        self.blocks, self.actions, self.offsets, self.values = blocks, actions, offsets, [values]

    def add(self, vectors: list[AlphaVector], block: int | None = None) -> None:
        sizes = [sum(map(len, self.values)), *(len(vector.values) for vector in vectors)]
        own = [vector.block if block is None else block for vector in vectors]
        self.blocks = np.r_[self.blocks, np.array(own, int)]
        self.actions = np.r_[self.actions, np.array([vector.action for vector in vectors], int)]
        self.offsets = np.r_[self.offsets, np.cumsum(sizes)[:-1]]
        self.values += [vector.values for vector in vectors]

    def arrays(self, states: np.ndarray, starts: np.ndarray, joint_states: int) -> AlphaVectors:
        order, sizes = np.argsort(self.blocks, kind="stable"), np.diff(starts)
        block_of = np.full(joint_states, -1)
        block_of[states] = np.repeat(np.arange(len(sizes)), sizes)
        vector_starts = np.searchsorted(self.blocks[order], np.arange(len(starts)))
        indices = (
            states,
            starts,
            block_of,
            vector_starts,
            self.actions[order],
            self.offsets[order],
        )
        values = np.concatenate([*self.values, np.zeros(sizes.max())], dtype=float_dtype())
        arrays = to_device([*(part.astype(np.int32) for part in indices), values])
        return AlphaVectors(*arrays, largest=int(sizes.max()))  # type: ignore[misc]
