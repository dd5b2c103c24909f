import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import Oracle, random_table, random_tables
from scipy.special import entr

import efevi
from lexmaze import lexical_model

pytestmark = pytest.mark.usefixtures("early_merging")


class Focus(efevi.Node):
    """Rewards a prediction for being peaked, which is not linear in the belief."""

    power: jax.Array

    def log_message(self, belief, step):
        return belief**self.power * (1 + step.time)


RNG = np.random.default_rng(0)
TOLL, EFFORT, LOUD = RNG.normal(size=(4, 4)), RNG.normal(size=(2, 3)), RNG.normal(size=(3, 4))


def own_terms(oracle):
    def extra(before, after, action, t):
        place, weather = oracle.states.T
        moved = oracle.B[action] * before
        return (
            (moved * TOLL[place[None], place[:, None]]).sum()
            + 0.5 * after @ EFFORT[weather, action]
            + (oracle.A[0] * after * LOUD[:, place]).sum()
            + ((oracle.A[0] @ after) ** 2).sum() * (1 + t)
        )

    return extra


def own_nodes():
    return [
        efevi.Potential(TOLL, reads=("previous:0", "state:0"), name="toll"),
        efevi.Potential(EFFORT, reads=("state:1", "action"), name="effort", weight=0.5),
        efevi.Potential(LOUD, reads=("outcome:0", "state:0"), name="loud"),
        Focus(1.0, reads=["outcome:0"]),
    ]


@pytest.mark.parametrize(
    ("planner", "deterministic"),
    [(efevi.VMP(), True), (efevi.OpenLoop(4), True), (efevi.OpenLoop(), False)],
)
def test_own_nodes_change_the_plan_as_enumeration_predicts(planner, deterministic):
    model = efevi.Model(**random_tables(1, deterministic=deterministic))
    oracle = Oracle(model)
    truth, plain = oracle.enumerate(4, extra=own_terms(oracle)), oracle.enumerate(4)
    plan = efevi.plan(model, horizon=4, nodes=own_nodes(), planner=planner)
    assert np.abs(truth.action_probs - plain.action_probs).max() > 0.05
    np.testing.assert_allclose(plan.action_probs, truth.action_probs, atol=1e-5)
    assert plan.efe == pytest.approx(truth.efe, abs=1e-4)
    assert plan.exact


def test_closed_loop_honours_own_nodes():
    """With outcomes that say nothing, the best contingent plan is the best sequence."""
    tables = random_tables(1)
    tables["A"] = [
        np.broadcast_to(random_table(RNG, 3)[:, None, None], (3, 4, 2)),
        np.full((2, 4), 0.5),
    ]
    model = efevi.Model(**tables)
    oracle = Oracle(model)
    plan = efevi.plan(model, horizon=3, nodes=own_nodes(), planner=efevi.ClosedLoop(32, rounds=1))
    assert plan.efe == pytest.approx(oracle.enumerate(3, extra=own_terms(oracle)).efe, abs=1e-4)


def test_taking_out_exploration_leaves_ambiguity():
    model = lexical_model()
    oracle = Oracle(model)
    truth = oracle.enumerate(
        4, 4.0, epistemic=0, extra=lambda _, q, u, t: -sum(entr(a).sum(0) @ q for a in oracle.A)
    )
    plan = efevi.plan(model, horizon=4, gamma=4.0, without="Exploration")
    np.testing.assert_allclose(plan.action_probs, truth.action_probs, atol=1e-6)
    assert plan.action != efevi.plan(model, horizon=4, gamma=4.0).action
    assert "Exploration(hint)" not in plan.graph


def test_the_hint_ablation_by_weight_and_by_removal():
    for settings in (
        {"epistemic": {"hint": 0}},
        {"without": ["Exploration(hint)", "Ambiguity(hint)"]},
    ):
        plan = efevi.plan(lexical_model(), horizon=4, gamma=4.0, **settings)
        assert plan.named_probs["hint"] == pytest.approx(0.066443, abs=1e-6)


def test_the_graph_is_forney_style_and_its_schedule_prints():
    plan = efevi.plan(lexical_model(), horizon=4, gamma=4.0)
    for vertex, kind in plan.graph.nodes(data="kind"):
        variables = [v for *_, v in plan.graph.out_edges(vertex, data="variable")]
        assert (
            len(variables) >= 2 and len(set(variables)) == 1
            if kind == "equality"
            else len(variables) <= 1
        )
    forward, backward = str(plan.schedule).split("backward")
    assert "Exploration(hint): outcome:hint through Observation(hint)" in forward
    assert "Transition(stage)" in backward
    assert "Transition(reading)" not in backward


@pytest.mark.parametrize(
    ("settings", "method", "printed"),
    [
        ({"planner": efevi.OpenLoop()}, "tree", "merging none"),
        ({"planner": efevi.OpenLoop(8)}, "lattice", "joining those that are equal"),
        ({"planner": efevi.VMP(form="state")}, "iterated sweeps", "in each iteration"),
        ({"planner": efevi.ClosedLoop(8, rounds=1)}, "contingent", "branching on outcomes"),
    ],
)
def test_the_schedule_prints_the_passes_that_ran(settings, method, printed):
    plan = efevi.plan(lexical_model(), horizon=4, **settings)
    assert plan.method == method
    assert printed in str(plan.schedule)
    assert ("backward" in str(plan.schedule)) == (method != "tree")


def test_a_factor_that_no_term_reads_is_not_scheduled():
    plan = efevi.plan(
        lexical_model().replace(C=[[0, 0, 0, 1, 0], None, None]),
        horizon=2,
        without=("Exploration", "Ambiguity"),
    )
    assert list(plan.schedule.transitions) == ["state:stage"]
    assert plan.policy_labels == ["hint", "R1"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"without": "Curiosity"}, "'Curiosity'.*'Ambiguity\\(hint\\)'"),
        ({"nodes": [efevi.Potential(0, reads="state:room")]}, "'state:room'.*'state:stage'"),
        ({"nodes": [efevi.Potential(jnp.ones(3), reads="state:stage")]}, r"\(3,\).*\(5,\)"),
        ({"nodes": [efevi.Potential(0, reads="action")] * 2}, "Two nodes are named"),
    ],
)
def test_wrong_nodes_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        efevi.plan(lexical_model(), horizon=2, **settings)


def test_a_nan_potential_is_refused():
    with pytest.raises(ValueError, match="nan"):
        efevi.Potential([0, np.nan], reads="action")
