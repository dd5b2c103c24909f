"""Observations that depend on the last action, and rewards on state and action."""

import itertools

import jax
import numpy as np
import pytest
from oracle import Oracle, random_table, random_tables

import efevi
from efevi.interop import to_pymdp

pytestmark = pytest.mark.usefixtures("early_merging")

SIDES, ACTIONS = ["left", "right"], ["listen", "left", "right"]


def hear(tiger, action):
    other = SIDES[tiger == "left"]
    return {tiger: 0.85, other: 0.15} if action == "listen" else {tiger: 0.5, other: 0.5}


def move(tiger, action):
    return tiger if action == "listen" else dict.fromkeys(SIDES, 0.5)


def pay(tiger, action):
    return -1 if action == "listen" else -100 if action == tiger else 10


def tiger():
    coin = np.full((2, 2), 0.5)
    return efevi.Model(
        [np.stack([[[0.85, 0.15], [0.15, 0.85]], coin, coin], -1)],
        [np.stack([np.eye(2), coin, coin], -1)],
        A_action_dependencies=[[0]],
        reward=[[-1, -100, 10], [-1, 10, -100]],
    )


def random_model(seed, **kind):
    rng, tables = np.random.default_rng(seed), random_tables(seed, **kind)
    tables["A"][0] = random_table(rng, (3, 4, 2, 3), zeros=0.3)
    return efevi.Model(
        **tables,
        A_action_dependencies=[[0], []],
        reward=rng.normal(size=(2, 4, 3)),
        reward_dependencies=[1, 0],
    )


def test_tiger_has_its_known_value():
    plan = efevi.plan(tiger(), horizon=300, epistemic=0, discount=0.95, planner=efevi.ClosedLoop())
    assert -plan.efe == pytest.approx(19.371, abs=1e-3)
    assert plan.action == 0


def test_rules_and_functions_give_the_same_tables():
    by_rules = efevi.from_rules(
        states={"tiger": SIDES},
        outcomes={"sound": SIDES},
        actions=ACTIONS,
        transitions={"tiger": move},
        observations={"sound": hear},
        reward=pay,
    )
    by_functions = efevi.from_functions(dict.fromkeys(SIDES, 0.5), ACTIONS, move, hear, reward=pay)
    for model in (by_rules, by_functions):
        found, expected = Oracle(model), Oracle(tiger())
        for name in ("sensors", "B", "reward"):
            np.testing.assert_allclose(getattr(found, name), getattr(expected, name), atol=1e-7)


def test_a_reward_rule_may_take_one_of_several_controls():
    model = efevi.from_rules(
        states={"x": ["a", "b"]},
        outcomes={"y": ["a", "b"]},
        actions={"walk": ["no", "yes"], "look": ["shut", "half", "open"]},
        transitions={"x": lambda x, walk: "b" if walk == "yes" else x},
        observations={"y": lambda x, look: x if look == "open" else "a"},
        reward=lambda x, look: (x == "b") - 0.5 * (look == "open"),
    )
    assert model.reward.tolist() == [[0, 0, -0.5] * 2, [1, 1, 0.5] * 2]
    assert efevi.update(model, None, ["b"], {"walk": "no", "look": "open"})["x"].tolist() == [0, 1]


def test_action_cannot_mean_both_a_control_and_the_joint_action():
    with pytest.raises(ValueError, match="Rename the control"):
        efevi.from_rules(
            states={"tiger": SIDES},
            outcomes={"sound": SIDES},
            actions={"action": ACTIONS, "shout": ["no", "yes"]},
            transitions={"tiger": move},
            observations={"sound": hear},
            reward=pay,
        )


def test_a_control_may_move_a_sensor_alone():
    peek = np.stack([np.eye(2), np.full((2, 2), 0.5)], -1)
    model = efevi.Model([peek[..., ::-1]], [np.eye(2)[..., None]], A_action_dependencies=[[0]])
    assert efevi.plan(model, horizon=1).action_probs.tolist() == pytest.approx([1 / 3, 2 / 3])


@pytest.mark.parametrize(
    ("planner", "deterministic", "method"),
    [
        (None, True, "state sweep"),
        (efevi.OpenLoop(), False, "tree"),
        (efevi.OpenLoop(4), True, "lattice"),
    ],
)
def test_sequences_equal_enumeration(planner, deterministic, method):
    model = random_model(0, deterministic=deterministic)
    truth = Oracle(model).enumerate(5, discount=0.9)
    plan = efevi.plan(model, horizon=5, discount=0.9, planner=planner)
    assert plan.exact and plan.method == method
    np.testing.assert_allclose(plan.action_probs, truth.action_probs, atol=1e-5)
    assert sum(term.sum() for term in plan.terms.values()) == pytest.approx(truth.efe, abs=1e-4)
    assert "Reward" in plan.terms


@pytest.mark.parametrize("traced", [False, True])
def test_vmp_with_a_goal_equals_enumeration(traced):
    model = random_model(0, deterministic=True).replace(goal=np.linspace(0.1, 1, 8).reshape(4, 2))

    def probs(model):
        return efevi.plan(model, horizon=3, planner=efevi.VMP()).action_probs

    found = (jax.jit(probs) if traced else probs)(model)
    np.testing.assert_allclose(found, Oracle(model).enumerate(3).action_probs, atol=1e-5)


def test_a_merged_lattice_is_close_to_enumeration():
    model = random_model(1)
    truth, plan = (
        Oracle(model).enumerate(7),
        efevi.plan(model, horizon=7, planner=efevi.OpenLoop(32)),
    )
    assert plan.method == "merged lattice"
    assert plan.efe == pytest.approx(truth.efe, abs=1e-4)
    np.testing.assert_allclose(plan.action_probs, truth.action_probs, atol=0.01)


def test_the_state_form_equals_that_of_a_factor_for_the_last_action():
    native = random_model(2).replace(reward=None)
    last_action = np.broadcast_to(np.eye(3)[:, None], (3, 3, 3))
    recorded = efevi.Model(
        native.A,
        [*native.B, last_action],
        native.C,
        [*native.D, [1, 0, 0]],
        A_dependencies=[[0, 1, 2], [0]],
        B_action_dependencies=[[0], [], [0]],
    )
    found, expected = (
        efevi.plan(m, horizon=3, planner=efevi.VMP("state", iterations=4))
        for m in (native, recorded)
    )
    np.testing.assert_allclose(found.action_probs, expected.action_probs, atol=1e-5)


def test_contingent_plans_equal_expectimax():
    model = random_model(3)
    plan = efevi.plan(model, horizon=2, planner=efevi.ClosedLoop())
    np.testing.assert_allclose(
        -plan.alternatives.efe, Oracle(model).action_values(2, epistemic=1), atol=1e-5
    )


def test_sparse_beliefs_and_a_cut_model_keep_both_tables():
    """On a ring of 4,000 cells, only a step to the right shows the cell."""
    cells, rng = np.arange(4000), np.random.default_rng(0)
    reward = rng.normal(size=(4000, 2))

    def ring(size):
        here = cells[:size]
        reached = np.stack([(here[:, None] + [-1, 1]) % size, np.stack([here, here], 1)])
        B = efevi.Sparse(reached, np.broadcast_to([[[0.7]], [[0.3]]], reached.shape), size)
        A = efevi.Sparse.deterministic(np.stack([0 * here, here % 7], 1), 7)
        start = {"D": [here == 5], "A_action_dependencies": [[0]], "reward": reward[:size]}
        return efevi.Model([A], [B], **start)

    plan = efevi.plan(ring(4000), horizon=3, epistemic=0, planner=efevi.ClosedLoop(32, rounds=1))
    assert -plan.efe == pytest.approx(Oracle(ring(12)).action_values(3).max(), abs=1e-5)


def test_filtering_and_learning_use_the_last_action():
    model = random_model(4, zeros=0)
    model, oracle = model.replace(pA=[3 * model.A[0], None]), Oracle(model)
    for action, outcome in itertools.product(range(3), repeat=2):
        joint, evidence = oracle.filter(oracle.D, [outcome, 1], action)
        belief = efevi.update(model, None, [outcome, 1], action)
        np.testing.assert_allclose(belief.joint().ravel(), joint, atol=1e-6)
        assert belief.free_energy == pytest.approx(-np.log(evidence), abs=1e-5)
    expected = np.zeros((3, 4, 2, 3))
    expected[outcome, :, :, action] = joint.reshape(4, 2)
    learned = efevi.learn(model, None, [outcome, 1], action)
    np.testing.assert_allclose(learned.pA[0] - model.pA[0], expected, atol=1e-6)


def test_such_a_modality_is_missing_before_the_first_action():
    with pytest.raises(ValueError, match="depends on the last action"):
        efevi.update(tiger(), None, [0])
    traced = jax.jit(lambda seen: efevi.update(tiger(), None, seen))(np.array([0]))
    assert traced.status == efevi.Status.OUT_OF_RANGE
    with pytest.raises(ValueError, match="the simulator shows it before any"):
        efevi.rollout(efevi.Agent(tiger(), 1), efevi.Simulator(efevi.Model([np.eye(2)], tiger().B)))
    assert traced[0].tolist() == efevi.update(tiger(), None, [None])[0].tolist() == [0.5, 0.5]


def test_a_simulator_pays_the_reward_and_draws_by_the_action():
    model = tiger()
    agent, world = efevi.Agent(model, 1, gamma=0, sample=True), efevi.Simulator(model)
    run = jax.tree.map(lambda x: x[0, 0], efevi.rollout(agent, world, steps=3000).trials)
    states, heard, actions = run.state[:, 0], run.observation[:, 0], run.action[:-1]
    assert heard[0] == -1
    np.testing.assert_array_equal(run.reward[1:], np.asarray(model.reward)[states[:-1], actions])
    hits = [np.mean((heard == states)[1:][actions == action]) for action in range(3)]
    np.testing.assert_allclose(hits, [0.85, 0.5, 0.5], atol=0.05)
    episode = next(efevi.run_episodes(agent, world, steps=4))
    assert episode.total_reward == sum(
        pay(SIDES[m.percept.state[0]], ACTIONS[m.action]) for m in episode.moments[:-1]
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reward": np.zeros((3, 2))}, r"reward has shape \(3, 2\), but it must be \(2, 3\)"),
        ({"reward": np.full((2, 3), np.nan)}, "reward holds nan"),
        ({"A": [np.eye(2)]}, r"A\[0\] has action axes of shape \(\)"),
        ({"A_action_dependencies": [[0], []]}, "A_action_dependencies has 2 lists"),
        ({"A_action_dependencies": [["ear"]]}, "no control 'ear'"),
    ],
)
def test_wrong_tables_are_refused(change, message):
    given = {"A": tiger().A, "B": tiger().B, "A_action_dependencies": [[0]]}
    with pytest.raises(ValueError, match=message):
        efevi.Model(**given | change)


def test_pymdp_is_refused_them_by_name():
    with pytest.raises(ValueError, match="reward"):
        to_pymdp(tiger())
    with pytest.raises(ValueError, match="A_action_dependencies"):
        to_pymdp(tiger().replace(reward=None))
