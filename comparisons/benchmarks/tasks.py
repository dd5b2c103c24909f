"""The planners on the tasks, with pymdp's tree searches wherever they can run."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from pymdp.planning.mcts import mcts_policy_search
from pymdp.planning.si import si_policy_search

import efevi
from comparisons.benchmarks.timing import duration, table
from efevi import tasks
from efevi.tasks import Task

SEED = 2027
PATIENCE = 5.0
"""Seconds after which pymdp starts no more episodes."""
EPISODES = 100
"""Of each planner that is not a task's default."""
TOO_SLOW = {"DoorKey 8 × 8, view 3", "Wumpus, death costs 1", "Wumpus, death costs 0"}
"""Tasks on which the open loop takes so long that it gets only pymdp's patience."""
MAX_DENSE_ENTRIES = 2e8

CASES: dict[str, tuple[Callable[[], Task], str, int]] = {
    "T-maze": (tasks.tmaze, "vmp", 300),
    "Stochastic maze": (tasks.stochastic_maze, "vmp", 500),
    "DoorKey 6 × 6, view 7": (lambda: tasks.doorkey(6, 7), "closed-loop", 100),
    "DoorKey 8 × 8, view 3": (lambda: tasks.doorkey(8, 3), "closed-loop", 100),
    "Wumpus, death costs 1": (tasks.wumpus, "closed-loop", 2000),
    "Wumpus, death costs 0": (lambda: tasks.wumpus(0), "closed-loop", 2000),
}
"""How to build each task, its default planner, and the most episodes."""
AT_SCALE: dict[str, tuple[Callable[[], Task], str, dict[str, Any]]] = {
    "Reactivity Maze, horizon 3": (tasks.reactivity_maze, "default", {"horizon": 3}),
    "Reactivity Maze, horizon 5": (tasks.reactivity_maze, "default", {}),
    "Search": (tasks.search, "default", {}),
    "RockSample(7, 8)": (tasks.rocksample, "closed-loop", {}),
}
"""Tasks that only their own planner plays, with its settings."""

PUBLISHED = {
    ("Stochastic maze", "vmp"): "100% [1]",
    ("Stochastic maze", "kl"): "21% [1]",
    ("DoorKey 8 × 8, view 3", "closed-loop"): "89% in 27.3 steps [2]",
    ("Wumpus, death costs 1", "vmp"): "5.0% [3]",
    ("Wumpus, death costs 1", "closed-loop"): "40.7% [3]",
}

TREES = {"tmaze": (4, 2000), "stochastic-maze": (3, 2000), "doorkey": (2, 100), "wumpus": (2, 300)}
"""The depth and the nodes of sophisticated inference, whose time grows with its nodes."""


def _sophisticated(task: Task) -> Any:
    depth, nodes = TREES[task.name]
    outcomes = 16 if len(task.model.A) == 1 else 3
    return si_policy_search(depth, nodes, max_branching=16, topk_obsspace=outcomes)


SEARCHES: dict[str, Callable[[Task], Any]] = {
    "pymdp, sophisticated": _sophisticated,
    "pymdp, MCTS": lambda task: mcts_policy_search(max_depth=task.steps, num_simulations=128),
}


def _with_preferences(task: Task) -> efevi.Model:
    """pymdp has no goal on states, so it is given a preference for the outcomes that pay."""
    if task.name == "tmaze":
        return tasks.tmaze(paying=True).model
    if task.model.goal is None:
        return task.model
    return task.model.replace(goal=None, C=[task.environment.reward])  # type: ignore[attr-defined]


def _pymdp_episodes(task: Task, search: Any) -> Iterator[efevi.Episode]:
    """pymdp's own inference and search, stepped in the task's environment."""
    model = _with_preferences(task)
    world = tasks.tmaze(paying=True).environment if task.name == "tmaze" else task.environment
    agent = efevi.interop.to_pymdp(
        model.replace(C=[None if c is None else 10 * c for c in model.C or ()])
    )

    @jax.jit
    def step(agent: Any, observation: Any, prior: Any, key: Any) -> Any:
        qs = agent.infer_states(list(observation[:, None, None]), prior)
        action = agent.sample_action(search(agent, qs, key)[0])
        return action[0, 0], agent.update_empirical_prior(action, qs)

    for episode in itertools.count():
        keys = jax.random.split(
            jax.random.fold_in(jax.random.key(SEED), episode), (task.steps + 1, 2)
        )
        percept, prior = world.reset(keys[-1, 0]), agent.D
        moments: list[efevi.Moment] = []
        while len(moments) < task.steps and not percept.done:
            seen = percept.observation
            seen = jnp.array([model.modalities[0].index(seen)]) if isinstance(seen, tuple) else seen
            started = time.perf_counter()
            action, prior = step(agent, seen, prior, keys[len(moments), 0])
            moments.append(
                efevi.Moment(percept, prior, int(action), None, time.perf_counter() - started)
            )
            percept = world.step(keys[len(moments) - 1, 1], percept.state, action)
        yield efevi.Episode([*moments, efevi.Moment(percept, prior, None, None, 0.0)], model)


def _row(episodes: Iterator[efevi.Episode], most: int, patience: float) -> list[str]:
    seconds: list[float] = []

    def watched() -> Iterator[efevi.Episode]:
        deadline = math.inf
        for episode in itertools.islice(episodes, most):
            deadline = min(deadline, time.perf_counter() + patience)
            seconds.extend(m.seconds for m in episode.moments if m.action is not None)
            yield episode
            if time.perf_counter() > deadline:
                return

    scores = efevi.score_episodes(watched())
    pace = f"{duration(statistics.median(seconds))} / {duration(float(np.mean(seconds)))}"
    return [
        str(scores.episodes),
        f"{scores.success:.1%}",
        f"{scores.steps:.1f}",
        f"{scores.total_reward:.2f}",
        pace,
    ]


def section() -> str:
    rows = []
    for name, (build, default, most) in CASES.items():
        task = build()
        for planner in ("vmp", "kl", "open-loop", "closed-loop"):
            count = most if planner == default else EPISODES
            episodes = efevi.run_task(task, planner, episodes=count, seed=SEED)
            title = f"**{planner}**" if planner == default else planner
            is_slow = planner == "open-loop" and name in TOO_SLOW
            cells = _row(episodes, count, PATIENCE if is_slow else math.inf)
            rows.append([name, title, *cells, PUBLISHED.get((name, planner), "")])
            print(*rows[-1], flush=True)
        entries = sum(math.prod(t.shape) for t in (*task.model.A, *task.model.B))
        for title, search in SEARCHES.items():
            cells = ["0", f"needs {4 * entries / 1e9:.0f} GB of dense tables", "", "", ""]
            if entries < MAX_DENSE_ENTRIES:
                cells = _row(_pymdp_episodes(task, search(task)), most, PATIENCE)
            rows.append([name, title, *cells, ""])
            print(*rows[-1], flush=True)
        jax.clear_caches()
    for name, (build, planner, settings) in AT_SCALE.items():
        episodes = efevi.run_task(build(), planner, episodes=EPISODES, seed=SEED, **settings)
        rows.append([name, f"**{planner}**", *_row(episodes, EPISODES, math.inf), ""])
        print(*rows[-1], flush=True)
    header = [
        "Task",
        "Planner",
        "Episodes",
        "Success",
        "Steps",
        "Return",
        "Per decision, median / mean",
        "Published",
    ]
    return table(header, rows)
