"""Transition tables of walkers whose moves can fail, in pymdp's layout."""

from collections.abc import Collection

import numpy as np

from comparisons.models import MOVES


def line(
    size: int, slip: float, steps: Collection[int] = (-1, 1), wraps: bool = False
) -> np.ndarray:
    """One action for each of `steps` along a line or a ring. A move that fails stays put."""
    reached, cells = np.arange(size)[:, None] + np.array(steps, int), np.eye(size)
    reached = reached % size if wraps else reached.clip(0, size - 1)
    return (1 - slip) * cells[:, reached] + slip * cells[..., None]


def grid(
    rows: int,
    columns: int,
    slip: float,
    *,
    walls: Collection[int] = (),
    traps: Collection[int] = (),
    veers: bool = True,
    can_wait: bool = False,
) -> np.ndarray:
    """Up, right, down, left and perhaps wait. A move that fails veers sideways, or stays put."""
    cells = np.arange(rows * columns)
    position, staying = np.stack(np.divmod(cells, columns)), np.eye(len(cells))[..., None]
    reached = np.stack(
        [
            np.ravel_multi_index(tuple(position + np.array(m)[:, None]), (rows, columns), "clip")
            for m in MOVES
        ],
        1,
    )
    sure = np.eye(len(cells))[:, np.where(np.isin(reached, list(walls)), cells[:, None], reached)]
    failed = (np.roll(sure, 1, -1) + np.roll(sure, -1, -1)) / 2 if veers else staying
    table = (1 - slip) * sure + slip * failed
    table = np.concatenate([table, staying], -1) if can_wait else table
    table[:, list(traps)] = staying[:, list(traps)]
    return table


def blurred(size: int, noise: float) -> np.ndarray:
    """A sensor of the state that, with probability `noise`, shows any value."""
    return (1 - noise) * np.eye(size) + noise / size


def one_hot(size: int, *places: int | np.integer) -> np.ndarray:
    return np.isin(np.arange(size), np.array(places)).astype(float)
