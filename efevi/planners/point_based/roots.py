"""The beliefs that the first action is chosen in, and the best bounds so far on their values."""

import dataclasses

import numpy as np

from efevi.planners.point_based.branching import Beliefs, Blocks
from efevi.planners.point_based.initial import InitialBounds
from efevi.planners.point_based.lower import AlphaVector, LowerBound
from efevi.planners.point_based.tables import HIDDEN_BAN
from efevi.planners.point_based.upper import UpperBound


@dataclasses.dataclass
class Root:
    block: int
    belief: Beliefs
    chance: float
    lower: float
    upper: float
    vector: AlphaVector | None = None
    """The plan that earns `lower`, unless an initial one does."""


class Roots:
    """There is one root for each value of the factors that are seen from the start.

    Those whose initial bounds are within the tolerance need no search, and are only summed.
    """

    def __init__(self, blocks: Blocks, initial: InitialBounds, tolerance: float) -> None:
        pomdp = blocks.pomdp
        states = blocks.states(blocks.start)
        states = states[np.argsort(pomdp.first_view[states], kind="stable")]
        firsts = np.flatnonzero(np.diff(pomdp.first_view[states], prepend=-1))
        weights = pomdp.prior[states]
        chances = np.add.reduceat(weights, firsts)

        def is_even(values: np.ndarray) -> np.ndarray:
            return np.minimum.reduceat(values, firsts) == np.maximum.reduceat(values, firsts)

        def best_mean(values: np.ndarray, is_usable: np.ndarray | bool) -> np.ndarray:
            means = np.add.reduceat(weights[:, None] * values, firsts) / chances[:, None]
            return np.where(is_usable, means, -np.inf).max(1)

        lower = best_mean(initial.values.T[states], is_even(initial.actions.T[states]))
        upper = best_mean(initial.known_state[states], True)
        in_one_block = is_even(pomdp.block_of[states])
        allowed = np.logical_and.reduceat(pomdp.is_allowed[states], firsts)[~in_one_block]
        if not allowed.any(1).all() or (allowed != pomdp.is_allowed[states].all(0)).any():
            raise ValueError(HIDDEN_BAN)
        is_open = upper - lower > tolerance
        self._settled = chances[~is_open] @ np.c_[lower, upper][~is_open]
        self.open, ends = [], np.r_[firsts[1:], len(states)]
        for root in np.flatnonzero(is_open):
            block, belief = blocks.prior_on(states[firsts[root] : ends[root]])
            self.open.append(Root(block, belief, chances[root], lower[root], upper[root]))

    @property
    def bounds(self) -> tuple[float, float]:
        lower, upper = self._settled + sum(r.chance * np.r_[r.lower, r.upper] for r in self.open)
        return float(lower), float(upper)

    def draw(self, rng: np.random.Generator, count: int) -> list[Root]:
        """Roots to start episodes from, each by its share of the gap."""
        gaps = np.array([max(root.chance * (root.upper - root.lower), 0) for root in self.open])
        return [self.open[place] for place in rng.choice(len(gaps), count, p=gaps / gaps.sum())]


def update(root: Root, lower: LowerBound, upper: UpperBound, rounding: float) -> None:
    """Take over what the bounds now give, widened by their rounding error, if that is better."""
    own = lower[root.block]
    (place,), (value,) = own.best(root.belief)
    if float(value) - rounding > root.lower:
        root.vector, root.lower = own.vectors[place], float(value) - rounding
    highest = float(upper[root.block].action_values(root.belief).max())
    root.upper = min(root.upper, highest + rounding)
