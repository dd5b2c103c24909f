"""VMP in the outcome form and OpenLoop, against enumeration."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import Oracle, random_table, random_tables

import efevi
from comparisons.models import slippery_grid
from efevi.planners import lattice
from lexmaze import lexical_model

NARROW = efevi.OpenLoop(width=8)
pytestmark = pytest.mark.usefixtures("early_merging")


def assert_matches(plan, truth, tolerance=1e-5):
    assert plan.exact
    np.testing.assert_allclose(plan.action_probs, truth.action_probs, atol=tolerance)
    assert plan.policy.tolist() == truth.policy.tolist()
    assert plan.action == truth.policy[0]
    assert plan.efe == pytest.approx(truth.efe, abs=10 * tolerance)


def settled(seed):
    """Deterministic moves from a known start, so there are at most 4 beliefs a step."""
    return efevi.Model(**random_tables(seed, deterministic=True))


@pytest.mark.parametrize(
    ("planner", "build", "chosen"),
    [
        (None, settled, efevi.VMP),
        (NARROW, settled, efevi.OpenLoop),
        (None, lambda seed: efevi.Model(**random_tables(seed)), efevi.OpenLoop),
        (None, lambda seed: efevi.Model(**random_tables(seed, coupled=True)), efevi.OpenLoop),
    ],
)
def test_every_answer_matches_enumeration(planner, build, chosen):
    settings = {"gamma": 2.0, "epistemic": [1.0, 0.5], "discount": 0.9}
    for seed in range(4):
        model = build(seed)
        plan, oracle = efevi.plan(model, horizon=5, planner=planner, **settings), Oracle(model)
        truth = oracle.enumerate(5, **settings)
        assert isinstance(plan.planner, chosen)
        assert_matches(plan, truth)
    np.testing.assert_allclose(plan.action_marginals, truth.marginals, atol=1e-5)
    assert plan.mean_efe == pytest.approx(truth.mean_efe, abs=1e-4)
    assert plan.free_energy[0] == pytest.approx(-np.log(np.exp(2 * truth.scores).mean()), abs=1e-4)
    np.testing.assert_allclose(
        plan.alternatives.efe, -truth.scores.reshape(3, -1).max(1), atol=1e-4
    )
    np.testing.assert_allclose(
        sum(plan.alternatives.terms.values()).sum(1), plan.alternatives.efe, atol=1e-4
    )
    assert sum(plan.terms.values()).sum() == pytest.approx(truth.efe, abs=1e-4)
    joint = oracle.D
    for action in truth.policy:
        joint = oracle.B[action] @ joint
    for ours, theirs in zip(plan.states, oracle.marginals(joint), strict=True):
        np.testing.assert_allclose(ours[-1], theirs, atol=1e-5)


@pytest.mark.parametrize("planner", [efevi.VMP(), NARROW, efevi.OpenLoop()])
def test_constraints_and_preferences_by_step(planner):
    for seed in range(6):
        rng, tables = np.random.default_rng(seed), random_tables(seed, deterministic=True)
        tables["C"][0] = rng.normal(size=(5, 3))
        tables["C"][1][0] = -np.inf if seed == 5 else 0
        model = efevi.Model(
            **tables,
            action_prior=random_table(rng, 3, zeros=0.2),
            action_mask=rng.random((4, 3)) < 0.85,
            mask_dependencies=[0],
            goal=rng.random((4, 2)) * (rng.random((4, 1)) < 0.8),
        )
        truth = Oracle(model).enumerate(5, gamma=1.5)
        plan = efevi.plan(model, horizon=5, gamma=1.5, planner=planner, throw=False)
        assert (plan.status == efevi.Status.NO_PLAN) == (truth.posterior.sum() == 0)
        if not plan.status:
            assert_matches(plan, truth)


@pytest.mark.parametrize("planner", [None, efevi.VMP(), efevi.OpenLoop(), efevi.ClosedLoop(16)])
@pytest.mark.parametrize("gamma", [0.0, 1e4])
def test_bans_hold_at_any_precision(planner, gamma):
    model = lexical_model().replace(
        C={"hint": [0, -np.inf, 0]}, action_prior=[0.5, 0.2, 0.1, 0.2, 0]
    )
    plan = efevi.plan(model, horizon=3, gamma=gamma, planner=planner)
    assert plan.action_probs[3] == plan.action_probs[4] == 0
    assert plan.action_probs.sum() == pytest.approx(1)
    assert not {3, 4} & set(plan.policy.tolist())


@pytest.mark.parametrize("drivers", [None, [[0], [0]], [[0, 1], [1]], [[1, 0], [1]]])
def test_several_and_shared_controls(drivers):
    rng = np.random.default_rng(0)
    axes = [[(2, 3)[control] for control in own] for own in drivers or [[0], [1]]]
    model = efevi.Model(
        [random_table(rng, (3, 3, 2))],
        [random_table(rng, (n, n, *shape)) for n, shape in zip((3, 2), axes, strict=True)],
        [rng.normal(size=3)],
        B_action_dependencies=drivers,
    )
    assert_matches(efevi.plan(model, horizon=3, gamma=8.0), Oracle(model).enumerate(3, 8.0))


@pytest.mark.parametrize("horizon", [1, 2])
def test_a_large_sensor_with_a_banned_outcome(horizon):
    rng = np.random.default_rng(1)
    B, A, C = random_table(rng, (90, 90, 3), 0.99), random_table(rng, (60, 90), 0.9), rng.random(60)
    start = np.eye(90)[0]
    reached = A @ B[:, 0] > 0
    C[np.argmax(reached[:, 0] & ~reached[:, 1] & ~reached[:, 2])] = -np.inf
    model = efevi.Model([A], [B], [C], [start])
    plan = efevi.plan(model, horizon=horizon)
    assert plan.action_probs[0] == 0
    assert_matches(plan, Oracle(model).enumerate(horizon, 1.0))


@pytest.mark.parametrize("horizon", [1, 3])
def test_one_sensor_on_four_factors_of_which_the_second_is_controlled(horizon):
    rng, sizes = np.random.default_rng(2), (3, 12, 2, 2)
    B = [random_table(rng, (n, n, 3 if n == 12 else 1)) for n in sizes]
    model = efevi.Model([random_table(rng, (4, *sizes))], B, [rng.normal(size=4)])
    oracle = Oracle(model)
    assert_matches(efevi.plan(model, horizon=horizon), oracle.enumerate(horizon, 1.0))
    truth = oracle.enumerate(horizon, 1.0, joint=oracle.filter(oracle.D, [1])[0])
    assert_matches(efevi.plan(model, efevi.update(model, None, [1]), horizon=horizon), truth)


def test_factors_set_by_one_coin_are_predicted_jointly():
    copy = np.eye(2)[..., None]
    agree = np.array([np.eye(2), 1 - np.eye(2)])
    model = efevi.Model(
        [agree], [copy, copy, copy], [[1, 0]], A_dependencies=[[1, 2]], B_dependencies=[[0]] * 3
    )
    assert efevi.plan(model, horizon=1).efe == pytest.approx(-1)
    assert efevi.plan(model, horizon=1, factorised=True).efe == pytest.approx(-0.5 - np.log(2))


def test_a_correlated_belief_is_planned_from_its_joint():
    model = efevi.Model(**random_tables(2, zeros=0))
    belief = efevi.update(model, None, [1, None])
    oracle = Oracle(model)
    truth = oracle.enumerate(5, 4.0, joint=oracle.filter(oracle.D, [1, None])[0])
    assert_matches(efevi.plan(model, belief, horizon=5, gamma=4.0), truth)


def test_past_the_width_the_plan_is_close_and_says_so():
    distances = []
    for seed in range(6):
        model = efevi.Model(**random_tables(seed))
        oracle = Oracle(model)
        plan, truth = (
            efevi.plan(model, horizon=6, gamma=4.0, planner=NARROW),
            oracle.enumerate(6, 4.0),
        )
        assert not plan.exact
        assert 0 < plan.merged <= 1
        assert plan.efe == pytest.approx(-oracle.score(plan.policy.tolist()), abs=1e-4)
        distances.append(np.abs(plan.action_probs - truth.action_probs).sum() / 2)
    assert np.mean(distances) < 0.02


@pytest.mark.parametrize("gamma", [4.0, 16.0])
def test_a_grid_whose_guide_misleads_is_still_close(gamma):
    model = slippery_grid(70_104, stay=True)
    plan, whole = (
        efevi.plan(model, horizon=8, gamma=gamma, planner=efevi.OpenLoop(width))
        for width in (256, 5**8)
    )
    assert whole.exact and not plan.exact
    assert np.abs(plan.action_probs - whole.action_probs).sum() / 2 < 0.02


def test_vmp_on_random_moves_is_not_exact_but_rescores_its_sequence():
    model = efevi.Model(**random_tables(0))
    plan = efevi.plan(model, horizon=5, planner=efevi.VMP())
    assert not plan.exact
    assert plan.efe == pytest.approx(-Oracle(model).score(plan.policy.tolist()), abs=1e-4)


@pytest.mark.parametrize("planner", [efevi.VMP(), NARROW])
def test_steps_left_and_time_equal_a_shorter_later_plan(planner):
    rows = np.random.default_rng(0).normal(size=(6, 3))
    model = settled(1).replace(C={0: rows}, goal=np.linspace(0.1, 1, 8).reshape(4, 2))
    for left in (1, 3, 4):
        plan = efevi.plan(model, horizon=6, steps_left=left, time=2, planner=planner)
        truth = Oracle(model.replace(C={0: rows[2:]})).enumerate(left)
        np.testing.assert_allclose(plan.action_probs, truth.action_probs, atol=1e-5)
        assert plan.policy.tolist() == [*truth.policy, *[-1] * (6 - left)]
        assert plan.efe == pytest.approx(truth.efe, abs=1e-4)


def test_relabelling_states_moves_a_merged_plan_only_within_its_error():
    tables, order = random_tables(4), np.array([2, 0, 3, 1])
    moved = tables | {
        "A": [a[:, order] for a in tables["A"]],
        "B": [tables["B"][0][order][:, order], tables["B"][1]],
        "D": [tables["D"][0][order], tables["D"][1]],
    }
    first, second = (
        efevi.plan(efevi.Model(**t), horizon=6, planner=NARROW) for t in (tables, moved)
    )
    assert first.method == "merged lattice"
    np.testing.assert_allclose(first.action_probs, second.action_probs, atol=1e-3)
    assert first.efe == pytest.approx(float(second.efe), rel=1e-3)


@pytest.mark.parametrize("planner", [None, efevi.VMP(), NARROW])
def test_vmap_equals_a_loop(planner):
    models = [settled(seed) for seed in range(3)]
    stacked = jax.tree.map(lambda *tables: jnp.stack(tables), *models)
    plans = jax.jit(jax.vmap(lambda model: efevi.plan(model, horizon=5, planner=planner)))(stacked)
    for number, model in enumerate(models):
        truth = Oracle(model).enumerate(5)
        np.testing.assert_allclose(plans.action_probs[number], truth.action_probs, atol=1e-5)
        assert plans.policy[number].tolist() == truth.policy.tolist()
        assert plans.mean_efe[number] == pytest.approx(truth.mean_efe, abs=1e-4)
    assert plans.exact.all()


@pytest.mark.parametrize("horizon", [1, 2, 3, 4, 5])
def test_the_lexical_task_in_float64(float64, horizon):
    model = lexical_model()
    assert_matches(
        efevi.plan(model, horizon=horizon, gamma=4.0), Oracle(model).enumerate(horizon, 4.0), 1e-12
    )


@pytest.mark.parametrize(
    ("horizon", "expected"),
    [
        (4, (0.142888, 0.080547, 0.490790)),
        (8, (0.110200, 0.021105, 0.648295)),
        (10_000, (0.107866, 0.016704, 0.659699)),
    ],
)
def test_the_lexical_task_at_long_horizons(horizon, expected):
    plan = efevi.plan(lexical_model(), horizon=horizon, gamma=4.0)
    assert plan.exact
    np.testing.assert_allclose(plan.action_probs[2:], expected, atol=1e-6)
    assert plan.efe == pytest.approx((1 - horizon) * (np.log(2) - 0.5), rel=1e-5)


def test_a_good_state_out_of_reach_costs_no_precision():
    moves = np.eye(3)[:, [[0, 1], [0, 1], [2, 2]]]
    model = efevi.Model([np.eye(3)], [moves], [[0, 0.1, 50]], [[1, 0, 0]])
    plan = efevi.plan(model, horizon=10_000)
    assert plan.action_probs[1] == pytest.approx(1 / (1 + np.exp(-0.1)), abs=1e-6)


def test_a_vanishing_risk_of_a_ban_is_not_called_exact():
    leak = np.array([[1, 0, 0], [1e-30, 1, 0], [0, 1e-30, 1]])
    model = efevi.Model(
        [np.eye(3)], [np.stack([leak, np.eye(3)], -1)], [[0, 0, -np.inf]], [[1, 0, 0]]
    )
    assert not efevi.plan(model, horizon=2).exact


def test_best_column_is_an_argmax():
    scores = np.random.default_rng(0).normal(size=(500, 100)).astype(np.float32) - 2.5
    scores[:, 0] = -np.inf
    chosen = scores[np.arange(500), lattice.best_column(jnp.array(scores))]
    np.testing.assert_allclose(chosen, scores.max(1), rtol=2e-5)


def test_a_vanishing_context_beside_a_mask_is_not_called_exact():
    leak = np.array([[1, 0, 0], [1e-30, 1, 0], [0, 1e-30, 1]])[..., None]
    mask = [[True, True], [True, True], [True, False]]
    model = efevi.Model(
        [np.ones((1, 1, 3))],
        [np.ones((1, 1, 2)), leak],
        D=[[1], [1, 0, 0]],
        action_mask=mask,
        mask_dependencies=[1],
    )
    assert not efevi.plan(model, horizon=3, planner=efevi.VMP()).exact


def test_a_tree_scored_a_branch_at_a_time_equals_enumeration(monkeypatch):
    monkeypatch.setattr("efevi.planners.open_loop.planner.BRANCH_WORK", 0)
    rng, tables = np.random.default_rng(4), random_tables(4, actions=7, zeros=0.5)
    tables["C"][0] = rng.normal(size=(5, 3))
    mask = rng.random((4, 7)) < 0.93
    prior = random_table(rng, 7)
    model = efevi.Model(**tables, action_prior=prior, action_mask=mask, mask_dependencies=[0])
    truth = Oracle(model).enumerate(5, gamma=2.0, discount=0.8)
    assert np.isneginf(truth.scores).any()
    plan = efevi.plan(model, horizon=5, gamma=2.0, discount=0.8, planner=efevi.OpenLoop(2000))
    assert_matches(plan, truth)
    np.testing.assert_allclose(plan.action_marginals, truth.marginals, atol=1e-5)


@pytest.mark.parametrize(("actions", "horizon"), [(1, 1), (1, 4), (20, 1)])
def test_the_narrowest_lattice_on_the_shortest_trees(actions, horizon):
    model = efevi.Model(**random_tables(0, actions=actions))
    plan = efevi.plan(model, horizon=horizon, planner=efevi.OpenLoop(1))
    assert_matches(plan, Oracle(model).enumerate(horizon))


def test_the_path_for_large_blocks_gives_the_same_plan(monkeypatch):
    monkeypatch.setattr("efevi.planners.open_loop.beliefs.FEW_COUPLED", 1)
    model = efevi.Model(**random_tables(1, coupled=True))
    plan = efevi.plan(model, horizon=3, planner=efevi.OpenLoop(99))
    assert_matches(plan, Oracle(model).enumerate(3))


def test_a_ban_on_three_rare_events_together_is_not_called_exact():
    all_three = np.zeros((2, 2, 2))
    all_three[1, 1, 1] = 1
    rare, still = [1, 1e-15], np.stack([np.eye(2)] * 2, -1)
    model = efevi.Model([[1 - all_three, all_three]], [still] * 3, [[0, -np.inf]], [rare] * 3)
    plan = efevi.plan(model, horizon=1, throw=False)
    assert plan.status == efevi.Status.NO_PLAN or not plan.exact


def test_linked_dense_factors_get_no_guide_whose_joint_moves_would_fill_the_memory():
    flips = np.stack([np.eye(2), np.eye(2)[::-1]], -1)
    follows_the_first = np.stack([0.9 * flips + 0.05, flips], 2)
    model = efevi.Model(
        [np.eye(2)],
        [0.9 * flips + 0.05] + [follows_the_first] * 14,
        [[0, 1]],
        A_dependencies=[[14]],
        B_dependencies=[[0]] + [[f, f - 1] for f in range(1, 15)],
        B_action_dependencies=[[0]] * 15,
    )
    planner = efevi.OpenLoop(4)
    program = jax.make_jaxpr(lambda: efevi.plan(model, horizon=30, planner=planner).action)()
    assert f"{2**15},{2**15}" not in str(program)


def test_a_wide_tree_under_a_sensor_on_a_drifting_context_matches_enumeration():
    """Its 363 beliefs are enough to be written out before they are multiplied by the context."""
    model = efevi.Model(**random_tables(2))
    plan, truth = efevi.plan(model, horizon=5), Oracle(model).enumerate(5)
    assert plan.method == "tree" and plan.policy.tolist() == truth.policy.tolist()
    assert plan.efe == pytest.approx(truth.efe, abs=1e-4)
    np.testing.assert_allclose(plan.action_probs, truth.action_probs, atol=1e-5)
    assert plan.planner.gains_from_batch(model, 5) and not plan.planner.gains_from_batch(model, 7)
