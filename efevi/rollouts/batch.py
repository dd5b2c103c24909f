"""Many agents over many trials, as one compiled program on all devices."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from efevi.agent import Agent
from efevi.environment import Environment
from efevi.errors import Status, check_memory, check_option, whole_number
from efevi.model.model import Model
from efevi.planners.closed_loop.planner import ClosedLoop
from efevi.planners.entry import EPISTEMIC_TERMS, check_preference_rows, choose_planner
from efevi.planners.planner import Briefed
from efevi.planners.vmp import VMP
from efevi.rollouts import devices
from efevi.rollouts.table import tidy_table
from efevi.rollouts.trial import Trajectory, run_trial, seed_words, trial_keys

if TYPE_CHECKING:
    import pandas as pd

AGENTS_PER_DEVICE = 1024
TRIALS_PER_CALL = 100
PER_AGENT = ("model", "gamma", "epistemic", "discount", "novelty", "alpha", "nodes", "learning")

LOST = max(Status) + 1
"""The status of a trial whose hook made a change that the next trial would not see."""

TrialHook = Callable[[Model, Trajectory], Any]


@dataclasses.dataclass(frozen=True)
class Rollout:
    """The results of `rollout`, as NumPy arrays.

    Attributes
    ----------
    trials
        What `record` returned, by default a `Trajectory`, with leading axes (agents, trials).
    learned : dict
        By name, such as ``"pA"``, each agent's tables after its last trial. Only tables that can
        change are there, and the other entries are None.
    """

    trials: Any
    learned: dict[str, Any]
    model: Model

    def to_frame(self) -> "pd.DataFrame":
        """A tidy table: one row per step, or per trial if `record` gave a dictionary."""
        return tidy_table(self.model, self.trials)


def rollout(
    agent: Agent,
    environment: Environment,
    *,
    steps: int | None = None,
    trials: int = 1,
    agents: int | None = None,
    seed: int = 0,
    per_agent: Mapping[str, Any] | None = None,
    after_trial: TrialHook | None = None,
    record: TrialHook | None = None,
    progress: bool = True,
) -> Rollout:
    """Run a batch of agents, which keep what they learn from trial to trial.

    Agent i's random numbers depend only on `seed`, i and the trial. So two rollouts with one seed
    are paired, and results do not depend on the size of the batch or on the devices.

    Parameters
    ----------
    agent : Agent
    environment : Environment
        Its methods must be traceable, as `Simulator`'s are.
    steps : int, optional
        The most actions in a trial. By default the agent's horizon.
    trials : int
    agents : int, optional
        By default 1, or as many as `per_agent` describes.
    seed : int
    per_agent : dict, optional
        Settings that differ between agents, by the name of an `Agent` field or
        ``"environment"``. Each is a list with one value per agent, or is already stacked.
    after_trial : callable, optional
        ``after_trial(model, trajectory)`` returns the model for the next trial: a learning rule
        of your own, for tables that have counts.
    record : callable, optional
        ``record(model, trajectory)``, given the model that the trial started with, returns what
        to keep of it. Keeping little lets very many agents fit in memory.
    progress : bool
        Show a progress bar once a run has taken a few seconds.

    Notes
    -----
    Both hooks are traced, and a new function object is compiled anew.
    """
    steps = whole_number("steps", agent.horizon if steps is None else steps)
    trials, seed = whole_number("trials", trials), whole_number("seed", seed, 0)
    varied = {name: _stacked(agent, name, values) for name, values in (per_agent or {}).items()}
    agents = _count_agents(agents, varied)
    if agent.countdown and steps > agent.horizon:
        raise ValueError(f"steps is {steps}, but the agent counts down from {agent.horizon}.")
    check_preference_rows(agent.model, agent.horizon + (not agent.countdown) * (steps - 1))

    length = max(n for n in range(1, TRIALS_PER_CALL + 1) if trials % n == 0)
    program = _Program(steps, length, after_trial, record)
    shared = (_specialised(agent, varied), environment, seed_words(seed))
    results, learned = _run_in_pieces(program, shared, varied, agents, trials, progress)
    return Rollout(results, learned, agent.model)


def _stacked(agent: Agent, name: str, values: Any) -> Any:
    check_option("A key of per_agent", name, (*PER_AGENT, "environment"))
    if not isinstance(values, list) and not hasattr(values, "shape"):
        return jax.tree.map(np.asarray, values)
    if name != "environment":
        for value in values if isinstance(values, list) else (values.min(0), values.max(0)):
            agent.replace(**{name: value})  # Runs the agent's checks.
    if isinstance(values, list):
        return jax.tree.map(lambda *leaves: np.stack(leaves), *values)
    return np.asarray(values)


def _count_agents(agents: int | None, varied: Mapping[str, Any]) -> int:
    counts = {
        name: {len(x) if x.ndim else 0 for x in jax.tree.leaves(v)} for name, v in varied.items()
    }
    if agents is not None:
        counts["agents"] = {whole_number("agents", agents)}
    found = set().union(*counts.values()) or {1}
    if len(found) > 1 or 0 in found:
        raise ValueError(f"Each setting needs one value per agent, but their lengths are {counts}.")
    return found.pop()


def _specialised(agent: Agent, varied: Mapping[str, Any]) -> Agent:
    """Settle now what compiled code could not: a chain that starts known and moves
    deterministically stays known, so the planner chosen for the first step suits them all."""
    model = agent.model
    is_off = isinstance(agent.epistemic, int | float) and agent.epistemic == 0
    if isinstance(agent.planner, ClosedLoop) and is_off and "epistemic" not in varied:
        agent = agent.replace(without=(*agent.without, *EPISTEMIC_TERMS))
    if "model" in varied or model.pB is not None or model.pD is not None:
        return agent
    planner = agent.planner or choose_planner(model, model.D)
    support = 0
    if isinstance(planner, VMP):
        model, support = planner.layout(model), planner.support(model, model.D)
    return agent.replace(planner=Briefed(planner, support, planner.has_bans(model)), model=model)


@dataclasses.dataclass(frozen=True)
class _Program:
    """The static part of a rollout."""

    steps: int
    trials: int
    after_trial: TrialHook | None
    record: TrialHook | None

    def changing(self, model: Model) -> dict[str, Any]:
        """The tables that each agent needs its own copy of: those with counts, and the counts."""
        tables = {}
        for name in "ABD":
            if (counts := getattr(model, f"p{name}")) is not None:
                pairs = zip(getattr(model, name), counts, strict=True)
                tables[name] = tuple(None if count is None else table for table, count in pairs)
                tables[f"p{name}"] = counts
        return tables

    def __call__(self, shared: Any, own: Any) -> tuple[Any, Any]:
        """Some trials of one agent."""
        (agent, environment, seed, first_trial), (number, varied, learned) = shared, own
        varied = dict(varied)
        environment = varied.pop("environment", environment)
        agent = agent.replace(**varied)

        def one_trial(learned: dict[str, Any], trial: Array) -> tuple[Any, Any]:
            start = _with_learned(agent.model, learned)
            keys = trial_keys(seed, number, trial, self.steps)
            model, trajectory = run_trial(agent, environment, start, keys)
            status = trajectory.status.max()
            if self.after_trial is not None:
                model = self.after_trial(_with_learned(start, self.changing(model)), trajectory)
                status = jnp.where(
                    _differ(model, _with_learned(start, self.changing(model))), LOST, status
                )
            kept = trajectory if self.record is None else self.record(start, trajectory)
            return self.changing(model), (kept, status)

        return lax.scan(one_trial, learned, first_trial + jnp.arange(self.trials))


def _differ(first: Model, second: Model) -> Any:
    if len({jax.tree.structure(first), jax.tree.structure(second)}) > 1:
        return True
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    return jnp.any(jnp.array([jnp.any(a != b) for a, b in pairs if a is not b], bool))


def _with_learned(model: Model, learned: Mapping[str, Any]) -> Model:
    tables = {
        name: tuple(
            old if new is None else new
            for old, new in zip(getattr(model, name), entries, strict=True)
        )
        for name, entries in learned.items()
    }
    return model.with_tables(**tables)


def _run_in_pieces(
    program: _Program, shared: Any, varied: Any, agents: int, trials: int, progress: bool
) -> tuple[Any, Any]:
    """Call one compiled piece over and over, which bounds memory and lets progress show."""
    from tqdm import tqdm

    pieces = math.ceil(agents / (AGENTS_PER_DEVICE * jax.device_count()))
    size = math.ceil(agents / pieces / jax.device_count()) * jax.device_count()
    start = program.changing(varied["model"] if "model" in varied else shared[0].model)
    if "model" not in varied:
        start = jax.tree.map(lambda table: np.broadcast_to(table, (agents, *table.shape)), start)

    results, final = None, jax.tree.map(lambda table: np.empty(table.shape, table.dtype), start)
    with tqdm(
        total=agents * trials,
        unit="trial",
        delay=3,
        leave=False,
        disable=None if progress else True,
    ) as bar:
        for first in range(0, agents, size):
            count = min(size, agents - first)
            numbers = np.minimum(np.arange(first, first + size, dtype=np.int32), agents - 1)
            own, learned = jax.tree.map(partial(np.take, indices=numbers, axis=0), (varied, start))
            for trial in range(0, trials, program.trials):
                learned, (kept, status) = devices.map_rows(
                    program, (*shared, np.int32(trial)), (numbers, own, learned)
                )
                _check_status(status, first, trial)
                results = _allocate(kept, agents, trials) if results is None else results
                for whole, part in zip(*map(jax.tree.leaves, (results, kept)), strict=True):
                    whole[first : first + count, trial : trial + program.trials] = part[:count]
                bar.update(count * program.trials)
            for whole, part in zip(*map(jax.tree.leaves, (final, learned)), strict=True):
                whole[first : first + count] = part[:count]
    return results, final


def _allocate(piece: Any, agents: int, trials: int) -> Any:
    check_memory(
        f"The results of {agents:,} agents over {trials:,} trials",
        agents * trials * sum(part[0, 0].nbytes for part in jax.tree.leaves(piece)),
        "Pass record= to keep only what you need.",
    )
    return jax.tree.map(lambda part: np.empty((agents, trials, *part.shape[2:]), part.dtype), piece)


def _check_status(status: np.ndarray, first_agent: int, first_trial: int) -> None:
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
