import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import Oracle, posterior_of, random_table, random_tables

import efevi
from lexmaze import lexical_model

WIDE = efevi.ClosedLoop(width=160, rounds=1)


def small(seed, **options):
    return efevi.Model(**random_tables(seed, actions=2, coupled=True), **options)


@pytest.mark.parametrize("epistemic", [0, 0.7])
@pytest.mark.parametrize("backup", ["max", "softmax"])
def test_values_equal_expectimax(epistemic, backup):
    planner = efevi.ClosedLoop(width=160, backup=backup, rounds=1)
    for seed in range(3):
        rng = np.random.default_rng(seed)
        mask = np.c_[np.ones(4), rng.random(4) < 0.8]
        model = small(
            seed,
            goal=rng.random((4, 2)),
            action_mask=mask,
            mask_dependencies=[0],
            action_prior=[0.5, 0.5],
        )
        values = Oracle(model).action_values(
            3, None, epistemic, 0.9, 2.0 if backup == "softmax" else None
        )
        plan = efevi.plan(
            model, horizon=3, gamma=2.0, epistemic=epistemic, discount=0.9, planner=planner
        )
        assert plan.exact
        assert -plan.efe == pytest.approx(values.max(), abs=1e-5)
        np.testing.assert_allclose(plan.action_probs, posterior_of(values, 2.0, 0), atol=1e-5)


def test_two_sensors_of_one_bit_inform_once():
    model = efevi.Model([np.eye(2), np.eye(2)], [np.eye(2)[..., None]])
    assert -efevi.plan(model, horizon=3, planner=WIDE).efe == pytest.approx(np.log(2))


@pytest.mark.parametrize(("horizon", "expected"), [(2, 0.26817), (3, 0.19311), (4, 0.05358)])
def test_the_softmax_backup_on_the_lexical_task(horizon, expected):
    planner = efevi.ClosedLoop(backup="softmax")
    plan = efevi.plan(lexical_model(0.95), horizon=50, steps_left=horizon, planner=planner)
    assert plan.named_probs["hint"] == pytest.approx(expected, abs=1e-5)
    assert plan.exact


def return_of(plan, oracle, horizon, joint=None, step=0, node=0):
    """What following the contingent plan really earns."""
    joint = oracle.D if joint is None else joint
    action = plan.action(step, node)
    total = oracle.utility(joint, oracle.B[action] @ joint, action, step)
    for seen in np.ndindex(*[len(a) for a in oracle.A]) if step + 1 < horizon else ():
        with np.errstate(invalid="ignore"):
            posterior, chance = oracle.filter(joint, seen, action)
        if chance > 0:
            following = plan.next_node(step, node, list(seen))
            total += chance * return_of(plan, oracle, horizon, posterior, step + 1, following)
    return total


def test_past_the_width_the_value_is_that_of_a_real_plan():
    for seed in range(3):
        model = small(seed)
        oracle = Oracle(model)
        plan = efevi.plan(model, horizon=4, epistemic=0, planner=efevi.ClosedLoop(width=6))
        best = oracle.action_values(4).max()
        assert not plan.exact
        assert plan.merged > 0
        assert -plan.efe == pytest.approx(return_of(plan.contingent, oracle, 4), abs=1e-5)
        assert best - 0.05 < -plan.efe < best + 1e-5


def test_past_the_width_information_is_still_close():
    model = small(0)
    plan = efevi.plan(model, horizon=4, planner=efevi.ClosedLoop(width=12))
    assert -plan.efe == pytest.approx(Oracle(model).action_values(4, epistemic=1).max(), abs=0.05)


@pytest.mark.parametrize("epistemic", [0, 1])
def test_short_rows_on_sparse_tables_equal_expectimax(epistemic):
    rng, count = np.random.default_rng(0), 48
    B = sum(np.eye(count)[:, rng.integers(count, size=(count, 2))] * p for p in (0.7, 0.3))
    A = sum(np.eye(count)[:, (np.arange(count) + k) % count] * p for k, p in enumerate((0.6, 0.4)))
    sparse = [[efevi.Sparse.from_dense(table)] for table in (A, B)]
    model = efevi.Model(
        *sparse, [rng.normal(size=count)], [np.r_[random_table(rng, 4), np.zeros(count - 4)]]
    )
    plan = efevi.plan(model, horizon=3, epistemic=epistemic, planner=WIDE)
    assert plan.exact
    values = Oracle(model).action_values(3, epistemic=epistemic)
    np.testing.assert_allclose(-plan.alternatives.efe, values, atol=1e-5)


def test_the_contingent_plan_of_the_t_maze():
    plan = efevi.plan(efevi.tasks.tmaze().model, horizon=4, epistemic=0, planner=WIDE)
    graph = plan.contingent.to_networkx()
    assert -plan.efe == pytest.approx(1)
    assert (len(graph), graph.nodes[0, 0]["action"]) == (7, "South")
    endings = {
        (*about["belief"]["reward"], about["action"])
        for (t, _), about in graph.nodes(data=True)
        if t == 3
    }
    assert endings == {("left", "West"), ("right", "East")}
    assert sorted(arc["outcomes"] for arc in graph[0, 0].values()) == [
        [("cue", "left")],
        [("cue", "right")],
    ]
    np.testing.assert_allclose(plan.action_marginals.sum(1), 1, atol=1e-6)


def test_vmap_equals_a_loop():
    models = [small(seed) for seed in range(2)]
    stacked = jax.tree.map(lambda *tables: jnp.stack(tables), *models)
    values = jax.vmap(lambda model: efevi.plan(model, horizon=3, epistemic=0, planner=WIDE).efe)(
        stacked
    )
    np.testing.assert_allclose(
        -values, [Oracle(m).action_values(3).max() for m in models], atol=1e-5
    )


def test_a_nearly_full_layer_whose_last_chunk_overlaps(monkeypatch):
    monkeypatch.setattr("efevi.planners.closed_loop.beliefs.NODES_PER_CHUNK", (10, 10))
    model = efevi.Model(**random_tables(0, actions=3, zeros=0))
    # 18 beliefs follow the first step. Of the chunks at 0, 10 and 11, the last is not all idle.
    plan = efevi.plan(model, horizon=50, steps_left=2, epistemic=0, planner=efevi.ClosedLoop(21))
    assert plan.exact
    np.testing.assert_allclose(-plan.alternatives.efe, Oracle(model).action_values(2), atol=1e-5)
