"""One trial of one agent, as traced code."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from efevi.agents.agent import Agent, AgentState
from efevi.agents.environment import Environment, Percept
from efevi.errors import check_type, whole_number
from efevi.model.belief import read_belief
from efevi.model.events import MISSING, read_observation
from efevi.model.model import Model
from efevi.planners.blocks.finding import blocks_after_observing, blocks_from
from efevi.planners.plan import hints_for
from efevi.planners.planner import uses_blocks
from efevi.pytree import PyTree, anywhere_in_batch, zeros_if

MAX_STEPS = 10**9
"""A trial's keys are counted in 32 bits."""


class Trajectory(NamedTuple):
    """A trial. Axis 0 runs over its `steps + 1` observations, and no action follows the last.

    Attributes
    ----------
    active : bool array
        False once the trial has ended. The other fields mean nothing there.
    state, reward
        The environment's state, and the reward for reaching it.
    observation : int array, shape (steps + 1, modalities)
    beliefs : list of arrays, shape (steps + 1, states)
        Each factor's marginal after the observation.
    free_energy
        The variational free energy of the observation.
    action : int array
        The action chosen next, or −1.
    action_probs
        Those that the action was drawn from, or the plan's if the agent does not sample.
    efe, exact
        From the plan behind that action.
    status : int array
        An `efevi.Status`. `NO_PLAN` ends the trial.
    """

    active: Array
    state: Any
    reward: Array
    observation: Array
    beliefs: list[Array]
    free_energy: Array
    action: Array
    action_probs: Array
    efe: Array
    exact: Array
    status: Array


class _Decision(NamedTuple):
    """The fields of a `Trajectory` that come from a plan."""

    action: Array | int
    action_probs: ArrayLike
    efe: ArrayLike
    exact: ArrayLike
    status: ArrayLike


_NO_DECISION = _Decision(MISSING, 0, 0, True, 0)


def read_steps(agent: Agent, steps: Any) -> int:
    """The most actions in a trial, which by default is the agent's `steps` or its horizon."""
    check_type("agent", agent, Agent, "an efevi.Agent")
    steps = whole_number("steps", agent.steps or agent.horizon if steps is None else steps)
    if steps > MAX_STEPS:
        raise ValueError(f"steps is {steps:,}, past the limit of {MAX_STEPS:,}.")
    if steps > (agent.trial_steps or MAX_STEPS):
        raise ValueError(f"steps is {steps}, but the agent counts down from {agent.trial_steps}.")
    return steps


def with_hints(agent: Agent, model: Model, sees_all: bool) -> Agent:
    """The agent with the hints that hold at every step, found before tracing hides them.

    `model` allows all that the agent's can in any trial. A chain that starts known and moves
    deterministically stays known, unless it is learned or replaced. If the agent `sees_all` its
    observations, its beliefs stay within the prior's blocks.
    """
    hints = hints_for(model, read_belief(model, None), agent.weights(), agent.planner_to_ask)
    hints = hints if sees_all else hints._replace(support=0)
    differs_by_trial = model.B is not agent.model.B or model.D is not agent.model.D
    if model.pB is not None or model.pD is not None or differs_by_trial:
        hints = hints._replace(is_path_certain=None)
    blocks = None
    if uses_blocks(agent.planner):
        blocks = blocks_after_observing(model) if sees_all else blocks_from(model, None)
    return agent.replace(hints=hints, blocks=blocks)


def seed_words(seed: int) -> np.ndarray:
    return np.random.SeedSequence(seed).generate_state(2)


def trial_keys(
    words: Array, agent: ArrayLike, trial: ArrayLike, steps: int, which: Array | None = None
) -> Array:
    """A trial's keys: one to start it, then one to choose and one to move at each step.

    Distinct keys give independent streams, so they are simply counted off from the seed. Each
    `split` or `fold_in` would compile another copy of the cipher. `which` picks out some of them.
    """
    count = 2 * steps + 3
    which = jnp.arange(count) if which is None else which
    numbers = jnp.uint32(trial) * jnp.uint32(count) + jnp.uint32(which)
    data = jnp.stack([jnp.full(len(which), agent, jnp.uint32), numbers], 1) + words
    return jax.random.wrap_key_data(data, impl="threefry2x32")


def run_trial(
    agent: Agent, environment: Environment, model: Model, keys: Array
) -> tuple[Model, Trajectory]:
    """Play one trial with `model`, and return the model as the agent has learned it."""
    steps = (len(keys) - 3) // 2

    def decide(key: Array, state: AgentState) -> _Decision:
        action, probs, plan = agent.choice(state, key)
        return _Decision(action, probs, plan.efe, plan.exact, plan.status)

    def one_step(carry: tuple[AgentState, Percept, Array], keys: PyTree) -> tuple[PyTree, PyTree]:
        (state, percept, active), (choice_key, world_key) = carry, keys

        def decide_if_due(informed: AgentState) -> tuple[AgentState, _Decision]:
            is_due = active & ~percept.done & (state.time < steps)
            made = zeros_if(~anywhere_in_batch(is_due), decide, choice_key, informed)
            made = jax.tree.map(partial(jnp.where, is_due), made, _NO_DECISION)
            return informed.replace(action=made.action, time=state.time + 1), made

        seen = read_observation(model.structure, percept.observation).where(active)
        after, made = agent.step_by(decide_if_due, state, seen)
        record = Trajectory(
            active=active,
            state=percept.state,
            reward=jnp.where(active, percept.reward, 0),
            observation=seen.indices,
            beliefs=after.belief.marginals,
            free_energy=after.belief.free_energy,
            **made._replace(
                status=jnp.where(after.belief.status != 0, after.belief.status, made.status)
            )._asdict(),
        )
        after = after.replace(
            model=jax.tree.map(partial(keep_if, active), after.model, state.model)
        )
        following = environment.step(world_key, percept.state, jnp.maximum(made.action, 0))
        return (after, _like(percept, following), made.action >= 0), (record, seen)

    first = jax.tree.map(jnp.asarray, environment.reset(keys[0]))
    first = first._replace(reward=jnp.asarray(first.reward, float))
    start = (agent.reset(model), first, jnp.array(True))
    (last, _, _), (trajectory, seen) = lax.scan(one_step, start, (keys[1::2], keys[2::2]))
    return agent.finish(last, seen, trajectory.action), trajectory


def keep_if(active: Array, new: Array, old: Array) -> Array:
    # A table that is not learned must stay one table, however many agents share it.
    return new if new is old else jnp.where(active, new, old)


def _like(first: Percept, percept: Percept) -> Percept:
    return jax.tree.map(lambda old, new: jnp.asarray(new, old.dtype), first, percept)
