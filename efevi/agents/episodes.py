"""Episodes stepped on the host, for environments and models that cannot or need not be traced."""

import copy
import dataclasses
import time
from collections.abc import Callable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from efevi.agents.adapters import read_environment
from efevi.agents.agent import Agent, AgentState
from efevi.agents.environment import Environment, Percept
from efevi.agents.following import as_agent
from efevi.agents.trial import read_steps, seed_words, trial_keys
from efevi.compilation import compiled
from efevi.errors import whole_number
from efevi.model.belief import Belief
from efevi.model.events import MISSING, Observation, read_observation
from efevi.model.model import Model
from efevi.planners.point_based.policy import Policy
from efevi.planners.result import Plan


@dataclasses.dataclass(frozen=True)
class Moment:
    """One observation in an episode, and the decision that followed if there was one.

    Attributes
    ----------
    percept : Percept
    belief : Belief
    action : int or None
    plan : Plan or None
        The plan made here. None at the end, and while an earlier plan is being followed. It
        keeps no messages, so that many episodes fit in memory.
    seconds : float
        The time that filtering, planning and choosing took.
    """

    percept: Percept
    belief: Belief
    action: int | None
    plan: Plan | None
    seconds: float


@dataclasses.dataclass(frozen=True)
class Episode:
    """The moments of one episode, and the agent's model after it."""

    moments: list[Moment]
    model: Model

    @property
    def actions(self) -> list[int]:
        return [moment.action for moment in self.moments if moment.action is not None]

    @property
    def total_reward(self) -> float:
        return sum(float(moment.percept.reward) for moment in self.moments)


def run_episodes(
    agent: Agent | Policy,
    environment: Environment,
    *,
    episodes: int = 1,
    steps: int | None = None,
    seed: int = 0,
    replan: bool = True,
) -> Iterator[Episode]:
    """Play episodes one after another, keeping what the agent learns.

    The agent may be a solved `Policy`, and the environment one of Gymnasium's or pymdp's.

    An episode ends when the environment is done, after `steps` actions (by default the agent's
    `steps`, or else its horizon), or when no plan exists.

    With ``replan=False`` the agent plans once and follows that plan to its end: the contingent
    plan of `ClosedLoop`, or the best sequence of the others. Unless it learns, episodes that open
    with the same observation share the plan.
    """
    agent, replan = as_agent(agent), replan or isinstance(agent, Policy)
    steps = read_steps(agent, steps)
    environment = read_environment(agent.model, environment)
    episodes, seed = whole_number("episodes", episodes), whole_number("seed", seed, 0)
    if steps > agent.horizon and not replan:
        raise ValueError(f"steps is {steps}, but the agent's plan ends after {agent.horizon}.")

    def played() -> Iterator[Episode]:
        model, known_plans = agent.model, {}  # type: ignore[var-annotated]
        for number in range(episodes):
            follower = None if replan else _Follower(agent, {} if agent.learning else known_plans)
            keys = partial(_keys, seed_words(seed), number, steps)
            episode = _play(agent, environment, model, steps, keys, follower)
            model = episode.model
            yield episode

    return played()


@compiled()
def _keys(words: jax.Array, episode: int, steps: int, t: int) -> tuple[jax.Array, ...]:
    """The keys to reach step `t` and to choose there, as for a `rollout`'s first agent."""
    return tuple(trial_keys(words, 0, episode, steps, 2 * t + jnp.arange(2)))


class _Follower:
    """Takes the actions of the plan made at the start of an episode."""

    def __init__(self, agent: Agent, known_plans: dict[bytes, Plan]) -> None:
        self.agent, self.known_plans, self.node = agent, known_plans, 0

    def decide(self, seen: Observation, state: AgentState) -> tuple[AgentState, Plan | None]:
        t = int(state.time)
        if t == 0:
            opening = b"".join(np.asarray(part).tobytes() for part in jax.tree.leaves(seen))
            if opening not in self.known_plans:
                self.known_plans[opening] = self.agent.plan(state)
            self.plan = self.known_plans[opening]
        if self.plan.is_contingent:
            self.node = self.plan.contingent.next_node(t - 1, self.node, seen) if t else 0
            action = self.plan.contingent.action(t, self.node)
        else:
            action = np.asarray(self.plan.policy)[t]
        action = -1 if self.plan.status else action
        return state.replace(action=np.int32(action), time=state.time + 1), None if t else self.plan


def _play(
    agent: Agent,
    environment: Environment,
    model: Model,
    steps: int,
    keys: Callable[[int], tuple[jax.Array, ...]],
    follower: _Follower | None,
) -> Episode:
    state, moments = agent.reset(model), []  # type: ignore[var-annotated]
    for t in range(steps + 1):
        world_key, choice_key = keys(t)
        if moments:
            percept = environment.step(world_key, moments[-1].percept.state, moments[-1].action)
        else:
            percept = environment.reset(world_key)
        if isinstance(percept.observation, jax.Array):
            percept = jax.tree.map(np.asarray, percept)
        else:  # An environment may write its next observation into the same buffer.
            percept = percept._replace(observation=copy.deepcopy(percept.observation))
        started, plan = time.perf_counter(), None
        if percept.done or t == steps:
            state = agent.observe(state, percept.observation).replace(action=np.int32(MISSING))
        else:
            seen = read_observation(model.structure, percept.observation)
            decide = (
                partial(follower.decide, seen)
                if follower
                else partial(agent.decide, key=choice_key)
            )
            state, plan = agent.step_by(decide, state, seen)
            plan = plan and plan.without_messages()
        action = int(state.action) if state.action >= 0 else None
        moments.append(Moment(percept, state.belief, action, plan, time.perf_counter() - started))
        if action is None:
            break
    episode = Episode(moments, state.model)
    observations = [moment.percept.observation for moment in moments]
    return Episode(moments, agent.finish(state, observations, episode.actions))
