"""Models to compare on: seeded random ones, slippery grids and pymdp's bundled environments."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

import efevi

MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1))
LEAST_COUNT = 1e-8
"""pymdp raises counts below 2e-16 to that floor, which changes its novelty."""


def random_model(
    seed: int,
    states: Sequence[int] = (8,),
    outcomes: Sequence[int] = (6,),
    actions: Sequence[int] = (4,),
    *,
    concentration: float = 0.3,
    A_dependencies: Any = None,
    B_dependencies: Any = None,
    B_action_dependencies: Any = None,
    preference_rows: int | None = None,
    counts: float | None = None,
) -> efevi.Model:
    """A model whose columns are Dirichlet draws, and whose preferences are standard normal.

    Parameters
    ----------
    states, outcomes : the size of each factor and of each modality
    actions : the size of each control. Without `B_action_dependencies`, one per factor.
    concentration : of the Dirichlet. The smaller, the nearer the tables are to deterministic.
    preference_rows : give C this many rows, one per step.
    counts : give the model Dirichlet counts, about this many in each column of A and B.
    """
    rng = np.random.default_rng(seed)
    factors = range(len(states))
    A_dependencies = A_dependencies or [list(factors)] * len(outcomes)
    B_dependencies = B_dependencies or [[f] for f in factors]
    drivers = B_action_dependencies or [[f] for f in factors]

    def table(size: int, parents: Sequence[int], *more_axes: int) -> np.ndarray:
        columns = (*(states[f] for f in parents), *more_axes)
        return np.moveaxis(rng.dirichlet(np.full(size, concentration), columns), -1, 0)

    def counted(tables: list[np.ndarray]) -> list[np.ndarray] | None:
        if counts is None:
            return None
        scaled = [counts * probs * rng.uniform(0.5, 1.5, probs.shape[1:]) for probs in tables]
        return [np.maximum(table, LEAST_COUNT) for table in scaled]

    A = [table(size, parents) for size, parents in zip(outcomes, A_dependencies, strict=True)]
    B = [
        table(states[f], B_dependencies[f], *([actions[c] for c in drivers[f]] or [1]))
        for f in factors
    ]
    rows = () if preference_rows is None else (preference_rows,)
    return efevi.Model(
        A,
        B,
        C=[rng.normal(size=(*rows, size)) for size in outcomes],
        D=[rng.dirichlet(np.ones(size)) for size in states],
        A_dependencies=A_dependencies,
        B_dependencies=B_dependencies,
        B_action_dependencies=B_action_dependencies,
        num_controls=actions if B_action_dependencies else None,
        pA=counted(A),
        pB=counted(B),
    )


def slippery_grid(seed: int, side: int = 5, *, stay: bool = False) -> efevi.Model:
    """A square grid with a random start, a prize, two pits and a noisy position sensor.

    A move goes in one of the other three directions with a probability between 0.1 and 0.3.
    `stay` adds a fifth action, which never slips.
    """
    rng, cells = np.random.default_rng(seed), side * side
    slip, noise = rng.uniform(0.1, 0.3), rng.uniform(0, 0.3, cells)
    position = np.stack(np.divmod(np.arange(cells), side))
    reached = [
        np.ravel_multi_index(tuple(position + np.array(move)[:, None]), (side, side), mode="clip")
        for move in MOVES
    ]
    moves = np.stack([np.eye(cells)[:, cell] for cell in reached], -1)
    B = (1 - slip) * moves + slip / 3 * (moves.sum(-1, keepdims=True) - moves)
    if stay:
        B = np.concatenate([B, np.eye(cells)[..., None]], -1)
    A = (1 - noise) * np.eye(cells) + noise * moves.mean(-1)
    start, *marked = rng.permutation(cells)[:4]
    C = np.zeros(cells)
    C[marked] = 3, -3, -3
    return efevi.Model([A], [B], [C], [np.eye(cells)[start]])


def environment_model(
    env: Any, preferences: dict[int, Any], unknown: Sequence[int] = ()
) -> efevi.Model:
    """The model of an agent that knows a pymdp environment's tables.

    `preferences` is C by modality. The agent's prior over the `unknown` factors is uniform.
    """
    return efevi.Model(
        env.A,
        env.B,
        preferences,
        [None if f in unknown else prior for f, prior in enumerate(env.D)],
        A_dependencies=env.A_dependencies,
        B_dependencies=env.B_dependencies,
    )


Task = tuple[Any, efevi.Model]
"""A pymdp environment, and the model of an agent in it."""


def tmaze() -> Task:
    from pymdp.envs import TMaze

    env = TMaze()
    return env, environment_model(env, {1: [0, 3, -4]})


def simplified_tmaze() -> Task:
    from pymdp.envs import SimplifiedTMaze

    env = SimplifiedTMaze()
    return env, environment_model(env, {1: [0, 3, -4]})


def generalized_tmaze() -> Task:
    from pymdp.envs.generalized_tmaze import GeneralizedTMazeEnv, get_maze_matrix, parse_maze

    env = GeneralizedTMazeEnv(parse_maze(get_maze_matrix(), jax.random.PRNGKey(0)))
    return env, environment_model(env, {len(env.A) - 1: [0, 2, -3]}, range(1, len(env.B)))


def cue_chaining(**layout: Any) -> Task:
    """pymdp's cue chaining, on its default 5 × 7 grid unless `layout` says otherwise."""
    from pymdp.envs import CueChainingEnv

    env = CueChainingEnv(**layout)
    return env, environment_model(env, {3: [0, 2, -4]})


def graph_world() -> Task:
    from pymdp.envs.graph_worlds import GraphEnv, generate_connected_clusters

    env = GraphEnv(generate_connected_clusters()[0], object_location=4, agent_location=1)
    return env, environment_model(env, {1: [0, 1]}, unknown=[1])


def grid_world(success_prob: float = 1.0) -> Task:
    from pymdp.envs import GridWorld

    env = GridWorld((4, 4), [(1, 1), (2, 1)], (0, 0), success_prob=success_prob)
    return env, environment_model(env, {0: 3 * np.eye(16)[6]})


BUNDLED: dict[str, Callable[[], Task]] = {
    "T-maze": tmaze,
    "simplified T-maze": simplified_tmaze,
    "generalized T-maze": generalized_tmaze,
    "cue chaining": cue_chaining,
    "graph world": graph_world,
    "grid world": grid_world,
    "grid world with slip": lambda: grid_world(0.8),
}
