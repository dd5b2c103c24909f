"""Families that were written after `OpenLoop`'s search was fixed, to report on.

If a change to the search is ever chosen by its results on one of them, move that one to `tuning`.
"""

import numpy as np
from numpy.random import Generator

from comparisons.long.flat import Case
from comparisons.long.grids import blurred, grid, line, one_hot
from efevi import Model, Sparse


def moving_target(rng: Generator) -> Case:
    """C has a row per step: the prize circles a ring more slowly than the walker can."""
    places = (rng.integers(5, 25) + np.arange(80) // rng.integers(2, 6)) % 30
    C = 3 * np.eye(30)[places] + one_hot(30, 1)
    B = line(30, rng.uniform(0.05, 0.25), (-1, 0, 1), wraps=True)
    return Case(Model([blurred(30, 0.1)], [B], [C], [one_hot(30, 0)]), 80)


def two_rovers(rng: Generator) -> Case:
    """Two controls. Each rover has a small reward nearby, and a large one needs both far away."""
    pay = np.zeros((12, 12), int)
    pay[0] = pay[:, 0] = 1
    pay[rng.integers(8, 12) :, rng.integers(8, 12) :] = 2
    B = [line(12, rng.uniform(0.05, 0.3)) for _ in range(2)]
    A = [np.moveaxis(np.eye(3)[pay], -1, 0), blurred(12, 0.2)]
    C, D = [[0, 1, rng.uniform(2, 4)], None], [one_hot(12, 2), one_hot(12, 3)]
    return Case(Model(A, B, C, D, A_dependencies=[[0, 1], [0]]), 40)


def patrol(rng: Generator) -> Case:
    """A guard, whom no action moves, walks round the middle of a room. Meeting it costs."""
    route, prize = [6, 7, 8, 13, 18, 17, 16, 11], rng.choice([12, 19, 24])
    event = np.zeros((25, 8), int)
    event[prize], event[route, np.arange(8)] = 1, 2
    B = [grid(5, 5, rng.uniform(0.05, 0.2), can_wait=True), line(8, 0.1, (1,), wraps=True)]
    A, D = [np.moveaxis(np.eye(3)[event], -1, 0)], [one_hot(25, 0), one_hot(8, rng.integers(8))]
    return Case(Model(A, B, [[0, 2, -10]], D), 30)


def machine(rng: Generator) -> Case:
    """Run a machine gently or hard, or mend it. Its wear is hidden, and a mode is the choice."""
    wear = np.stack(
        [line(8, 1 - rng.uniform(*r), (1,))[..., 0] for r in ((0.03, 0.1), (0.2, 0.4))], 2
    )
    wear = np.concatenate([wear, line(8, 0.2, (-4,))], 2)
    made = np.outer(1 - np.arange(8) / 8, [0.5, 0.95, 0])
    mode = np.broadcast_to(np.eye(3)[:, None], (3, 3, 3))
    model = Model(
        [np.stack([1 - made, made]), blurred(8, 0.6)],
        [wear, mode],
        [[0, rng.uniform(2, 4)], None],
        [one_hot(8, 0), one_hot(3, 0)],
        A_dependencies=[[0, 1], [0]],
        B_action_dependencies=[[0], [0]],
    )
    return Case(model, 120)


def hill(rng: Generator) -> Case:
    """A car in a valley must swing back to climb out. Its speed and its place are coupled."""
    place = np.stack([line(13, 0.1, (speed,)) for speed in range(-2, 3)], 2)
    pull, slip = -np.sign(np.arange(13) - 5) * (np.arange(13) < 11), rng.uniform(0.1, 0.3)
    speed = np.stack([line(5, slip, [push + g for push in (-1, 0, 1)]) for g in pull], 1)
    C = rng.uniform(2, 4) * one_hot(13, 11, 12) + 0.3 * one_hot(13, 5)
    model = Model(
        [blurred(13, 0.1)],
        [place, speed],
        [C],
        [one_hot(13, 5), one_hot(5, 2)],
        A_dependencies=[[0]],
        B_dependencies=[[0, 1], [0, 1]],
    )
    return Case(model, 50)


def ladders(rng: Generator) -> Case:
    """A track with a short step and a throw of a die. Some cells carry the walker up or down."""
    ends = np.arange(40)
    ends[rng.choice(np.arange(3, 38), 8, replace=False)] = rng.integers(0, 39, 8)
    moves = np.dstack([line(40, 0.15, (1, -1)), line(40, 0, range(1, 5)).mean(2)])
    B = np.einsum("ij,jku->iku", np.eye(40)[:, ends], moves)
    C = 3 * one_hot(40, 39) + one_hot(40, rng.integers(5, 15))
    return Case(Model([blurred(40, 0.2)], [B], [C], [one_hot(40, 0)]), 60)


def marsh(rng: Generator) -> Case:
    """A hard goal across ground that is slippery in some patches and foggy in others."""
    is_wet, fog = rng.random(42) < 0.4, rng.choice([0.05, 0.7], 42)
    B = np.where(is_wet[:, None], *(grid(6, 7, slip, can_wait=True) for slip in (0.4, 0.02)))
    A, goal = (1 - fog) * np.eye(42) + fog / 42, one_hot(42, *rng.choice(np.arange(28, 42), 2))
    return Case(Model([A], [B], [-0.5 * rng.random(42)], [one_hot(42, 0)], goal=goal), 35)


def ledge(rng: Generator) -> Case:
    """The bottom row is forbidden, moves may stall, and rewards grow toward the edge."""
    C = np.outer([0.2, 0.5, 1, 0], rng.uniform(0, 2, 9)).ravel()
    C[27:] = -np.inf
    B = grid(4, 9, rng.uniform(0.1, 0.3), veers=False, can_wait=True)
    return Case(Model([np.eye(36)], [B], [C], [one_hot(36, rng.integers(9))]), 40, discount=0.97)


def random_sparse(rng: Generator) -> Case:
    """A random graph of 60 states, in which each action leads to one of three."""
    targets = np.argsort(rng.random((60, 60, 3)), 0)[:3]
    B = Sparse(targets, np.moveaxis(rng.dirichlet([0.4] * 3, (60, 3)), -1, 0), 60)
    A = Sparse.deterministic(rng.integers(0, 8, 60), 8)
    return Case(Model([A], [B], [2 * rng.normal(size=8)], [one_hot(60, 0)]), 200)


FAMILIES = (moving_target, two_rovers, patrol, machine, hill, ladders, marsh, ledge, random_sparse)
