"""Inputs that could be misread without a word: each gets its right value, or a refusal."""

import itertools

import jax
import numpy as np
import pytest
from scipy.stats import norm

import efevi
from efevi import Status
from efevi.probability.tables import as_dense

STILL = np.eye(2)[..., None]
SENSOR = np.array([[0.9, 0.2], [0.1, 0.8]])
DRIFT = np.array([[0.7, 0.4], [0.3, 0.6]])[..., None]


@pytest.mark.parametrize("third", [0.33333, 0.333333])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_what_is_tolerated_is_renormalised(third, wrap):
    def probs(B):
        model = efevi.Model([np.eye(3)], [B], [np.full(3, -16.0)])
        return efevi.plan(model, horizon=8, gamma=16.0).action_probs

    B = np.dstack([np.full((3, 3), third), np.full((3, 3), 1 / 3)])
    np.testing.assert_allclose(wrap(probs)(B), 0.5, atol=2e-4)


def test_a_belief_is_renormalised_and_copied():
    model, buffer = efevi.Model([SENSOR], [STILL], [[-16, -16]]), np.array([0.49996, 0.49996])
    plan = efevi.plan(model, [buffer], horizon=1, epistemic=0)
    buffer[:] = [1, 0]
    assert plan.efe == pytest.approx(16, abs=1e-5)
    assert plan.states[0].tolist() == [[0.5, 0.5]]


@pytest.mark.parametrize("scale", [1e-250, 1, 1e250])
@pytest.mark.parametrize("A", [np.eye(2), efevi.Sparse.from_dense(np.eye(2))])
def test_soft_evidence_has_any_scale(scale, A):
    densities = norm.pdf(13.2, [0, 0.1]) * scale
    model = efevi.Model([A], [STILL])
    belief = efevi.update(model, None, [densities])
    np.testing.assert_allclose(belief[0], densities / densities.sum(), atol=2e-5)
    assert belief.free_energy == pytest.approx(-np.log(densities.mean()), rel=1e-6)
    assert efevi.update(model, [[1, 0]], [[1e-200, 1]])[0].tolist() == [1, 0]


def test_time_does_not_stand_still_unasked():
    chain = efevi.Model([SENSOR], [DRIFT], pA=[SENSOR])
    belief = efevi.update(chain, None, [0])
    for call in (efevi.update, efevi.learn):
        with pytest.raises(ValueError, match=r"action=0.*same_step=True"):
            call(chain, belief, [0])
    twice = efevi.update(chain, belief, [0], same_step=True)[0]
    np.testing.assert_allclose(twice, np.array([0.81, 0.04]) / 0.85, atol=1e-6)
    static = chain.replace(B=[STILL])
    np.testing.assert_allclose(efevi.update(static, belief, [0])[0], twice)
    hidden = jax.jit(lambda model: efevi.update(model, belief, [0]).status)
    assert [hidden(static), hidden(chain)] == [Status.OK, Status.OUT_OF_RANGE]
    agent = efevi.Agent(chain, 1)
    observed = agent.observe(agent.observe(agent.reset(), [0]), [0]).belief
    np.testing.assert_allclose(observed[0], efevi.update(chain, belief, [0], 0)[0], atol=1e-6)


def legacy(*tables):
    array = np.empty(len(tables), object)
    for place, table in enumerate(tables):
        array[place] = table
    return array


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_controls": [3]}, r"num_controls is \[3\].*\[1\]"),
        ({"C": legacy(np.array([[0, 1], [0, 2]]))}, r"\(outcomes, steps\)"),
        ({"A": [np.stack([SENSOR] * 5)], "outcomes": {"o": "xy"}}, "clock factor"),
        ({"A": [np.dstack([SENSOR] * 5)]}, "clock factor"),
        ({"B": [np.stack([STILL] * 5)]}, "clock factor"),
        ({"B": [np.stack([STILL] * 5, -1)]}, "clock factor"),
        ({"B": [STILL, np.full((2, 2, 2, 1), 0.5)], "A_dependencies": [[0]]}, "merged factor"),
        ({"B": [np.dstack([STILL, 0 * STILL])]}, "action_mask"),
    ],
)
def test_what_a_model_cannot_mean_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        efevi.Model(**{"A": [SENSOR], "B": [STILL]} | changes)


@pytest.mark.parametrize("store", [np.asarray, efevi.Sparse.from_dense])
def test_a_state_may_lack_an_action_that_the_mask_forbids(store):
    B = np.dstack([STILL, [[0, 0], [1, 0]]])

    def build(mask):
        return efevi.Model(
            [SENSOR], [STILL, store(B)], [[0, 1]], A_dependencies=[[1]], action_mask=mask
        )

    mask = np.broadcast_to([[True, True], [True, False]], (2, 2, 2)).copy()
    model = build(mask)
    assert as_dense(model.B[1])[:, 1, 1].tolist() == [0, 1]
    assert efevi.plan(model, {1: [1, 0]}, horizon=3, epistemic=0).policy.tolist() == [1, 0, 0]
    mask[0, 1, 1] = True
    with pytest.raises(ValueError, match=r"sums to 0.*action_mask"):
        build(mask)


def test_builders_take_actions_that_only_some_states_have():
    moves = {("a", "go"): "b", ("b", "wait"): "b"}
    by_functions = efevi.from_functions(
        "a", ["wait", "go"], lambda *pair: moves[pair], str, allowed=lambda *pair: pair in moves
    )
    by_rules = efevi.from_rules(
        states={"s": "ab"},
        outcomes={"o": "ab"},
        actions=["wait", "go"],
        transitions={"s": lambda s, action: moves.get((s, action))},
        observations={"o": lambda s: s},
        allowed=lambda s, action: (s, action) in moves,
        prior={"s": "a"},
    )
    for model in (by_functions, by_rules):
        assert efevi.plan(model, horizon=2).policy_labels == ["go", "wait"]


def test_masks_under_random_moves_point_to_a_plan_that_reacts():
    model = efevi.Model([np.eye(2)], [np.full((2, 2, 2), 0.5)], D=[[1, 0]], action_mask=np.eye(2))
    with pytest.raises(efevi.NoPlanError, match="ClosedLoop"):
        efevi.plan(model, horizon=2)
    assert efevi.plan(model, horizon=2, planner=efevi.ClosedLoop()).action == 0


def test_too_many_coupled_states_are_refused_unless_factorised():
    equal = np.array([np.eye(2), 1 - np.eye(2)])
    pairs = [list(pair) for pair in itertools.pairwise(range(23))]
    sensed = efevi.Model([equal] * 22, [STILL] * 23, A_dependencies=pairs)
    copied = efevi.Model(
        [SENSOR],
        [STILL] * 23,
        A_dependencies=[[22]],
        B_dependencies=[[0]] + [[f] for f in range(22)],
    )
    for call in (
        lambda: efevi.update(sensed, None, [0] * 22),
        lambda: efevi.smooth(sensed, [[0] * 22], []),
        lambda: efevi.Agent(sensed, 2),
        lambda: efevi.plan(copied, horizon=2),
    ):
        with pytest.raises(ValueError, match=r"8,388,608 joint states.*factorised=True"):
            call()
    assert efevi.Agent(sensed, 2, factorised=True).factorised


@pytest.mark.parametrize(
    ("seen", "status"), [(1, Status.IMPOSSIBLE_OBSERVATION), (7, Status.OUT_OF_RANGE)]
)
def test_a_bad_observation_under_jit_is_remembered_until_reset(seen, status):
    agent = efevi.Agent(efevi.Model([np.eye(2)], [np.dstack([STILL] * 2)], D=[[1, 0]]), 2)
    step, state = jax.jit(agent.step), agent.reset()
    for observe, observation in [(step, seen), (step, 0), (agent.step, 0)]:
        state, plan = observe(state, np.array([observation]))
        assert state.status == state.belief.status == plan.status == status
        assert state.action == -1 and not plan.action_probs.any()
    assert step(agent.reset(), np.array([0]))[1].status == Status.OK


@pytest.mark.parametrize("choose", ["best", "marginal"])
def test_the_table_holds_the_probabilities_that_were_drawn_from(choose):
    model = efevi.Model([np.eye(2)], [np.eye(2)[:, None].repeat(2, 1)], [[0, 0.5]])
    agent = efevi.Agent(model, 1, sample=True, alpha=8, choose=choose)
    table = efevi.rollout(agent, efevi.Simulator(model), agents=500).to_frame().query("step == 0")
    np.testing.assert_allclose(table["p_1"], 1 / (1 + np.exp(-4)), rtol=1e-5)
    assert (table["action"] == 1).mean() == pytest.approx(0.982, abs=0.02)
