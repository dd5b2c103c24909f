import os
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from oracle import Oracle, random_tables

import efevi
from efevi.agents import batch, chunks, devices
from lexmaze import lexical_environment, lexical_model


@pytest.fixture(scope="module")
def learner():
    return efevi.Agent(
        lexical_model(), 4, gamma=4.0, choose="marginal", sample=True, learning=efevi.Learning()
    )


@pytest.fixture(scope="module")
def run(learner):
    return efevi.rollout(learner, lexical_environment(), steps=5, trials=4, agents=6, seed=3)


def test_a_compiled_rollout_equals_the_agent_stepped_by_hand(learner, run):
    for number in (0, 5):
        model = learner.model
        for trial in range(4):
            record = jax.tree.map(lambda x, place=(number, trial): x[place], run.trials)
            state = learner.reset(model)
            for t in range(5):
                state, plan = learner.step(state, record.observation[t], jax.random.key(0))
                np.testing.assert_allclose(plan.action_probs, record.action_probs[t], atol=1e-5)
                np.testing.assert_allclose(
                    state.belief.marginals[1], record.beliefs[1][t], atol=1e-5
                )
                state = state.replace(action=record.action[t])
            model = learner.observe(state, record.observation[5]).model
        np.testing.assert_allclose(model.pA[2], run.learned["pA"][2][number], atol=1e-5)
    assert run.learned["pA"][2].sum() > 6 * learner.model.pA[2].sum() + 1


def test_results_do_not_depend_on_how_the_batch_is_split(learner, run, monkeypatch):
    monkeypatch.setattr(chunks, "AGENTS_PER_DEVICE", 2)
    monkeypatch.setattr(batch, "TRIALS_PER_CALL", 2)
    split = efevi.rollout(learner, lexical_environment(), steps=5, trials=4, agents=5, seed=3)
    np.testing.assert_array_equal(split.trials.action, run.trials.action[:5])
    np.testing.assert_allclose(split.learned["pA"][2], run.learned["pA"][2][:5], atol=1e-5)


def test_the_table_has_one_labelled_row_per_step(run):
    table = run.to_frame()
    assert len(table) == 6 * 4 * 6
    first = table.query("trial == 0 and step == 0")
    assert set(first.outcome_stage) == {"target"}
    assert first.p_hint.tolist() == pytest.approx([0.080547] * 6, abs=1e-6)
    assert table.query("step == 5").action.isna().all()


def test_agents_with_their_own_settings_and_episodes_that_end_early():
    task = efevi.tasks.tmaze()
    agent = efevi.Agent(task.model, 4, countdown=True)
    worlds = [task.environment] * 200 + [
        task.environment.replace(terminal=np.eye(5)[3, :, None] * [1, 1])
    ]
    run = efevi.rollout(
        agent,
        task.environment,
        per_agent={"epistemic": np.r_[np.ones(100), np.zeros(101)], "environment": worlds},
    )
    returns = run.trials.reward.sum((1, 2))
    assert returns[:100].tolist() == [1] * 100
    assert abs(returns[100:200].mean()) < 0.3
    assert run.trials.active[200, 0].tolist() == [True, True, False, False, False]
    assert run.trials.action[200, 0].tolist() == [0, -1, -1, -1, -1]


def test_no_plan_ends_the_trial_as_a_failure():
    task = efevi.tasks.tmaze()
    agent = efevi.Agent(task.model, 1, countdown=True)
    assert efevi.rollout(agent, task.environment).trials.status[0, 0].tolist() == [
        efevi.Status.NO_PLAN,
        0,
    ]
    assert next(efevi.run_episodes(agent, task.environment)).actions == []


def test_an_impossible_observation_is_an_error():
    agent = efevi.Agent(lexical_model(1.0, prior=1.0), 3)
    with pytest.raises(ValueError, match="agent 0 got an observation that has probability zero"):
        efevi.rollout(agent, lexical_environment(prior=0.0))


def test_closed_loop_runs_in_a_rollout():
    task = efevi.tasks.tmaze(paying=True)
    agent = efevi.Agent(
        task.model, 6, epistemic=0, discount=0.9, planner=efevi.ClosedLoop(16, rounds=1)
    )
    run = efevi.rollout(agent, task.environment, agents=8)
    assert (run.trials.reward[:, 0, 4] == 1).all()


def test_a_hook_whose_change_would_be_lost_is_refused():
    agent = efevi.Agent(lexical_model(), 1)
    with pytest.raises(ValueError, match="no Dirichlet counts"):
        efevi.rollout(
            agent, lexical_environment(), after_trial=lambda m, _: m.replace(D={"reading": "R1"})
        )


def test_wrong_batches_are_refused(learner):
    world = lexical_environment()
    with pytest.raises(ValueError, match="one value per agent"):
        efevi.rollout(learner, world, agents=3, per_agent={"gamma": [1.0, 2.0]})
    with pytest.raises(ValueError, match="gamma must be"):
        efevi.rollout(learner, world, per_agent={"gamma": np.array([1.0, -2.0])})
    with pytest.raises(ValueError, match="limit of 4 GiB"):
        efevi.rollout(learner, world, agents=10**6, trials=10_007)


def test_the_simulator_draws_from_its_model():
    model = efevi.Model(**random_tables(0, coupled=True))
    world, oracle = efevi.Simulator(model), Oracle(model)
    keys = jax.random.split(jax.random.key(0), (2, 40_000))
    after = jax.vmap(lambda first, second: world.step(second, world.reset(first).state, 1))(*keys)
    seen = np.bincount(after.observation[:, 0] * 8 + after.state @ np.array([2, 1]), minlength=24)
    np.testing.assert_allclose(
        seen / 40_000, (oracle.A[0] * (oracle.B[1] @ oracle.D)).ravel(), atol=0.008
    )


SHARDED = """
import sys, jax, numpy as np
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
if len(sys.argv) > 2:
    address = f"127.0.0.1:{sys.argv[2]}"
    jax.distributed.initialize(address, 2, int(sys.argv[3]), coordinator_bind_address=address)
import efevi, lexmaze
settings = {"gamma": 4.0, "choose": "marginal", "sample": True, "learning": efevi.Learning()}
agent = efevi.Agent(lexmaze.lexical_model(), 4, **settings)
run = efevi.rollout(agent, lexmaze.lexical_environment(), steps=5, trials=4, agents=6, seed=3)
results = {"action": run.trials.action, "counts": run.learned["pA"][2]}
np.savez(sys.argv[1], devices=jax.device_count(), **results)
"""


@pytest.mark.parametrize("processes", [1, 2])
def test_many_devices_and_processes_give_the_same_results(run, tmp_path, processes):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    files = [tmp_path / f"{number}.npz" for number in range(processes)]
    direct = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    workers = [
        subprocess.Popen(
            [sys.executable, "-c", SHARDED, file, *[str(port), str(number)] * (processes - 1)],
            env=direct,
        )
        for number, file in enumerate(files)
    ]
    try:
        assert [worker.wait(timeout=240) for worker in workers] == [0] * processes
    finally:
        for worker in workers:
            worker.kill()
    for results in map(np.load, files):
        assert results["devices"] == 2 * processes
        np.testing.assert_array_equal(results["action"], run.trials.action)
        np.testing.assert_allclose(results["counts"], run.learned["pA"][2], atol=1e-6)


def test_chunks_shrink_until_they_fit_in_memory(learner, run, monkeypatch):
    sizes, map_rows = [], devices.map_rows

    def counting(function, shared, rows):
        sizes.append(len(rows[0]))
        return map_rows(function, shared, rows)

    monkeypatch.setattr(devices, "map_rows", counting)
    monkeypatch.setattr(chunks, "CHUNK_MEMORY", 1)
    split = efevi.rollout(learner, lexical_environment(), steps=5, trials=4, agents=6, seed=3)
    assert sizes == [1] * 6
    np.testing.assert_array_equal(split.trials.action, run.trials.action)
