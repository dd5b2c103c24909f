"""Many agents over many trials, as one compiled program on all devices."""

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from efevi.agents.adapters import read_environment
from efevi.agents.agent import Agent
from efevi.agents.by_trial import TrialTables, covering_model, read_trial_tables
from efevi.agents.chunks import Chunks
from efevi.agents.environment import ByTrial, Environment, Simulator
from efevi.agents.following import as_agent
from efevi.agents.program import Program, TrialHook, with_learned
from efevi.agents.table import tidy_table
from efevi.agents.trial import read_steps, seed_words, with_hints
from efevi.errors import check_option, whole_number
from efevi.model.inputs import to_device
from efevi.model.model import Model, without_labels
from efevi.planners.default import default_planner
from efevi.planners.hints import Hints
from efevi.planners.plan import check_preference_rows
from efevi.planners.point_based.policy import Policy
from efevi.pytree import PyTree

if TYPE_CHECKING:
    import pandas as pd

TRIALS_PER_CALL = 100
PER_AGENT = ("model", "gamma", "epistemic", "discount", "novelty", "alpha", "nodes", "learning")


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
    own_models: Model | None = dataclasses.field(default=None, repr=False)
    """Those of `per_agent`, stacked."""

    def learned_model(self, agent: int = 0) -> Model:
        """One agent's model after its last trial, from which another rollout can go on."""
        own, learned = jax.tree.map(operator.itemgetter(agent), (self.own_models, self.learned))
        return with_learned(own or self.model, to_device(learned))

    def to_frame(self) -> "pd.DataFrame":
        """A tidy table: one row per step, or per trial if `record` gave a dictionary."""
        return tidy_table(self.model, self.trials)


def rollout(
    agent: Agent | Policy,
    environment: Environment | Sequence[Environment],
    *,
    steps: int | None = None,
    trials: int = 1,
    agents: int | None = None,
    seed: int = 0,
    per_agent: Mapping[str, Any] | None = None,
    per_trial: Mapping[str, Any] | None = None,
    after_trial: TrialHook | None = None,
    record: TrialHook | None = None,
    progress: bool = True,
) -> Rollout:
    """Run a batch of agents, which keep what they learn from trial to trial.

    Agent i's random numbers depend only on `seed`, i and the trial. So two rollouts with one seed
    are paired, and results do not depend on the size of the batch or on the devices.

    Parameters
    ----------
    agent : Agent or Policy
    environment : Environment, or a list with one for each trial
        Its methods must be traceable, as `Simulator`'s are. Those in a list may differ only in
        their numbers, as in a reversal: ``[before] * 40 + [after] * 40``.
    steps : int, optional
        The most actions in a trial. By default the agent's `steps`, or else its horizon.
    trials : int
    agents : int, optional
        By default 1, or as many as `per_agent` describes.
    seed : int
    per_agent : dict, optional
        Settings that differ between agents, by the name of an `Agent` field or
        ``"environment"``. Each is a list with one value per agent, or is already stacked.
    per_trial : dict, optional
        The agent's tables that change by trial, as for `replay`.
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
    agent = as_agent(agent)
    steps = read_steps(agent, steps)
    trials, seed = whole_number("trials", trials), whole_number("seed", seed, 0)
    varied = {name: _stacked(agent, name, values) for name, values in (per_agent or {}).items()}
    agents = _count_agents(agents, varied)
    model = varied.get("model", agent.model)
    if "environment" in varied:
        read_environment(model, varied["environment"])
    else:
        environment = read_environments(model, environment, trials)
    tables = read_trial_tables(agent, per_trial, trials)
    check_preference_rows(covering_model(agent.model, tables), agent.last_step_planned(steps))

    own_models = varied.get("model")
    length = max(n for n in range(1, TRIALS_PER_CALL + 1) if trials % n == 0)
    is_simulated = is_simulator(varied.get("environment", environment))
    acting = agent
    if own_models and agent.has_default_planner:
        acting = _with_one_planner(agent, own_models, agents)
    planner = acting.planner or default_planner(acting.model, Hints())
    suits_a_batch = planner.gains_from_batch(acting.model, acting.horizon)
    one_by_one = not suits_a_batch and jax.default_backend() == "cpu"
    program = Program(steps, length, after_trial, record, one_by_one)
    shared = (
        *_with_hints(acting, varied, tables, is_simulated),
        environment,
        tables,
        seed_words(seed),
    )
    runs_users_code = after_trial or record or not is_simulated
    if not (runs_users_code or _with_largest(agent, varied).names_variables):
        shared, varied = _without_labels((shared, varied))
    results, learned = Chunks(program, shared, varied, agents, trials).run(progress)
    learned.pop("history", None)
    return Rollout(results, learned, agent.model, own_models)


def read_environments(model: Model, given: Any, trials: int) -> Environment:
    """One environment, or a list with one for each trial."""
    if not isinstance(given, list | tuple):
        return read_environment(model, given)
    if len(given) != trials:
        raise ValueError(f"There are {len(given)} environments, but trials is {trials}.")
    each = [read_environment(model, environment) for environment in given]
    layouts = [(jax.tree.structure(e), *map(np.shape, jax.tree.leaves(e))) for e in each]
    for trial, layout in enumerate(layouts):
        if layout != layouts[0]:
            raise ValueError(
                f"The environment of trial {trial} differs from the first in more than its "
                "numbers. Give all of them the same class, labels, tables and shapes."
            )
    return ByTrial(jax.tree.map(lambda *leaves: np.stack(leaves), *each))


def is_simulator(environment: Any) -> bool:
    """Whether it is known to run none of the user's code, and to leave out no observation."""
    return type(environment.stacked if type(environment) is ByTrial else environment) is Simulator


def _stacked(agent: Agent, name: str, values: Any) -> Any:
    check_option("A key of per_agent", name, (*PER_AGENT, "environment"))
    if not isinstance(values, list) and not hasattr(values, "shape"):
        return jax.tree.map(np.asarray, values)
    if name != "environment":
        for value in values if isinstance(values, list) else (values.min(0), values.max(0)):
            agent.replace(**{name: value}, planner=agent.planner)  # Runs the agent's checks.
    if isinstance(values, list):
        return jax.tree.map(lambda *leaves: np.stack(leaves), *values)
    return np.asarray(values)


def _with_largest(agent: Agent, varied: Mapping[str, Any]) -> Agent:
    """An agent that has the largest value of each setting in which the agents differ."""
    settings = {n: varied[n] for n in ("epistemic", "novelty", "nodes", "learning") if n in varied}
    return agent.replace(**jax.tree.map(lambda x: x.max(0), settings)) if settings else agent


def _without_labels(tree: PyTree) -> PyTree:
    def is_model(part: PyTree) -> bool:
        return isinstance(part, Model)

    return jax.tree.map(lambda x: without_labels(x) if is_model(x) else x, tree, is_leaf=is_model)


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


def _with_hints(
    agent: Agent, varied: Mapping[str, Any], tables: TrialTables, is_simulated: bool
) -> tuple[Agent, PyTree]:
    """The agent with the hints that hold at every step, and its B in its planner's layout.

    A `Simulator` leaves out no observation.
    """
    if "model" in varied:
        return agent, None
    model = agent.model
    found = with_hints(_with_largest(agent, varied), covering_model(model, tables), is_simulated)
    agent = agent.replace(hints=found.hints, blocks=found.blocks)
    nodes_read_the_model = agent.nodes or "nodes" in varied
    if model.pB is not None or model.pD is not None or "B" in tables or nodes_read_the_model:
        return agent, None
    planner = agent.planner_to_ask or default_planner(model, found.hints or Hints())
    return agent, planner.layout(model).B


def _with_one_planner(agent: Agent, models: Model, count: int) -> Agent:
    """Choose the default planner by the agents' own models. If any must react, all do."""
    for number in range(count):
        agent = agent.replace(model=jax.tree.map(operator.itemgetter(number), models))
        if agent.planner is not None and agent.planner.is_contingent:
            break
    return agent
