"""What learning does to counts, and which counts it refuses."""

import jax
import numpy as np
import pytest

import efevi

STILL = np.eye(2)[..., None]
SENSOR = np.array([[0.9, 0.2], [0.1, 0.8]])
FLAT = efevi.Model([np.full((2, 2), 0.5)], [STILL], D=[[1, 0]], pA=[np.ones((2, 2))])
HALF = efevi.Learning(forgetting=0.5)


def test_counts_that_would_erase_their_table_are_refused():
    sharp = FLAT.replace(A=[SENSOR])
    learner = efevi.Agent(FLAT, 1, learning=efevi.Learning())
    for call in (
        lambda: efevi.learn(sharp, None, [0]),
        lambda: learner.replace(model=sharp),
        lambda: learner.reset(sharp),
    ):
        with pytest.raises(ValueError, match=r"A\[0\] holds 0.9.*pA\[0\] is 0.5.*erase"):
            call()
    assert efevi.plan(sharp, horizon=1, novelty=1).status == efevi.Status.OK


def test_columns_that_do_not_learn_need_no_matching_counts():
    model = FLAT.replace(A=[[[0.5, 0.2], [0.5, 0.8]]])
    only = efevi.Learning(only={"A": {0: [True, False]}})
    without_counts = model.replace(pA=[[[1, 0], [1, 0]]])
    for learned in (
        efevi.learn(model, None, [0], learning=only),
        efevi.learn(without_counts, None, [0]),
    ):
        np.testing.assert_allclose(learned.A[0], [[2 / 3, 0.2], [1 / 3, 0.8]], rtol=1e-6)


def test_a_prior_that_is_left_out_is_the_mean_of_its_counts():
    assert efevi.Model([SENSOR], [STILL], pD=[[3, 1]]).D[0].tolist() == [0.75, 0.25]


def test_forgetting_returns_to_the_counts_from_before_any_learning(tmp_path):
    model = FLAT
    for _ in range(40):
        model = efevi.learn(model, None, [0], learning=HALF)
    assert model.pA[0][0, 0] == pytest.approx(3)
    efevi.save(model, tmp_path / "model")
    for kept in (efevi.load(tmp_path / "model"), model.replace(C=[[0, 1]], pA={})):
        assert efevi.learn(kept, None, [1], learning=HALF).pA[0][0, 0] == pytest.approx(2)
    anew = model.replace(pA=[2 * model.pA[0]])
    assert efevi.learn(anew, None, [1], learning=HALF).pA[0][0, 0] == pytest.approx(6)


def test_a_second_rollout_forgets_as_the_first_did():
    model, world = FLAT, efevi.Simulator(FLAT.replace(A=[np.eye(2)]))
    for _ in range(2):
        model = efevi.rollout(
            efevi.Agent(model, 1, learning=HALF), world, trials=20
        ).learned_model()
        assert model.pA[0][:, 0].tolist() == pytest.approx([3, 1])


def test_a_weight_scales_the_rate():
    for only, counts in [({0: 0.1}, 1.2), (0.1, 1.2), ({0: [[0.25], [1]]}, 1.5)]:
        learning = efevi.Learning(rate=2, only={"A": only})
        assert efevi.learn(FLAT, None, [0], learning=learning).pA[0][0, 0] == pytest.approx(counts)
    with pytest.raises(ValueError, match=r"mask for A\[0\] holds -1"):
        efevi.learn(FLAT, None, [0], learning=efevi.Learning(only={"A": {0: -1}}))


def test_small_updates_add_up_in_float32():
    """Each adds less than half the gap between neighbouring floats."""
    model, learning = FLAT.replace(pA=[np.full((2, 2), 1e7)]), efevi.Learning(rate=0.3)

    def one_step(model, _):
        return efevi.learn(model, None, [0], learning=learning), None

    learned = jax.lax.scan(one_step, model, length=10_000)[0]
    assert learned.pA[0][0, 0] - 1e7 == pytest.approx(3000, abs=1)
