"""Files and pickles."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import efevi
import lexmaze

VERSION_1 = Path(__file__).with_name("model-version-1.npz")


def every_feature():
    """The model that VERSION_1 holds."""
    sensor = np.arange(1.0, 25).reshape(2, 3, 2, 2)
    return efevi.Model(
        [sensor / sensor.sum(0), efevi.Sparse.deterministic([1, 0], 2)],
        [efevi.Sparse.deterministic([[0, 1], [1, 2], [2, 0]], 3), np.eye(2)],
        [[[0, 1], [2, -np.inf]], None],
        [[0.5, 0.5, 0], [0.25, 0.75]],
        A_dependencies=[["place"], ["mood"]],
        A_action_dependencies=[["step", "look"], []],
        B_action_dependencies=[["step"], []],
        goal=[0, 0.5, 1],
        goal_dependencies=["place"],
        reward=np.arange(8).reshape(2, 4),
        reward_dependencies=["mood"],
        action_prior=[0.5, 0.25, 0.25, 0],
        action_mask=np.arange(12).reshape(3, 4) != 5,
        mask_dependencies=["place"],
        pA=[sensor, None],
        pD={"mood": [1, 3]},
        states={"place": [(0, "a"), (np.int64(1), (None, 2.5)), "عين"], "mood": None},
        outcomes={"view": ["=1+1", "dark"], "sigh": None},
        actions={"step": ["stay", "go"], "look": ["up", "down"]},
    )


def assert_same_model(found, expected):
    assert found.structure == expected.structure
    jax.tree.map(np.testing.assert_array_equal, found, expected)


def test_a_version_1_file_opens_whole():
    assert_same_model(efevi.load(VERSION_1), every_feature())


@pytest.mark.parametrize(
    "make", [every_feature, lexmaze.lexical_model, lambda: efevi.tasks.wumpus().model]
)
def test_a_model_comes_back_as_it_was(make, tmp_path):
    efevi.save(model := make(), path := tmp_path / "new" / "model.v2")
    assert_same_model(efevi.load(str(path)), model)
    assert list(path.parent.iterdir()) == [path]


def test_a_failed_save_leaves_the_earlier_file(tmp_path, monkeypatch):
    efevi.save(model := every_feature(), path := tmp_path / "model")
    odd = efevi.Model([np.eye(1)], [np.ones((1, 1, 1))], states={"x": [(frozenset(),)]})
    with pytest.raises(TypeError, match="A label holds frozenset"):
        efevi.save(odd, path)
    with pytest.raises(ValueError, match="batch of models"):
        efevi.save(jax.tree.map(lambda x: np.stack([x] * 5), lexmaze.lexical_model()), path)

    def disk_full(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        efevi.save(lexmaze.lexical_model(), path)
    assert_same_model(efevi.load(path), model)
    assert list(tmp_path.iterdir()) == [path]


def test_a_damaged_file_is_refused_or_unharmed(tmp_path):
    whole, path, refused = VERSION_1.read_bytes(), tmp_path / "model", 0
    for place in range(0, len(whole), 37):
        flipped = whole[:place] + bytes([whole[place] ^ 0x55]) + whole[place + 1 :]
        for damaged in (whole[:place], flipped):
            path.write_bytes(damaged)
            try:
                assert_same_model(efevi.load(path), every_feature())
            except ValueError as error:
                assert str(path) in str(error)
                refused += 1
    assert refused > len(whole) / 37


def test_foreign_and_newer_files_are_refused(tmp_path):
    path = tmp_path / "model.npz"
    path.write_bytes(pickle.dumps(every_feature()))
    with pytest.raises(ValueError, match=r"not a file that efevi\.save wrote"):
        efevi.load(path)
    np.savez(path, A=np.eye(2))
    with pytest.raises(ValueError, match=r"not a file that efevi\.save wrote"):
        efevi.load(path)
    np.savez(path, manifest=json.dumps({"format": "efevi", "version": 2}))
    with pytest.raises(ValueError, match=r"version 2.*newer efevi"):
        efevi.load(path)


def copied(thing):
    return pickle.loads(pickle.dumps(thing))


def test_everything_pickles_after_use():
    model, world = lexmaze.lexical_model(), lexmaze.lexical_environment()
    agent = efevi.Agent(model, horizon=4, learning=efevi.Learning())
    state, plan = agent.step(agent.reset(), ["target", "none", "none"])
    episode, run = next(efevi.run_episodes(agent, world)), efevi.rollout(agent, world)
    assert plan.terms and plan.graph and plan.schedule and state.belief.named()
    assert_same_model(copied(model), model)
    assert copied(plan).alternatives.efe.tolist() == plan.alternatives.efe.tolist()
    assert next(efevi.run_episodes(copied(agent), copied(world))).actions == copied(episode).actions
    assert copied(state).belief.named() == state.belief.named()
    assert copied(run).to_frame().equals(run.to_frame())
    assert copied(efevi.interop.policy_search(3)).args[0].horizon == 3
    for task in (efevi.tasks.tmaze(), efevi.tasks.wumpus(), efevi.tasks.doorkey(view=3)):
        first = task.environment.reset(jax.random.key(0))
        belief = efevi.update(task.model, None, first.observation)
        assert copied(task).scene(first.state, copied(belief)) == task.scene(first.state, belief)


def test_a_pickled_model_hashes_as_its_twin_in_another_process(tmp_path):
    model = lexmaze.lexical_model()
    assert {model.structure}
    (path := tmp_path / "model").write_bytes(pickle.dumps(model))
    script = (
        "import pickle, sys, lexmaze; model = pickle.load(open(sys.argv[1], 'rb'));"
        "assert model.structure in {lexmaze.lexical_model().structure}"
    )
    subprocess.run([sys.executable, "-c", script, path], check=True)
