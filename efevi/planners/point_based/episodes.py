"""Simulate many episodes at once, to find the beliefs that are worth a backup."""

import collections
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
from jaxtyping import Float, Int

from efevi.planners.point_based.branching import Beliefs, Blocks
from efevi.planners.point_based.lower import LowerBound
from efevi.planners.point_based.upper import UpperBound

DEVIATION_RATES = (0, 0, 0.1, 0.1, 0.3, 1)
"""The share of its steps at which an episode leaves the policy. Each episode draws one."""
KINDS_OF_DEVIATION = (0.4, 0.4, 0.2)
"""The best action in a state drawn from the belief, a noisy best over all states, or any action."""
DEVIATION_NOISE, OPTIMIST_NOISE = 0.02, 0.06
"""The scale of the Gumbel noise on action values, as a share of the gap at the root."""
LIFETIME = 2
"""The mean length of an episode that follows the policy, in units of 1 / (1 − discount)."""
GAP_WANTED = 0.5
"""An optimist's episode ends where the gap could not keep that at the root above this share."""
REVEALED = 0.1
"""The chance at each of an optimist's steps that it learns the state, to improve the corners."""

Layer = dict[int, Beliefs]
"""The beliefs of one step, by block."""
Weights = Float[np.ndarray, "beliefs branches"]


class Guide(Protocol):
    def weights(self, t: int, block: int, beliefs: Beliefs, episodes: np.ndarray) -> Weights:
        """How likely each branch is to be followed. A row of zeros ends its episode."""

    def arrived(self, beliefs: Beliefs) -> None:
        """May change the beliefs that a step has led to."""


def simulate(
    blocks: Blocks,
    guide: Guide,
    starts: Sequence[tuple[int, Beliefs]],
    depth: int,
    rng: np.random.Generator,
) -> Iterator[Layer]:
    """The beliefs that one episode from each block and belief meets, step by step."""
    arrivals = collections.defaultdict(list)
    for episode, (number, belief) in enumerate(starts):
        arrivals[number].append((belief, np.array([episode])))
    for t in range(depth):
        if not arrivals:
            return
        present, arrivals, layer = arrivals, collections.defaultdict(list), {}
        for number, parts in present.items():
            beliefs, episodes = map(np.concatenate, zip(*parts, strict=True))
            layer[number] = beliefs
            for chunk in blocks.chunks(number, len(beliefs)):
                weights = guide.weights(t, number, beliefs[chunk], episodes[chunk])
                going = np.flatnonzero(weights.any(1)) + chunk.start
                branches = draw(rng, weights[going - chunk.start])
                for target, rows, after in blocks[number].successors(beliefs[going], branches):
                    guide.arrived(after)
                    arrivals[target].append((after, episodes[going[rows]]))
        yield layer


def draw(rng: np.random.Generator, weights: np.ndarray) -> Int[np.ndarray, " rows"]:
    totals = np.cumsum(weights, 1)
    return (totals > rng.random((len(totals), 1)) * totals[:, -1:]).argmax(1)


class Explorer:
    """Follows the policy so far, with deviations. Its beliefs raise the lower bound."""

    def __init__(
        self,
        lower: LowerBound,
        upper: UpperBound,
        count: int,
        gap: float,
        tolerance: float,
        rng: np.random.Generator,
    ) -> None:
        self.lower, self.upper, self.rng = lower, upper, rng
        self.noise, self.tolerance = DEVIATION_NOISE * gap, tolerance
        self.rates = rng.choice(DEVIATION_RATES, count)
        self.lengths = rng.exponential(LIFETIME / (1 - lower.blocks.pomdp.discount), count)

    def weights(self, t: int, number: int, beliefs: Beliefs, episodes: np.ndarray) -> Weights:
        block, own, rng = self.lower.blocks[number], self.lower[number], self.rng
        allowed = np.flatnonzero(block.is_allowed)
        known_state = self.upper[number].corners
        places, values = own.best(beliefs)
        optimistic = beliefs @ known_state
        goes_on = (optimistic.max(1) - values > self.tolerance) & (t < self.lengths[episodes])
        actions = own.actions.array[places]
        if (rows := np.flatnonzero(rng.random(len(beliefs)) < self.rates[episodes])).size:
            noise = rng.gumbel(size=(len(rows), len(allowed)))
            scores = [
                known_state[draw(rng, beliefs[rows])],
                optimistic[rows] + self.noise * noise,
                noise,
            ]
            kinds = np.searchsorted(np.cumsum(KINDS_OF_DEVIATION[:-1]), rng.random(len(rows)))
            actions[rows] = allowed[np.choose(kinds[:, None], scores).argmax(1)]
        return (beliefs @ block.chances) * ((block.actions == actions[:, None]) & goes_on[:, None])

    def arrived(self, beliefs: Beliefs) -> None:
        pass


class Optimist:
    """Takes the actions that the upper bound favours, toward the outcomes with the widest gaps.

    This is the rule of heuristic search value iteration (Smith and Simmons, 2004). Noise on the
    action values keeps the episodes apart.
    """

    def __init__(
        self, lower: LowerBound, upper: UpperBound, count: int, gap: float, rng: np.random.Generator
    ) -> None:
        self.lower, self.upper, self.gap, self.rng = lower, upper, gap, rng
        self.noise = OPTIMIST_NOISE * gap * np.linspace(0, 1, count)

    def weights(self, t: int, number: int, beliefs: Beliefs, episodes: np.ndarray) -> Weights:
        block = self.lower.blocks[number]
        values, highest = self.upper.look_ahead(block, beliefs)
        gaps = block.discount ** (t + 1) * (highest - self.lower.look_ahead(block, beliefs).ahead)
        excess = np.maximum(gaps - GAP_WANTED * self.gap * (beliefs @ block.chances), 0)
        noise = self.noise[episodes, None] * self.rng.gumbel(size=values.shape)
        return excess * (block.actions == (values + noise).argmax(1)[:, None])

    def arrived(self, beliefs: Beliefs) -> None:
        if (rows := np.flatnonzero(self.rng.random(len(beliefs)) < REVEALED)).size:
            states = draw(self.rng, beliefs[rows])
            beliefs[rows] = 0
            beliefs[rows, states] = 1
