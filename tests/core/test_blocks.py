"""ClosedLoop on blocks of states, and what its plans earn."""

import jax
import numpy as np
import pytest
from oracle import Oracle, random_table
from scipy.special import entr

import efevi
from efevi.model.belief import read_belief
from efevi.planners.blocks import partition
from efevi.planners.blocks.finding import blocks_from


def ring(seed, cells=12, hidden=3, **options):
    """A seen cell on a ring that slips, and a hidden factor that drifts in cell 0."""
    rng, places = np.random.default_rng(seed), np.arange(cells)
    moves = np.dstack(
        [0.8 * np.eye(cells)[:, (places + d) % cells] + 0.2 * np.eye(cells) for d in (1, -2)]
    )
    drift = np.repeat(np.eye(hidden)[..., None], cells, 2)
    drift[..., 0] = random_table(rng, (hidden, hidden))
    return efevi.Model(
        [np.eye(cells), random_table(rng, (2, cells, hidden))],
        [moves, drift[..., None]],
        [rng.normal(size=cells), rng.normal(size=2)],
        [np.eye(cells)[0], random_table(rng, hidden)],
        A_dependencies=[[0], [0, 1]],
        B_dependencies=[[0], [1, 0]],
        **options,
    )


def test_blocks_are_what_the_agent_is_unsure_of():
    blocks = blocks_from(model := ring(0), read_belief(model, None))
    assert (len(blocks.starts) - 1, blocks.largest) == (12, 3)
    assert (np.ptp(np.reshape(blocks.joint_states // 3, (12, 3)), 1) == 0).all()
    assert 4 <= blocks.num_branches < len(blocks.joint_outcomes) / 2


def test_no_group_shares_a_colour():
    rng = np.random.default_rng(0)
    groups, members = rng.integers(50, size=300), rng.integers(80, size=300)
    colours = partition.colouring(groups, members, 80)
    assert len({*zip(groups, colours[members], strict=True)}) == len(
        {*zip(groups, members, strict=True)}
    )
    assert colours.max() < 2 * np.bincount(groups).max()


@pytest.mark.parametrize(("hidden", "method"), [(3, "contingent"), (1, "value iteration")])
@pytest.mark.parametrize("backup", ["max", "softmax"])
def test_values_and_terms_on_blocks_equal_expectimax(hidden, method, backup):
    model = ring(1, hidden=hidden, action_prior=[0.7, 0.3])
    soft = backup == "softmax"
    for belief in (None, [np.r_[0.5, 0.5, np.zeros(10)], model.D[1]]):
        planner = efevi.ClosedLoop(200, backup, rounds=1)
        plan = efevi.plan(model, belief, horizon=3, gamma=2.0, epistemic=0.6, planner=planner)
        joint = belief and np.outer(*belief).ravel()
        values = Oracle(model).action_values(
            3, joint, 0.6, 1, 2.0 if soft else None, 0, 0 if soft else 0.5
        )
        logits = 2 * values + soft * np.log([0.7, 0.3])
        assert plan.exact and plan.method == method
        assert plan.log_action_probs[1] - plan.log_action_probs[0] == pytest.approx(
            logits[1] - logits[0], abs=1e-4
        )
    assert sum(plan.terms.values()).sum() == pytest.approx(float(plan.efe), abs=1e-4)
    assert abs(plan.terms["Ambiguity(0)"]).max() < 1e-6 < plan.terms["Ambiguity(1)"].min()


def test_a_state_that_is_seen_is_planned_exactly_at_any_size():
    count, horizon = 3000, 40
    places, pay = np.arange(count), np.random.default_rng(0).normal(size=count)
    aims = np.stack([(places + 1) % count, places * 7 % count], 1)
    B = efevi.Sparse(np.stack([aims, (aims + 5) % count]), np.full((2, count, 2), 0.5), count)
    model = efevi.Model([efevi.Sparse.deterministic(places, count)], [B], [pay])
    values = np.zeros(count)
    for _ in range(horizon):
        by_action = (pay + values)[B.indices].mean(0)
        values = by_action.max(1)
    plan = efevi.plan(model, horizon=horizon, epistemic=0, planner=efevi.ClosedLoop(2))
    assert plan.exact
    np.testing.assert_allclose(-plan.alternatives.efe, by_action.mean(0), rtol=1e-5)


def simulate(model, plan, horizon, episodes):
    """The preferences and the information of episodes that follow a plan with exact beliefs."""
    oracle, rng, totals = Oracle(model), np.random.default_rng(0), np.zeros((episodes, 2))
    shape = [modality.size for modality in model.modalities]
    for total in totals:
        belief, node = oracle.D, 0
        for t in range(horizon):
            action = plan.action(t, node)
            after, sensor = oracle.B[action] @ belief, oracle.emissions[action]
            chances = sensor @ after
            gain = entr(chances).sum() - entr(sensor).sum(0) @ after
            total += [oracle.utility(belief, after, action, t), gain]
            outcome = rng.choice(len(chances), p=chances / chances.sum())
            belief = sensor[outcome] * after / chances[outcome]
            if t + 1 < horizon:
                node = plan.next_node(t, node, list(np.unravel_index(outcome, shape)))
    return totals


def test_past_the_width_the_terms_are_what_the_plan_earns():
    model = ring(2)
    plan = efevi.plan(model, horizon=12, planner=efevi.ClosedLoop(32, rounds=2))
    totals = simulate(model, plan.contingent, 12, 500)
    shares = {
        kind: -sum(v.sum() for n, v in plan.terms.items() if n.startswith(kind))
        for kind in ("Pref", "")
    }
    assert not plan.exact
    assert shares[""] == pytest.approx(-float(plan.efe), abs=1e-3)
    assert shares["Pref"] == pytest.approx(
        totals[:, 0].mean(), abs=3 * totals[:, 0].std() / 500**0.5
    )
    assert shares[""] - shares["Pref"] == pytest.approx(totals[:, 1].mean(), rel=0.02)


def three_bits():
    bits = np.indices((2, 2, 2))
    yes = np.stack(
        [np.where(bit, p, 1 - p) for bit, p in zip(bits, (0.9, 0.85, 0.8), strict=True)], -1
    )
    return efevi.Model(
        [np.stack([1 - yes, yes])],
        [np.eye(2)] * 3,
        A_action_dependencies=[[0]],
        B_action_dependencies=[[]] * 3,
    )


def test_information_about_a_fixed_state_stays_below_its_entropy():
    model = three_bits()
    for steps in (30, 96):
        plan = efevi.plan(model, horizon=96, steps_left=steps, planner=efevi.ClosedLoop())
        assert not plan.exact and 2 < -plan.efe <= np.log(8) + 1e-5


def test_later_costs_of_the_action_prior_count():
    switch = np.dstack([np.eye(2), [[0, 0], [1, 1]]])
    model = efevi.Model([np.eye(2)], [switch], [[0, 1]], [[1, 0]], action_prior=[0.9, 0.1])
    closed, sequence = (
        efevi.plan(model, horizon=10, planner=p) for p in (efevi.ClosedLoop(), None)
    )
    assert closed.policy.tolist() == sequence.policy.tolist() == [1] + [0] * 9
    assert closed.efe == pytest.approx(float(sequence.efe))


def test_only_the_likeliest_of_very_many_outcomes_get_branches(monkeypatch):
    monkeypatch.setattr("efevi.planners.closed_loop.sizes.LARGE_SENSOR", 0)
    monkeypatch.setattr("efevi.planners.closed_loop.sizes.LIKELIEST_OUTCOMES", 3)
    model = ring(3, cells=5, hidden=2)
    plan = efevi.plan(model, horizon=3, epistemic=0, planner=efevi.ClosedLoop(41, rounds=1))
    best, earned = (
        Oracle(model).action_values(3).max(),
        simulate(model, plan.contingent, 3, 500)[:, 0],
    )
    assert not plan.exact and best - 0.2 < -plan.efe <= best + 1e-5
    assert -plan.efe == pytest.approx(earned.mean(), abs=3 * earned.std() / 500**0.5)
    assert sum(plan.terms.values()).sum() == pytest.approx(float(plan.efe), abs=1e-4)


def test_an_agent_keeps_its_blocks_under_jit_and_in_a_rollout():
    model = ring(0, cells=40, hidden=1)
    agent = efevi.Agent(model, 8, planner=efevi.ClosedLoop(2))
    eager = agent.step(agent.reset(), [0, None])[1]
    jitted = jax.jit(agent.step)(agent.reset(), np.array([0, -1]))[1]
    rolled = efevi.rollout(agent, efevi.Simulator(model), steps=1).trials
    assert eager.exact and jitted.exact and rolled.exact.all()
    np.testing.assert_allclose([jitted.efe, rolled.efe[0, 0, 0]], eager.efe, rtol=1e-5)
    other = model.replace(B={0: np.roll(model.B[0], 9, 0)})
    assert (
        jax.jit(agent.step)(agent.reset(other), np.array([0, -1]))[1].status
        == efevi.Status.OUT_OF_RANGE
    )
