"""The compiled part of a rollout: some trials of one agent."""

import dataclasses
from collections.abc import Callable, Mapping
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from efevi.agents.by_trial import with_trial_tables
from efevi.agents.environment import Environment
from efevi.agents.trial import Trajectory, run_trial, trial_keys
from efevi.errors import Status
from efevi.model.model import Model
from efevi.pytree import PyTree

LOST = max(Status) + 1
"""The status of a trial whose hook made a change that the next trial would not see."""

TrialHook = Callable[[Model, Trajectory], PyTree]


@dataclasses.dataclass(frozen=True)
class Program:
    """The static part of a rollout."""

    steps: int
    trials: int
    after_trial: TrialHook | None
    record: TrialHook | None
    one_by_one: bool
    """Whether the agents on a device take turns, in place of running as a batch."""

    def __call__(self, shared: PyTree, own: PyTree) -> tuple[PyTree, PyTree]:
        """Some trials of one agent."""
        agent, moves, environment, tables, seed, first_trial = shared
        number, varied, learned = own
        varied = dict(varied)
        environment = varied.pop("environment", environment)
        agent, changes = agent.replace(**varied), isinstance(environment, Environment)

        def one_trial(learned: dict[str, PyTree], trial: Array) -> tuple[PyTree, PyTree]:
            start = with_learned(agent.model, learned)
            start = with_trial_tables(start, jax.tree.map(itemgetter(trial), tables))
            keys = trial_keys(seed, number, trial, self.steps)
            # The planner gets B in its own layout, and the hooks get it as the user gave it.
            laid_out = start if moves is None else start.with_tables(B=moves)
            world = environment.on_trial(trial) if changes else environment
            model, trajectory = run_trial(agent, world, laid_out, keys)
            status = trajectory.status.max()
            if self.after_trial is not None:
                model = self.after_trial(with_learned(start, changing_tables(model)), trajectory)
                status = jnp.where(
                    _differ(model, with_learned(start, changing_tables(model))), LOST, status
                )
            kept = trajectory if self.record is None else self.record(start, trajectory)
            return changing_tables(model), (kept, status)

        return lax.scan(one_trial, learned, first_trial + jnp.arange(self.trials))


def _differ(first: Model, second: Model) -> PyTree:
    first, second = first.with_tables(history=None), second.with_tables(history=None)
    if len({jax.tree.structure(first), jax.tree.structure(second)}) > 1:
        return True
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    return jnp.any(jnp.array([jnp.any(a != b) for a, b in pairs if a is not b], bool))


def changing_tables(model: Model) -> dict[str, PyTree]:
    """The tables that each agent needs its own copy of: those with counts, and the counts."""
    tables: dict[str, PyTree] = {}
    for name in "ABD":
        if (counts := getattr(model, f"p{name}")) is not None:
            pairs = zip(getattr(model, name), counts, strict=True)
            tables[name] = tuple(None if count is None else table for table, count in pairs)
            tables[f"p{name}"] = counts
    if model.history:
        # The first counts never change, not even if a hook replaces the counts.
        tables["history"] = {
            name: tuple(history and history._replace(first=None) for history in entries)
            for name, entries in model.history.items()
        }
    return tables


def with_learned(model: Model, learned: Mapping[str, PyTree]) -> Model:
    """The model with the arrays that `changing_tables` gave."""
    old = {name: getattr(model, name) for name in learned}
    tables = jax.tree.map(
        lambda new, kept: kept if new is None else new, learned, old, is_leaf=lambda x: x is None
    )
    return model.with_tables(**tables)


def check_status(status: np.ndarray, first_agent: int, first_trial: int) -> None:
    """Raise for the worst status, of shape (agents, trials), unless it only ended a trial."""
    if status.max() == LOST:
        raise ValueError(
            "after_trial changed a table that has no Dirichlet counts, and only tables with counts "
            "are kept between trials. Give the model pA, pB or pD for it."
        )
    if status.max() > Status.NO_PLAN:
        agent, trial = np.argwhere(status == status.max())[0]
        cause = (
            "is out of range for"
            if status.max() == Status.OUT_OF_RANGE
            else "has probability zero under"
        )
        raise ValueError(
            f"In trial {first_trial + trial}, agent {first_agent + agent} got an observation that "
            f"{cause} its model. Give the agent's A, B and D some probability for all that the "
            "environment can do."
        )
