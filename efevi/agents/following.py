"""An agent that follows a solved policy."""

import dataclasses
from typing import Any

from efevi.agents.agent import Agent, AgentState, Choice
from efevi.model.model import Model
from efevi.planners.planner import Planner
from efevi.planners.point_based.evaluation import episode_steps
from efevi.planners.point_based.policy import Policy, advice
from efevi.planners.point_based.vectors import AlphaVectors


@dataclasses.dataclass(frozen=True)
class _LookUp(Planner):
    """Tells a rollout that the agents need no hints, and can run as one batch."""

    def has_fixed_work(self, model: Model, horizon: int) -> bool:
        return True


class PolicyAgent(Agent):
    """It filters as any agent does, and looks its action up in place of planning."""

    vectors: tuple[AlphaVectors, ...] = ()

    def choice(self, state: AgentState, key: Any = None) -> Choice:
        found: Any = advice(self.vectors, state.belief)
        return Choice(found.action, found.action_probs, found)


def as_agent(agent: Agent | Policy) -> Agent:
    if not isinstance(agent, Policy):
        return agent
    steps = episode_steps(agent.discount)
    return PolicyAgent(agent.model, steps, planner=_LookUp(), vectors=agent.vectors)
