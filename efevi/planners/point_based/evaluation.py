"""What a policy earns in simulated episodes, whose beliefs are kept within their blocks."""

import functools
import math

import numpy as np

from efevi.model.model import Model
from efevi.planners.point_based.branching import Beliefs, Blocks
from efevi.planners.point_based.budget import Budget
from efevi.planners.point_based.episodes import Weights, simulate
from efevi.planners.point_based.search import steps_until
from efevi.planners.point_based.tables import pomdp_of
from efevi.planners.point_based.vectors import AlphaVectors

LAST_DISCOUNT = 1e-3
EPISODES_AT_ONCE = 1024


def episode_steps(discount: float) -> int:
    """How long a policy's episode lasts by default."""
    return steps_until(LAST_DISCOUNT, discount)


def simulated_returns(
    model: Model, discount: float, vectors: tuple[AlphaVectors, ...], episodes: int, seed: int
) -> np.ndarray:
    own, rng = vectors[0], np.random.default_rng(seed)
    pomdp = pomdp_of(model, discount, math.inf, np.asarray(own.block_of))
    blocks = Blocks(pomdp, own.values.dtype.type, Budget(None, math.inf))
    follower = _Follower(blocks, vectors)

    @functools.cache
    def start(view: int) -> tuple[int, Beliefs]:
        return blocks.prior_on(np.flatnonzero((pomdp.first_view == view) & (pomdp.prior > 0)))

    views, returns = rng.choice(pomdp.first_view, episodes, p=pomdp.prior).tolist(), []
    for first in range(0, episodes, EPISODES_AT_ONCE):
        starts = list(map(start, views[first : first + EPISODES_AT_ONCE]))
        follower.returns = np.zeros(len(starts))
        for _ in simulate(blocks, follower, starts, episode_steps(discount), rng):
            pass
        returns.append(follower.returns)
    return np.concatenate(returns)


class _Follower:
    """Takes the policy's actions, and adds up what they are expected to pay."""

    def __init__(self, blocks: Blocks, vectors: tuple[AlphaVectors, ...]) -> None:
        self.blocks, self.returns = blocks, np.zeros(0)
        self._plans = functools.cache(
            lambda n: vectors[1].of_block(0) if n == blocks.start else vectors[0].of_block(n)
        )

    def weights(self, t: int, number: int, beliefs: Beliefs, episodes: np.ndarray) -> Weights:
        block, (actions, values) = self.blocks[number], self._plans(number)
        chosen = actions[(beliefs @ values.T).argmax(1)]
        self.returns[episodes] += block.discount**t * (beliefs * block.rewards.T[chosen]).sum(1)
        return (beliefs @ block.chances) * (block.actions == chosen[:, None])

    def arrived(self, beliefs: Beliefs) -> None:
        pass
