import numpy as np
import pytest
from oracle import Oracle, random_tables

import efevi

pytestmark = pytest.mark.usefixtures("early_merging")


def ring(count, slip, start):
    """A walk around `count` cells, each seen as itself or as the next one."""
    cells = np.arange(count)
    reached = (cells[:, None] + [-1, 1]) % count
    B = efevi.Sparse.deterministic(reached, count)
    if slip:
        stays = np.broadcast_to(cells[:, None], reached.shape)
        B = efevi.Sparse(
            [reached, stays], np.broadcast_to([[[1 - slip]], [[slip]]], (2, count, 2)), count
        )
    A = efevi.Sparse(
        [cells, (cells + 1) % count], np.broadcast_to([[0.8], [0.2]], (2, count)), count
    )
    offset = np.clip(cells - start, -12, 12)
    return efevi.Model([A], [B], [np.sin(offset)], [offset == 0], goal=0.5 + 0.4 * np.cos(offset))


@pytest.mark.parametrize(
    ("planner", "slip"), [(None, 0), (None, 0.2), (efevi.ClosedLoop(64, rounds=1), 0.2)]
)
def test_a_million_states_plan_like_the_few_within_reach(planner, slip):
    large, oracle = ring(10**6, slip, start=700_000), Oracle(ring(24, slip, start=12))
    belief = efevi.update(large, None, 700_001, action=1)
    joint = oracle.filter(oracle.D, [13], 1)[0]
    np.testing.assert_allclose(belief.marginals[0][699_988:700_012], joint, atol=1e-6)
    plan = efevi.plan(large, belief, horizon=3, planner=planner)
    assert plan.exact
    if planner:
        assert -plan.efe == pytest.approx(oracle.action_values(3, joint, 1).max(), abs=1e-5)
        np.testing.assert_allclose(plan.contingent.belief(0, 0)[0], belief.marginals[0], atol=1e-6)
        node = plan.contingent.next_node(0, 0, 700_002 if plan.action else 700_000)
        assert abs(plan.contingent.belief(1, node)[0].argmax() - 700_001) <= 1
    else:
        np.testing.assert_allclose(
            plan.action_probs, oracle.enumerate(3, joint=joint).action_probs, atol=1e-5
        )
        assert abs(plan.states[0][0].argmax() - 700_001) == 1


def test_vmp_plans_from_a_belief_over_all_of_many_states():
    model = ring(10**5, 0.2, start=0).replace(D=None, C=[np.arange(10**5) % 2], goal=None)
    plan = efevi.plan(model, horizon=4, planner=efevi.VMP())
    assert plan.action_probs.tolist() == pytest.approx([0.5, 0.5], abs=1e-3)


@pytest.mark.parametrize(
    "planner", [efevi.VMP(), efevi.OpenLoop(4), efevi.ClosedLoop(32, rounds=1)]
)
def test_sparse_tables_give_what_dense_ones_do(planner):
    tables = random_tables(2, coupled=True, zeros=0.6)
    sparse = tables | {name: [efevi.Sparse.from_dense(t) for t in tables[name]] for name in "AB"}
    horizon = 2 if isinstance(planner, efevi.ClosedLoop) else 4
    first, second = (
        efevi.plan(efevi.Model(**t), horizon=horizon, planner=planner) for t in (tables, sparse)
    )
    np.testing.assert_allclose(first.action_probs, second.action_probs, atol=1e-5)
    assert first.efe == pytest.approx(float(second.efe), abs=1e-5)
