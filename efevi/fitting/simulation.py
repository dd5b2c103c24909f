"""Simulated participants, who choose with the probabilities that a model is fitted by."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array, lax

from efevi.agents.batch import read_environments
from efevi.agents.environment import Environment, Percept
from efevi.agents.program import Program, changing_tables, check_status
from efevi.agents.replay import BATCH_SIZE
from efevi.agents.trial import Trajectory, read_steps, seed_words, trial_keys
from efevi.compilation import compiled
from efevi.errors import Status, check_memory, check_number, check_option, check_type, whole_number
from efevi.fitting.data import Trials
from efevi.fitting.priors import Normal, Priors
from efevi.fitting.regressors import labelled
from efevi.fitting.rivals import AgentModel, Likelihood, Rival, Setup, check_rival
from efevi.model.events import MISSING, read_observation
from efevi.model.model import Model
from efevi.probability import logs
from efevi.pytree import PyTree

Population = Mapping[str, Normal | float]
MOST_ROWS = 64


def simulate(
    model: Rival,
    environment: Environment | Sequence[Environment],
    *,
    participants: int = 40,
    trials: int,
    steps: int | None = None,
    population: Population | None = None,
    design: pd.DataFrame | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """Simulate an experiment in which every choice is free, in the format that `fit` reads.

    Parameters
    ----------
    model : AgentModel or Likelihood
        A `Likelihood` needs a `task`, and must return logits that read only what came earlier.
    environment : Environment, or a list with one for each trial
    participants, trials, seed : int
    steps : int, optional
        The most actions in a trial. By default as in `rollout`, and 1 for a `Likelihood`.
    population : dict, optional
        For any parameter, the distribution of people's values or one number for all. By default
        they are drawn from the model's prior.
    design : DataFrame, optional
        A row for each trial, with the model's `columns`.

    Returns
    -------
    DataFrame
        One row per step. The columns that start with ``true_`` hold each person's parameters.
    """
    check_rival(model)
    participants, trials = (
        whole_number("participants", participants),
        whole_number("trials", trials),
    )
    seed = whole_number("seed", seed, 0)
    if (task := model.task) is None:
        raise ValueError("To simulate a Likelihood, give it the task that it acts in.")
    if isinstance(model, AgentModel):
        steps = read_steps(model.agent_at(0), steps)
    steps = whole_number("steps", 1 if steps is None else steps)
    cells = participants * trials * (steps + 1) * (len(task.A) + len(model.priors) + 4)
    check_memory("The simulated table", 16 * cells, "Simulate fewer participants or trials.")
    world = read_environments(task, environment, trials)
    truth = _draw_people(model.priors, population or {}, participants, np.random.default_rng(seed))
    blank = Trials(
        np.full((trials, steps + 1, len(task.A)), MISSING, np.int32),
        np.zeros((trials, steps), np.int32),
        np.zeros((trials, steps), bool),
        _read_design(design, model.columns, trials),
    )
    setup = model.set_up(blank)
    size = int(np.clip(BATCH_SIZE // (setup.plan_size if setup else 1), 1, MOST_ROWS))
    people = np.arange(participants + -participants % size, dtype=np.int32) % participants
    parts = [
        _play(
            model, setup, world, blank, seed_words(seed), rows, {n: truth[n][rows] for n in truth}
        )
        for rows in people.reshape(-1, size)
    ]
    seen, actions, status = jax.tree.map(lambda *x: np.concatenate(x)[:participants], *parts)
    check_status(status, 0, 0)
    return _as_table(task, Trials(seen, actions, None, blank.columns), truth)


def _draw_people(
    priors: Priors, population: Population, count: int, random: np.random.Generator
) -> dict[str, np.ndarray]:
    for name in population:
        check_option("A key of population", name, list(priors))
    truth = {}
    for name, prior in priors.items():
        z_scores, given = random.normal(size=count), population.get(name, prior)
        if not isinstance(given, Normal):
            check_number(f"population[{name!r}]", given, *prior.limits)
        truth[name] = (
            given.at(z_scores) if isinstance(given, Normal) else np.full(count, 1.0 * given)
        )
        low, high = prior.limits
        for value in truth[name][(truth[name] < low) | (truth[name] > high)][:1]:
            raise ValueError(f"population gave {name} = {value:.3g}, which its prior rules out.")
    return truth


def _read_design(design: Any, columns: Sequence[str], trials: int) -> dict[str, np.ndarray]:
    check_type("design", design, pd.DataFrame | None, "a DataFrame with a row for each trial")
    if design is not None and len(design) != trials:
        raise ValueError(f"design has {len(design)} rows, but trials is {trials}.")
    found = {}
    for name in columns:
        if design is None or name not in design:
            raise ValueError(f"The model reads the column {name!r}, so give a design that has it.")
        found[name] = pd.to_numeric(design[name], errors="coerce").to_numpy(float)
        for row in np.flatnonzero(~np.isfinite(found[name]))[:1]:
            raise ValueError(f"Row {row} of design has no finite number for {name!r}.")
    return found


@compiled(static=1)
def _play(
    model: Rival, setup: Any, world: Environment, blank: Trials, seed: Array, *people: PyTree
) -> tuple[Array, Array, Array]:
    """The observations, actions and statuses of some people, given their numbers and parameters."""
    one: Any = _play_agent if isinstance(model, AgentModel) else _play_likelihood
    return jax.vmap(partial(one, model, setup, world, blank, seed))(*people)


def _play_agent(
    model: AgentModel,
    setup: Setup,
    world: Environment,
    blank: Trials,
    seed: Array,
    person: Array,
    values: dict[str, Array],
) -> tuple[Array, Array, Array]:
    agent, (trials, steps) = model.built(setup, values), blank.actions.shape
    tables = model.tables(agent, values, blank.columns, trials)
    agent = dataclasses.replace(agent, sample=True)
    agent = agent.replace(planner=setup.quicker, blocks=None) if setup.quicker else agent

    def record(start: Model, trial: Trajectory) -> tuple[Array, Array]:
        return trial.observation, trial.action[:-1]

    program = Program(steps, trials, None, record, False)
    shared = (agent, None, world, tables, seed, 0)
    kept, status = program(shared, (person, {}, changing_tables(agent.model)))[1]
    return *kept, status


def _play_likelihood(
    model: Likelihood,
    setup: None,
    world: Environment,
    blank: Trials,
    seed: Array,
    person: Array,
    values: dict[str, Array],
) -> tuple[Array, Array, Array]:
    """Each choice is drawn from the function's logits for the trials so far."""
    task, (trials, steps) = model.task, blank.actions.shape
    assert task is not None

    def seen_in(percept: Percept) -> Array:
        return read_observation(task.structure, percept.observation).indices

    def one_trial(so_far: Trials, trial: Array) -> tuple[Trials, None]:
        keys = trial_keys(seed, person, trial, steps)
        own = world.on_trial(trial) if isinstance(world, Environment) else world

        def one_step(carry: PyTree, step: Array) -> tuple[PyTree, None]:
            so_far, state, is_due = carry
            logits = jnp.asarray(model.function(so_far, **values))
            if logits.shape != (wanted := (trials, steps, task.num_actions)):
                raise ValueError(
                    f"To be simulated, a Likelihood must return logits of shape {wanted}, which is "
                    f"(trials, steps, actions), not {logits.shape}."
                )
            uniform = jax.random.uniform(keys[2 * step + 1])
            action = logs.draw(logs.softmax(logits[trial, step]), uniform)
            percept = own.step(keys[2 * step + 2], state, action)
            so_far = so_far._replace(
                observations=so_far.observations.at[trial, step + 1].set(
                    jnp.where(is_due, seen_in(percept), MISSING)
                ),
                actions=so_far.actions.at[trial, step].set(jnp.where(is_due, action, MISSING)),
                scored=so_far.scored.at[trial, step].set(is_due),
            )
            state = jax.tree.map(lambda old, new: jnp.asarray(new, old.dtype), state, percept.state)
            return (so_far, state, is_due & ~jnp.asarray(percept.done)), None

        first = jax.tree.map(jnp.asarray, own.reset(keys[0]))
        so_far = so_far._replace(observations=so_far.observations.at[trial, 0].set(seen_in(first)))
        return lax.scan(one_step, (so_far, first.state, ~first.done), jnp.arange(steps))[0][0], None

    start = blank._replace(actions=jnp.full_like(blank.actions, MISSING))
    played = lax.scan(one_trial, start, jnp.arange(trials))[0]
    is_invalid = (played.observations < MISSING).any((1, 2))
    return played.observations, played.actions, is_invalid * int(Status.OUT_OF_RANGE)


def _as_table(task: Model, played: Trials, truth: Mapping[str, np.ndarray]) -> pd.DataFrame:
    is_reached = played.history.is_active
    people, trials, steps = np.nonzero(is_reached)
    columns = {"participant": people, "trial": trials, "step": steps}
    for place, modality in enumerate(task.modalities):
        seen = played.observations[is_reached, place]
        columns[f"outcome_{modality.name}"] = labelled(modality, seen)
    actions = np.pad(played.actions, ((0, 0), (0, 0), (0, 1)), constant_values=MISSING)
    columns["action"] = labelled(task.action, actions[is_reached])
    columns |= {name: values[trials] for name, values in played.columns.items()}
    return pd.DataFrame(columns | {f"true_{n}": values[people] for n, values in truth.items()})
