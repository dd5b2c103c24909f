"""Families that were written after `OpenLoop`'s search was fixed, to report on.

If a change to the search is ever chosen by its results on one of them, move that one to `tuning`.
"""

import numpy as np
from numpy.random import Generator

from comparisons.long.flat import Case
from comparisons.long.grids import blurred, grid, line, one_hot
from comparisons.models import random_model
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


def battery(rng: Generator) -> Case:
    """A charge that runs down slows the robot, and is restored only at home. It is discounted."""
    slips, drain = (0.8, 0.3, 0.1, 0.05), rng.uniform(0.05, 0.2)
    place = np.stack([line(10, slip, (-1, 0, 1)) for slip in slips], 2)
    charge = np.repeat(line(4, 1 - drain, (-1,))[:, None], 10, 1)
    charge[:, 0] = line(4, 0.3, (1,))
    model = Model(
        [np.eye(10), blurred(4, 0.3)],
        [place, charge],
        [rng.uniform(2, 4) * one_hot(10, rng.integers(5, 10)), [-2, 0, 0, 0.3]],
        [one_hot(10, 1), one_hot(4, 2)],
        A_dependencies=[[0], [1]],
        B_dependencies=[[0, 1], [0, 1]],
    )
    return Case(model, 60, discount=0.98)


def patrol(rng: Generator) -> Case:
    """A guard, whom no action moves, walks round the middle of a room. Meeting it costs."""
    route, prize = [6, 7, 8, 13, 18, 17, 16, 11], rng.choice([12, 19, 24])
    event = np.zeros((25, 8), int)
    event[prize], event[route, np.arange(8)] = 1, 2
    B = [grid(5, 5, rng.uniform(0.05, 0.2), can_wait=True), line(8, 0.1, (1,), wraps=True)]
    A, D = [np.moveaxis(np.eye(3)[event], -1, 0)], [one_hot(25, 0), one_hot(8, rng.integers(8))]
    return Case(Model(A, B, [[0, 2, -10]], D), 30)


def thin_ice(rng: Generator) -> Case:
    """Holes must never be risked, and a hard goal lies past them. A move may go two cells."""
    sure = grid(5, 7, 0, can_wait=True)
    B = 0.85 * sure + 0.15 * np.einsum("iju,jku->iku", sure, sure)
    C = -0.1 * rng.random(35)
    C[rng.choice([9, 10, 11, 16, 17, 18, 23, 24, 25], 3, replace=False)] = -np.inf
    goal = one_hot(35, rng.choice([13, 27, 33]))
    return Case(Model([np.eye(35)], [B], [C], [one_hot(35, 0)], goal=goal), 30)


def rooms(rng: Generator) -> Case:
    """Four rooms in sparse tables, with a reward in each that is larger the further it is."""
    cells = np.arange(121).reshape(11, 11)
    walls = np.setdiff1d([cells[5], cells[:, 5]], [27, 57, 63, 93])
    spots = [rng.choice(cells[r : r + 5, c : c + 5].ravel()) for r in (0, 6) for c in (0, 6)]
    found = np.zeros(121, int)
    found[spots] = 1, 2, 3, 4
    B = Sparse.from_dense(grid(11, 11, rng.uniform(0.03, 0.15), walls=walls, can_wait=True))
    A = Sparse.deterministic(found, 5)
    return Case(Model([A], [B], [[0, 1, 2, 2.5, 5]], [one_hot(121, 12)]), 45)


def stock(rng: Generator) -> Case:
    """Order up to three items a step against a random demand, with a prior against large orders."""
    order, demand = line(20, 0.1, range(4)), line(20, 0, (0, -1, -2, -3)) @ rng.dirichlet([4] * 4)
    C = -0.3 * np.abs(np.arange(20) - rng.integers(5, 15)) - 3 * one_hot(20, 0)
    B, prior = np.einsum("ij,jku->iku", demand, order), [0.4, 0.3, 0.2, 0.1]
    return Case(Model([blurred(20, 0.3)], [B], [C], [one_hot(20, 2)], action_prior=prior), 200)


def adrift(rng: Generator) -> Case:
    """The start is anywhere in the top rows, and a current runs to the right."""
    current = grid(6, 7, rng.uniform(0.6, 0.9), veers=False)[..., 1]
    B = np.einsum("ij,jku->iku", current, grid(6, 7, 0.05))
    harbour, *rocks = rng.choice(np.arange(14, 42), 4, replace=False)
    C, D = 4 * one_hot(42, harbour) - 2 * one_hot(42, *rocks), one_hot(42, *range(14)) / 14
    return Case(Model([blurred(42, 0.1)], [B], [C], [D]), 35)


def random_coupled(rng: Generator) -> Case:
    """Three factors with sharp random tables, each of which the one before it drives."""
    model = random_model(
        int(rng.integers(2**31)),
        (4, 3, 3),
        (5, 3),
        (3, 1, 1),
        concentration=0.05,
        B_dependencies=[[0], [0, 1], [1, 2]],
    )
    return Case(model, 100)


FAMILIES = (
    moving_target,
    two_rovers,
    battery,
    patrol,
    thin_ice,
    rooms,
    stock,
    adrift,
    random_coupled,
)
