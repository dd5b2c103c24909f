"""How well a run of episodes went."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from efevi.agents.episodes import Episode


class Estimate(NamedTuple):
    """A mean with its 95% interval."""

    mean: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        if self.high == np.inf:
            return format(self.mean, spec)
        return f"{self.mean:{spec}} [{self.low:{spec}}, {self.high:{spec}}]"


@dataclasses.dataclass(frozen=True)
class Scores:
    """Means over all episodes, failed ones included.

    An episode succeeds if its last reward is positive. Success has a Wilson interval, and the
    other means a normal one. `seconds_per_decision` is a mean that includes compilation.
    """

    episodes: int
    success: Estimate
    steps: Estimate
    total_reward: Estimate
    seconds_per_decision: float


def score_episodes(episodes: Iterable[Episode]) -> Scores:
    """Summarise episodes as they are played, without keeping them."""
    rows = [
        (
            e.moments[-1].percept.reward > 0,
            len(e.actions),
            e.total_reward,
            sum(m.seconds for m in e.moments),
        )
        for e in episodes
    ]
    successes, steps, rewards, seconds = np.array(rows, float).T
    pace = float(seconds.sum() / max(steps.sum(), 1))
    return Scores(len(rows), _proportion(successes), _mean(steps), _mean(rewards), pace)


Z = 1.959964


def _mean(values: np.ndarray) -> Estimate:
    mean = float(values.mean())
    margin = float(Z * values.std(ddof=1) / np.sqrt(len(values))) if len(values) > 1 else np.inf
    return Estimate(mean, mean - margin, mean + margin)


def _proportion(hits: np.ndarray) -> Estimate:
    share, pull = float(hits.mean()), Z**2 / len(hits)
    centre = (share + pull / 2) / (1 + pull)
    margin = (pull * share * (1 - share) + pull**2 / 4) ** 0.5 / (1 + pull)
    return Estimate(share, max(centre - margin, 0), min(centre + margin, 1))
