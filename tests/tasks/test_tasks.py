import gymnasium
import jax
import numpy as np
import pytest
from minigrid.envs import DoorKeyEnv

import efevi
from efevi import tasks
from efevi.tasks.doorkey import COMMANDS, Rules, read_view, true_state


def walks(episodes):
    return {(*(int(m.percept.state[0]) + 1 for m in e.moments), e.total_reward) for e in episodes}


@pytest.mark.parametrize(
    "settings",
    [{}, {"choose": "marginal", "planner": efevi.VMP(schedule="staggered", iterations=3)}],
)
def test_the_t_maze_agent_reads_the_cue_and_takes_the_rewarded_arm(settings):
    task = tasks.tmaze()
    agent = efevi.Agent(task.model, 4, countdown=True, **settings)
    assert walks(efevi.run_episodes(agent, task.environment, episodes=20)) == {
        (2, 1, 2, 4, 3, 1),
        (2, 1, 2, 4, 5, 1),
    }


def test_kl_control_skips_the_cue_and_guesses():
    episodes = list(efevi.run_task(tasks.tmaze(), "kl", episodes=200))
    assert not any(1 in walk[:-1] for walk in walks(episodes))
    assert 0.4 < efevi.score_episodes(episodes).success.mean < 0.6


@pytest.mark.parametrize("epistemic", [0, 1])
def test_closed_loop_solves_the_t_maze_with_any_number_of_steps_left(epistemic):
    task = tasks.tmaze()
    agent = efevi.Agent(
        task.model, 50, epistemic=epistemic, planner=efevi.ClosedLoop(), countdown=True
    )
    for left in range(4, 51):
        state, percept = (
            agent.reset().replace(time=np.int32(50 - left)),
            task.environment.reset(jax.random.key(left)),
        )
        plan = agent.plan(state)
        assert -plan.efe == pytest.approx(1 + epistemic * np.log(2), abs=1e-5)
        if left in (4, 5, 9, 50):
            visited = []
            while not percept.done:
                state, _ = agent.step(state, percept.observation)
                percept = task.environment.step(jax.random.key(0), percept.state, state.action)
                visited.append(int(percept.state[0]))
            assert 0 in visited
            assert percept.reward == 1


def test_a_discounted_agent_wastes_no_step():
    episodes = efevi.run_task(
        tasks.tmaze(paying=True), "closed-loop", horizon=12, discount=0.9, episodes=8
    )
    assert walks(episodes) == {(2, 1, 2, 4, 3, 1), (2, 1, 2, 4, 5, 1)}


@pytest.mark.parametrize(("planner", "least", "most"), [("vmp", 0.99, 1), ("kl", 0.1, 0.32)])
def test_the_stochastic_maze(optimised, planner, least, most):
    scores = efevi.score_episodes(efevi.run_task(tasks.stochastic_maze(), planner, episodes=100))
    assert least <= scores.success.mean <= most


@pytest.mark.parametrize(("size", "view"), [(6, 7), (8, 3), (8, 5)])
def test_the_doorkey_rules_agree_with_minigrid(size, view):
    rules, env, rng = (
        Rules(size, view),
        DoorKeyEnv(size=size, agent_view_size=view),
        np.random.default_rng(0),
    )
    starts, doors = rules.starts(), set()
    assert sum(starts.values()) == pytest.approx(1)
    assert len({(state.door, state.key) for state in starts}) == {6: 36, 8: 300}[size]
    for seed in range(12):
        seen, state = env.reset(seed=seed)[0], true_state(env)
        assert state in starts
        for action in rng.choice(list(COMMANDS), 600, p=[0.17, 0.13, 0.4, 0.15, 0.15]):
            assert (true_state(env), read_view(seen)) == (state, rules.observe(state))
            doors.add(state.door_state)
            seen, _, terminated, *_ = env.step(COMMANDS[action])
            state = rules.step(state, action)
            assert terminated == (state == "goal")
            if terminated:
                break
    assert len(doors) == 3


def test_the_agent_solves_doorkey():
    scores = efevi.score_episodes(efevi.run_task(tasks.doorkey(6, 7), episodes=6))
    assert scores.success.mean == 1
    assert scores.steps.mean < 16


def test_the_wumpus_plan_earns_what_it_promises(optimised):
    episodes = list(efevi.run_task(tasks.wumpus(), episodes=300, width=128))
    promised, earned = -episodes[0].moments[0].plan.efe, efevi.score_episodes(episodes).total_reward
    assert promised > 0.15
    assert earned.low - 0.03 < promised < earned.high + 0.03


def test_an_agent_crosses_gymnasiums_frozen_lake():
    env = gymnasium.make("FrozenLake-v1", is_slippery=False)
    moves = np.array([[env.unwrapped.P[cell][u][0][1] for u in range(4)] for cell in range(16)])
    model = efevi.Model([np.eye(16)], [efevi.Sparse.deterministic(moves, 16)], [np.eye(16)[15]])
    episode = next(efevi.run_episodes(efevi.Agent(model, 8), efevi.GymEnvironment(env)))
    assert (len(episode.actions), episode.total_reward) == (6, 1)


def test_a_space_that_is_not_discrete_needs_a_translation():
    with pytest.raises(TypeError, match="Pass observe="):
        efevi.GymEnvironment(gymnasium.make("CartPole-v1")).reset(jax.random.key(0))


def test_the_search_has_its_stated_rules():
    model = tasks.search(doors=2).model
    shut = {"cell": (2, 5), "door 1": "shut", "object": (4, 4)}
    for door, moved in (("shut", 0), ("open", 0.9)):
        after = efevi.update(model, shut | {"door 1": door}, None, "right")
        assert after.named()["cell"][2, 6] == pytest.approx(moved)
    seen = efevi.update(model, {"cell": (2, 5)}, {"detector": "fires", "door 1": "open"}).named()
    assert seen["door 1"]["open"] == 1 and seen["door 2"]["open"] == pytest.approx(0.7)
    near = efevi.update(model, {"cell": (0, 2)}, {"detector": "fires"}).named()["object"]
    assert near[0, 4] == pytest.approx(0.8 / (0.8 + 11 * 0.1))


def test_rocksample_has_its_stated_rules():
    model = tasks.rocksample().model
    checked = efevi.update(model, None, ["good"], "check 2")
    assert checked["rock 2"][1] == pytest.approx((1 + 2 ** (-2 / 20)) / 2)
    at_rock = {"cell": (0, 1), "rock 2": "good"}
    assert efevi.update(model, at_rock, None, "sample")["rock 2"][0] == pytest.approx(1)
    pays = efevi.plan(model, at_rock, horizon=1, epistemic=0).alternatives.efe
    assert (-pays).tolist() == pytest.approx([0, 0, 0, -100, *[0] * 8, 10], abs=1e-3)
