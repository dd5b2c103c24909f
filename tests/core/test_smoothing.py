import itertools

import jax
import numpy as np
import pytest
from oracle import Oracle, random_table, random_tables

import efevi


def enumerate_paths(oracle, observations, actions):
    """The joint belief at each step and the evidence, from the probability of every path."""
    count = len(oracle.D)
    beliefs = np.zeros((len(observations), count))
    for path in itertools.product(range(count), repeat=len(observations)):
        chance = oracle.D[path[0]]
        for t, (state, seen) in enumerate(zip(path, observations, strict=True)):
            action = actions[t - 1] if t else 0
            chance *= oracle.B[action][state, path[t - 1]] if t else 1
            for table, outcome in zip(oracle.sensors[action], seen, strict=True):
                chance *= 1 if outcome is None else table[outcome, state]
        beliefs[np.arange(len(path)), path] += chance
    return beliefs / beliefs[0].sum(), beliefs[0].sum()


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_smoothing_equals_enumeration(seed, sparse):
    rng, tables = np.random.default_rng(seed), random_tables(seed, coupled=True, zeros=0.5)
    tables["A"] = [random_table(rng, (3, 4, 2, 3)), random_table(rng, (2, 4))]
    if sparse:
        tables["B"] = [efevi.Sparse.from_dense(table) for table in tables["B"]]
    model = efevi.Model(**tables, A_action_dependencies=[[0], []])
    observations, actions = [[None, 1], [2, None], [None, None], [0, 0]], [1, 0, 2]
    oracle = Oracle(model)
    joints, evidence = enumerate_paths(oracle, observations, actions)
    as_array = np.array([[-1 if o is None else o for o in seen] for seen in observations])
    for found in (
        efevi.smooth(model, observations, actions),
        efevi.smooth(model, as_array, np.array(actions)),
    ):
        assert found.exact and found.log_evidence == pytest.approx(np.log(evidence), abs=1e-5)
        for f, marginals in enumerate(zip(*map(oracle.marginals, joints), strict=True)):
            np.testing.assert_allclose(found[f], marginals, atol=1e-6)
            np.testing.assert_array_equal(found[f] == 0, np.array(marginals) == 0)


def test_a_late_cue_informs_the_first_step_also_under_jit():
    maze = efevi.tasks.tmaze().model
    seen = [{"cell": "start"}, {"cell": "cue", "cue": "right"}]
    assert efevi.smooth(maze, seen, ["South"])["reward"].tolist() == [[0, 1], [0, 1]]
    traced = jax.jit(efevi.smooth)(maze, np.array([[1, -1], [0, 1]]), np.array([2]))
    assert traced["reward"].tolist() == [[0, 1], [0, 1]] and traced.status == 0


def test_soft_hard_and_missing_entries_can_be_mixed():
    model = efevi.Model([[[0.75, 0.25], [0.25, 0.75]]], [np.eye(2)[..., None]])
    found = efevi.smooth(model, [[None], [[0.9, 0.1]], [0]], [0, 0])
    np.testing.assert_allclose(found[0], [[0.875, 0.125]] * 3, atol=1e-6)
    assert found.log_evidence == pytest.approx(np.log((0.7 * 0.75 + 0.3 * 0.25) / 2), abs=1e-6)


def test_a_hundred_thousand_steps_keep_their_precision():
    """A hidden coin never changes, and the readings favour one side by a single count."""
    model = efevi.Model([[[0.75, 0.25], [0.25, 0.75]]], [np.eye(2)[..., None]])
    found = efevi.smooth(model, np.arange(100_001) % 2, np.zeros(100_000, int))
    np.testing.assert_allclose(found[0], np.tile([0.75, 0.25], (100_001, 1)), atol=1e-3)
    assert found.log_evidence == pytest.approx(50_000 * np.log(0.75 * 0.25) + np.log(0.5), rel=1e-6)


@pytest.mark.parametrize(
    ("observations", "actions", "message"),
    [
        (
            [{"cell": "start"}, {"cell": "left"}],
            ["South"],
            "observation 1.*'left'.*probability zero",
        ),
        ([None, None], [0, 0], "2 observations need the 1 actions between them, not 2"),
        (np.array([[1, 0], [7, 0]]), [0], "7 is not a valid outcome of 'cell'"),
        ([], [], "at least one observation"),
    ],
)
def test_wrong_trials_are_refused(observations, actions, message):
    with pytest.raises(ValueError, match=message):
        efevi.smooth(efevi.tasks.tmaze().model, observations, actions)
