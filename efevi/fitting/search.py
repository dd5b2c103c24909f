"""Find every participant's posterior mode, from several starts, all as one batch.

Points are z-scores, in which the prior is a standard normal. Each step is Newton's, with Fisher's
information for the curvature, corrected by BFGS's rule for what the last step showed.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from efevi.fitting.objective import Local, Objective
from efevi.fitting.rivals import Scores
from efevi.pytree import float_dtype

MAX_ITERATIONS = 200
CONVERGED = 0.05
"""A fit has converged if a further step is under this many standard errors."""
SHORTEST_STEP, LONGEST_STEP = 1e-6, 1.5
"""In standard deviations of the prior."""
SAME_PEAK = 1.0
"""A start that comes within so many standard errors of a better one is given up."""
NUDGE = 1e-2


class Posteriors(NamedTuple):
    """Laplace's approximation for each participant, in z-scores."""

    modes: np.ndarray
    precisions: np.ndarray
    scores: Scores
    converged: np.ndarray
    optima: np.ndarray
    """How many different peaks the starts led to."""

    @property
    def errors(self) -> np.ndarray:
        return np.sqrt(np.diagonal(np.linalg.inv(self.precisions), axis1=1, axis2=2))

    @property
    def log_posterior(self) -> np.ndarray:
        return self.scores.log_likelihood - (self.modes**2).sum(1) / 2

    @property
    def log_evidence(self) -> np.ndarray:
        return self.log_posterior - np.linalg.slogdet(self.precisions)[1] / 2


def find_posteriors(
    objective: Objective, at_medians: Local, starts: np.ndarray, report: Callable[[int], object]
) -> Posteriors:
    """`starts` are those besides the medians. `report` is told how many people just finished."""
    search, done = _Search(objective, at_medians, starts), 0
    for _ in range(MAX_ITERATIONS):
        if not search.is_running.any():
            break
        search.step()
        finished = int((~search.by_person(search.is_running).any(1)).sum())
        report(finished - done)
        done = finished
    return search.result()


class _Search:
    """One row for each participant and start. It minimises `cost`, the negative log-posterior."""

    def __init__(self, objective: Objective, at_medians: Local, starts: np.ndarray) -> None:
        self.objective, everybody = objective, objective.everybody
        self.starts, size = 1 + len(starts), starts.shape[1]
        self.people = np.tile(everybody, self.starts)
        self.points = np.vstack([np.zeros(size), starts]).repeat(len(everybody), 0)
        later = np.s_[len(everybody) :]
        others = [objective.local(self.people[later], self.points[later])] if len(starts) else []
        self.local = jax.tree.map(lambda *parts: np.concatenate(parts), at_medians, *others)
        self.cost, self.slope = _cost(self.points, self.local)
        self.is_alive = np.isfinite(self.cost)
        self.curvature = np.tile(np.eye(size), (len(self.points), 1, 1))
        self.curvature[self.is_alive] = self._precisions(np.flatnonzero(self.is_alive))
        self.reach = np.full(len(self.points), LONGEST_STEP)
        """The longest step that each row may take next."""
        self.rounding = np.finfo(float_dtype()).eps
        self.is_running = self.is_alive.copy()
        self._settle()

    def by_person(self, values: np.ndarray) -> np.ndarray:
        return np.stack(np.split(values, self.starts), 1)

    def step(self) -> None:
        rows = np.flatnonzero(self.is_running)
        steps = -_solve(self.curvature[rows], self.slope[rows])
        lengths = np.linalg.norm(steps, axis=1)
        steps *= np.minimum(1, self.reach[rows] / lengths)[:, None]
        lengths = np.minimum(lengths, self.reach[rows])
        tried = self.objective.local(self.people[rows], self.points[rows] + steps)
        cost, slope = _cost(self.points[rows] + steps, tried)

        is_better = cost < self.cost[rows] + 4 * self.rounding * np.abs(self.cost[rows])
        curvature = self.curvature[rows]
        if tried.information is not None:
            curvature[is_better] = np.eye(steps.shape[1]) + tried.information[is_better]
        # A long step that failed says little about the curvature here, and a short one met a kink.
        is_short = np.einsum("ri,rij,rj->r", steps, curvature, steps) < SAME_PEAK**2
        teaches = is_better | (is_short & np.isfinite(cost))
        self.curvature[rows[teaches]] = _bfgs(curvature, steps, slope - self.slope[rows])[teaches]
        widened = np.clip(2 * lengths, self.reach[rows], LONGEST_STEP)
        self.reach[rows] = np.where(is_better, widened, lengths / 3)

        def keep(old: np.ndarray, new: np.ndarray) -> None:
            old[rows[is_better]] = new[is_better]

        moved = (self.points[rows] + steps, cost, slope, tried)
        jax.tree.map(keep, (self.points, self.cost, self.slope, self.local), moved)
        self._settle()

    def _distances_left(self) -> np.ndarray:
        """The length of each row's next step, in standard errors."""
        return np.sqrt(np.sum(self.slope * _solve(self.curvature, self.slope), 1))

    def _settle(self) -> None:
        """Stop the rows that have arrived, are stuck, or are following a better one."""
        precise_enough = min(CONVERGED / 2, 8 * self.rounding**0.25)  # Finer in float64.
        self.is_running &= (self._distances_left() > precise_enough) & (self.reach > SHORTEST_STEP)
        points, cost, curvature = map(self.by_person, (self.points, self.cost, self.curvature))
        gaps = points[:, :, None] - points[:, None]
        is_near = np.einsum("pabi,pbij,pabj->pab", gaps, curvature, gaps) < SAME_PEAK**2
        is_better = (cost[:, None] < cost[:, :, None]) & self.by_person(self.is_alive)[:, None]
        self.is_alive &= ~(is_near & is_better).any(2).T.ravel()
        self.is_running &= self.is_alive

    def _precisions(self, rows: np.ndarray) -> np.ndarray:
        """Without Fisher's information, the Hessian comes from differences of the gradient."""
        size = self.points.shape[1]
        if self.local.information is not None or not size:
            information = self.local.information[rows] if size else np.zeros((len(rows), 0, 0))
            return np.eye(size) + information
        nudged = self.points[rows, None] + NUDGE * np.vstack([-np.eye(size), np.eye(size)])
        found = self.objective.local(self.people[rows].repeat(2 * size), nudged.reshape(-1, size))
        below, above = np.nan_to_num(found.slope).reshape(-1, 2, size, size).swapaxes(0, 1)
        hessian = (below - above).astype(float) / (2 * NUDGE)
        values, vectors = np.linalg.eigh((hessian + hessian.mT) / 2)
        return np.eye(size) + vectors * np.maximum(values, 0)[:, None] @ vectors.mT

    def result(self) -> Posteriors:
        everybody = self.objective.everybody
        cost = self.by_person(np.where(self.is_alive, self.cost, np.inf))
        best = cost.argmin(1) * len(everybody) + everybody
        return Posteriors(
            self.points[best],
            self._precisions(best),
            jax.tree.map(lambda values: values[best], self.local.scores),
            self._distances_left()[best] < CONVERGED,
            self.by_person(self.is_alive).sum(1),
        )


def _cost(points: np.ndarray, local: Local) -> tuple[np.ndarray, np.ndarray]:
    """The cost and its slope. Wherever the model fails, they are infinite and 0."""
    cost, slope = (points**2).sum(1) / 2 - local.scores.log_likelihood, points - local.slope
    is_sound = np.isfinite(cost + slope.sum(1))
    if local.information is not None:
        is_sound &= np.isfinite(local.information).all((1, 2))
    return np.where(is_sound, cost, np.inf), np.where(is_sound[:, None], slope, 0)


def _solve(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return np.linalg.solve(matrices, vectors[..., None])[..., 0]


def _bfgs(curvature: np.ndarray, steps: np.ndarray, changes: np.ndarray) -> np.ndarray:
    """The nearest curvature under which these steps give these changes of slope.

    Powell's damping keeps it positive where the cost bent the wrong way.
    """
    expected = np.einsum("rij,rj->ri", curvature, steps)
    foreseen, seen = ((steps * change).sum(1, keepdims=True) for change in (expected, changes))
    weight = 0.8 * foreseen / np.maximum(foreseen - seen, 0.8 * foreseen)
    changes = weight * changes + (1 - weight) * expected
    added = changes / np.sqrt((steps * changes).sum(1, keepdims=True))
    removed = expected / np.sqrt(foreseen)
    return curvature + added[:, :, None] * added[:, None] - removed[:, :, None] * removed[:, None]
