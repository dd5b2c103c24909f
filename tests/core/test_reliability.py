"""Random models with exact zeros and extreme values, through every planner.

Set EFEVI_SWEEP to the number of models. The full sweep is 10000.
"""

import os

import numpy as np
import pytest
from oracle import Oracle
from scipy.special import expit, logsumexp

import efevi

pytestmark = pytest.mark.usefixtures("early_merging")

MODELS = int(os.environ.get("EFEVI_SWEEP", 100))
SEQUENCE_PLANNERS = (None, efevi.VMP(), efevi.OpenLoop(width=3))
EPSILON = float(np.finfo(np.float32).eps)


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


def rounding_in_efe(model, epistemic):
    """How far float32 may put G from its true value."""
    largest = max(np.abs(np.nan_to_num(c, neginf=0)).max() for c in model.C)
    return 30 * EPSILON * (1 + float(largest) + 2 * epistemic + 50 * float(model.goal.min() < 0.1))


def assert_agrees(plan, efe, log_weights, rounding, gamma):
    """Compare G, and the log-odds of the two first actions, within the rounding of G.

    A tolerance on probabilities would pass anything once γ × rounding nears 1. One on log-odds
    is wide only where the actions tie within rounding, and G is compared even there.
    """
    assert (plan.status == efevi.Status.NO_PLAN) == (log_weights.max() == -np.inf)
    if plan.status == efevi.Status.OK:
        assert float(plan.efe) == pytest.approx(efe, rel=0, abs=rounding)
        log_odds, slack = log_weights[1] - log_weights[0], 2 * gamma * rounding
        chance = float(plan.action_probs[1])
        assert expit(log_odds - slack) - 1e-5 <= chance <= expit(log_odds + slack) + 1e-5


def assert_agrees_with_enumeration(plan, oracle, truth, rounding, gamma):
    log_priors = oracle.log_prior[truth.policies].sum(1)
    log_weights = scaled(truth.scores, gamma) + log_priors
    chosen = np.ravel_multi_index(plan.policy.tolist(), (2,) * 6)
    by_first_action = logsumexp(log_weights.reshape(2, -1), 1)
    assert_agrees(plan, -truth.scores[chosen], by_first_action, rounding, gamma)
    # The sequence is a best one, within rounding and the margin that the planner calls a tie.
    assert log_weights[chosen] >= log_weights.max() - 1e-4 - 10 * gamma * rounding


def scaled(scores, gamma):
    """γ × scores, in which −inf stays forbidden at γ = 0."""
    return np.where(scores > -np.inf, gamma * np.nan_to_num(scores, neginf=0), -np.inf)


@pytest.mark.parametrize("coupled", [False, True])
def test_no_nan_no_crash_and_no_false_exact(coupled):
    exact = 0
    for seed in range(coupled, MODELS, 2):
        print("seed", seed)
        rng = np.random.default_rng(seed)
        model, gamma = harsh_model(rng, coupled), rng.choice([0, 1e-3, 1, 1, 16, 1e4])
        weights = {"epistemic": rng.choice([1e-3, 1, 1, 5]), "discount": rng.choice([0, 0.5, 1, 1])}
        oracle, settings = Oracle(model), {"gamma": gamma, "throw": False, **weights}
        truth = oracle.enumerate(6, gamma, **weights)
        rounding = rounding_in_efe(model, weights["epistemic"])
        assert_sane(
            efevi.plan(model, horizon=6, planner=efevi.VMP(form="state", iterations=8), **settings)
        )
        for planner in SEQUENCE_PLANNERS:
            plan = efevi.plan(model, horizon=6, planner=planner, **settings)
            assert_sane(plan)
            if plan.exact:
                assert_agrees_with_enumeration(plan, oracle, truth, rounding, gamma)
                exact += 1

        model = model.replace(action_prior=None, goal=np.maximum(model.goal, 0.5))
        plan = efevi.plan(
            model, horizon=3, planner=efevi.ClosedLoop(width=24, rounds=2), **settings
        )
        assert_sane(plan)
        if plan.exact:
            values = Oracle(model).action_values(3, **weights)
            rounding = rounding_in_efe(model, weights["epistemic"])
            assert_agrees(plan, -values.max(), scaled(values, gamma), rounding, gamma)
    assert exact > MODELS / 2
