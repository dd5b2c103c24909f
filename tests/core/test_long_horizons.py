"""OpenLoop past its width, where no enumeration can check it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import Oracle, random_table, random_tables

import efevi
from comparisons.long import held_out, references, tuning
from comparisons.long.flat import Case, FlatProblem
from comparisons.long.grids import grid, line, one_hot


def corridor(far_reward=3.0):
    C = one_hot(30, 0) + far_reward * one_hot(30, 29)
    return efevi.Model([np.eye(30)], [line(30, 0.1)], [C], [one_hot(30, 3)])


def test_a_far_reward_beats_a_near_one_unless_it_is_too_small():
    for far_reward, action in ((3.0, 1), (0.5, 0)):
        model = corridor(far_reward)
        plan = efevi.plan(model, horizon=50, epistemic=0.1)
        assert plan.method == "merged lattice" and not plan.exact
        assert plan.action == action
        straight = [-Oracle(model).score([u] * 50, epistemic=0.1) for u in (0, 1)]
        assert plan.efe == pytest.approx(min(straight), rel=1e-3)
    assert efevi.plan(corridor(), horizon=50).efe == pytest.approx(-106.5, abs=0.05)


def test_each_alternative_is_a_real_sequence_near_the_best_for_its_first_action():
    model = corridor()
    found, oracle = efevi.plan(model, horizon=50).alternatives, Oracle(model)
    assert found.policy[:, 0].tolist() == [0, 1]
    np.testing.assert_allclose(found.efe, [-oracle.score(p) for p in found.policy], rtol=1e-5)
    assert found.efe[0] <= -oracle.score([0] + [1] * 49) + 1e-3


def test_a_batch_under_jit_gives_what_single_calls_do():
    models = [corridor(), corridor().replace(B=[line(30, 0)])]
    stacked = jax.tree.map(lambda *tables: jnp.stack(tables), *models)
    batch = jax.jit(jax.vmap(lambda model: efevi.plan(model, horizon=50)))(stacked)
    assert batch.method.tolist() == ["merged lattice", "lattice"]
    for number, model in enumerate(models):
        single = efevi.plan(model, horizon=50)
        assert batch.exact[number] == single.exact
        assert batch.efe[number] == pytest.approx(float(single.efe), rel=1e-4)
        np.testing.assert_allclose(batch.action_probs[number], single.action_probs, atol=0.02)


def test_a_risk_too_small_for_float32_is_still_forbidden():
    """Cell 0 stays possible for ever, and action 1 leads from it to a forbidden cell."""
    B = np.zeros((3, 3, 2))
    B[:, :, 0] = [[1e-3, 0, 0], [1 - 1e-3, 1, 0], [0, 0, 1]]
    B[:, :, 1] = [[0, 0, 0], [0, 1, 0], [1, 0, 1]]
    tempting = efevi.Potential([0, 1], reads=["action"])
    model = efevi.Model([np.eye(3)], [B], [[0, 0, -np.inf]], [[1, 0, 0]])
    for horizon in (16, 60):
        assert not efevi.plan(model, horizon=horizon, nodes=[tempting]).policy.any()


def test_no_sequence_breaks_a_ban_a_mask_or_a_hard_goal():
    planned = 0
    for seed in range(12):
        rng = np.random.default_rng(seed)
        C = rng.normal(size=20)
        C[rng.choice([3, 4, 8, 9, 13, 14, 15, 16, 17, 18], 2, replace=False)] = -np.inf
        mask = rng.random((20, 5)) > 0.03
        mask[:, 4] = True
        B = efevi.Sparse.from_dense(grid(4, 5, 0.2, veers=False, can_wait=True))
        model = efevi.Model(
            [np.eye(20)], [B], [C], [one_hot(20, 0)], goal=one_hot(20, 12), action_mask=mask
        )
        case = Case(model, 30, gamma=rng.choice([0.01, 1, 16]), discount=rng.choice([0.9, 1]))
        plan = efevi.plan(**case._asdict(), planner=efevi.OpenLoop(32), throw=False)
        problem = FlatProblem(case)
        rival = references.best_sequence(problem, width=300)
        assert not (plan.status and rival)
        if not plan.status:
            assert plan.efe == pytest.approx(problem.efe(plan.policy.tolist()), abs=1e-3)
            assert plan.action_probs[plan.action] > 0
            planned += not plan.exact
    assert planned >= 4


class Exactly(efevi.Node):
    """Forbids a last belief unless it is even, which no guide on states can foresee."""

    def log_message(self, belief, step):
        return jnp.where(step.is_last & (jnp.ptp(belief) > 1e-9), -jnp.inf, 0.0)


def test_a_failed_search_is_told_from_a_proof(early_merging):
    model, narrow = efevi.Model(**random_tables(0)), efevi.OpenLoop(8)
    settings = {"horizon": 8, "planner": narrow, "nodes": [Exactly(reads=["state:0"])]}
    with pytest.raises(efevi.NoPlanError, match="did not prove that none exists"):
        efevi.plan(model, **settings)
    plan = efevi.plan(model, **settings, throw=False)
    assert plan.status == efevi.Status.NO_PLAN and not plan.exact and not plan.action_probs.any()

    far = efevi.Model(
        [np.eye(30)], [line(30, 0.1)], [np.zeros(30)], [one_hot(30, 0)], goal=one_hot(30, 29)
    )
    with pytest.raises(efevi.NoPlanError, match="No plan exists"):
        efevi.plan(far, horizon=20, planner=narrow)


@pytest.mark.parametrize("factorised", [False, True])
def test_every_feature_at_once_is_close_to_the_whole_tree(early_merging, factorised):
    rng, tables = np.random.default_rng(3), random_tables(3, coupled=True, zeros=0.1)
    tables["C"][0] = rng.normal(size=(10, 3))
    model = efevi.Model(
        **tables,
        goal=rng.random((4, 2)),
        action_prior=random_table(rng, 3),
        pA=[5 * table + 0.1 for table in tables["A"]],
    )
    toll = efevi.Potential(rng.normal(size=(4, 3)), reads=("previous:0", "action"))
    settings = {"gamma": 2.0, "discount": 0.9, "novelty": 1.0, "nodes": [toll], "time": 1}
    merged, whole = (
        efevi.plan(
            model, horizon=9, steps_left=8, planner=planner, factorised=factorised, **settings
        )
        for planner in (efevi.OpenLoop(64), efevi.OpenLoop(3**9))
    )
    assert (merged.method, whole.method) == ("merged lattice", "tree")
    assert merged.policy.tolist() == whole.policy.tolist()
    assert merged.efe == pytest.approx(float(whole.efe), abs=1e-4)
    np.testing.assert_allclose(merged.action_probs, whole.action_probs, atol=5e-3)
    np.testing.assert_allclose(merged.action_marginals, whole.action_marginals, atol=0.03)


def test_the_references_agree_with_enumeration():
    rng, tables = np.random.default_rng(1), random_tables(1, coupled=True)
    tables["C"][0] = rng.normal(size=(7, 3))
    model = efevi.Model(
        **tables,
        goal=rng.random((4, 2)),
        action_prior=[0.2, 0.3, 0.5],
        action_mask=np.arange(12).reshape(4, 3) != 5,
        mask_dependencies=[0],
    )
    truth = Oracle(model).enumerate(7, 0.5, epistemic=0.7, discount=0.9)
    problem = FlatProblem(Case(model, 7, 0.5, 0.7, 0.9))
    assert problem.efe(truth.policy) == pytest.approx(truth.efe, abs=1e-5)
    assert references.best_sequence(problem) == list(truth.policy)
    estimate = references.first_action_probs(problem, particles=200)
    np.testing.assert_allclose(estimate, truth.action_probs, atol=0.01)


@pytest.mark.parametrize("family", tuning.FAMILIES + held_out.FAMILIES)
def test_a_family_is_a_valid_problem(family):
    case = family(np.random.default_rng(0))
    assert 30 <= case.horizon <= 200
    np.testing.assert_allclose(FlatProblem(case).moves.sum(-1), 1)
