"""Environments of Gymnasium and pymdp."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from pymdp.envs import TMaze

import efevi


class Echo(gymnasium.Env):
    """Shows its last action."""

    def __init__(self, space, first):
        self.action_space = self.observation_space = space
        self.first, self.sent = first, []

    def reset(self, *, seed=None, options=None):
        np.random.RandomState(seed)
        return self.first, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.sent.append(action)
        return action, 0, False, False, {}


def setter(**sizes):
    """Each control sets a factor that is seen, and its last value is preferred."""
    values = {name: range(size) for name, size in sizes.items()}
    return efevi.Model(
        [np.eye(size) for size in sizes.values()],
        [np.eye(size)[:, None].repeat(size, 1) for size in sizes.values()],
        [np.eye(size)[-1] for size in sizes.values()],
        A_dependencies=[[f] for f in range(len(sizes))],
        outcomes=values,
        actions=values,
    )


def play(model, env):
    return next(efevi.run_episodes(efevi.Agent(model, 1), env))


@pytest.mark.parametrize(
    ("space", "first", "best"),
    [
        (Tuple([Discrete(3, start=-1), Discrete(2)]), (-1, 0), (1, 1)),
        (Dict({"x": Discrete(2), "y": Discrete(3)}), {"x": 0, "y": 0}, {"x": 1, "y": 2}),
        (MultiDiscrete([[3], [2]], np.int32), np.zeros((2, 1), np.int32), [[2], [1]]),
    ],
)
def test_discrete_spaces_work_without_an_adapter(space, first, best):
    env = Echo(space, first)
    episode = play(setter(y=3, x=2), env)
    np.testing.assert_equal(env.sent, [best])
    assert [moment.percept.observation for moment in episode.moments] == [[0, 0], [2, 1]]


@pytest.mark.parametrize(
    ("model", "space", "message"),
    [
        (setter(a=3, b=2), MultiDiscrete([2, 3]), r"sizes \[3, 2\].*act="),
        (setter(a=2), Discrete(4), r"sizes \[2\].*act="),
        (setter(a=2, b=2), Dict({"a": Discrete(2), "c": Discrete(2)}), "only some of those names"),
        (setter(a=2), Box(0, 1), r"not discrete.*GymEnvironment"),
    ],
)
def test_a_space_that_would_be_misread_is_refused(model, space, message):
    with pytest.raises((ValueError, TypeError), match=message):
        play(model, Echo(space, None))


def test_an_environment_of_pymdp_works_as_it_is():
    env = TMaze(reward_probability=1.0, punishment_probability=1.0, cue_validity=1.0)
    C = [None, [0, 3, -4], None]
    model = efevi.Model(env.A, env.B, C, env.D, A_dependencies=env.A_dependencies)
    agent = efevi.Agent(model, 4, planner=efevi.ClosedLoop())
    for episode in efevi.run_episodes(agent, env, episodes=3, steps=5):
        assert episode.moments[-1].percept.observation[1] == 1
