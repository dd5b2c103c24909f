import jax
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import efevi
from comparisons.benchmarks import fitting as benchmark
from lexmaze import lexical_model
from lexmaze.fitting import hint_probability, log_likelihood, read_trials, replay
from lexmaze.fitting.likelihood import worth_in
from lexmaze.fitting.parameters import with_defaults
from lexmaze.maze import ANSWER, HINT, INITIAL_COUNTS


@pytest.fixture(scope="module")
def table():
    """Two people with unequal numbers of random trials, some with a press missing."""
    random, count = np.random.default_rng(0), 24
    asked = random.choice([1, 1, 1, 0, None], count)
    return read_trials(
        pd.DataFrame(
            {
                "participant": ["a"] * 15 + ["b"] * 9,
                "cue": random.choice(["x", "y"], count),
                "prior": random.uniform(0.3, 0.7, count),
                "cost": random.uniform(0, 0.3, count),
                "payoff_correct": random.uniform(1, 2, count),
                "payoff_incorrect": random.uniform(-1.5, 0, count),
                "asked": asked,
                "hint": np.where(asked == 1, random.choice(["R1", "R2"], count), None),
                "response": random.choice(["R1", "R1", "R2", "R2", None], count),
                "intended": random.choice(["R1", "R2"], count),
            }
        )
    )


def test_value_and_gradient_equal_pymdps(table, float64):
    pytest.importorskip("pymdp")
    ours, theirs = (
        jax.jit(jax.value_and_grad(function))(benchmark.POINT, replay(table))
        for function in (benchmark.efevi_log_likelihood, benchmark.pymdp_log_likelihood)
    )
    assert ours[0] == pytest.approx(float(theirs[0]), rel=1e-6)
    for name, slope in ours[1].items():
        assert abs(slope) > 1e-3
        assert slope == pytest.approx(float(theirs[1][name]), rel=1e-5), name


def test_replay_equals_an_agent_that_learns_after_each_trial(table):
    learning = efevi.Learning(rate=0.7, when="trial")
    agent = efevi.Agent(lexical_model(), horizon=1, learning=learning)
    learned, experience = {}, replay(table).experience
    for row, trial in enumerate(table.itertuples()):
        model = learned.get((trial.participant, trial.cue), agent.model)
        expected = INITIAL_COUNTS + 0.7 * experience[row]
        np.testing.assert_allclose(model.pA[2][:, HINT], expected, rtol=1e-5)
        if pd.notna(trial.hint) and pd.notna(trial.response):
            feedback = "correct" if trial.response == trial.intended else "incorrect"
            seen = [
                ["target", "none", "none"],
                ["hint", "none", trial.hint],
                ["target", "none", "none"],
                ["answer", "none", "none"],
                [trial.response, feedback, "none"],
            ]
            moves = [model.action.index(stage) for stage, *_ in seen[1:]]
            learned[trial.participant, trial.cue] = agent.finish(agent.reset(model), seen, moves)
    assert experience.sum((1, 2)).max() >= 3


def by_bayes_rule(trials, gamma, learning_rate):
    """The closed-loop log-likelihood in NumPy, with the typical lapse rate."""
    counts = INITIAL_COUNTS + learning_rate * trials.experience
    prior = np.stack([trials.prior, 1 - trials.prior], 1)
    joint = counts / counts.sum(1, keepdims=True) * prior[:, None]
    stake = trials.payoff_correct - trials.payoff_incorrect
    value = stake * (joint.max(2).sum(1) - prior.max(1))
    belief = np.where(trials.hint[:, None] < 0, prior, joint[range(len(prior)), trials.hint + 1])
    r2_over_r1 = stake * (belief[:, 1] - belief[:, 0]) / belief.sum(1)
    total = 0
    for gain, pressed in ((value - trials.cost, trials.asked), (r2_over_r1, trials.response)):
        chance = 0.98 * expit(gamma * gain * (2 * pressed - 1)) + 0.01
        total += np.where(pressed < 0, 0, np.log(chance))
    return total


def test_value_of_information_and_its_gradient_follow_bayes_rule(table, float64):
    trials = replay(table)

    def ours(rate):
        return log_likelihood({"gamma": 2.0, "learning_rate": rate}, trials, "voi")

    value, slope = jax.jvp(ours, (0.7,), (1.0,))
    np.testing.assert_allclose(value, by_bayes_rule(trials, 2, 0.7), atol=1e-9)
    step = by_bayes_rule(trials, 2, 0.7 + 1e-6) - by_bayes_rule(trials, 2, 0.7 - 1e-6)
    np.testing.assert_allclose(slope, step / 2e-6, atol=1e-6)


def test_the_button_task_agrees_with_closed_loop_on_the_whole_maze(table):
    trials = replay(table)
    worth = worth_in(with_defaults({}, "voi"), trials, closed_loop=True).hint_over_answer
    for row, stake in enumerate(trials.payoff_correct - trials.payoff_incorrect):
        # With nothing to lose, the maze's agent never declines to respond, as people cannot.
        maze = lexical_model(
            counts=INITIAL_COUNTS + trials.experience[row],
            correct=stake,
            incorrect=0.0,
            cost=trials.cost[row],
            prior=trials.prior[row],
            variant="one-hint",
        )
        planner = efevi.ClosedLoop(width=32, rounds=1)
        plan = efevi.plan(maze, horizon=4, epistemic=0, planner=planner)
        assert plan.exact
        efe = plan.alternatives.efe
        assert efe[ANSWER] - efe[HINT] == pytest.approx(worth[row] - trials.cost[row], abs=1e-5)
    assert worth.max() > 0.2


def test_the_models_predict_different_things():
    paper = {"validity": 0.8, "variant": "continuing"}
    stakes = {"payoff_correct": [1, 30], "payoff_incorrect": [-1, -30]}
    assert hint_probability(prior=[0.5, 0.55], **paper).round(2).tolist() == [0.61, 0.07]
    assert np.ptp(hint_probability(**paper, **stakes)) < 1e-9
    assert np.ptp(hint_probability("voi", **paper, **stakes)) > 0.05
    assert np.ptp(hint_probability("no-info", validity=[0.5, 1], variant="continuing")) < 1e-9


@pytest.mark.parametrize(
    ("parameters", "options", "message"),
    [
        ({"gama": 1}, {}, "no parameter 'gama'"),
        ({"lapse": 1.5}, {}, "lapse must lie between 0 and 1, not 1.5"),
        ({"gamma": np.nan}, {}, "gamma must lie"),
        ({}, {"model": "rl"}, "no model 'rl'"),
        ({}, {"variant": "two-hint"}, "variant must be"),
    ],
)
def test_bad_arguments_are_refused(table, parameters, options, message):
    with pytest.raises(ValueError, match=message):
        log_likelihood(parameters, replay(table), **options)
