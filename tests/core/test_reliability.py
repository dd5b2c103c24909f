"""Random models with exact zeros and extreme values, through every planner.

Set EFEVI_SWEEP to the number of models. The full sweep is 10000.
"""

import os

import numpy as np
import pytest
from oracle import Oracle, posterior_of

import efevi

pytestmark = pytest.mark.usefixtures("early_merging")

MODELS = int(os.environ.get("EFEVI_SWEEP", 100))
SEQUENCE_PLANNERS = (None, efevi.VMP(), efevi.OpenLoop(width=3))
EPSILON = np.finfo(np.float32).eps


def harsh_table(rng, shape, certain=False):
    table = 10.0 ** (-rng.random(shape) * rng.choice([1, 1, 8, 35]))
    table *= (rng.random(shape) >= (1 if certain else rng.choice([0, 0.5, 1]))) | (
        table == table.max(0)
    )
    return table / table.sum(0)


def harsh_model(rng, coupled):
    certain = rng.random() < 0.4
    parents = [[0, 1], [1, 0]] if coupled else [[0], [1]]
    size = rng.choice([1e-3, 1, 1, 100, 1e6])
    C = [np.where(rng.random(n) < 0.06, -np.inf, size * rng.normal(size=n)) for n in (3, 2)]
    return efevi.Model(
        [harsh_table(rng, (3, 3, 2)), harsh_table(rng, (2, 3))],
        [
            harsh_table(
                rng,
                ((3, 2)[f], *((3, 2)[p] for p in parents[f]), 2 - f),
                certain and (coupled or f == 0),
            )
            for f in range(2)
        ],
        C,
        [harsh_table(rng, (3,), certain), harsh_table(rng, (2,), certain and rng.random() < 0.5)],
        A_dependencies=[[0, 1], [0]],
        B_dependencies=parents,
        goal=np.where(rng.random((3, 2)) < 0.8, 1, rng.choice([0, 0.3, 1e-20])),
        action_prior=harsh_table(rng, (2,)) if rng.random() < 0.2 else [0.5, 0.5],
        action_mask=rng.random((3, 2, 2)) < 0.97,
    )


def assert_sane(plan):
    numbers = [plan.action_probs, plan.efe, plan.merged, plan.residual, plan.free_energy]
    assert not any(np.isnan(number).any() for number in numbers)
    assert plan.action_probs.sum() == pytest.approx(0 if plan.status else 1, abs=1e-5)
    assert set(plan.policy.tolist()) <= {0, 1}


def assert_agrees(plan, probs, model, gamma):
    """Within what float32 can hold of γ G."""
    largest = max(np.abs(np.nan_to_num(c, neginf=0)).max() for c in model.C) + 50 * (
        model.goal.min() < 0.1
    )
    np.testing.assert_allclose(
        plan.action_probs, probs, atol=1e-5 + 30 * EPSILON * gamma * (1 + largest)
    )
    assert (plan.status == efevi.Status.NO_PLAN) == (probs.sum() == 0)


@pytest.mark.parametrize("coupled", [False, True])
def test_no_nan_no_crash_and_no_false_exact(coupled):
    exact = 0
    for seed in range(coupled, MODELS, 2):
        print("seed", seed)
        rng = np.random.default_rng(seed)
        model, gamma = harsh_model(rng, coupled), rng.choice([0, 1e-3, 1, 1, 16, 1e4])
        weights = {"epistemic": rng.choice([1e-3, 1, 1, 5]), "discount": rng.choice([0, 0.5, 1, 1])}
        oracle, settings = Oracle(model), {"gamma": gamma, "throw": False, **weights}
        truth = oracle.enumerate(6, gamma, **weights).action_probs
        assert_sane(
            efevi.plan(model, horizon=6, planner=efevi.VMP(form="state", iterations=5), **settings)
        )
        for planner in SEQUENCE_PLANNERS:
            plan = efevi.plan(model, horizon=6, planner=planner, **settings)
            assert_sane(plan)
            if plan.exact:
                assert_agrees(plan, truth, model, gamma)
                exact += 1

        model = model.replace(action_prior=None, goal=np.maximum(model.goal, 0.5))
        plan = efevi.plan(
            model, horizon=3, planner=efevi.ClosedLoop(width=24, rounds=2), **settings
        )
        assert_sane(plan)
        if plan.exact:
            values = Oracle(model).action_values(3, **weights)
            assert_agrees(plan, posterior_of(values, gamma, 0), model, gamma)
    assert exact > MODELS / 2
