"""Slow answers to judge a planner by: a wide beam search for G, and particles for q(u₁)."""

import numpy as np
from scipy.special import logsumexp, softmax

from comparisons.long.flat import FlatProblem, log

BEAM_WIDTH, PARTICLES = 3000, 4000
RUNS, AGREEMENT = 3, 0.03
"""An estimate of q(u₁) counts if this many runs are within this total variation of each other."""
PILOT_RUNS, RIDGE = 3, 1e-2
DECIMALS = 9
FAR = 1e6
"""Stands for an infinite loss in the values that only guide the search."""


def _state_values(problem: FlatProblem, gamma: float | None) -> np.ndarray:
    """What each state would be worth after each step if it stayed known, shape (steps, states).

    With `gamma`, later actions are drawn at that precision. Without, they are the best ones.
    """
    case, size = problem.case, len(problem.start)
    values = np.zeros((case.horizon, size))
    for t in range(case.horizon - 1, 0, -1):
        scores = np.maximum(problem.expand(np.eye(size), t)[1], -FAR)
        if problem.goal is not None and t == case.horizon - 1:
            scores = np.maximum(scores, -10)  # Some states of a belief may miss the goal.
        by_action = scores + problem.moves @ values[t]
        if gamma is None:
            values[t - 1] = (by_action - problem.prior_costs[:, None]).max(0)
        else:
            values[t - 1] = logsumexp(gamma * by_action + problem.log_prior[:, None], 0) / gamma
    return values


def _classes(beliefs: np.ndarray) -> np.ndarray:
    """A number for each belief, shared by those of the same support that agree to `DECIMALS`."""
    directions = np.random.default_rng(0).random((2, beliefs.shape[1]))
    keys = (beliefs @ directions[0]).round(DECIMALS) + 1j * ((beliefs > 0) @ directions[1]).round(9)
    return np.unique(keys, return_inverse=True)[1]


def _rank_within(groups: np.ndarray, merit: np.ndarray) -> np.ndarray:
    """For each entry, how many of its own group have more merit."""
    order = np.lexsort((-merit, groups))
    ranks = np.empty(len(order), int)
    ranks[order] = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    return ranks


def best_sequence(problem: FlatProblem, width: int = BEAM_WIDTH) -> list[int] | None:
    """The most probable sequence that a beam search and then a local search find, or None.

    Half of the beam is the best by score plus state values. The other half is shared evenly
    between the most probable states.
    """
    guide = _state_values(problem, None)
    beliefs, totals, paths = problem.start[None], np.zeros(1), np.zeros((1, 0), int)
    for t in range(problem.case.horizon):
        after, scores = problem.expand(beliefs, t)
        scores -= problem.prior_costs[:, None]
        actions, parents = np.nonzero(scores > -np.inf)
        if not len(actions):
            return None
        after, totals = after[actions, parents], (totals + scores)[actions, parents]
        merit = totals + after @ guide[t]
        distinct = np.flatnonzero(_rank_within(_classes(after), merit) == 0)
        overall = _rank_within(np.zeros(len(distinct)), merit[distinct])
        by_state = _rank_within(after[distinct].argmax(1), merit[distinct])
        kept = distinct[np.lexsort((overall, np.where(overall < width // 2, 0, by_state)))[:width]]
        beliefs, totals = after[kept], totals[kept]
        paths = np.column_stack([paths[parents[kept]], actions[kept]])
    return _improve_locally(problem, paths[totals.argmax()])


def _improve_locally(problem: FlatProblem, policy: np.ndarray, rounds: int = 12) -> list[int]:
    """Replace, insert or delete one action at a time, while that lowers the cost."""
    actions = range(len(problem.moves))
    for _ in range(rounds):
        edits = [
            edit
            for t in range(len(policy))
            for u in actions
            for edit in (
                [*policy[:t], u, *policy[t + 1 :]],
                [*policy[:t], u, *policy[t:-1]],
                [*policy[:t], *policy[t + 1 :], u],
            )
        ]
        rivals = np.concatenate([policy[None], np.unique(edits, axis=0)])
        beliefs, totals = np.tile(problem.start, (len(rivals), 1)), np.zeros(len(rivals))
        for t, taken in enumerate(rivals.T):
            after, scores = problem.expand(beliefs, t)
            beliefs = after[taken, np.arange(len(rivals))]
            totals += scores[taken, np.arange(len(rivals))] - problem.prior_costs[taken]
        if totals.max() < totals[0] + 1e-3:
            break
        policy = rivals[totals.argmax()]
    return policy.tolist()


def first_action_probs(problem: FlatProblem, particles: int = PARTICLES) -> np.ndarray | None:
    """q(u₁), pooled over independent runs, or None if they do not agree."""
    rng, guide = np.random.default_rng(0), _Guide(problem)
    for _ in range(PILOT_RUNS):
        guide.fit(_run_particles(problem, guide, particles // 4, rng)[1])
    runs = np.array([_run_particles(problem, guide, particles, rng)[0] for _ in range(RUNS)])
    if np.isneginf(runs.max(1)).any():
        return None
    probs = softmax(runs, 1)
    spread = np.abs(probs[:, None] - probs).sum(-1).max() / 2
    return softmax(logsumexp(runs, 0)) if spread <= AGREEMENT else None


class _Guide:
    """A guess of log Σ p(π) exp(−γ G(π)) over the steps that follow a belief b.

    It is the mean of the state values, plus a ridge regression on b and √b that is fitted to a
    pilot run, as in controlled sequential Monte Carlo (Heng et al., 2020).
    """

    def __init__(self, problem: FlatProblem) -> None:
        self.problem = problem
        self.values = problem.case.gamma * _state_values(problem, problem.case.gamma)
        self.fits: dict[int, tuple[np.ndarray, float]] = {}

    def __call__(self, beliefs: np.ndarray, t: int) -> np.ndarray:
        if t not in self.fits:
            return beliefs @ self.values[t]
        slopes, highest = self.fits[t]
        return beliefs @ self.values[t] + np.minimum(_features(beliefs) @ slopes, highest)

    def fit(self, layers: list[np.ndarray]) -> None:
        problem, gamma = self.problem, self.problem.case.gamma
        for t in reversed(range(len(layers) - 1)):
            after, scores = problem.expand(layers[t], t + 1)
            by_action = gamma * scores + self(after, t + 1) + problem.log_prior[:, None]
            errors = logsumexp(by_action, 0) - layers[t] @ self.values[t]
            usable = np.abs(errors) < FAR / 100
            if usable.any():
                x, errors = _features(layers[t][usable]), errors[usable]
                ridge = RIDGE * np.diag(np.arange(x.shape[1]) > 0)
                self.fits[t] = np.linalg.solve(x.T @ x + ridge, x.T @ errors), errors.max()


def _features(beliefs: np.ndarray) -> np.ndarray:
    return np.concatenate([np.ones_like(beliefs[..., :1]), beliefs, np.sqrt(beliefs)], -1)


def _run_particles(
    problem: FlatProblem, guide: _Guide, particles: int, rng: np.random.Generator
) -> tuple[np.ndarray, list[np.ndarray]]:
    """The log of an unbiased estimate of Z for each first action, and each step's particles.

    Equal beliefs are pooled, and the rest are thinned without replacement (Fearnhead and Clifford,
    2003). The guide sets only who is likely to be kept, so a poor one adds no bias.
    """
    case, count, layers = problem.case, len(problem.moves), []  # type: ignore[var-annotated]
    beliefs, log_weights, shares = problem.start[None], np.zeros(1), np.ones((1, count))
    for t in range(case.horizon):
        after, scores = problem.expand(beliefs, t)
        log_weights = log_weights + case.gamma * scores + problem.log_prior[:, None]
        actions, parents = np.nonzero(log_weights > -np.inf)
        if not len(actions):
            return np.full(count, -np.inf), layers
        after, log_weights = after[actions, parents], log_weights[actions, parents]
        shares = shares[parents] if t else np.eye(count)[actions]
        beliefs, log_weights, shares = _pooled(after, log_weights, shares)
        if len(beliefs) > particles and t < case.horizon - 1:
            promise = log_weights + guide(beliefs, t)
            chances = _inclusion_chances(_hedged(promise, beliefs.argmax(1)), particles)
            # In this order, each first action keeps very nearly its share of the promise.
            order = np.lexsort((promise - log(chances), shares.argmax(1)))
            marks = np.floor(rng.random() + np.cumsum(chances[order]))
            kept = order[np.diff(marks, prepend=0) > 0]
            log_weights = log_weights[kept] - log(chances[kept])
            beliefs, shares = beliefs[kept], shares[kept]
        layers.append(beliefs)
    return logsumexp(log_weights[:, None] + log(shares), 0), layers


def _pooled(
    beliefs: np.ndarray, log_weights: np.ndarray, shares: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Add up equal beliefs. `shares` splits each one's weight between the first actions."""
    classes = _classes(beliefs)
    totals = _log_totals(log_weights, classes)
    weighted = np.exp(log_weights - totals[classes]) * shares.T
    pooled = np.stack([np.bincount(classes, column) for column in weighted], 1)
    return beliefs[np.unique(classes, return_index=True)[1]], totals, pooled


def _hedged(log_promise: np.ndarray, states: np.ndarray) -> np.ndarray:
    """Give half of the promise evenly to the most probable states, in case the guide is wrong."""
    groups = np.unique(states, return_inverse=True)[1]
    within = log_promise - _log_totals(log_promise, groups)[groups] - np.log(groups.max() + 1)
    return np.logaddexp(log_promise - logsumexp(log_promise), within)


def _inclusion_chances(log_promise: np.ndarray, count: int) -> np.ndarray:
    """min(1, c × promise), with the c for which `count` entries are kept on average."""
    falling = np.sort(log_promise)[::-1]
    tails = np.logaddexp.accumulate(falling[::-1])[::-1][:count]
    log_scale = np.max(np.log(count - np.arange(count)) - tails)
    return np.exp(np.clip(log_promise + log_scale, -600, 0))


def _log_totals(logs: np.ndarray, groups: np.ndarray) -> np.ndarray:
    peaks = np.full(groups.max() + 1, -np.inf)
    np.maximum.at(peaks, groups, logs)
    return peaks + np.log(np.bincount(groups, np.exp(logs - peaks[groups])))
