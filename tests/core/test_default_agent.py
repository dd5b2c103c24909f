"""An agent that names no planner."""

import gymnasium
import numpy as np
import pytest

import efevi


def frozen_lake(**aims):
    lake = gymnasium.make("FrozenLake8x8-v1").unwrapped
    B = np.zeros((64, 64, 4))
    for cell, actions in lake.P.items():
        for action, results in actions.items():
            for chance, reached, *_ in results:
                B[reached, cell, action] += chance
    return efevi.Model([np.eye(64)], [B], D=[np.eye(64)[0]], **aims)


def success_rate(agent, steps=100):
    """Exactly, from the agent's action in each cell at each time."""
    B, start, where = np.asarray(agent.model.B[0], float), agent.reset(), np.eye(64)[0]
    beliefs = [efevi.update(agent.model, [row], None) for row in np.eye(64)]
    period = 1 if agent.model.goal is None else agent.horizon
    policy = [
        [int(agent.decide(start.replace(belief=b, time=np.int32(t)))[0].action) for b in beliefs]
        for t in range(period)
    ]
    for t in range(steps):
        actions = np.array(policy[t % period])
        where = B[:, np.arange(64), actions] @ (where * (actions >= 0))
    return where[63]


def test_the_slippery_lake_is_crossed(optimised):
    assert success_rate(efevi.Agent(frozen_lake(C=[4 * np.eye(64)[63]]), 20)) > 0.6
    assert success_rate(efevi.Agent(frozen_lake(goal=np.eye(64)[63]), 20)) > 0.5


def test_the_model_decides_the_planner():
    certain, slippery = efevi.tasks.tmaze().model, frozen_lake()
    agent = efevi.Agent(certain, 4)
    assert agent.planner == efevi.VMP()
    assert isinstance(agent.replace(model=slippery).planner, efevi.ClosedLoop)
    assert agent.replace(planner=efevi.VMP()).replace(model=slippery).planner == efevi.VMP()
    noisy = np.full((6, 6, 2), 1 / 6)
    huge = efevi.Model([noisy[..., 0]] * 9, [noisy] * 9, A_dependencies=[[f] for f in range(9)])
    assert efevi.Agent(huge, 2).planner == efevi.OpenLoop()


@pytest.mark.parametrize("lure", ["preference", "noise"])
def test_the_goal_is_not_given_up(lure):
    """From the start, one action leads to a lure for good, and the other most often to the goal."""
    B = np.dstack([np.eye(5)] * 2)
    B[:, 0] = np.transpose([[0, 0.5, 0.5, 0, 0], [0, 0, 0, 0.9, 0.1]])
    B[1:3, 1:3] = 0.5
    C = [[0, 50, 50, 0, 0]] if lure == "preference" else None
    model = efevi.Model([np.eye(5)], [B], C, [np.eye(5)[0]], goal=[0, 0.1, 0.1, 1, 0])
    agent = efevi.Agent(model, 6)
    state, plan = agent.step(agent.reset(), [0])
    assert state.action == 1 and plan.action_probs[1] == 1
    assert sum(plan.terms.values()).sum() == pytest.approx(float(plan.efe), abs=1e-5)
    assert efevi.plan(model, horizon=6, planner=efevi.ClosedLoop()).action == 0


def test_the_reactivity_maze_is_always_solved():
    task = efevi.tasks.reactivity_maze()
    episodes = list(efevi.run_task(task, horizon=3, episodes=12))
    assert all(episode.total_reward == 1 for episode in episodes)
    for plot in (efevi.plots.plot_beliefs, efevi.plots.plot_action_probs, efevi.plots.plot_terms):
        assert plot(episodes[0]).axes[0].has_data()
