"""The two kinds of model that can be fitted: an agent, and any other log-likelihood."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from efevi.agents.agent import Agent
from efevi.agents.by_trial import BadEntry, TrialTables, read_trial_tables
from efevi.agents.history import check_possible
from efevi.agents.replay import Replay, for_replay, plan_size, run_replay
from efevi.errors import check_type
from efevi.fitting.priors import Priors, check_priors, parameters_at
from efevi.model.model import Model
from efevi.planners.blocks.record import Blocks
from efevi.planners.hints import Hints
from efevi.planners.planner import Planner
from efevi.pytree import Record, static

if TYPE_CHECKING:
    from efevi.fitting.data import Trials

ORDINARY = 0.137
"""A z-score at which no table has a zero by coincidence, as one may at a median of 0."""
EXTREME = 3.0


class Scores(NamedTuple):
    """What a model makes of one participant's trials."""

    log_likelihood: Any
    log_probs: Any = None
    """Of each action taken, if the model tells them apart: (trials, steps)."""
    action_log_probs: Any = None
    status: Any = None


class Setup(Record):
    """What the host found out about an agent, which tracing its parameters would hide."""

    planner: Planner | None = static()
    has_default_planner: bool = static()
    hints: Hints | None = static()
    quicker: Planner | None = static()
    plan_size: int = static()
    blocks: Blocks | None


@dataclasses.dataclass(frozen=True, eq=False)
class AgentModel:
    """An account of people's choices as those of an agent, whose settings are to be fitted.

    Like a function under `jax.jit`, one such object is traced once for each shape of data.

    Parameters
    ----------
    agent : callable
        Takes the parameters by name, and returns an `Agent`. They are traced, so it computes with
        `jax.numpy`. A default planner is chosen at the priors' medians.
    priors : dict
        A `Normal`, `LogNormal` or `LogitNormal` for each parameter.
    per_trial : callable, optional
        ``per_trial(columns, **parameters)`` gives the tables that change by trial, as `replay`
        takes them. `columns` holds an array over the trials for each name.
    columns : list of str
        The columns of numbers in the data that `per_trial` reads.
    """

    agent: Callable[..., Agent]
    priors: Priors
    per_trial: Callable[..., Mapping[str, Any]] | None = None
    columns: Sequence[str] = ()

    def __post_init__(self) -> None:
        check_type("agent", self.agent, Callable, "a function from parameters to an Agent")
        _check_shared_fields(self)

    def agent_at(self, z_score: float) -> Agent:
        """The agent whose parameters all lie so far from their medians."""
        values = self._values_at(z_score)
        try:
            agent = self.agent(**values)
        except ValueError as error:
            shown = ", ".join(f"{name}={value:.3g}" for name, value in values.items())
            raise ValueError(f"With {shown}, which the priors allow: {error}") from error
        check_type("What the agent function returns", agent, Agent, "an efevi.Agent")
        return agent

    def _values_at(self, z_score: float) -> dict[str, float]:
        return {name: float(prior.at(z_score)) for name, prior in self.priors.items()}

    @property
    def task(self) -> Model:
        return self.agent_at(0).model

    def tables(
        self, agent: Agent, values: Mapping[str, Any], columns: Mapping[str, Any], trials: int
    ) -> TrialTables:
        given = self.per_trial and self.per_trial(columns, **values)
        return read_trial_tables(agent, given, trials)

    def set_up(self, trials: "Trials") -> Setup:
        """Check what the priors allow, and settle what runs on these trials."""
        median, ordinary, *_ = map(self.agent_at, (0, ORDINARY, -EXTREME, EXTREME))
        agent = dataclasses.replace(ordinary, planner=median.planner)
        tables = self.tables(agent, self._values_at(ORDINARY), trials.columns, len(trials.actions))
        agent, quicker = for_replay(agent, tables, trials.history)
        settled = (agent.planner, agent.has_default_planner, agent.hints)
        return Setup(*settled, quicker, plan_size(agent), agent.blocks)

    def built(self, setup: Setup, values: Mapping[str, Any]) -> Agent:
        settled = ("planner", "has_default_planner", "hints", "blocks")
        return dataclasses.replace(self.agent(**values), **{n: getattr(setup, n) for n in settled})

    def replay(self, setup: Setup, point: Array, trials: "Trials") -> Replay:
        agent = self.built(setup, values := parameters_at(self.priors, point))
        tables = self.tables(agent, values, trials.columns, len(trials.actions))
        return run_replay(setup.quicker, agent, tables, trials.history)

    def scores(self, setup: Setup, point: Array, trials: "Trials") -> Scores:
        run = self.replay(setup, point, trials)
        return Scores(run.log_probs.sum(), run.log_probs, run.action_log_probs, run.status)

    def check(self, trials: "Trials", scores: Scores) -> None:
        """Refuse an entry that the model cannot explain at its medians."""
        agent = self.agent_at(0)
        tables = self.tables(agent, self._values_at(0), trials.columns, len(trials.actions))
        check_possible(agent.model, tables, trials.history, scores.status, scores.log_probs)
        _check_finite(scores)


@dataclasses.dataclass(frozen=True, eq=False)
class Likelihood:
    """Any other account of the choices, such as a model-free learner.

    Parameters
    ----------
    function : callable
        ``function(trials, **parameters)``, written in JAX, for one participant's `Trials`. It
        returns the logits of all actions, with shape (trials, steps, actions), which also gives
        predictions and simulations. Or it returns the log-likelihood of each choice, with shape
        (trials, steps). A sum over the steps, or over all, must itself leave out what is not
        `scored`.
    priors : dict
    columns : list of str
        The columns of numbers in the data that the function reads.
    task : Model, optional
        The model by whose labels the data are read. By default that of the first agent that is
        fitted beside it. If there is none, the data must hold indices.
    """

    function: Callable[..., Array]
    priors: Priors
    columns: Sequence[str] = ()
    task: Model | None = None

    def __post_init__(self) -> None:
        check_type("function", self.function, Callable, "a function of trials and parameters")
        check_type("task", self.task, Model | None, "an efevi.Model or None")
        _check_shared_fields(self)

    def set_up(self, trials: "Trials") -> None:
        return None

    def scores(self, setup: None, point: Array, trials: "Trials") -> Scores:
        given = jnp.asarray(self.function(trials, **parameters_at(self.priors, point)), float)
        shape = trials.actions.shape
        if given.shape == shape[:1] and shape[1] == 1:
            given = given[:, None]
        if given.shape in ((), shape[:1]):
            return Scores(given.sum())
        if given.shape[:2] != shape or given.ndim > 3:
            raise ValueError(
                f"The Likelihood returned shape {given.shape}. Here (trials, steps) is {shape}. "
                "Return logits of shape (trials, steps, actions), or log-likelihoods of shape "
                "(trials, steps), (trials,) or ()."
            )
        options = None
        if given.ndim == 3:
            options = jax.nn.log_softmax(given)
            taken = jnp.maximum(trials.actions, 0)[..., None]
            given = jnp.take_along_axis(options, taken, -1, mode="fill")[..., 0]
        log_probs = jnp.where(trials.scored, given, 0)
        return Scores(log_probs.sum(), log_probs, options)

    def check(self, trials: "Trials", scores: Scores) -> None:
        _check_finite(scores)


Rival = AgentModel | Likelihood


def _check_shared_fields(rival: Rival) -> None:
    check_priors(rival.priors)
    columns = (rival.columns,) if isinstance(rival.columns, str) else tuple(rival.columns)
    rival.__dict__.update(priors=dict(rival.priors), columns=columns)


def _check_finite(scores: Scores) -> None:
    if scores.log_probs is not None:
        for trial, step in np.argwhere(~np.isfinite(scores.log_probs))[:1]:
            value = scores.log_probs[trial, step]
            problem = f"at the priors' medians, the model gives this choice {value} as its log-"
            raise BadEntry(
                trial, step, None, problem + "probability. Check the data and the model."
            )


def read_rivals(models: Any) -> dict[str, Rival]:
    """One model, or several by name."""
    named = dict(models) if isinstance(models, Mapping) else {"model": models}
    if not named:
        raise ValueError("models is empty.")
    for rival in named.values():
        check_rival(rival)
    return named


def check_rival(rival: Any) -> None:
    wanted = "an AgentModel(function, priors) or a Likelihood(function, priors) of efevi.fitting"
    check_type("A model to fit", rival, Rival, wanted)


def tasks_of(rivals: Mapping[str, Rival]) -> dict[str, Model | None]:
    """The model by whose labels each rival reads the data."""
    own = {name: rival.task for name, rival in rivals.items()}
    return {name: task or next(filter(None, own.values()), None) for name, task in own.items()}
