"""A planning problem written out over joint states, in NumPy and float64."""

import functools
from typing import Any, NamedTuple

import numpy as np
from scipy.special import entr

import efevi


class Case(NamedTuple):
    """A model, and the arguments of `efevi.plan`."""

    model: efevi.Model
    horizon: int
    gamma: float = 1.0
    epistemic: float = 1.0
    discount: float = 1.0


class FlatProblem:
    """The tables of a case on its joint states. Beliefs are rows.

    Attributes
    ----------
    start : (states,)
    moves : (actions, states before, states after)
    sensors : list of (states, outcomes)
    preference : (steps, states), which is E[C] without its −inf entries
    banned : bool (steps, states), true where an outcome with C = −inf can occur
    masked : bool (states, actions)
    """

    def __init__(self, case: Case) -> None:
        model, self.case = case.model, case
        structure = model.structure
        self._values = np.indices([f.size for f in model.factors]).reshape(len(model.factors), -1)
        size = self._values.shape[1]
        self.start = functools.reduce(np.kron, map(_dense, model.D))
        self.moves = np.stack([self._move(columns) for columns in structure.factor_actions])
        self.sensors = [
            self._by_state(np.moveaxis(_dense(table), 0, -1), parents)
            for table, parents in zip(model.A, model.A_dependencies, strict=True)
        ]
        self.ambiguity = sum(entr(sensor).sum(1) for sensor in self.sensors)
        self.preference = np.zeros((case.horizon, size))
        self.banned = np.zeros((case.horizon, size), bool)
        for sensor, table in zip(self.sensors, model.C or (), strict=False):
            if table is not None:
                rows = np.atleast_2d(np.asarray(table, float))[: case.horizon]
                self.preference += np.nan_to_num(rows, neginf=0) @ sensor.T
                self.banned |= np.isneginf(rows) @ sensor.T > 0
        self.masked = np.zeros((size, model.num_actions), bool)
        if model.action_mask is not None:
            self.masked = ~self._by_state(model.action_mask, structure.mask_dependencies)
        self.goal = None
        if model.goal is not None:
            self.goal = self._by_state(model.goal, structure.goal_dependencies).astype(float)
        prior = np.ones(model.num_actions) if model.action_prior is None else model.action_prior
        self.log_prior = log(_dense(prior))

    def _by_state(self, table: Any, factors: Any) -> np.ndarray:
        """Replace a table's leading axes, one for each of `factors`, by the joint state."""
        return np.asarray(table)[tuple(self._values[list(factors)])]

    def _move(self, columns: np.ndarray) -> np.ndarray:
        model, move = self.case.model, np.ones((1, 1))
        for f, table in enumerate(model.B):
            to_last = np.moveaxis(_dense(table)[..., columns[f]], 0, -1)
            move = move * self._by_state(to_last, model.B_dependencies[f])[:, self._values[f]]
        return move

    def expand(self, beliefs: np.ndarray, t: int) -> tuple[np.ndarray, np.ndarray]:
        """The beliefs after each action, (actions, rows, states), and that step's share of −G."""
        case, after = self.case, beliefs @ self.moves
        scores = after @ self.preference[t]
        if case.epistemic:
            entropy = sum(_entropy(after @ sensor) for sensor in self.sensors)
            scores += case.epistemic * (entropy - after @ self.ambiguity)
        if self.goal is not None and t == case.horizon - 1:
            scores += log(after @ self.goal)
        forbidden = (after @ self.banned[t] > 0) | (beliefs @ self.masked > 0).T
        return after, np.where(forbidden, -np.inf, case.discount**t * scores)

    def efe(self, policy: Any) -> float:
        """G of one sequence, which is infinite if it breaks a constraint."""
        belief, total = self.start[None], 0.0
        for t, action in enumerate(policy):
            after, scores = self.expand(belief, t)
            belief, total = after[action], total - scores[action, 0]
        return total

    @property
    def prior_costs(self) -> np.ndarray:
        """−log p(u) / γ for each action, less the least of them. All are 0 without a prior."""
        return (self.log_prior.max() - self.log_prior) / self.case.gamma

    def cost(self, policy: Any) -> float:
        """G plus the prior's costs, which the most probable sequence minimises."""
        return self.efe(policy) + self.prior_costs[list(policy)].sum()


def log(probs: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return np.log(probs)


def _entropy(probs: np.ndarray) -> np.ndarray:
    return -np.einsum("...i,...i", probs, np.log(probs + np.finfo(float).tiny))


def _dense(table: Any) -> np.ndarray:
    """A table in float64, with columns that sum to 1 at that precision."""
    table = np.asarray(table.to_dense() if isinstance(table, efevi.Sparse) else table, float)
    return table / table.sum(0)
