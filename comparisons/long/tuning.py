"""The families on which `OpenLoop`'s search was developed. They are no evidence for it."""

import numpy as np
from numpy.random import Generator

from comparisons.long.flat import Case
from comparisons.long.grids import blurred, grid, line, one_hot
from comparisons.models import random_model
from efevi import Model, Sparse


def ring(rng: Generator) -> Case:
    """Three decoys near the start, and the best reward across the ring."""
    C = 3.0 * one_hot(48, 24)
    C[rng.choice(np.r_[2:12, 38:47], 3, replace=False)] = rng.uniform(0.5, 2, 3)
    B = line(48, rng.uniform(0.05, 0.25), (-1, 0, 1), wraps=True)
    return Case(Model([blurred(48, 0.05)], [B], [C], [one_hot(48, 0)]), 100)


def pits(rng: Generator) -> Case:
    """Pits that are never left, on a grid where moves veer."""
    *traps, prize = rng.choice(np.arange(3, 64), 6, replace=False)
    B = grid(8, 8, rng.uniform(0.05, 0.2), traps=traps)
    C = 3 * one_hot(64, prize) - 2 * one_hot(64, *traps)
    return Case(Model([np.eye(64)], [B], [C], [one_hot(64, 0)]), 40)


def key_and_door(rng: Generator) -> Case:
    """The prize lies behind a door that opens only for the key. Two coupled factors."""
    slip, walls = rng.uniform(0.05, 0.2), [3, 9, 21, 27]
    moves = [grid(5, 6, slip, walls=closed, veers=False) for closed in ([*walls, 15], walls)]
    key = np.zeros((2, 30, 2, 1))
    key[0, :, 0] = key[1, :, 1] = 1
    key[:, rng.choice([2, 24, 26]), 0, 0] = 0, 1
    C = 4 * one_hot(30, rng.choice([5, 29])) + one_hot(30, 7)
    model = Model(
        [np.eye(30)],
        [np.stack(moves, 2), key],
        [C],
        [one_hot(30, 0), [1, 0]],
        A_dependencies=[[0]],
        B_dependencies=[[0, 1], [0, 1]],
    )
    return Case(model, 40)


def hidden_prize(rng: Generator) -> Case:
    """One of three cells pays, and a fourth shows which. The context is a second factor."""
    *arms, cue = rng.choice(np.arange(1, 30), 4, replace=False)
    pay, hint = np.zeros((3, 30, 3)), np.full((3, 30, 3), 1 / 3)
    pay[0], hint[:, cue] = 1, blurred(3, 0.1)
    pay[:, arms] = np.stack([np.zeros((3, 3)), np.eye(3), 1 - np.eye(3)])
    B = [grid(5, 6, rng.uniform(0.05, 0.2)), np.eye(3)[..., None]]
    D = [one_hot(30, 0), rng.dirichlet([3] * 3)]
    return Case(Model([pay, hint], B, [[0, 4, -1], [0, 0, 0]], D), 30)


def errand(rng: Generator) -> Case:
    """Earn near the start, but be in the far corner at the last step."""
    C = rng.uniform(0.2, 0.6) * one_hot(36, rng.choice([1, 6, 7, 8])) - one_hot(36, 21, 16)
    B = grid(6, 6, rng.uniform(0.05, 0.2), can_wait=True)
    return Case(Model([blurred(36, 0.1)], [B], [C], [one_hot(36, 0)], goal=one_hot(36, 35)), 30)


def one_way(rng: Generator) -> Case:
    """Some cells mask some moves, and a move must be allowed wherever the walker may be."""
    mask = rng.random((36, 5)) > 0.1
    mask[0] = mask[:, 4] = True
    B = grid(6, 6, rng.uniform(0.1, 0.3), veers=False, can_wait=True)
    C = np.linspace(0, 1, 36) + 2 * one_hot(36, rng.integers(18, 36))
    return Case(Model([np.eye(36)], [B], [C], [one_hot(36, 0)], action_mask=mask), 50)


def plain(rng: Generator) -> Case:
    """More cells than the planner's width, in sparse tables."""
    walls = rng.choice(np.arange(20, 300), 40, replace=False)
    B = Sparse.from_dense(grid(18, 18, 0.1, walls=walls, veers=False))
    C = 4 * one_hot(324, rng.integers(310, 324)) + one_hot(324, 3)
    column = Sparse.deterministic(np.arange(324) % 18, 18)
    prize = Sparse.deterministic(np.unique(C, return_inverse=True)[1], 3)
    return Case(Model([column, prize], [B], [None, [0, 1, 4]], [one_hot(324, 0)]), 60)


def meadow(rng: Generator) -> Case:
    """Rewards that grow with their distance, which a spreading belief collects less and less."""
    cells = np.sort(rng.choice(np.arange(2, 144), 6, replace=False))
    C = np.zeros(144)
    C[cells] = (1 + np.sum(np.divmod(cells, 12), 0) / 4) * rng.uniform(0.7, 1.3, 6)
    B = Sparse.from_dense(grid(12, 12, rng.uniform(0.1, 0.3), can_wait=True))
    found = Sparse.deterministic((C > 0) * np.cumsum(C > 0), 7)
    return Case(Model([found], [B], [[0, *C[cells]]], [one_hot(144, 0)]), 50)


def road(rng: Generator) -> Case:
    """The same on a long line, from its middle."""
    cells = np.sort(rng.choice(120, 7, replace=False))
    worth = (1 + np.abs(cells - 60) / 10) * rng.uniform(0.7, 1.3, 7)
    B = Sparse.from_dense(line(120, rng.uniform(0.03, 0.2), (-1, 0, 1)))
    found = Sparse.deterministic((one_hot(120, *cells) * one_hot(120, *cells).cumsum()), 8)
    return Case(Model([found], [B], [[0, *worth]], [one_hot(120, 60)]), 100)


def kidnapped(rng: Generator) -> Case:
    """The start is unknown, and only walls gather the belief."""
    prize, *walls = rng.choice(30, 5, replace=False)
    B, start = grid(5, 6, 0.08, walls=walls, veers=False), 1 - one_hot(30, *walls)
    return Case(Model([blurred(30, 0.2)], [B], [5 * one_hot(30, prize)], [start / 26]), 40)


def random_pair(rng: Generator) -> Case:
    """Two factors with random tables, each with its own control."""
    seed = int(rng.integers(2**31))
    return Case(random_model(seed, (8, 5), (5, 4), (3, 2), concentration=0.1), 40)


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
    ring,
    pits,
    key_and_door,
    hidden_prize,
    errand,
    one_way,
    plain,
    kidnapped,
    random_pair,
    meadow,
    road,
    battery,
    thin_ice,
    rooms,
    stock,
    adrift,
    random_coupled,
)
