"""The upper bound: action values at the beliefs that are certain, and at some others.

Values are convex in the belief. So if b = c b_j + rest, and the rest is nowhere negative, then

    Q(b, u) ≤ c Q(b_j, u) + Σ_x rest(x) Q(x, u)

This is the sawtooth bound, taken for each action. With c = 0 it is the fast informed bound.
"""

import numpy as np
from jaxtyping import Float, Int

from efevi.planners.point_based.branching import Beliefs, Block, Blocks
from efevi.planners.point_based.initial import InitialBounds
from efevi.planners.point_based.rows import Rows

SCORES_PER_CHUNK = 2**18
SMALLEST_RATIO, SMALLEST_GAIN = 1e-6, 1e-3
"""Floors that keep the fourth powers within float32. They affect only which point is tried."""
BYTES_PER_POINT = 150

ActionValues = Float[np.ndarray, "beliefs allowed_actions"]


class Points:
    """The upper bound within one block.

    The largest share c of a point b_j in a belief b is 1 / max(b_j / b), which is slow to find for
    every pair. The mean of (b_j / b)⁴ under b_j is one matrix product and ranks them almost alike,
    so c is found only for the two points that rank first. Any point gives a true bound.
    """

    def __init__(self, known_state: Float[np.ndarray, "block_size actions"]) -> None:
        self.is_allowed = np.isfinite(known_state).all(0)
        self.corners = corners = known_state[:, self.is_allowed]
        self.beliefs, self.values = Rows(corners.T[:0]), Rows(corners[:0])
        self._powers, self._handicaps = Rows(corners.T[:0]), Rows(corners[:0, 0])
        self._places: dict[float, int] = {}

    def action_values(self, beliefs: Beliefs) -> ActionValues:
        """The beliefs need not sum to 1, and their values scale with them."""
        values = beliefs @ self.corners
        return (
            values + self._sawteeth(beliefs)[2].min(0, initial=0) if len(self.beliefs) else values
        )

    def _sawteeth(self, beliefs: Beliefs) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For two points per belief: their places, shares, and what they add to each value."""
        points = self.beliefs.array[places := self._candidates(beliefs)]
        with np.errstate(all="ignore"):
            shares = np.fmin.reduce(beliefs / points, 2, keepdims=True)
        return places, shares, shares * (self.values.array[places] - points @ self.corners)

    @property
    def count(self) -> int:
        """Of the *nodes*, which are the corners and then the points."""
        return len(self.corners) + len(self.beliefs)

    @property
    def node_beliefs(self) -> Beliefs:
        return np.vstack([np.eye(len(self.corners), dtype=self.corners.dtype), self.beliefs.array])

    @property
    def node_values(self) -> ActionValues:
        return np.vstack([self.corners, self.values.array])

    def set_node_values(self, values: ActionValues) -> None:
        self.corners[:], self.values.array[:] = np.split(values, [len(self.corners)])
        self._handicaps.array[:] = self._handicaps_of(self.beliefs.array, self.values.array)

    def mixtures(self, beliefs: Beliefs) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each belief as a sum of nodes: the weights above 0, with their beliefs and nodes."""
        rows = np.arange(len(beliefs))
        nodes = np.broadcast_to(np.arange(len(self.corners)), beliefs.shape)
        if len(self.beliefs):
            places, shares, changes = self._sawteeth(beliefs)
            better = (beliefs @ self.corners + changes).max(2).argmin(0), rows
            rest = beliefs - shares[better] * self.beliefs.array[places[better]]
            beliefs, nodes = (
                np.c_[rest, shares[better]],
                np.c_[nodes, len(self.corners) + places[better]],
            )
        is_used = beliefs > 0
        return beliefs[is_used], is_used.nonzero()[0], nodes[is_used]

    def _candidates(self, beliefs: Beliefs) -> Int[np.ndarray, "2 beliefs"]:
        """The point with about the largest share in each belief, and the one that gains most."""
        largest = np.maximum(beliefs.max(1, keepdims=True), 1e-30)
        inverses = np.square(np.square(largest / np.maximum(beliefs, SMALLEST_RATIO * largest)))
        candidates = np.empty((2, len(beliefs)), int)
        size = max(16, SCORES_PER_CHUNK // len(self.beliefs))
        for first in range(0, len(beliefs), size):
            rows = slice(first, first + size)
            distances = inverses[rows] @ self._powers.array.T
            candidates[0, rows] = distances.argmin(1)
            distances *= self._handicaps.array
            candidates[1, rows] = distances.argmin(1)
        return candidates

    def _handicaps_of(self, beliefs: Beliefs, values: ActionValues) -> np.ndarray:
        """The inverse fourth power of how far each point lies below the corners."""
        gains = beliefs @ self.corners.max(1) - values.max(1)
        return np.maximum(gains / (np.abs(self.corners).max() + 1e-30), SMALLEST_GAIN) ** -4

    def tighten(
        self, beliefs: Beliefs, keys: np.ndarray, values: ActionValues, tolerance: float
    ) -> int:
        """Keep the values that lower the bound, one point per key. Returns the bytes added."""
        old = self.action_values(beliefs)
        values = np.minimum(old, values)
        if (is_corner := np.count_nonzero(beliefs, 1) == 1).any():
            self.corners[beliefs[is_corner].argmax(1)] = values[is_corner]
            self._handicaps.array[:] = self._handicaps_of(self.beliefs.array, self.values.array)
        is_better = (values.max(1) < old.max(1) - tolerance) & ~is_corner
        if not is_better.any():
            return 0
        beliefs, keys, values = beliefs[is_better], keys[is_better], values[is_better]
        places = np.array(
            [self._places.setdefault(key, len(self._places)) for key in keys.tolist()]
        )
        is_new, added = places >= len(self.beliefs), 0
        for rows, new in (
            (self.values, values),
            (self._handicaps, self._handicaps_of(beliefs, values)),
            (self._powers, np.where(beliefs > SMALLEST_RATIO / 10, beliefs, 0) ** 5),
            (self.beliefs, beliefs),
        ):
            rows.array[places[~is_new]] = new[~is_new]
            rows.extend(new[is_new])
            added += 2 * new[is_new].nbytes
        return added + BYTES_PER_POINT * int(is_new.sum())


class UpperBound:
    """`Points` for each block."""

    def __init__(self, blocks: Blocks, initial: InitialBounds) -> None:
        self.blocks, self._initial = blocks, initial
        self._points: dict[int, Points] = {}
        self.nbytes = 0

    def __getitem__(self, number: int) -> Points:
        if number not in self._points:
            corners = self._initial.known_state[self.blocks.states(number)].astype(
                self.blocks.dtype
            )
            self._points[number] = Points(corners)
            self.nbytes += corners.nbytes
        return self._points[number]

    @property
    def numbers(self) -> list[int]:
        return list(self._points)

    def look_ahead(self, block: Block, beliefs: Beliefs) -> tuple[np.ndarray, np.ndarray]:
        """The value of each action, and p(y) V(posterior) for each branch."""
        ahead = np.zeros((len(beliefs), len(block.actions)), beliefs.dtype)
        for target, pairs, posteriors in block.posteriors(beliefs):
            ahead[pairs] = self[target].action_values(posteriors).max(1)
        return block.action_values(beliefs, ahead), ahead

    def back_up(self, number: int, beliefs: Beliefs, keys: np.ndarray, tolerance: float) -> None:
        """The keys must differ from one another."""
        block = self.blocks[number]
        values = self.look_ahead(block, beliefs)[0][:, block.is_allowed]
        added = self[number].tighten(beliefs, keys, values, tolerance)
        self.nbytes += added
