import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import Oracle, random_table
from scipy.special import entr

import efevi
from lexmaze import lexical_model

STAGGERED = efevi.VMP(schedule="staggered", iterations=3)
HEADINGS = ((0, 1), (1, 0), (0, -1), (-1, 0))


@pytest.fixture(scope="module")
def maze():
    return efevi.tasks.tmaze().model


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"horizon": 4}, np.array([8, 3, 1, 3]) / 15),
        ({"horizon": 7}, [0.2467, 0.1867, 0.3799, 0.1867]),
        ({"horizon": 7, "steps_left": 4}, np.array([8, 3, 1, 3]) / 15),
        ({"horizon": 4, "epistemic": 0}, np.array([16, 6, 1, 6]) / 29),
        ({"horizon": 4, "without": "Ambiguity"}, np.array([16, 6, 1, 6]) / 29),
        ({"horizon": 4, "planner": STAGGERED}, [0.1429, 0.1786, 0.5, 0.1786]),
        ({"horizon": 4, "planner": efevi.VMP(schedule="staggered")}, np.array([8, 3, 1, 3]) / 15),
        ({"horizon": 4, "planner": efevi.VMP(damping=0.5)}, np.array([8, 3, 1, 3]) / 15),
    ],
)
def test_the_t_maze(maze, settings, expected):
    plan = efevi.plan(maze, **settings)
    np.testing.assert_allclose(plan.action_probs, expected, atol=5e-5)
    assert plan.converged == (plan.planner != STAGGERED)
    assert len(plan.free_energy) == plan.iterations


def test_the_best_sequence_reads_the_cue_and_only_ambiguity_explains_it(maze):
    plan = efevi.plan(maze, horizon=4)
    assert plan.policy_labels == ["South", "North", "North", "East"]
    assert plan.iterations == 2
    assert plan.states[0].argmax(1).tolist() == [0, 1, 3, 4]
    assert plan.terms["Exploration(cell)"].tolist() == [0] * 4
    at_cue, elsewhere = np.exp(-plan.terms["Ambiguity(cue)"][:2])
    assert np.array([at_cue, elsewhere]) / (at_cue + 4 * elsewhere) == pytest.approx([1 / 3, 1 / 6])
    assert efevi.plan(maze, horizon=4, without="Ambiguity").action_label == "North"


def test_a_goal_out_of_reach_has_no_plan(maze):
    for planner in (None, efevi.OpenLoop(), efevi.ClosedLoop()):
        with pytest.raises(efevi.NoPlanError, match=r"No plan exists.*goal"):
            efevi.plan(maze, horizon=1, planner=planner)


@pytest.mark.parametrize(("validity", "expected"), [(1.0, 0.017), (0.6, 0.009)])
def test_the_state_form_avoids_a_noisy_hint(validity, expected):
    model = lexical_model(validity).replace(C=None, goal=np.eye(5, 2, -1))
    assert efevi.plan(model, horizon=4).named_probs["hint"] == pytest.approx(expected, abs=5e-4)


@pytest.mark.parametrize(
    ("epistemic", "expected"),
    [(1, [0.067, 0.068, 0.704, 0.162]), (0, [0.222, 0.365, 0.222, 0.190])],
)
def test_the_stochastic_maze(epistemic, expected):
    plan = efevi.plan(efevi.tasks.stochastic_maze().model, horizon=10, epistemic=epistemic)
    np.testing.assert_allclose(plan.action_probs, expected, atol=5e-4)
    assert plan.converged
    assert not plan.exact


def iterate_over_paths(model, horizon, gamma, iterations):
    """The scheme on a one-factor model, with the posterior written out over every path."""
    oracle = Oracle(model)
    count, actions = len(oracle.D), len(oracle.B)
    states = np.array(list(itertools.product(range(count), repeat=horizon + 1)))[:, None]
    moves = np.array(list(itertools.product(range(actions), repeat=horizon)))[None]
    explore, ambiguity = np.zeros((horizon, actions)), np.zeros(count)
    for _ in range(iterations):
        weights = oracle.D[states[..., 0]] * oracle.goal[states[..., -1]] ** gamma
        for t in range(horizon):
            weights = (
                weights
                * np.array(oracle.B)[moves[..., t], states[..., t + 1], states[..., t]]
                / actions
            )
            weights = weights * np.exp(
                gamma * (explore[t, moves[..., t]] - ambiguity[states[..., t + 1]])
            )
        ambiguity, marginals = entr(oracle.A[0]).sum(0), []
        for t in range(horizon):
            local = np.zeros((count, count, actions))
            np.add.at(local, (states[..., t + 1], states[..., t], moves[..., t]), weights)
            marginals.append(local.sum((0, 1)) / local.sum())
            local /= local.sum((0, 1))
            explore[t] = entr(local).sum((0, 1)) - entr(local.sum(0)).sum(0)
    return np.array(marginals), -np.log(weights.sum())


@pytest.mark.parametrize("convert", [np.asarray, efevi.Sparse.from_dense])
def test_each_iteration_matches_a_sum_over_paths(convert):
    rng = np.random.default_rng(0)
    B = np.stack(
        [np.roll(random_table(rng, (4, 4)) * np.tri(4, k=1) * np.tri(4).T, u, 0) for u in (0, 2)],
        -1,
    )
    model = efevi.Model([random_table(rng, (2, 4))], [convert(B / B.sum(0))], goal=rng.random(4))
    plan = efevi.plan(model, horizon=3, gamma=2.0, planner=efevi.VMP(iterations=3, tolerance=0))
    truths = [iterate_over_paths(model, 3, 2.0, count) for count in (1, 2, 3)]
    np.testing.assert_allclose(plan.action_marginals, truths[-1][0], atol=1e-5)
    np.testing.assert_allclose(plan.free_energy, [energy for _, energy in truths], atol=1e-5)


def test_the_goal_informs_the_context_that_ambiguity_averages_over():
    """Only context 0 meets the goal, and in it place 1 is clear while place 0 is a coin."""
    A = np.full((2, 2, 2), 0.5)
    A[:, 1, 0] = A[:, 0, 1] = [1, 0]
    go = np.eye(2)[:, None].repeat(2, 1)
    model = efevi.Model(
        [A], [go, np.eye(2)[..., None]], D=[[1, 0], [0.5, 0.5]], goal=[[1, 0], [1, 0]]
    )
    np.testing.assert_allclose(
        efevi.plan(model, horizon=2).action_marginals, [[1 / 3, 2 / 3]] * 2, atol=1e-6
    )


def pit_maze(seed):
    """A 6 × 6 grid with four absorbing pits, on which a fifth of the moves fail."""
    pits = np.random.default_rng(seed).choice(np.arange(1, 35), 4, replace=False)
    B = np.zeros((36, 36, 4))
    for cell, (u, heading) in itertools.product(range(36), enumerate(HEADINGS)):
        x, y = np.clip(np.add(divmod(cell, 6), heading), 0, 5)
        B[cell if cell in pits else 6 * x + y, cell, u] += 0.8
        B[cell, cell, u] += 0.2
    return efevi.Model([np.eye(36)], [B], D=[np.eye(36)[0]], goal=np.eye(36)[-1])


def sweep_in_numpy(oracle, explore, gamma):
    """The new Exploration scores, q(u_t) and −log Z of a model with an exact sensor."""
    arcs = np.array(oracle.B) * np.exp(gamma * explore)[..., None, None] / len(oracle.B)
    before, ahead = [oracle.D], [oracle.goal**gamma]
    for early, late in zip(arcs.sum(1)[:-1], arcs.sum(1)[:0:-1], strict=True):
        before, ahead = [*before, early @ before[-1]], [ahead[0] @ late, *ahead]
    local = np.einsum("tj,tuji,ti->tuji", ahead, arcs, before)
    weights = local.sum((2, 3))
    local /= weights[..., None, None]
    fresh = entr(local).sum((2, 3)) - entr(local.sum(2)).sum(2)
    return fresh, weights / weights[0].sum(), -np.log(weights[0].sum())


@pytest.mark.parametrize("gamma", [4.0, 16.0])
def test_mazes_with_pits_converge_by_default(gamma):
    plans = [efevi.plan(pit_maze(seed), horizon=16, gamma=gamma) for seed in range(12)]
    assert all(plan.converged for plan in plans)


def test_the_adapted_answer_is_a_fixed_point():
    model, explore = pit_maze(0), np.zeros((16, 4))
    oracle = Oracle(model)
    for _ in range(400):
        fresh, marginals, free_energy = sweep_in_numpy(oracle, explore, 16.0)
        explore += 0.25 * (fresh - explore)
    np.testing.assert_allclose(fresh, explore, atol=1e-6)
    plan = efevi.plan(model, horizon=16, gamma=16.0)
    np.testing.assert_allclose(plan.action_marginals, marginals, atol=5e-4)
    assert plan.free_energy[-1] == pytest.approx(free_energy, abs=2e-3)
    assert len(plan.free_energy) == plan.iterations


@pytest.mark.parametrize("damping", [0.0, 0.3])
def test_a_given_damping_stays_fixed(damping):
    model, explore = pit_maze(0), np.zeros((16, 4))
    oracle, energies = Oracle(model), []
    for _ in range(8):
        fresh, _, free_energy = sweep_in_numpy(oracle, explore, 16.0)
        residual, energies = np.abs(fresh - explore).max(), [*energies, free_energy]
        explore = (1 - damping) * fresh + damping * explore
    plan = efevi.plan(
        model, horizon=16, gamma=16.0, planner=efevi.VMP(damping=damping, iterations=8)
    )
    np.testing.assert_allclose(plan.free_energy, energies, atol=1e-2)
    assert plan.residual == pytest.approx(residual, abs=1e-3)
    assert not plan.converged


def test_adapting_stops_at_the_limit_and_says_so():
    plan = efevi.plan(pit_maze(0), horizon=16, gamma=16.0, planner=efevi.VMP(iterations=10))
    assert (plan.iterations, plan.converged) == (10, False)


def test_each_plan_of_a_batch_adapts_alone():
    def plan(gamma):
        return efevi.plan(pit_maze(0), horizon=16, gamma=gamma)

    gammas = [1.0, 4.0, 16.0]
    batch, singles = jax.jit(jax.vmap(plan))(jnp.array(gammas)), [plan(g) for g in gammas]
    assert batch.converged.all()
    assert batch.iterations[0] == singles[0].iterations < batch.iterations[2]
    np.testing.assert_allclose(batch.action_probs, [p.action_probs for p in singles], atol=5e-4)
    last = [p.free_energy[-1] for p in singles]
    np.testing.assert_allclose(batch.free_energy[:, -1], last, atol=2e-3)


def test_the_gradient_after_adapting_is_that_of_the_fixed_point(float64):
    model = pit_maze(0)
    direction = np.random.default_rng(1).normal(size=model.B[0].shape)

    def value(step, planner):
        B = model.B[0] * jnp.exp(step * direction)
        moved = model.replace(B=[B / B.sum(0)])
        plan = efevi.plan(moved, horizon=16, gamma=16 + step, planner=planner)
        return plan.action_probs[1] + 0.01 * plan.free_energy[-1]

    precise = jax.jit(lambda step: value(step, efevi.VMP(tolerance=1e-12)))
    slope = float(precise(1e-5) - precise(-1e-5)) / 2e-5
    assert abs(slope) > 1e-2
    assert jax.jit(jax.grad(lambda step: value(step, None)))(0.0) == pytest.approx(slope, rel=1e-3)


def test_the_gradient_at_a_high_gamma_survives_float32():
    def chance(gamma):
        return efevi.plan(pit_maze(0), horizon=16, gamma=gamma).action_probs[1]

    slope = float(chance(16.2) - chance(15.8)) / 0.4
    assert jax.jit(jax.grad(chance))(16.0) == pytest.approx(slope, rel=0.05)


def test_a_plan_that_did_not_converge_prints_that(maze):
    assert "converged=False" in repr(efevi.plan(maze, horizon=4, planner=STAGGERED))
    assert "converged" not in repr(efevi.plan(maze, horizon=4))
