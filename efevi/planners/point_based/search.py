"""Rounds of simulated episodes and backups, which raise the lower bound and lower the upper."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from efevi.planners.point_based import roots
from efevi.planners.point_based.branching import Beliefs, Blocks
from efevi.planners.point_based.budget import Budget
from efevi.planners.point_based.episodes import GAP_WANTED, Explorer, Optimist, simulate
from efevi.planners.point_based.initial import InitialBounds
from efevi.planners.point_based.lower import AlphaVector, LowerBound, with_links
from efevi.planners.point_based.propagation import propagate
from efevi.planners.point_based.tables import Pomdp
from efevi.planners.point_based.upper import UpperBound

EXPLORERS, OPTIMISTS = 192, 32
"""The episodes of one round."""
LAST_DISCOUNT = 0.05
"""An explorer's episode ends once the discount has fallen this far."""
FIRST_DEPTH = 128
"""No episode of the first round is longer. The limit doubles at each round."""
LEAST_GAIN = 1e-3
"""A backup is kept if gaining so much at every step would close this share of the gap."""
MOST_PAUSE = 8
"""While explorers gain nothing, they sit out up to this many rounds."""
FEW_BLOCKS = 1000
SMALL_BLOCK = 24
"""With no larger block than this, float32 would be no quicker."""


class Search:
    """Both bounds, in one floating type."""

    def __init__(
        self,
        pomdp: Pomdp,
        initial: InitialBounds,
        dtype: type,
        budget: Budget,
        precision: float,
        seed: int,
    ) -> None:
        self.blocks, self.initial, self.budget = Blocks(pomdp, dtype, budget), initial, budget
        self.lower, self.upper = LowerBound(self.blocks, initial), UpperBound(self.blocks, initial)
        self.roots = roots.Roots(self.blocks, initial, precision)
        self.discount, self.precision = pomdp.discount, precision
        self.rng = np.random.default_rng(seed)
        self.rounding = rounding_error(initial, pomdp.discount, dtype)
        widest = max(pomdp.largest_block, int(np.count_nonzero(pomdp.prior)))
        self._probe = self.rng.standard_normal(widest)
        self._belief_bytes = pomdp.largest_block * np.dtype(dtype).itemsize
        self._durations = {Explorer: 0.0, Optimist: 0.0}

    @property
    def gap(self) -> float:
        lower, upper = self.roots.bounds
        return upper - lower

    def fits(self, room: float) -> bool:
        """Whether both bounds fit into so many bytes, with some to spare."""
        if self.lower.nbytes + self.upper.nbytes <= room:
            return True
        self.lower.recount()
        return self.lower.nbytes + self.upper.nbytes <= 0.9 * room

    def rounds(self, gap_wanted: float) -> Iterator[None]:
        """Improve the bounds, and yield after each round, until they are close enough."""
        widest_gap = self.initial.known_state.max() - self.initial.values.max(0).min()
        pause = next_turn = 0
        for number in itertools.count():
            deepest = FIRST_DEPTH * 2 ** min(number, 16)
            if self.gap > gap_wanted and number >= next_turn:
                before, depth = self.roots.bounds[0], steps_until(LAST_DISCOUNT, self.discount)
                self._round(Explorer, EXPLORERS, min(depth, deepest))
                has_gained = self.roots.bounds[0] - before > self.precision / 10
                pause = 0 if has_gained else min(2 * pause + 1, MOST_PAUSE)
                next_turn = number + 1 + pause
                yield
            if self.gap <= gap_wanted:
                return
            depth = steps_until(GAP_WANTED * self.gap / widest_gap, self.discount)
            self._round(Optimist, OPTIMISTS, min(depth, deepest))
            yield

    def _round(self, kind: type[Explorer | Optimist], most: int, depth: int) -> None:
        """Simulate episodes, and back up their beliefs from the last step to the first."""
        started, gap = self.budget.elapsed, self.gap
        count = self._affordable(most, depth, self._durations[kind])
        guide = (
            Explorer(self.lower, self.upper, count, gap, self.precision / 2, self.rng)
            if kind is Explorer
            else Optimist(self.lower, self.upper, count, gap, self.rng)
        )
        starts = self.roots.draw(self.rng, count)
        layers = list(
            simulate(self.blocks, guide, [(r.block, r.belief) for r in starts], depth, self.rng)
        )
        tolerance = (1 - self.discount) * max(self.precision / 4, LEAST_GAIN * gap)
        while layers:
            for number, beliefs in layers.pop().items():
                self.back_up(number, beliefs, tolerance, both=kind is Optimist)
        if kind is Optimist:
            propagate(self.upper, tolerance, steps_until(LAST_DISCOUNT**2, self.discount))
        for root in starts:
            roots.update(root, self.lower, self.upper, self.rounding)
        self._durations[kind] = (self.budget.elapsed - started) * most / count

    def _affordable(self, most: int, depth: int, duration: float) -> int:
        """Fewer episodes if their beliefs would fill the memory, or the round would be cut off."""
        by_memory = self.budget.bytes_left / 8 / (depth * self._belief_bytes)
        by_time = most * (self.budget.seconds - self.budget.elapsed) / (1.5 * duration + 1e-9)
        return int(max(1, min(most, by_memory, by_time)))

    def back_up(self, number: int, beliefs: Beliefs, tolerance: float, both: bool) -> None:
        # Beliefs that agree to about the precision of their type get the same key.
        digits = 8 if beliefs.dtype == np.float32 else 13
        keys = np.round(beliefs @ self._probe[: beliefs.shape[1]], digits)
        keys, distinct = np.unique(keys, return_index=True)
        for chunk in self.blocks.chunks(number, len(keys)):
            self.lower.back_up(number, beliefs[distinct[chunk]], tolerance)
            if both:
                self.upper.back_up(number, beliefs[distinct[chunk]], keys[chunk], tolerance)

    def back_up_the_prior(self) -> None:
        """If the start is seen to be one of several roots, also plan for acting before that."""
        pomdp, start = self.blocks.pomdp, self.blocks.start
        states = self.blocks.states(start)
        is_split = np.ptp(pomdp.first_view[states]) > 0
        if is_split and pomdp.num_blocks <= FEW_BLOCKS and self.lower.initial_vectors(start):
            self.lower.back_up(*self.blocks.prior_on(states), tolerance=0)

    def vectors(self) -> list[AlphaVector]:
        """Those of the policy: the ones in use, and all that their plans lead to."""
        at_roots = [root.vector for root in self.roots.open if root.vector is not None]
        return with_links([*at_roots, *self.lower.vectors()])


def steps_until(weight: float, discount: float) -> int:
    """After how many steps the discount has fallen to a weight."""
    return max(1, math.ceil(math.log(weight) / math.log(discount))) if discount else 1


def rounding_error(initial: InitialBounds, discount: float, dtype: type) -> float:
    """An allowance for what rounding does to a value, with an error at every step to come."""
    largest = max(np.abs(initial.known_state.max(1)).max(), np.abs(initial.values.max(0)).max())
    return float(2 * np.finfo(dtype).eps * largest / (1 - discount))
