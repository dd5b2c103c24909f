"""`efevi.plan` on models of many shapes and sizes."""

from collections.abc import Iterator

import numpy as np

import efevi
from comparisons.benchmarks.pairs import pymdp_can_plan, time_plan
from comparisons.benchmarks.timing import Timing
from comparisons.models import random_model, slippery_grid

SEED = 2027


def _stochastic(in_pymdp: bool) -> list[Timing]:
    families = {
        "slippery 5 × 5 grid, 4 actions": slippery_grid(SEED),
        "slippery 5 × 5 grid, 5 actions": slippery_grid(SEED, stay=True),
        "random, 8 states, 4 actions": random_model(SEED),
    }
    return [
        time_plan(f"{name}, horizon {horizon:,}", model, horizon)
        for name, model in families.items()
        for horizon in (2, 3, 4, 5, 6, 7, 8, 9, 100, 1000, 10_000)
        if pymdp_can_plan(model, horizon) == in_pymdp
    ]


def stochastic() -> list[Timing]:
    """Models on which the default is `OpenLoop`, at the horizons that pymdp can reach."""
    return _stochastic(in_pymdp=True)


def long_horizons() -> list[Timing]:
    """The same models, past those horizons."""
    return _stochastic(in_pymdp=False)


def ring(states: int, slip: float) -> efevi.Model:
    """A sparse walk around a ring, with a noisy position sensor."""
    cells = np.arange(states)
    reached = (cells[:, None] + [-1, 1, 2]) % states
    moves = efevi.Sparse.deterministic(reached, states)
    if slip:
        stays = np.broadcast_to(cells[:, None], reached.shape)
        chances = np.broadcast_to([[[1 - slip]], [[slip]]], (2, states, 3))
        moves = efevi.Sparse([reached, stays], chances, states)
    noise = np.broadcast_to([[0.8], [0.2]], (2, states))
    sensor = efevi.Sparse([cells, (cells + 1) % states], noise, states)
    return efevi.Model([sensor], [moves], [np.sin(cells)], [cells == 0])


def shaped_models() -> Iterator[tuple[str, efevi.Model, int]]:
    """A name, a model and a horizon, with one size varied at a time."""
    for states in (2, 10, 100, 1000):
        yield f"{states:,} dense states", random_model(SEED, (states,)), 5
    for actions, horizon in ((2, 10), (8, 4), (16, 3), (64, 2), (64, 3)):
        yield f"{actions} actions", random_model(SEED, actions=(actions,)), horizon
    for count in (2, 5, 20):
        own = [[f] for f in range(count)]
        shared = {"A_dependencies": own, "B_action_dependencies": [[0]] * count}
        yield f"{count} factors", random_model(SEED, (4,) * count, (3,) * count, **shared), 5  # type: ignore[arg-type]
    for count in (5, 50):
        yield f"{count} modalities", random_model(SEED, outcomes=(3,) * count), 5


def mixed_models() -> Iterator[tuple[str, efevi.Model, tuple[int, int]]]:
    """Models that vary in several sizes at once, each with a short and a longer horizon."""
    coupled = random_model(SEED, (9, 3, 2), (7, 3), (5, 1, 1), B_dependencies=[[0, 1], [1, 2], [2]])
    yield "3 coupled factors", coupled, (4, 6)
    yield "2 controls", random_model(SEED, (11, 5), (9, 2, 4), (2, 5)), (3, 5)
    yield (
        "4 factors under one sensor",
        random_model(SEED, (12, 2, 3, 2), (10,), (6, 1, 1, 1)),
        (3, 6),
    )
    yield "17 modalities", random_model(SEED, (20, 2), range(2, 19), (4, 1)), (4, 7)
    yield "200 states, 30 outcomes", random_model(SEED, (200,), (30,), (7,)), (2, 4)
    yield "1,000 states, 50 outcomes", random_model(SEED, (1000,), (50,)), (1, 2)
    yield "2 factors of 30 states", random_model(SEED, (30, 30), (30, 8), (5, 1)), (1, 4)


def drawn_models(seed: int, count: int) -> Iterator[tuple[str, efevi.Model, int]]:
    """Models whose sizes and links are all drawn at random, at a horizon that pymdp can reach."""
    for number in range(count):
        rng = np.random.default_rng([seed, number])
        factors, modalities = rng.integers(1, 4), rng.integers(1, 5)
        states = np.geomspace(2, 400 ** (1 / factors), 50).round().astype(int)
        sizes, outcomes = rng.choice(states, factors).tolist(), rng.integers(2, 25, modalities)
        actions = [int(rng.integers(2, 9))] + [1] * (factors - 1)
        # Each modality reads some factors, and the first reads any that would be left unseen.
        reads = rng.random((modalities, factors)) < 0.5
        reads[np.arange(modalities), rng.integers(factors, size=modalities)] = True
        reads[0] |= ~reads.any(0)
        sensed = [np.flatnonzero(row).tolist() for row in reads]
        model = random_model(
            seed + number, sizes, outcomes.tolist(), actions, A_dependencies=sensed
        )
        horizon = rng.integers(1, np.log(5000) / np.log(actions[0]) + 1)
        states_text, outcomes_text = (" × ".join(map(str, each)) for each in (sizes, outcomes))
        name = f"{states_text} states, {outcomes_text} outcomes"
        yield f"{name}, {actions[0]} actions", model, int(horizon)


def shapes() -> list[Timing]:
    return [time_plan(f"{name}, horizon {h}", model, h) for name, model, h in shaped_models()]


def sparse() -> list[Timing]:
    timings = []
    for states in (10**3, 10**4, 10**5, 10**6):
        name = f"{states:,} sparse states"
        timings += [
            time_plan(f"{name}, sure moves, horizon 20", ring(states, 0), 20),
            time_plan(f"{name}, slipping, horizon 20", ring(states, 0.2), 20),
            time_plan(
                f"{name}, slipping, horizon 8", ring(states, 0.2), 8, planner=efevi.ClosedLoop(32)
            ),
        ]
    return timings
