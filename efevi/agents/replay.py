"""Run an agent through someone's trials, and score the actions that they took."""

import dataclasses
from collections.abc import Mapping
from functools import cached_property, partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from efevi.agents.agent import Agent, AgentState
from efevi.agents.by_trial import TrialTables, covering_model, read_trial_tables, with_trial_tables
from efevi.agents.history import History, check_possible, read_history
from efevi.agents.program import changing_tables, with_learned
from efevi.agents.trial import keep_if, read_steps, with_hints
from efevi.compilation import compiled
from efevi.errors import Status
from efevi.model.events import MISSING, Observation, read_observation
from efevi.model.model import Model
from efevi.planners.closed_loop.tree import whole_tree
from efevi.planners.plan import check_preference_rows
from efevi.planners.planner import Planner
from efevi.probability import logs
from efevi.pytree import PyTree, Record, float_dtype, is_traced

BATCH_SIZE = 2**23
"""The most numbers, by `plan_size`, in the plans that are made at one time."""


class _Moment(NamedTuple):
    """The agent just after an observation, with only those of its tables that it learns."""

    learned: dict[str, PyTree]
    belief: Any
    time: Array


class Replay(Record):
    """The result of `replay`. Apart from `log_probs`, nothing means anything after a trial's end.

    Attributes
    ----------
    log_probs : array, shape (trials, steps)
        The log-probability of each action taken, and 0 where nothing is scored.
    action_log_probs : array, shape (trials, steps, actions)
        That of every action that could have been taken.
    beliefs : list of arrays, shape (trials, steps + 1, states)
        Each factor's marginal after each observation.
    surprise : array, shape (trials, steps + 1)
        −log p(observation), given the trial so far.
    bayesian_surprise : array, shape (trials, steps + 1)
        KL[posterior ‖ prediction]: how far the observation moved the belief.
    exact : bool array, shape (trials, steps)
        Whether the plan behind each choice was exact.
    status : int array, shape (trials, steps + 1)
        An `efevi.Status`, for compiled code. A trial with an impossible or out-of-range entry has
        −inf for each scored action.
    """

    log_probs: Array
    action_log_probs: Array
    beliefs: list[Array]
    surprise: Array
    bayesian_surprise: Array
    exact: Array
    status: Array
    _agent: Agent
    _tables: TrialTables
    _moments: _Moment
    _learned: dict[str, PyTree]

    @cached_property
    def terms(self) -> dict[str, Array]:
        """By name, each term's share of G for the best plan that starts with each action.

        Each has shape (trials, steps, actions), and is computed when first read.
        """
        return _terms(self.log_probs.ndim - 2, self._agent, self._tables, self._moments)

    @property
    def efe(self) -> Array:
        """G of those plans, which is the sum of the `terms`."""
        return sum(self.terms.values(), jnp.zeros_like(self.action_log_probs))

    @property
    def model(self) -> Model:
        """The model with what the agent has learned by the end of the last trial."""
        return with_learned(self._agent.model, self._learned)


def replay(
    agent: Agent,
    observations: Any,
    actions: Any,
    *,
    scored: Any = None,
    per_trial: Mapping[str, Any] | None = None,
) -> Replay:
    """Show an agent what someone saw, make it do what they did, and score each of their choices.

    The agent learns as it would in `rollout`. A choice is scored by its probability if the agent
    sampled, with its `alpha`. The call compiles itself, and works under `jit`, `vmap` and `grad`.

    Parameters
    ----------
    agent : Agent
    observations : int array, shape (trials, steps + 1, modalities)
        −1 stands for a missing one.
    actions : int array, shape (trials, steps)
        Joint indices. −1 ends a trial.
    scored : bool array that broadcasts to (trials, steps), optional
        False for forced choices.
    per_trial : dict, optional
        Tables as `Model.replace` takes them, each with a leading axis of trials, such as
        ``{"C": {"payoff": stakes}}``. A table that is learned cannot be among them.

    Raises
    ------
    ValueError
        At an entry that is out of range or has probability zero. Traced code gets
        `Replay.status` instead.
    """
    history = read_history(agent, observations, actions, scored)
    tables = read_trial_tables(agent, per_trial, len(history.actions))
    hinted, tree = for_replay(agent, tables, history)
    result = _compiled_replay(tree, hinted, tables, history)
    if not is_traced(result):
        check_possible(agent.model, tables, history, result.status, result.log_probs)
    return result


def for_replay(agent: Agent, tables: TrialTables, history: History) -> tuple[Agent, Planner | None]:
    """The agent with hints for all of these trials, and a quicker equal of its planner if any."""
    steps = read_steps(agent, history.actions.shape[-1])
    model = covering_model(agent.model, tables)
    check_preference_rows(model, reach := agent.last_step_planned(steps))
    hinted = with_hints(agent, model, sees_all=history.misses_nothing(model))
    return hinted, whole_tree(agent.planner, model, agent.horizon, reach)


def run_replay(
    quicker: Planner | None, agent: Agent, tables: TrialTables, history: History
) -> Replay:
    """`replay` on inputs already read, as traced code.

    What the agent believes and learns does not depend on its plans, since its actions are given.
    So only the learning runs trial by trial, and all the plans are then made as one batch.
    """
    agent = dataclasses.replace(agent, model=jax.tree.map(_as_float, agent.model))
    learned, moments = _follow_trials(agent, tables, history)
    chooser = agent.replace(planner=quicker, blocks=None) if quicker else agent

    def choose(state: AgentState) -> tuple[Array, Array]:
        plan = chooser.plan(state)
        log_probs, power = chooser.to_draw_from(state, plan)
        log_weights = logs.scale(power, log_probs)
        return log_weights - logs.finite(logs.logsumexp(log_weights)), plan.exact

    action_log_probs, exact = _at_each_choice(choose, agent, tables, moments)
    belief, taken = moments.belief, history.actions[..., None] == np.arange(agent.model.num_actions)
    is_invalid = (history.actions < MISSING) | (history.actions >= agent.model.num_actions)
    status = jnp.where(jnp.pad(is_invalid, ((0, 0), (0, 1))), Status.OUT_OF_RANGE, belief.status)
    log_probs = jnp.where(
        status.any(1, keepdims=True), -jnp.inf, logs.expect(1.0 * taken, action_log_probs, -1)
    )
    return Replay(
        jnp.where(history.scored, log_probs, 0),
        action_log_probs,
        belief.marginals,
        belief.free_energy,
        belief.complexity,
        exact,
        status,
        agent,
        tables,
        moments,
        learned,
    )


_compiled_replay = compiled(1, lambda quicker, agent, *_: agent.model.structure)(run_replay)


def _as_float(leaf: Array) -> Array:
    """A model keeps the precision that it was built in, and learning would change it."""
    return leaf.astype(float_dtype()) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf


def _follow_trials(
    agent: Agent, tables: TrialTables, history: History
) -> tuple[dict[str, PyTree], _Moment]:
    """What is learned in the end, and every moment on the way."""
    follow, first = partial(_follow_trial, agent), changing_tables(agent.model)
    if agent.learning is not None and agent.learning.when == "step":
        return lax.scan(jax.checkpoint(follow, prevent_cse=False), first, (tables, history))

    # Given what each trial starts with, the filtering of all trials is a batch too.
    def learn(learned: dict[str, PyTree], trial: tuple[TrialTables, History]) -> PyTree:
        model = with_trial_tables(with_learned(agent.model, learned), trial[0])
        seen = Observation(jnp.where(trial[1].is_active[:, None], trial[1].observations, MISSING))
        return changing_tables(agent.finish(agent.reset(model), seen, trial[1].actions)), learned

    last, starts = lax.scan(jax.checkpoint(learn, prevent_cse=False), first, (tables, history))
    return last, jax.vmap(partial(_follow_trial, dataclasses.replace(agent, learning=None)))(
        starts, (tables, history)
    )[1]


def _follow_trial(
    agent: Agent, learned: dict[str, PyTree], trial: tuple[TrialTables, History]
) -> tuple[dict[str, PyTree], _Moment]:
    """Filter and learn along one trial."""
    tables, history = trial
    model = with_trial_tables(with_learned(agent.model, learned), tables)

    def one_step(state: AgentState, event: PyTree) -> tuple[AgentState, PyTree]:
        observation, action, is_active = event

        def as_recorded(informed: AgentState) -> tuple[AgentState, _Moment]:
            moment = _Moment(changing_tables(informed.model), informed.belief, informed.time)
            return informed.replace(action=action, time=informed.time + 1), moment

        seen = read_observation(model.structure, observation).where(is_active)
        after, moment = agent.step_by(as_recorded, state, seen)
        kept = jax.tree.map(partial(keep_if, is_active), after.model, state.model)
        return after.replace(model=kept), (moment, seen)

    actions = jnp.append(history.actions, MISSING)
    events = (history.observations, actions, history.is_active)
    last, (moments, seen) = lax.scan(one_step, agent.reset(model), events)
    return changing_tables(agent.finish(last, seen, actions)), moments


def _at_each_choice(ask: Any, agent: Agent, tables: TrialTables, moments: _Moment) -> PyTree:
    """``ask(state)`` at every step of every trial but the last, at which nothing is chosen."""

    def at(tables: TrialTables, moment: _Moment) -> PyTree:
        model = with_trial_tables(with_learned(agent.model, moment.learned), tables)
        return ask(AgentState(model, moment.belief, np.int32(MISSING), moment.time))

    choices = jax.tree.map(itemgetter(np.s_[:, :-1]), moments)
    (trials, steps), at_trial = choices.time.shape, jax.vmap(at, (None, 0))
    most = max(1, BATCH_SIZE // (steps * plan_size(agent)))
    if most >= trials:
        return jax.vmap(at_trial)(tables, choices)
    # A last batch of another size would be compiled apart.
    size = max(n for n in range(1, most + 1) if trials % n == 0)
    return lax.map(lambda trial: at_trial(*trial), (tables, choices), batch_size=size)


def plan_size(agent: Agent) -> int:
    """Roughly how many numbers one plan holds: the model's, for each belief that it keeps."""
    beliefs = min(agent.model.num_actions ** min(agent.horizon, 8), 32 * agent.horizon)
    return beliefs * sum(leaf.size for leaf in jax.tree.leaves((agent.model.A, agent.model.B)))


@compiled(static=1, group=lambda axes, agent, *_: agent.model.structure)
def _terms(batch_axes: int, agent: Agent, tables: TrialTables, moments: _Moment) -> PyTree:
    if batch_axes:
        return jax.vmap(partial(_terms, batch_axes - 1))(agent, tables, moments)

    def totals(state: AgentState) -> dict[str, Array]:
        return {name: term.sum(-1) for name, term in agent.plan(state).alternatives.terms.items()}

    return _at_each_choice(totals, agent, tables, moments)
