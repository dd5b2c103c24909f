"""`solve`: its bounds against expectimax and value iteration, and what its policy earns."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from oracle import Oracle, random_table

import efevi
from efevi.cli import main
from efevi.planners.point_based import propagation, search

TIGER = 19.3714
"""The optimum at a discount of 0.95, within 0.001, as SARSOP finds it."""


def tiger(scale=1.0):
    listening = np.array([[0.85, 0.15], [0.15, 0.85]])
    even = np.full((2, 2), 0.5)
    return efevi.Model(
        [np.dstack([listening, even, even])],
        [np.dstack([np.eye(2), even, even])],
        A_action_dependencies=[[0]],
        reward=scale * np.array([[-1, -100, 10], [-1, 10, -100]]),
        actions=["listen", "open left", "open right"],
    )


@pytest.fixture(scope="module")
def solved_tiger():
    return efevi.solve(tiger(), discount=0.95)


def random_model(seed, states, cells=1, **options):
    """A seen cell that slips round a ring, and a hidden factor with zeros in its moves."""
    rng = np.random.default_rng(seed)
    ring = np.dstack([0.8 * np.roll(np.eye(cells), d, 0) + 0.2 * np.eye(cells) for d in (1, -1)])
    drift = random_table(rng, (states, states, 2)) * (rng.random((states, states, 2)) < 0.4)
    drift += np.eye(states)[..., None]
    return efevi.Model(
        [np.eye(cells), random_table(rng, (2, cells, states, 2))],
        [ring, drift / drift.sum(0)],
        [rng.normal(size=cells), rng.normal(size=2)],
        [np.eye(cells)[0], random_table(rng, states)],
        A_dependencies=[[0], [0, 1]],
        A_action_dependencies=[[], [0]],
        B_action_dependencies=[[0], [0]],
        reward=3 * rng.normal(size=(states, 2)),
        reward_dependencies=[1],
        **options,
    )


def payoffs(oracle):
    """What each action is expected to pay in each state."""
    preferred = [
        sum((c @ sensors[m] for m, c in oracle.C), np.zeros(len(oracle.D))) @ moves
        for sensors, moves in zip(oracle.sensors, oracle.B, strict=True)
    ]
    return np.where(oracle.allowed, oracle.reward + np.transpose(preferred), -1e9)


def optimum(model, discount, depth, belief=None):
    """Bounds by expectimax to a depth, after which the least or the most is paid for ever."""
    oracle = Oracle(model)
    pay = payoffs(oracle)

    def values(joint, steps):
        if not steps:
            return joint.sum(1)[:, None] * [pay[oracle.allowed].min(), pay.max()] / (1 - discount)
        worth = []
        for u, (moves, emissions) in enumerate(zip(oracle.B, oracle.emissions, strict=True)):
            after = (joint @ moves.T)[:, None] * emissions
            ahead, is_possible = np.zeros((*after.shape[:2], 2)), after.any(2)
            ahead[is_possible] = values(after[is_possible], steps - 1)
            worth.append((joint @ pay[:, u])[:, None] + discount * ahead.sum(1))
        return np.max(worth, 0)

    return values((oracle.D if belief is None else belief)[None], depth)[0]


def assert_brackets(policy, bounds, width):
    least, most = bounds
    assert most - least < width
    assert policy.lower <= most + 1e-6 and least - 1e-6 <= policy.upper
    assert policy.upper - policy.lower <= 1e-3 and policy.stopped_by == "precision"


def test_tiger(solved_tiger):
    policy = solved_tiger
    assert policy.lower - 1e-4 <= TIGER <= policy.upper + 1e-4
    assert policy.upper - policy.lower <= 1e-3
    assert policy.value() == pytest.approx(policy.lower, abs=1e-4)
    beliefs = [[0.5, 0.5], [0.85, 0.15], [0.97, 0.03], [0.03, 0.97]]
    assert [policy.action([belief]) for belief in beliefs] == [0, 0, 2, 1]
    assert policy.value([[1, 0]]) == pytest.approx(10 + 0.95 * TIGER, abs=2e-3)
    assert jax.vmap(lambda q: policy.action([q]))(np.array(beliefs)).tolist() == [0, 0, 2, 1]
    seconds, lower, upper = policy.history.T
    assert min(np.diff(seconds).min(), np.diff(lower).min(), -np.diff(upper).max()) >= 0


@pytest.mark.parametrize("propagates", [True, False])
@pytest.mark.parametrize(("seed", "states", "cells"), [(0, 3, 1), (1, 5, 1), (2, 4, 3), (3, 30, 1)])
def test_the_bounds_hold_the_optimum(seed, states, cells, propagates, monkeypatch):
    monkeypatch.setattr(propagation, "MOST_NUMBERS", propagation.MOST_NUMBERS * propagates)
    model, (discount, depth) = random_model(seed, states, cells), [(0.3, 9), (0.2, 6)][cells > 1]
    policy = efevi.solve(model, discount=discount)
    assert policy.history[0, 2] - policy.history[0, 1] > 0.02, "there must be something to find"
    assert len(policy.vectors[0].block_starts) - 1 == cells
    assert_brackets(policy, optimum(model, discount, depth), width=2e-3)


def test_a_precision_past_float32_is_reached_in_float64(monkeypatch):
    monkeypatch.setattr("efevi.planners.point_based.solve.SMALL_BLOCK", 0)
    policy = efevi.solve(tiger(scale=1000), discount=0.3)
    assert_brackets(policy, optimum(tiger(scale=1000), 0.3, 7), width=50)
    reference = efevi.solve(tiger(), discount=0.3, precision=1e-8)
    assert policy.lower <= 1000 * reference.upper and 1000 * reference.lower <= policy.upper


def test_a_choice_that_lies_far_past_the_discounts_horizon_is_found():
    """After 30 steps a hidden bit shows itself for one step, and guessing it then pays."""
    clock = efevi.Sparse.deterministic(np.minimum(np.arange(32) + 1, 31)[:, None], 32)
    shows, reward = np.full((2, 32, 2), 0.5), np.zeros((32, 2, 2))
    shows[:, 30], reward[30] = [[0.9, 0.1], [0.1, 0.9]], 1e4 * (2 * np.eye(2) - 1)
    model = efevi.Model(
        [shows],
        [clock, np.dstack([np.eye(2)] * 2)],
        D=[np.eye(32)[0], [0.5, 0.5]],
        reward=reward,
    )
    value = 0.8**30 * 0.8e4
    assert_brackets(efevi.solve(model, discount=0.8), (value, value), width=1e-9)


def seen_model(seed, **options):
    rng = np.random.default_rng(seed)
    moves = random_table(rng, (6, 6, 3))
    return efevi.Model([np.eye(6)], [moves], reward=rng.normal(size=(6, 3)), **options)


def test_a_state_that_is_seen_gets_value_iteration_within_its_mask():
    mask = np.random.default_rng(0).random((6, 3)) < [0.5, 0.5, 1]
    oracle, values = Oracle(model := seen_model(0, action_mask=mask)), np.zeros(6)
    for _ in range(400):
        worth = payoffs(oracle) + 0.9 * np.transpose([values @ moves for moves in oracle.B])
        values = worth.max(1)
    policy = efevi.solve(model, discount=0.9)
    assert_brackets(policy, (values.mean(), values.mean()), width=1e-9)
    assert [policy.action([state]) for state in np.eye(6)] == worth.argmax(1).tolist()
    assert policy.simulate(500).mean() == pytest.approx(values.mean(), abs=0.25)
    assert efevi.solve(seen_model(0), discount=0.9).lower > policy.upper + 0.1


def test_a_ban_on_what_is_seen_is_kept_while_a_state_is_hidden():
    mask = np.array([[True, True], [True, False], [False, True]])
    model = random_model(4, 3, cells=3, action_mask=mask, mask_dependencies=[0])
    assert_brackets(efevi.solve(model, discount=0.2), optimum(model, 0.2, 6), width=2e-3)


def test_an_action_that_leads_to_a_dead_end_is_avoided():
    moves = efevi.Sparse.deterministic([[0, 1], [2, 2], [2, 2]], 3)
    model = efevi.Model([np.eye(3)], [moves], [[1, 50, -np.inf]], [[1, 0, 0]])
    assert efevi.solve(model, discount=0.5).lower == pytest.approx(2, abs=1e-3)
    with pytest.raises(efevi.NoPlanError):
        efevi.solve(model.replace(D=[[0, 1, 0]]), discount=0.5)


def test_the_policy_is_worth_its_value_one_step_later_wherever_it_goes():
    """This is what makes it earn the lower bound, and pruning alone would break it."""
    model, rng = random_model(5, 8, cells=3), np.random.default_rng(0)
    policy, oracle = efevi.solve(model, discount=0.9, precision=3.0), Oracle(model)

    def factored(joint):
        return oracle.marginals(joint / joint.sum())

    belief = oracle.D
    for _ in range(30):
        action = policy.action(factored(belief))
        after = [q for q in oracle.emissions[action] * (oracle.B[action] @ belief) if q.any()]
        ahead = sum(q.sum() * policy.value(factored(q)) for q in after)
        worth = belief @ payoffs(oracle)[:, action] + 0.9 * ahead
        assert policy.value(factored(belief)) <= worth + 1e-4
        belief = after[rng.integers(len(after))]
        belief /= belief.sum()
    with pytest.raises(ValueError, match="no plan for"):
        policy.action([[0.5, 0.5, 0], model.D[1]])


def test_simulation_confirms_the_lower_bound(solved_tiger, optimised):
    world = efevi.Simulator(solved_tiger.model)
    trials = efevi.rollout(solved_tiger, world, agents=300).trials
    drawn = trials.reward[:, 0, 1:] @ 0.95 ** np.arange(135)
    for returns, most_error in ((drawn, 2), (solved_tiger.simulate(2000), 0.15)):
        error = returns.std() / np.sqrt(len(returns))
        assert error < most_error and returns.mean() == pytest.approx(TIGER, abs=3 * error)
    episode = next(efevi.run_episodes(solved_tiger, world))
    assert episode.actions == trials.action[0, 0, :-1].tolist()


def test_a_saved_policy_answers_alike(solved_tiger, tmp_path):
    efevi.save(solved_tiger, tmp_path / "tiger")
    loaded = efevi.load(tmp_path / "tiger")
    assert loaded.model.action.labels == solved_tiger.model.action.labels
    assert (loaded.discount, loaded.stopped_by) == (0.95, "precision")
    np.testing.assert_array_equal(loaded.history, solved_tiger.history)
    for chance in np.linspace(0, 1, 11):
        belief = [[chance, 1 - chance]]
        assert loaded.action(belief) == solved_tiger.action(belief)
        assert loaded.value(belief) == solved_tiger.value(belief)


def test_a_policy_of_format_version_1_still_opens():
    policy = efevi.load(Path(__file__).with_name("policy-version-1.npz"))
    assert (policy.discount, policy.model.action.label(policy.action([[1, 0]]))) == (
        0.75,
        "open right",
    )
    assert (policy.lower, policy.value([[1, 0]])) == pytest.approx((1.92933, 11.44335), abs=1e-5)


def test_a_seed_repeats(solved_tiger):
    again = efevi.solve(tiger(), discount=0.95)
    np.testing.assert_array_equal(again.history[:, 1:], solved_tiger.history[:, 1:])


@pytest.mark.parametrize("limit", ["seconds", "memory", "interrupt"])
def test_a_search_that_is_stopped_returns_true_bounds(limit, monkeypatch):
    calls, back_up = [], search.Search.back_up

    def interrupted(*arguments, **keywords):
        calls.append(None)
        if len(calls) == 150:
            raise KeyboardInterrupt
        back_up(*arguments, **keywords)

    if limit == "interrupt":
        monkeypatch.setattr(search.Search, "back_up", interrupted)
    options = {"seconds": {"seconds": 0}, "memory": {"memory_limit": 10**5}}.get(limit, {})
    policy = efevi.solve(tiger(), discount=0.95, **options)
    assert policy.stopped_by == limit
    assert policy.lower <= TIGER <= policy.upper and policy.upper - policy.lower > 0.01
    assert policy.value() >= policy.lower - 1e-3
    assert limit == "seconds" or policy.lower > -19


@pytest.mark.parametrize(
    ("tables", "options", "message"),
    [
        ({}, {"discount": 1}, "discount below 1"),
        ({}, {"discount": 1.5}, "discount must be"),
        ({}, {"seconds": -1}, "seconds must be"),
        ({}, {"memory_limit": 100}, "past the limit"),
        ({"goal": [0, 1]}, {}, "a goal"),
        ({"C": [np.zeros((3, 2))]}, {}, "row per step"),
        ({"action_prior": [0.5, 0.3, 0.2]}, {}, "action_prior"),
        ({"action_mask": [[True, False, True], [True, True, True]]}, {}, "action_mask"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tables, options, message):
    with pytest.raises(ValueError, match=message):
        efevi.solve(tiger().replace(**tables), **{"discount": 0.9} | options)


def test_the_command(tmp_path, capsys):
    efevi.write_pomdp(tiger(), file := tmp_path / "tiger.pomdp", discount=0.5)
    outputs = ["--out", str(tmp_path / "policy"), "--plot", str(tmp_path / "bounds.png")]
    main(["solve", str(file), "--episodes", "500", "--json", *outputs])
    result = json.loads(capsys.readouterr().out)
    assert list(result) == ["lower", "upper", "seconds", "mean_return"]
    assert result["mean_return"] == pytest.approx(result["lower"], abs=0.4)
    assert efevi.load(tmp_path / "policy").lower == result["lower"]
    assert (tmp_path / "bounds.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(SystemExit, match="must differ"):
        main(["solve", str(file), "--out", str(file)])
