"""The bounds that need no search, by value iteration on states.

Iteration may stop at any time: adding the last step's least or greatest change, for all further
steps, gives a true bound (MacQueen, 1966).
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from efevi.planners.point_based.tables import Pomdp

ROUNDING = 1e-12


class InitialBounds(NamedTuple):
    known_state: Float[np.ndarray, "states actions"]
    """The upper bound: each action's value to an agent that sees the state from then on."""
    actions: Int[np.ndarray, "policies states"]
    values: Float[np.ndarray, "policies states"]
    """The lower bound: some policies that know only the block, and what they earn."""


def initial_bounds(pomdp: Pomdp, tolerance: float, is_late: Callable[[], bool]) -> InitialBounds:
    """One policy takes the best action of each block, and each other one repeats an action."""
    states, count = pomdp.rewards.shape
    iterate = partial(_iterate, np.zeros(states), pomdp.discount, tolerance, is_late)
    moves = _discounted_moves(pomdp)
    rewards = np.where(pomdp.is_allowed, pomdp.rewards, -np.inf).T.copy()

    def action_values(values: np.ndarray) -> np.ndarray:
        return (moves @ values).reshape(count, states) + rewards

    def earned(actions: np.ndarray) -> np.ndarray:
        rows = actions * states + np.arange(states)
        own_moves, own_rewards = moves[rows], rewards.ravel()[rows]
        return iterate(lambda values: own_moves @ values + own_rewards)[0]

    known_state = action_values(iterate(lambda values: action_values(values).max(0))[1]).T
    by_block = np.add.reduceat(known_state, pomdp.starts[:-1]).argmax(1)[pomdp.block_of]
    policies = [by_block]
    if pomdp.largest_block > 1 or np.count_nonzero(pomdp.prior) > 1:
        policies += [np.where(pomdp.is_allowed[:, u], u, by_block) for u in range(count)]
    return InitialBounds(known_state, np.array(policies), np.array(list(map(earned, policies))))


def _discounted_moves(pomdp: Pomdp) -> Any:
    """A sparse matrix with a row for each state, under each action in turn."""
    from scipy.sparse import csr_array

    reached, probs = pomdp.moves.indices.T.flatten(), pomdp.discount * pomdp.moves.probs.T.ravel()
    firsts = np.arange(0, len(reached) + 1, len(pomdp.moves.probs), dtype=np.int32)
    moves = csr_array((probs, reached, firsts), (pomdp.rewards.size, len(pomdp.rewards)))
    moves.eliminate_zeros()
    return moves


def _iterate(
    values: np.ndarray,
    discount: float,
    tolerance: float,
    is_late: Callable[[], bool],
    step: Callable[[np.ndarray], np.ndarray],
) -> tuple[np.ndarray, np.ndarray]:
    """A lower and an upper bound on the fixed point of `step`."""
    while True:
        before, values = values, step(values)
        change = (values - before) * (discount / (1 - discount))
        least, most = change.min(), change.max()
        if most - least <= max(tolerance, ROUNDING * np.abs(values).max()) or is_late():
            return values + least, values + most
