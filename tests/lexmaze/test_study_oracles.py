"""The study beside pymdp, SciPy, and means from an independent simulation."""

import equinox
import numpy as np
import pandas as pd
import pytest
from scipy import stats

from comparisons.study import pymdp_agent, pymdp_experiment, replay_differences
from lexmaze import Settings
from lexmaze.maze import ANSWER, HINT
from lexmaze.study.estimates import KEYS, bootstrap_interval
from lexmaze.study.learning import run_experiment
from lexmaze.study.published import compare
from lexmaze.study.rescoring import rescore

# Streams behind the means, then by condition: validity early and late, its late standard error
# for 32 streams, the same three for p(hint first), and the updates with their standard error.
EXPECTED = {
    "continuing": (
        4096,
        [0.610, 0.730, 0.013, 0.085, 0.243, 0.025, 7.4, 0.8],
        [0.597, 0.569, 0.012, 0.081, 0.083, 0.005, 4.0, 0.4],
    ),
    "one-response": (
        4096,
        [0.611, 0.744, 0.012, 0.131, 0.334, 0.026, 8.1, 0.8],
        [0.597, 0.569, 0.011, 0.125, 0.126, 0.006, 3.7, 0.4],
    ),
    "one-hint": (
        1024,
        [0.609, 0.709, 0.010, 0.112, 0.137, 0.003, 4.9, 0.4],
        [0.597, 0.573, 0.011, 0.110, 0.110, 0.001, 3.4, 0.3],
    ),
}
STREAMS = 1024


@pytest.mark.parametrize("variant", EXPECTED)
def test_means_agree_within_sampling_error(variant):
    theirs, *conditions = EXPECTED[variant]
    errors = 3.5 * np.sqrt(32 / STREAMS + 32 / theirs)
    runs = run_experiment(Settings(streams=STREAMS), variant)
    for run, expected in zip(runs.values(), conditions, strict=True):
        for name, (early, late, error) in {
            "validity": expected[:3],
            "p_hint": expected[3:6],
        }.items():
            values = run.trials[name]
            assert values[:, :5].mean() == pytest.approx(early, abs=0.003)
            assert values[:, -5:].mean() == pytest.approx(late, abs=errors * error + 0.0005)
        updates = run.trials["updated"].sum(1)
        assert updates.mean() == pytest.approx(expected[6], abs=errors * expected[7] + 0.05)
        np.testing.assert_allclose(run.counts.sum((1, 2)) - 8.1, updates, atol=1e-3)


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        ("continuing", {}),
        ("one-hint", {"horizon": 3, "prior": 0.7, "learning_rate": 0.5, "cost": 0.0, "gamma": 2}),
    ],
)
def test_replayed_in_pymdp_beliefs_choices_and_counts_agree(variant, changes):
    found = replay_differences(Settings(streams=4, **changes), variant)
    assert found.updates >= 5
    assert np.max([found.beliefs, found.action_probs, found.counts]) < 2e-5


def test_the_experiment_that_is_timed_in_pymdp_is_the_same_experiment():
    settings = Settings(streams=256, horizon=2)
    ours, theirs = run_experiment(settings), pymdp_experiment(settings)()
    for condition, measures in theirs.items():
        for name, values in measures.items():
            late = [np.asarray(v)[:, -5:].mean(1) for v in (ours[condition].trials[name], values)]
            assert stats.ttest_ind(*late).pvalue > 0.001


def test_rescoring_agrees_with_pymdps_625_policies():
    settings = Settings(streams=8)
    counts = settings.counts() + np.random.default_rng(0).gamma(0.5, 10, (8, 3, 2)) * [
        [0],
        [1],
        [1],
    ]
    agent, _ = pymdp_agent(settings, "continuing")
    first = np.asarray(agent.policies.policy_arr)[:, 0, 0]

    @equinox.filter_jit
    def scores(agent, hint):
        agent = equinox.tree_at(lambda a: a.A[2], agent, agent.A[2].at[:, :, HINT].set(hint))
        return agent.infer_policies([prior[:, None] for prior in agent.D])

    q_pi, full = map(np.asarray, scores(agent, counts / counts.sum(1, keepdims=True)))
    blind_q_pi, blind = map(np.asarray, scores(agent, np.full((8, 3, 2), 1 / 3)))
    best = [np.where(first == u, full, -np.inf).argmax(1) for u in (HINT, ANSWER)]
    gap, blind_gap = (s[range(8), best[0]] - s[range(8), best[1]] for s in (full, blind))

    ours = rescore(settings, "continuing", counts)
    assert 0 < ours["favours_hint"].sum() < 8
    expected = {
        "efe_gap": gap,
        "hint_gain": gap - blind_gap,
        "p_hint": q_pi[:, first == HINT].sum(1),
        "p_hint_without_hint_gain": blind_q_pi[:, first == HINT].sum(1),
    }
    for name, values in expected.items():
        np.testing.assert_allclose(ours[name], values, atol=1e-5, err_msg=name)


def test_the_initial_information_and_ablations_have_the_known_values():
    ours = rescore(Settings(), "continuing", Settings().counts()[None])
    assert ours["hint_information"] == pytest.approx(0.019887, abs=1e-6)
    assert ours["hint_share_without_hint_gain"] == pytest.approx(0.116041, abs=1e-6)

    # With no information, a policy earns −0.5 a step at a response and −0.05 at the hint.
    moves = np.asarray(Settings().model("continuing").B[0])
    weights, ahead = np.exp(4 * np.array([0, -0.5, -0.5, -0.05, 0])), np.ones(5)
    for _ in range(3):
        ahead = (weights * ahead) @ moves.sum(2)
    first = (weights * ahead) @ moves[:, 0]
    assert ours["p_hint_without_gain"] == pytest.approx(first[HINT] / first.sum(), abs=1e-6)


def test_the_bootstrap_agrees_with_scipy_and_keeps_rows_together():
    skewed = np.random.default_rng(0).exponential(size=32)
    interval = bootstrap_interval(np.stack([skewed, -skewed], 1), 5000, seed=0)
    theirs = stats.bootstrap([skewed], np.mean, method="percentile", rng=1).confidence_interval
    np.testing.assert_allclose(interval[:, 0], theirs, atol=0.03)
    np.testing.assert_allclose(interval[::-1, 1], -interval[:, 0])


@pytest.mark.parametrize("streams", [8, 4096])
def test_our_range_holds_the_mean_of_32_new_streams_19_times_in_20(streams):
    random, repeats = np.random.default_rng(0), 2000
    # Shifted so that each repeat's 32 new streams have the published mean, 0.228.
    shifts = 0.228 - random.normal(0, 0.14, (repeats, 32)).mean(1, keepdims=True)
    values = random.normal(0, 0.14, (repeats, streams)) + shifts
    keys = [("continuing", "p_hint", "informative", "late")] * repeats
    columns = {"mean": values.mean(1), "sd": values.std(1, ddof=1), "low": 0, "high": 0}
    table = compare(pd.DataFrame(columns, pd.MultiIndex.from_tuples(keys, names=KEYS)), streams)
    assert table.within.mean() == pytest.approx(0.95, abs=0.015)
