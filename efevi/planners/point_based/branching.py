"""What one step can do to the beliefs of each block, as matrices.

A *branch* is an action with an outcome that can follow it. An *exit* is all the branches of a block
that lead to one block, so that their posteriors can be valued by one matrix product.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from efevi.planners.point_based.budget import Budget
from efevi.planners.point_based.tables import Pomdp

DENSE_ENOUGH = 40
"""A dense product is quicker than a sparse one up to about this many cells for each entry."""
SPARSE_CALL = 1000
"""What calling a sparse product costs, in entries."""
CHUNK = 2**21
"""The most numbers that the posteriors of one batch of beliefs should have."""
NEGLIGIBLE = 1e-12
"""A visited belief drops smaller probabilities, whose products would slow the processor."""

Beliefs = Float[np.ndarray, "beliefs block_size"]


class Exit(NamedTuple):
    target: int
    branches: slice
    """Its places among the block's branches."""
    columns: slice
    """Its places among the columns of a prediction."""
    moves: Int[np.ndarray, " branches"]
    """Which of the distinct predictions in those columns each branch follows from."""
    likelihoods: Float[np.ndarray, "branches target_size"]

    def of(self, predictions: np.ndarray) -> Float[np.ndarray, "beliefs moves target_size"]:
        return predictions[:, self.columns].reshape(len(predictions), -1, self.likelihoods.shape[1])

    def posteriors(self, predictions: np.ndarray, rows: np.ndarray, own: np.ndarray) -> np.ndarray:
        """p(y, x') for some beliefs, each with one of the exit's own branches."""
        joint = self.of(predictions)[rows, self.moves[own]]
        joint *= self.likelihoods[own]
        return joint


class _Step(NamedTuple):
    """One action's way from a block into another."""

    action: int
    moves: Any
    """p(x' | x), as a sparse matrix."""
    likelihoods: Float[np.ndarray, "outcomes target_size"]
    """p(y | x'), for the outcomes that can occur."""


class Block:
    """Some states, with everything that can follow a belief on them.

    Attributes
    ----------
    actions : int array, shape (branches,)
    chances : array, shape (states, branches)
        p(y | x, u).
    width : int
        How many numbers all the posteriors of one belief have.
    """

    def __init__(self, pomdp: Pomdp, states: np.ndarray, dtype: type, budget: Budget) -> None:
        from scipy.sparse import hstack

        self.states, self.discount = states, pomdp.discount
        self.is_allowed = pomdp.is_allowed[states].all(0)
        self.rewards: np.ndarray = pomdp.rewards[states].astype(dtype)
        self.exits: list[Exit] = []
        every_step, matrices = [], []
        for target, steps in _steps_by_target(pomdp, states, self.is_allowed, budget):
            every_step += steps
            matrices += self._add_exit(target, steps)
        self.actions = np.concatenate([[s.action] * len(s.likelihoods) for s in every_step])
        self.chances: np.ndarray = np.hstack(
            [s.moves @ s.likelihoods.T for s in every_step], dtype=dtype
        )
        self.width = sum(way.likelihoods.size for way in self.exits)
        self._by_action = (self.actions[:, None] == np.arange(len(self.is_allowed))).astype(dtype)
        self._moves: Any = hstack(matrices, format="csr", dtype=dtype)
        self._moves_forward = self._moves.T.tocsr()
        if np.prod(self._moves.shape) <= DENSE_ENOUGH * (self._moves.nnz + SPARSE_CALL):
            self._moves, self._moves_forward = self._moves.toarray(), None
        numbers = self.width + self.chances.size + self._by_action.size + 4 * self._moves.size
        budget.spend(numbers * self.chances.itemsize)

    def _add_exit(self, target: int, steps: list[_Step]) -> list[Any]:
        """Returns the distinct matrices of its moves. Actions that only sense share one."""
        places: dict[bytes, int] = {}
        matrices: list[Any] = []
        moves = []
        for _, matrix, likelihoods in steps:
            key = b"".join(part.tobytes() for part in (matrix.indptr, matrix.indices, matrix.data))
            if key not in places:
                places[key] = len(matrices)
                matrices.append(matrix)
            moves += [places[key]] * len(likelihoods)
        branch, column = (
            (self.exits[-1].branches.stop, self.exits[-1].columns.stop) if self.exits else (0, 0)
        )
        table = np.vstack([step.likelihoods for step in steps], dtype=self.rewards.dtype)
        branches = slice(branch, branch + len(table))
        columns = slice(column, column + len(matrices) * table.shape[1])
        self.exits.append(Exit(target, branches, columns, np.array(moves), table))
        return matrices

    def predict(self, beliefs: Beliefs) -> np.ndarray:
        """Σ_x b(x) p(x' | x, u), for every exit and action."""
        if self._moves_forward is None:
            return beliefs @ self._moves
        return np.ascontiguousarray((self._moves_forward @ beliefs.T).T)

    def before_move(self, values: np.ndarray) -> Float[np.ndarray, "rows block_size"]:
        """Σ_x' p(x' | x, u) values(x'), for values that are laid out like a prediction."""
        return (self._moves @ values.T).T

    def blank_predictions(self, count: int) -> np.ndarray:
        return np.zeros((count, self._moves.shape[1]), self.rewards.dtype)

    def posteriors(self, beliefs: Beliefs) -> Iterator[tuple[int, tuple[Any, Any], Beliefs]]:
        """For each exit: its target, the possible (belief, branch) pairs, and their p(y, x')."""
        predictions, is_possible = self.predict(beliefs), beliefs @ self.chances > 0
        for way in self.exits:
            rows, own = is_possible[:, way.branches].nonzero()
            if rows.size:
                pairs = (rows, own + way.branches.start)
                yield way.target, pairs, way.posteriors(predictions, rows, own)

    def action_values(self, beliefs: Beliefs, ahead: np.ndarray) -> np.ndarray:
        """Given p(y) V(posterior) for each branch. A forbidden action has −inf."""
        values = beliefs @ self.rewards + self.discount * (ahead @ self._by_action)
        values[:, ~self.is_allowed] = -np.inf
        return values

    def successors(
        self, beliefs: Beliefs, branches: np.ndarray
    ) -> Iterator[tuple[int, np.ndarray, Beliefs]]:
        """Follow one branch from each belief. Yields each block, who got there, and as what."""
        predictions = self.predict(beliefs)
        for way in self.exits:
            own = branches - way.branches.start
            if (rows := np.flatnonzero((own >= 0) & (branches < way.branches.stop))).size:
                joint = way.posteriors(predictions, rows, own[rows])
                joint /= joint.sum(1, keepdims=True)
                joint[joint < NEGLIGIBLE] = 0
                yield way.target, rows, joint


def _steps_by_target(
    pomdp: Pomdp, states: np.ndarray, is_allowed: np.ndarray, budget: Budget
) -> Iterator[tuple[int, list[_Step]]]:
    """For each block that can follow some states, the actions that lead there."""
    from scipy.sparse import csr_array

    probs = pomdp.moves.probs[:, states].T * is_allowed[:, None, None]
    actions, sources, _ = arcs = probs.nonzero()
    probs, reached = probs[arcs], pomdp.moves.indices[:, states].T[arcs]
    groups = pomdp.block_of[reached].astype(int) * len(is_allowed) + actions
    order = np.argsort(groups, kind="stable")
    runs, numbers = np.split(order, np.flatnonzero(np.diff(groups[order])) + 1), 0
    for target, own_runs in itertools.groupby(runs, lambda run: pomdp.block_of[reached[run[0]]]):
        (first, end), steps = pomdp.starts[target : target + 2], []
        for run in own_runs:
            action, places = actions[run[0]], reached[run] - first
            firsts = np.searchsorted(sources[run], np.arange(len(states) + 1))
            matrix = csr_array((probs[run], places, firsts), (len(states), end - first))
            rows, columns, chances = _likelihoods(pomdp, action, first, end, places)
            # Each outcome takes a row of likelihoods and a column of chances, in several copies.
            numbers += (rows.max() + 1) * (end - first + len(states))
            budget.check(extra_bytes=24 * numbers)
            likelihoods = np.zeros((rows.max() + 1, end - first))
            likelihoods[rows, columns] = chances
            steps.append(_Step(action, matrix, likelihoods))
        yield int(target), steps


def _likelihoods(
    pomdp: Pomdp, action: int, first: int, end: int, reached: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The entries of p(y | x') in a block's states reached, with the outcomes numbered anew."""
    column = action % pomdp.emissions.shape[2]
    outcomes, probs = (
        part[:, first:end, column] for part in (pomdp.emissions.indices, pomdp.emissions.probs)
    )
    is_reached = np.zeros(end - first, bool)
    is_reached[reached] = True
    entries = ((probs > 0) & is_reached).nonzero()
    return np.unique(outcomes[entries], return_inverse=True)[1], entries[1], probs[entries]


class Blocks:
    """The blocks by number, each built when it is first needed.

    The last number is the block of the states that the task can start in. No branch leads to it.
    """

    def __init__(self, pomdp: Pomdp, dtype: type, budget: Budget) -> None:
        self.pomdp, self.dtype, self.budget, self.start = pomdp, dtype, budget, pomdp.num_blocks
        self._built: dict[int, Block] = {}

    def states(self, number: int) -> np.ndarray:
        if number == self.start:
            return np.flatnonzero(self.pomdp.prior)
        return np.arange(*self.pomdp.starts[number : number + 2])

    def __getitem__(self, number: int) -> Block:
        if number not in self._built:
            self._built[number] = Block(self.pomdp, self.states(number), self.dtype, self.budget)
        return self._built[number]

    def prior_on(self, states: np.ndarray) -> tuple[int, Beliefs]:
        """The first belief given that it lies on some states, with the block that holds it."""
        own = self.pomdp.block_of[states]
        number = int(own[0]) if own.min() == own.max() else self.start
        members, weights = self.states(number), self.pomdp.prior[states]
        belief: np.ndarray = np.zeros((1, len(members)), self.dtype)
        belief[0, np.searchsorted(members, states)] = weights / weights.sum()
        return number, belief

    def is_built(self, number: int) -> bool:
        return number in self._built

    def chunks(self, number: int, count: int) -> Iterator[slice]:
        """Split the work on some beliefs of a block, and check the budget before each part."""
        size = max(1, CHUNK // self[number].width)
        for first in range(0, count, size):
            self.budget.check()
            yield slice(first, first + size)
