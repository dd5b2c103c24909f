import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from equinox import tree_at
from pymdp.agent import Agent
from pymdp.envs import TMaze

import efevi
from comparisons.models import random_model
from efevi.interop import compare, from_pymdp, plan_options, to_pymdp
from lexmaze import lexical_model

PLAIN = random_model(0, (3,), (3,), (2,))
SHARED = random_model(
    1,
    (3, 2, 2),
    (3, 2),
    (2, 3),
    A_dependencies=[[1, 0], [2]],
    B_dependencies=[[1, 0], [1], [2, 0]],
    B_action_dependencies=[[1, 0], [1], []],
    preference_rows=2,
    counts=4.0,
)


def plain_agent(**options):
    return Agent(list(PLAIN.A), list(PLAIN.B), list(PLAIN.C), list(PLAIN.D), **options)


def test_the_lexical_tables_are_those_of_pymdps_tmaze():
    env, model = TMaze(cue_validity=0.8), lexical_model(0.8)
    for ours, theirs in zip(model.A + model.B + model.D, env.A + env.B + env.D, strict=True):
        dense = ours.to_dense() if isinstance(ours, efevi.Sparse) else ours
        np.testing.assert_allclose(dense, theirs, atol=1e-7)


@pytest.mark.parametrize("model", [SHARED, PLAIN.replace(action_prior=[0.2, 0.8])])
def test_a_round_trip_keeps_every_table(model):
    back = from_pymdp(to_pymdp(model, policy_len=2))
    assert back.structure == model.structure
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-6), back, model)


def test_shared_controls_and_coupled_factors_plan_as_in_pymdp():
    found = compare(SHARED, horizon=2, gamma=3.0)
    assert found.agrees and found.plan.exact
    assert found.efevi.policy == found.pymdp.policy
    assert "They agree" in str(found)


def test_compare_reports_a_disagreement():
    found = compare(SHARED, horizon=2, gamma=3.0, factorised=False)
    assert found.probability_error > 1e-4
    assert not found.agrees and "do not agree" in str(found)


def test_compare_says_when_beliefs_were_merged(early_merging):
    found = compare(PLAIN, horizon=7, gamma=4.0, planner=efevi.OpenLoop(width=1))
    assert not found.agrees and "not exact" in str(found)


@pytest.mark.parametrize("flag", ["use_utility", "use_states_info_gain"])
def test_plan_options_follow_the_agent(flag):
    agent = plain_agent(policy_len=2, gamma=3.0, **{flag: False})
    q_pi, neg_efe = jax.jit(Agent.infer_policies)(agent, [d[:, None] for d in agent.D])
    plan = efevi.plan(from_pymdp(agent), horizon=2, **plan_options(agent))
    np.testing.assert_allclose(plan.action_probs, q_pi.reshape(2, 2).sum(1), atol=1e-6)
    assert plan.efe == pytest.approx(-float(neg_efe.max()), abs=1e-6)


def test_pymdps_default_preferences_shift_g_on_both_sides():
    agent = Agent(list(PLAIN.A), list(PLAIN.B), D=list(PLAIN.D), policy_len=2)
    shifted, unshifted = compare(agent), compare(PLAIN.replace(C=None), horizon=2)
    assert shifted.agrees and unshifted.agrees
    assert unshifted.pymdp.efe - shifted.pymdp.efe == pytest.approx(2 / 3, abs=1e-6)


@pytest.mark.parametrize("learned", ["pA", "pB"])
def test_novelty_is_pymdps_parameter_information_gain(learned, float64):
    model = random_model(2, (3,), (3,), (2,))
    tables = getattr(model, learned[1])
    for scale in (1e-8, 1e-3, 1.0, 150.0, 1e6):
        counted = model.replace(**{learned: [scale * (1 + 5 * table) for table in tables]})
        found = compare(to_pymdp(counted, policy_len=2, use_param_info_gain=True))
        assert found.agrees, found
        assert found.efevi.efe < compare(model, horizon=2).efevi.efe - 1e-8


def test_counts_on_one_modality_give_the_others_no_novelty():
    agent = to_pymdp(lexical_model(), policy_len=2, use_param_info_gain=True)
    plan = efevi.plan(lexical_model(), horizon=2, novelty=1.0)
    np.testing.assert_allclose(plan.action_probs, compare(agent).pymdp.action_probs, atol=1e-6)


def test_e_over_actions_is_the_prior_at_every_step():
    agent = plain_agent(E=jnp.array([1.0, 9.0]))
    np.testing.assert_allclose(from_pymdp(agent).action_prior, [0.1, 0.9], rtol=1e-6)
    np.testing.assert_allclose(jax.jit(from_pymdp)(agent).action_prior, [0.1, 0.9], rtol=1e-6)
    found = compare(agent, horizon=2)
    assert found.agrees and found.pymdp.policy == (1, 1)


def test_a_batch_is_read_whole_or_by_member():
    alike = plain_agent(batch_size=2, policy_len=2)
    np.testing.assert_array_equal(from_pymdp(alike).C[0], PLAIN.C[0])
    agent = tree_at(lambda a: a.C, alike, [jnp.stack([PLAIN.C[0], -PLAIN.C[0]])])
    with pytest.raises(ValueError, match="batch of 2"):
        from_pymdp(agent)
    with pytest.raises(ValueError, match="members 0 to 1"):
        from_pymdp(agent, 2)
    models = from_pymdp(agent, batched=True)
    efes = jax.vmap(lambda model: efevi.plan(model, horizon=2).efe)(models)
    qs = [d[:, None] for d in agent.D]
    theirs = [compare(agent, qs, index=i).pymdp.efe for i in range(2)]
    np.testing.assert_allclose(efes, theirs, atol=1e-6)
    assert abs(theirs[0] - theirs[1]) > 0.1


@pytest.mark.parametrize(
    ("options", "feature"),
    [
        ({"policy_len": 2, "E": jnp.array([0.4, 0.1, 0.1, 0.4])}, "non-uniform E over sequences"),
        ({"E": jnp.zeros(2)}, "E must hold 2 weights"),
        ({"policy_len": 2, "policies": jnp.array([[[0], [1]]])}, "own policy table"),
        ({"policies": jnp.array([[[1]], [[0]]])}, "own policy table"),
        ({"use_inductive": True, "H": [jnp.eye(3)[0]]}, "inductive inference"),
    ],
)
def test_from_pymdp_refuses_a_feature_by_name(options, feature):
    with pytest.raises(ValueError, match=feature):
        from_pymdp(plain_agent(**options))


def test_from_pymdp_refuses_what_it_cannot_read():
    with pytest.raises(TypeError, match=r"pymdp\.agent\.Agent"):
        from_pymdp(PLAIN)
    with pytest.raises(ValueError, match="cannot check that E"):
        jax.jit(from_pymdp)(plain_agent(policy_len=2))
    with pytest.raises(ValueError, match=r"C\[0\].*batch axis"):
        from_pymdp(Agent([PLAIN.A[0][None]], [PLAIN.B[0][None]], list(PLAIN.C)))


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (PLAIN.replace(goal=[0, 0, 1]), {}, "goal"),
        (PLAIN.replace(action_mask=np.ones((3, 2))), {}, "action_mask"),
        (PLAIN.replace(C=[[0, 0, -np.inf]]), {}, "-inf"),
        (PLAIN, {"policy_len": 50}, r"2\^50 policies"),
        (PLAIN, {"policy_len": 0}, "policy_len"),
        (PLAIN, {"learn_A": True}, "columns without any"),
        (PLAIN, {"C": [np.zeros(3)]}, "C comes from the model"),
        (SHARED, {"policy_len": 3}, "2 time rows"),
    ],
)
def test_to_pymdp_refuses_what_pymdp_cannot_express(model, options, cause):
    with pytest.raises(ValueError, match=cause):
        to_pymdp(model, **options)


def test_compare_refuses_a_question_that_enumeration_cannot_answer():
    with pytest.raises(ValueError, match="ClosedLoop"):
        compare(PLAIN, horizon=2, planner=efevi.ClosedLoop())
    with pytest.raises(ValueError, match="give a horizon"):
        compare(PLAIN)


def test_without_pymdp_the_error_names_the_package():
    code = (
        "import sys; sys.modules['pymdp'] = None\n"
        "import efevi.interop\n"
        "efevi.interop.from_pymdp(None)"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "inferactively-pymdp" in result.stderr.splitlines()[-1]
