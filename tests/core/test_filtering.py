import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import Oracle, random_table, random_tables
from scipy.special import rel_entr

import efevi
from efevi.probability import joint

STILL = np.eye(2)[..., None]


def sparse(tables):
    return tables | {name: [efevi.Sparse.from_dense(t) for t in tables[name]] for name in "AB"}


@pytest.mark.parametrize("convert", [dict, sparse])
@pytest.mark.parametrize("coupled", [False, True])
def test_filtering_matches_the_joint(convert, coupled):
    model = efevi.Model(**convert(random_tables(3, coupled=coupled)))
    oracle, rng = Oracle(model), np.random.default_rng(0)
    belief, joint = None, oracle.D
    for t in range(12):
        action = int(rng.integers(3))
        predicted = oracle.B[action] @ joint
        state = rng.choice(8, p=predicted / predicted.sum())
        seen = [int(np.argmax(a[:, state])) for a in oracle.A]
        seen[0] = [seen[0], None, rng.random(3)][t % 3]
        belief = efevi.update(model, belief, seen, action)
        joint, evidence = oracle.filter(joint, seen, action)
        np.testing.assert_allclose(belief.joint().ravel(), joint, atol=1e-5)
        assert belief.free_energy == pytest.approx(-np.log(evidence), abs=1e-5)
        assert belief.complexity == pytest.approx(rel_entr(joint, predicted).sum(), abs=1e-5)
    for ours, theirs in zip(belief.marginals, oracle.marginals(joint), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def two_bits():
    agree = np.array([np.eye(2), 1 - np.eye(2)])
    return efevi.Model([agree, np.eye(2)], [STILL, STILL], A_dependencies=[[0, 1], [0]])


def test_a_sensor_of_agreement_then_one_bit_fixes_the_other():
    belief = efevi.update(two_bits(), None, [1, None])
    assert belief.marginals[1].tolist() == pytest.approx([0.5, 0.5])
    belief = efevi.update(two_bits(), belief, [None, 0], action=0)
    assert belief.marginals[1].tolist() == [0, 1]
    assert belief.exact


def test_past_the_size_limit_marginals_must_be_asked_for(monkeypatch):
    monkeypatch.setattr(joint, "MAX_JOINT_STATES", 3)
    model = efevi.Model([two_bits().A[0]], [STILL, STILL], D=[[0.8, 0.2], [0.6, 0.4]])
    belief = efevi.update(model, None, [0], factorised=True)
    assert not belief.exact
    assert not efevi.plan(model, belief, horizon=1).exact
    assert belief.marginals[0].tolist() == pytest.approx([0.48 / 0.56, 0.08 / 0.56])


def test_long_evidence_can_be_undone():
    model = efevi.Model([[[0.9, 0.1], [0.1, 0.9]]], [STILL])
    belief = None
    for outcome in [0] * 100 + [1] * 100:
        belief = efevi.update(model, belief, outcome, 0)
    assert belief.marginals[0].tolist() == pytest.approx([0.5, 0.5], abs=1e-3)


@pytest.mark.parametrize("rare", [1e-3, 1e-20, 1e-36])
def test_a_large_dense_table_loses_no_rare_state(rare):
    moves, prior = np.eye(80), np.eye(80)[0]
    moves[2, 1], prior[:2] = 1e-30, (1 - rare, rare)
    model = efevi.Model([np.eye(80)], [moves[..., None]], D=[prior])
    for state, chance in enumerate([1 - rare, rare, rare * 1e-30]):
        belief = efevi.update(model, None, state, action=0)
        assert belief.free_energy == pytest.approx(-np.log(chance), rel=1e-6, abs=1e-6)
    priors = jnp.array([prior, np.eye(80)[2]])
    batch = jax.vmap(lambda q: efevi.update(model, [q], 2, action=0).free_energy)(priors)
    assert batch.tolist() == pytest.approx([-np.log(chance), 0], rel=1e-6, abs=1e-6)


@pytest.fixture(scope="module")
def maze():
    return efevi.tasks.tmaze().model


@pytest.mark.parametrize(
    ("seen", "action"),
    [
        ([0, 1], 2),
        ([0.0, 1.0], 2.0),
        (np.array([[0], [1]], np.float32), np.array([2, 0])),
        (jnp.array([0, 1]), jnp.array(2)),
        (["cue", "right"], "South"),
        ({"cue": "right"}, {"action": "South"}),
        ([None, [0, 1]], [2]),
    ],
)
def test_every_spelling_gives_the_same_belief(maze, seen, action):
    belief = efevi.update(maze, [[0, 1, 0, 0, 0], [0.5, 0.5]], seen, action)
    assert [q.tolist() for q in belief.marginals] == [[1, 0, 0, 0, 0], [0, 1]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((None, [5, 0]), "5 is not a valid outcome of 'cell'.*0 to 4.*'junction'"),
        ((None, [-1, 0]), "-1 is not a valid"),
        ((None, [1.5, 0]), "1.5 is not a valid"),
        ((None, [np.nan, 0]), "nan is not a valid"),
        ((None, ["start", "up"]), "'up' is not a valid outcome of 'cue'.*'left', 'right'"),
        ((None, [1]), "1 entries.*'cell', 'cue'"),
        ((None, [1, 0, 0]), "3 entries"),
        ((None, {"smell": 0}), "no modality 'smell'"),
        ((None, [1, [0.5, -0.5]]), "holds -0.5"),
        ((None, [1, 0], 4), "4 is not a valid.*'North'"),
        ((None, [1, 0], [1, 1]), "not an action"),
        ((None, ["left", 0]), "'left' of modality 'cell' has probability zero"),
        (([np.eye(5)[1], [0.5, 0.4]], [1, 0]), r"belief\[reward\] sums to 0.9"),
        (([np.eye(5)[1], np.array([np.nan, 1])], [1, 0]), "holds nan"),
        (([np.eye(5)[1]], [1, 0]), "1 entries, but it needs 2"),
    ],
)
def test_wrong_input_is_refused(maze, arguments, message):
    with pytest.raises(ValueError, match=message):
        efevi.update(maze, *arguments)


def test_compiled_code_reports_a_status_and_keeps_the_prediction(maze):
    run = jax.jit(jax.vmap(lambda seen: efevi.update(maze, None, seen, 2)))
    beliefs = run(jnp.array([[0, 1], [3, 1], [9, -1], [-1, -1]]))
    assert beliefs.status.tolist() == [
        0,
        efevi.Status.IMPOSSIBLE_OBSERVATION,
        efevi.Status.OUT_OF_RANGE,
        0,
    ]
    np.testing.assert_allclose(beliefs.marginals[1], [[0, 1]] + [[0.5, 0.5]] * 3)


def test_one_hot_tables_give_finite_gradients(maze):
    gradient = jax.grad(lambda model: efevi.update(model, None, [0, 1], 2).free_energy)(maze)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))
    assert gradient.D[1].tolist() == pytest.approx([0, -2])


def test_factors_and_sensors_of_one_shape_keep_their_own_tables():
    rng, reads = np.random.default_rng(1), [[0], [1], [2], [3], [2], [2], [0], []]
    model = efevi.Model(
        [random_table(rng, (3, *[3] * len(parents))) for parents in reads],
        [random_table(rng, (3, 3, 2)) for _ in range(4)],
        D=[random_table(rng, 3) for _ in range(4)],
        A_dependencies=reads,
        B_action_dependencies=[[0], [1], [1], [0]],
    )
    oracle, belief = Oracle(model), None
    joint = oracle.D
    for action in (None, 1, 2, 3):
        seen = rng.integers(3, size=len(reads)).tolist()
        seen[action or 0] = None
        predicted = joint if action is None else oracle.B[action] @ joint
        belief = efevi.update(model, belief, seen, action)
        joint, evidence = oracle.filter(joint, seen, action)
        np.testing.assert_allclose(belief.joint().ravel(), joint, atol=1e-6)
        assert belief.free_energy == pytest.approx(-np.log(evidence), abs=1e-5)
        assert belief.complexity == pytest.approx(rel_entr(joint, predicted).sum(), abs=1e-5)


def test_a_large_table_is_filtered_by_each_action_in_and_out_of_jit():
    rng = np.random.default_rng(2)
    A, B = random_table(rng, (3, 160)), random_table(rng, (160, 160, 3))
    model = efevi.Model([A], [B])
    inside = jax.jit(lambda seen: efevi.update(model, None, seen, 1)[0])(jnp.array([2]))
    for action in (2, 0, 2, 1):
        expected = A[2] * B[..., action].mean(1)
        found = efevi.update(model, None, [2], action)[0]
        np.testing.assert_allclose(found, expected / expected.sum(), atol=1e-6)
    np.testing.assert_allclose(inside, found, atol=1e-6)


def test_the_error_names_the_first_modality_that_cannot_be():
    model = efevi.Model([np.eye(2)] * 4, [STILL])
    with pytest.raises(ValueError, match=r"outcome 1 of modality '2' .* before it"):
        efevi.update(model, None, [[1, 0], None, 1, 0])


def test_a_belief_prints_as_its_marginals(maze):
    belief = efevi.update(maze, None, ["start", None])
    assert repr(belief) == "Belief(cell={'start': 1}, reward={'left': 0.5, 'right': 0.5})"


@pytest.mark.parametrize("size", [3, 40])
def test_a_factor_is_known_also_inside_a_joint_belief(size):
    sensor = np.broadcast_to(np.eye(size)[:, None], (size, 2, size))
    model = efevi.Model([sensor], [np.eye(n)[..., None] for n in (2, size)])
    before, after = (efevi.update(model, None, seen) for seen in (None, [1]))
    assert [belief.is_known(f) for belief in (before, after) for f in (0, 1)] == [0, 0, 0, 1]
