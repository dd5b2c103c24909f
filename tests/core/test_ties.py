"""Agents do not put things off: the order among equal plans, and deadlines."""

import numpy as np
import pytest
from oracle import Oracle

import efevi
from comparisons.long.grids import line, one_hot

pytestmark = pytest.mark.usefixtures("early_merging")

STAY, LEFT, RIGHT = range(3)
PLANNERS = [None, efevi.OpenLoop(), efevi.OpenLoop(8), efevi.ClosedLoop(16, rounds=1)]


def prize(slip=0.0):
    """Cell 3 pays once, and then leads to cell 4 for good."""
    B = line(5, slip, (0, -1, 1))
    B[:, 3:] = np.eye(5)[4][:, None, None]
    return efevi.Model([np.eye(5)], [B], [one_hot(5, 3)], [one_hot(5, 0)])


def corridor(size=5, goal=3, slip=0.0):
    B = line(size, slip, (0, -1, 1))
    return efevi.Model([np.eye(size)], [B], D=[one_hot(size, 0)], goal=one_hot(size, goal))


def cells(agent, steps, model=None):
    episode = next(efevi.run_episodes(agent, efevi.Simulator(model or agent.model), steps=steps))
    return [int(moment.percept.state[0]) for moment in episode.moments]


@pytest.mark.parametrize("planner", PLANNERS)
def test_a_prize_is_taken_in_the_fewest_steps(planner):
    agent = efevi.Agent(prize(), 6, planner=planner)
    assert cells(agent, 4) == [0, 1, 2, 3, 4]
    assert cells(agent.replace(ties="index"), 4) == [0] * 5


@pytest.mark.parametrize("planner", [*PLANNERS, efevi.VMP(form="outcome")])
def test_a_goal_is_reached_in_the_fewest_steps_and_held(planner):
    assert cells(efevi.Agent(corridor(), 6, planner=planner), 8) == [0, 1, 2, 3, 3, 3, 3, 3, 3]


@pytest.mark.parametrize("planner", [efevi.OpenLoop(), efevi.VMP(), efevi.ClosedLoop(16, rounds=1)])
def test_failing_moves_are_no_reason_to_wait(planner):
    plan = efevi.plan(prize(0.1), horizon=60, epistemic=0, gamma=1e9, planner=planner)
    assert plan.policy[:3].tolist() == [RIGHT] * 3


def test_a_rollout_and_the_hook_do_not_wait_either():
    model = prize()
    run = efevi.rollout(efevi.Agent(model, 6), efevi.Simulator(model), steps=3)
    assert run.trials.action[0, 0].tolist() == [RIGHT] * 3 + [-1]
    agent = efevi.interop.to_pymdp(model)
    for ties, action in (("soonest", RIGHT), ("index", STAY)):
        hook = efevi.interop.policy_search(6, ties=ties)
        assert hook(agent, [agent.D[0][:, None]])[0].argmax() == action
    assert efevi.interop.plan_options(agent)["ties"] == "index"


@pytest.mark.parametrize("planner", [*PLANNERS[1:], efevi.VMP()])
def test_the_order_is_value_then_goal_then_earliness_then_index(planner):
    decided_by = set()
    for seed in range(40):
        rng = np.random.default_rng(seed)
        B = np.eye(6)[:, rng.integers(6, size=(6, 3))]
        C, goal = rng.integers(-1, 2, 6) * (seed % 4 > 0), rng.random(6) < 0.6
        model = efevi.Model([np.eye(6)], [B], [C], [one_hot(6, 0)], goal=goal)
        truth = Oracle(model).enumerate(5)
        if truth.scores.max() == -np.inf:
            continue
        visited, state = np.zeros_like(truth.policies), np.zeros(len(truth.policies), int)
        for t, actions in enumerate(truth.policies.T):
            visited[:, t] = state = B.argmax(0)[state, actions]
        value = truth.scores
        gains = C[visited] * 1.0
        if isinstance(planner, efevi.ClosedLoop):  # It takes the goal as a reward of 1.
            gains[:, -1] += goal[visited[:, -1]]
            value = gains.sum(1)
        keys = [value, goal[visited].sum(1), -gains @ np.arange(5)]
        winners = [np.lexsort([-key for key in keys[:n][::-1]])[0] for n in (1, 2, 3)]
        decided_by |= {n for n in (1, 2) if winners[n] != winners[n - 1]}
        plan = efevi.plan(model, horizon=5, planner=planner)
        assert plan.policy.tolist() == truth.policies[winners[2]].tolist()
    assert decided_by == {1, 2}


def test_tied_marginals_follow_the_same_order():
    """Either first action leads to the one prize whatever follows, and action 1 sooner."""
    B = np.eye(4)[:, [[1, 2], [2, 2], [3, 3], [3, 3]]]
    agent = efevi.Agent(efevi.Model([np.eye(4)], [B], [one_hot(4, 2)], [one_hot(4, 0)]), 4)
    for ties, action in (("soonest", 1), ("index", 0)):
        marginal = agent.replace(choose="marginal", ties=ties)
        state, plan = marginal.step(marginal.reset(), [0])
        np.testing.assert_allclose(plan.action_probs, 0.5, atol=1e-6)
        assert state.action == action


def steps_planned(agent, steps):
    episode = next(efevi.run_episodes(agent, efevi.Simulator(agent.model), steps=steps))
    return [int((moment.plan.policy >= 0).sum()) for moment in episode.moments[:-1]]


def test_who_counts_down():
    agent = efevi.Agent(corridor(), 4)
    assert steps_planned(agent, 6) == [4, 3, 2, 1, 4, 3]
    assert steps_planned(agent.replace(countdown=False), 6) == [4] * 6
    assert steps_planned(agent.replace(steps=6), None) == [4, 4, 4, 3, 2, 1]
    assert steps_planned(efevi.Agent(prize(), 4), 6) == [4] * 6
    with pytest.raises(ValueError, match="counts down from 6"):
        steps_planned(agent.replace(steps=6), 7)
    with pytest.raises(ValueError, match="ties must be one of"):
        agent.replace(ties="first")


def test_a_missed_deadline_does_not_end_a_trial_that_goes_on():
    agent, world = efevi.Agent(corridor(slip=0.5), 4), efevi.Simulator(corridor(slip=0.5))
    trials = efevi.rollout(agent, world, steps=30, agents=20).trials
    assert (trials.state[:, 0, 4, 0] < 2).any()
    assert trials.active.all() and (trials.state[:, 0, :, 0] == 3).any(1).all()
    assert cells(agent, 30) == trials.state[0, 0, :, 0].tolist()
