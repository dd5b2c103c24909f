"""The lexical learning experiment in pymdp, and a step-by-step check of efevi's against it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from pymdp.agent import Agent
from pymdp.envs import PymdpEnv
from pymdp.learning import update_obs_likelihood_dirichlet_m

import efevi
from lexmaze import lexical_environment
from lexmaze.maze import HINT
from lexmaze.study.learning import hint_counts, run_condition
from lexmaze.study.settings import Settings


class Differences(NamedTuple):
    """The largest absolute differences between two agents, and how many updates they made."""

    beliefs: float
    action_probs: float
    counts: float
    updates: int


def pymdp_agent(settings: Settings, variant: str) -> tuple[Agent, Array]:
    """The study's agents as one pymdp batch, and their counts for the hint modality."""
    model: Any = settings.model(variant)
    preferences = zip(model.C, model.modalities, strict=True)
    agent = Agent(
        list(model.A),
        list(model.B),
        [jnp.zeros(modality.size) if c is None else c for c, modality in preferences],
        list(model.D),
        A_dependencies=[list(parents) for parents in model.A_dependencies],
        policy_len=settings.horizon,
        gamma=settings.gamma,
        alpha=settings.alpha,
        action_selection="stochastic",
        sampling_mode="marginal",
        batch_size=settings.streams,
    )
    return agent, jnp.broadcast_to(model.pA[2], (settings.streams, *model.pA[2].shape))


def _learn(agent: Agent, counts: Array, seen: Array, readings: Array, rate: float) -> Any:
    """The paper's rule, through pymdp's own update. `seen` is (time, streams, modalities)."""

    def one_stream(counts: Array, table: Array, seen: Array, readings: Array) -> Any:
        hinted, told = seen[:, 2] > 0, seen[:, 1] > 0
        hint = jax.nn.one_hot(seen[jnp.argmax(hinted), 2], 3) * (hinted.any() & told.any())
        states = [jax.nn.one_hot(HINT, table.shape[1])[None], readings[jnp.argmax(told)][None]]
        counts, mean = update_obs_likelihood_dirichlet_m(counts, hint[None], states, [0, 1], rate)
        return counts, table.at[:, HINT].set(mean[:, HINT])

    counts, table = jax.vmap(one_stream, (0, 0, 1, 1))(counts, agent.A[2], seen, readings)
    return table, counts


def _with_hint_table(agent: Agent, table: Array) -> Agent:
    return equinox.tree_at(lambda a: a.A[2], agent, table)


def _infer(agent: Agent, seen: Array, prior: list[Array]) -> list[Array]:
    return agent.infer_states([seen[:, m, None] for m in range(seen.shape[1])], prior)


def _play(agent: Agent, world: PymdpEnv, tables: Any, steps: int, key: Array) -> Any:
    """One trial: every observation and belief about the reading, and the first decision."""

    def keys_of(key: Array) -> Array:
        return jax.random.split(key, agent.batch_size)

    def indices(observation: list[Array]) -> Array:
        return jnp.concatenate(observation, 1).astype(jnp.int32)

    def step(carry: Any, keys: Array) -> Any:
        seen, state, prior = carry
        qs = _infer(agent, seen, prior)
        q_pi, _ = agent.infer_policies(qs)
        action = agent.sample_action(q_pi, keys_of(keys[0]))
        move = jax.vmap(world.step, (0, 0, 0, None))
        shown, state = move(keys_of(keys[1]), state, action, tables)
        p_hint = agent.multiaction_probabilities(q_pi)[:, HINT]
        carry = (indices(shown), state, agent.update_empirical_prior(action, qs))
        return carry, (seen, qs[1][:, -1], p_hint, action[:, 0])

    keys = jax.random.split(key, (steps + 1, 2))
    shown, state = jax.vmap(lambda k: world.reset(k, env_params=tables))(keys_of(keys[0, 0]))
    start = (indices(shown), [s.astype(float) for s in state], agent.D)
    (last, _, prior), (seen, readings, p_hint, actions) = lax.scan(step, start, keys[1:])
    readings = jnp.concatenate([readings, _infer(agent, last, prior)[1][None, :, -1]])
    return jnp.concatenate([seen, last[None]]), readings, p_hint[0], actions[0]


def pymdp_experiment(settings: Settings, variant: str = "continuing") -> Callable[[], Any]:
    """Set the experiment up in pymdp, and return the call that runs both conditions.

    pymdp gets what efevi gets: the streams are one batch, all trials are one compiled program,
    both conditions share that program, and no plan is made after a trial's last observation.
    The call returns, by condition, the measures of the first decisions, shape (streams, trials).
    """
    first_agent, first_counts = pymdp_agent(settings, variant)
    world = PymdpEnv(A_dependencies=first_agent.A_dependencies, B_dependencies=[[0], [1]])

    @jax.jit
    def run(agent: Agent, counts: Array, tables: Any, key: Array) -> dict[str, Array]:
        def trial(learned: Any, key: Array) -> Any:
            table, counts = learned
            current = _with_hint_table(agent, table)
            seen, readings, p_hint, action = _play(current, world, tables, settings.steps, key)
            shown = counts[:, 1:, HINT]
            validity = (jnp.diagonal(shown, axis1=1, axis2=2) / shown.sum(1)).mean(1)
            kept = {"validity": validity, "p_hint": p_hint, "requested_hint": action == HINT}
            return _learn(current, counts, seen, readings, settings.learning_rate), kept

        kept = lax.scan(trial, (agent.A[2], counts), jax.random.split(key, settings.trials))[1]
        return {name: values.T for name, values in kept.items()}

    def run_at(validity: float) -> dict[str, Array]:
        truth = lexical_environment(validity, prior=settings.prior, variant=variant).model
        tables = {name: list(getattr(truth, name)) for name in "ABD"}
        return run(first_agent, first_counts, tables, jax.random.key(settings.seed))

    return lambda: {name: run_at(true) for name, true in settings.validities.items()}


def replay_differences(settings: Settings, variant: str = "continuing") -> Differences:
    """Feed pymdp's agents the observations and actions of efevi's, in both conditions.

    Each side filters, plans and learns by itself throughout, so an error would build up over the
    trials. Beliefs are compared after every observation, action probabilities at every decision
    and counts after every trial.
    """
    agent, counts = pymdp_agent(settings, variant)
    largest, updates = np.zeros(3), 0
    for validity in settings.validities.values():
        trials, our_counts = _our_trials(settings, variant, validity)
        beliefs, probs, their_counts = _replay(
            agent, counts, trials.observation, trials.action, settings.learning_rate
        )
        gaps = [
            np.abs(np.concatenate(beliefs, -1) - np.concatenate(trials.beliefs, -1)),
            np.abs(probs - trials.action_probs)[:, :, :-1],
            np.abs(their_counts - our_counts),
        ]
        largest = np.maximum(largest, [gap.max() for gap in gaps])
        totals = our_counts.sum((2, 3))
        updates += int(np.sum(np.diff(totals, prepend=settings.counts().sum()) > 1e-3))
    return Differences._make([*largest.tolist(), updates])


def _whole_trial(model: efevi.Model, trial: efevi.Trajectory) -> dict[str, Any]:
    return {"trajectory": trial, "counts_before": hint_counts(model)}


def _our_trials(settings: Settings, variant: str, validity: float) -> tuple[Any, np.ndarray]:
    """Every trajectory, and the counts after it."""
    kept, last = run_condition(settings, variant, validity, _whole_trial)
    return kept["trajectory"], np.concatenate([kept["counts_before"][:, 1:], last[:, None]], 1)


@jax.jit
def _replay(agent: Agent, counts: Array, observations: Array, actions: Array, rate: float) -> Any:
    """pymdp's beliefs, action probabilities and counts. All arrays are (streams, trials, ...)."""

    def trial(learned: Any, events: tuple[Array, Array]) -> Any:
        current = _with_hint_table(agent, learned[0])

        def step(prior: list[Array], event: tuple[Array, Array]) -> Any:
            qs = _infer(current, event[0], prior)
            probs = current.multiaction_probabilities(current.infer_policies(qs)[0])
            action = jnp.stack([event[1], jnp.zeros_like(event[1])], 1)
            return current.update_empirical_prior(action, qs), ([q[:, -1] for q in qs], probs)

        beliefs, probs = lax.scan(step, current.D, events)[1]
        learned = _learn(current, learned[1], events[0], beliefs[1], rate)
        return learned, ((beliefs, probs), learned[1][:, :, HINT])

    events = (jnp.moveaxis(observations, 0, 2), jnp.moveaxis(actions, 0, 2))
    by_step, by_trial = lax.scan(trial, (agent.A[2], counts), events)[1]
    return *jax.tree.map(lambda x: jnp.moveaxis(x, 2, 0), by_step), jnp.moveaxis(by_trial, 1, 0)
