"""The same values give the same plan, however they are written and whatever traces them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import Oracle, random_tables

import efevi
from comparisons.long.grids import line, one_hot
from efevi.probability import logs


class Surprise(efevi.Node):
    """An epistemic node that cares which state is which."""

    table: jax.Array
    epistemic = True

    def log_message(self, belief, step):
        assert belief.shape == self.table.shape
        return self.table * (1 - belief)


def as_sparse(model):
    return model.replace(**{n: [*map(efevi.Sparse.from_dense, getattr(model, n))] for n in "AB"})


def assert_same(found, expected):
    np.testing.assert_allclose(found[0], expected[0], atol=2e-5)
    np.testing.assert_allclose(found[1], expected[1], rtol=2e-5, atol=2e-5)
    assert int(found[2]) == int(expected[2])


CASES = {
    "the default": (None, 5, {"deterministic": True}, 0.7),
    "a tree": (efevi.OpenLoop(), 3, {"coupled": True}, 0.7),
    "the state form": (efevi.VMP("state", iterations=4), 3, {}, 0.7),
    "ClosedLoop past its width": (efevi.ClosedLoop(4, rounds=1), 4, {}, 0),
}


@pytest.mark.parametrize("case", CASES)
def test_every_way_to_ask_gives_one_plan(case):
    planner, horizon, kind, epistemic = CASES[case]
    settings = {"horizon": horizon, "planner": planner}

    def ask(model, nodes, gamma, epistemic, novelty):
        weights = {"gamma": gamma, "epistemic": epistemic, "novelty": novelty}
        plan = efevi.plan(model, nodes=nodes, **weights, **settings)
        return plan.action_probs, plan.efe, plan.action

    compiled = jax.jit(jax.vmap(ask))
    for seed in range(3):
        rng = np.random.default_rng(seed)
        tables = random_tables(seed, **kind)
        tables["A"][1] = np.full((2, 4), 0.5)
        model = efevi.Model(**tables)
        reads = ("state:0", "previous:0")
        nodes = [efevi.Potential(rng.normal(size=(4, 3)), reads=("previous:0", "action"))]
        nodes.append(Surprise(jnp.array(rng.normal(size=(4, 4))), reads=reads, weight=epistemic))
        expected = ask(model, nodes, 2, epistemic, 0)
        for number in (np.float64, jnp.float32):
            assert_same(ask(model, nodes, number(2), number(epistemic), number(0)), expected)
        batch = jax.tree.map(lambda x: jnp.array([x, x]), (model, nodes, 2.0, 1.0 * epistemic, 0.0))
        assert_same([part[1] for part in compiled(*batch)], expected)
    assert_same(ask(as_sparse(model), nodes, 2, epistemic, 0), expected)

    # The first observation says nothing, so an agent's first plan is made from the prior.
    agent = efevi.Agent(model, gamma=2, epistemic=np.float64(epistemic), nodes=nodes, **settings)
    first = jax.tree.map(lambda x: x[0, 0, 0], efevi.rollout(agent, Silent(), steps=1).trials)
    assert_same((first.action_probs, first.efe, first.action), expected)


class Silent(efevi.Environment):
    def reset(self, key):
        return efevi.Percept(0, jnp.array([-1, 0]))

    def step(self, key, state, action):
        return self.reset(key)


def test_a_node_on_the_transitions_sees_every_state_of_the_t_maze():
    maze, table = efevi.tasks.tmaze().model, np.random.default_rng(0).normal(size=(5, 5))
    node = Surprise(jnp.array(9 * table), reads=("state:cell", "previous:cell"))

    def probs(model):
        return efevi.plan(
            model, horizon=4, nodes=[node], planner=efevi.VMP(iterations=3)
        ).action_probs

    np.testing.assert_allclose(probs(maze), jax.jit(probs)(maze), atol=1e-5)
    assert np.abs(probs(maze) - efevi.plan(maze, horizon=4).action_probs).max() > 0.01


def test_a_certain_path_is_planned_exactly_even_when_tracing_hides_it():
    """More states come within reach than OpenLoop's width holds."""
    rng = np.random.default_rng(0)
    B = efevi.Sparse.deterministic(rng.integers(300, size=(300, 3)), 300).to_dense()
    model = efevi.Model([np.eye(300)], [B], [rng.normal(size=300)], [one_hot(300, 0)])

    def ask(model):
        plan = efevi.plan(model, horizon=12)
        return plan.action_probs, plan.efe, plan.action, plan.exact

    hidden = jax.jit(ask)
    assert_same(hidden(model), ask(model))
    assert hidden(model)[3]
    slipping = model.replace(B=[0.9 * B + 0.1 * line(300, 0, (0, 0, 0))])
    assert not hidden(slipping)[3]


def test_details_do_not_solve_the_problem_again(monkeypatch):
    model = efevi.Model(**random_tables(7))
    truth = Oracle(model).enumerate(3)
    plans = [
        efevi.plan(model, horizon=3, planner=p)
        for p in (None, efevi.VMP(), efevi.ClosedLoop(8, rounds=1))
    ]
    light = plans[0].without_messages()
    np.testing.assert_allclose(light.action_marginals, truth.marginals, atol=1e-5)
    for planner in (efevi.OpenLoop, efevi.VMP, efevi.ClosedLoop):
        monkeypatch.setattr(planner, "solve", None)
    monkeypatch.setattr("efevi.planners.questions.summarise", None)
    for plan in plans:
        assert plan.alternatives.efe.min() <= plan.efe + 1e-5
        np.testing.assert_allclose(plan.action_marginals[0], plan.action_probs, atol=1e-5)
    assert plans[0].mean_efe == pytest.approx(truth.mean_efe, abs=1e-4)


@pytest.mark.parametrize("planner", [None, efevi.VMP("state"), efevi.ClosedLoop(8, rounds=1)])
def test_log_action_probs_are_finite_unless_the_action_is_forbidden(planner):
    B, mask = line(3, 0, (-1, 0, 1)), np.tile([True, False, True], (3, 1))
    model = efevi.Model([np.eye(3)], [B], [[0, 0, 60]], [one_hot(3, 1)], action_mask=mask)

    def log_probs(gamma):
        return efevi.plan(model, horizon=1, gamma=gamma, planner=planner).log_action_probs

    np.testing.assert_allclose(log_probs(2.0), [-120, -np.inf, 0], atol=1e-4)
    assert jax.grad(lambda gamma: log_probs(gamma)[0])(2.0) == pytest.approx(-60)


class Curiosity(efevi.Node):
    """Prefers the states whose column of A has the fewest counts."""

    fixed = True

    def log_message(self, belief, step):
        return -step.model.pA[0].sum(0)


def test_a_node_reads_what_the_agent_has_learned():
    B = np.broadcast_to(np.eye(3)[:, None], (3, 3, 3))
    model = efevi.Model([np.eye(3)], [B], D=[one_hot(3, 0)], pA=[np.diag([1.2, 1.1, 1.0])])
    agent = efevi.Agent(model, 1, nodes=[Curiosity(reads="state:0")], learning=efevi.Learning())
    world = efevi.Simulator(model)
    # A plan does not yet use its own observation, so the counts lag one step behind.
    expected = [2, 2, 1, 1, 1, 0]
    assert next(efevi.run_episodes(agent, world, steps=6)).actions == expected
    assert efevi.rollout(agent, world, steps=6).trials.action[0, 0, :6].tolist() == expected


def test_a_rollout_samples_in_logs_and_shows_its_hooks_the_users_tables():
    model = efevi.Model([np.eye(2)], [line(2, 0)], [[0, 120]], [[1, 0]], pA=[np.eye(2)])
    learning = efevi.Learning(only={"A": {0: [[1, 0]]}})
    agent = efevi.Agent(model, 1, choose="marginal", sample=True, alpha=0.001, learning=learning)

    def record(model, trajectory):
        return {"action": trajectory.action[0], "entry": model.B[0][0, 0, 0]}

    means = (
        efevi.rollout(agent, efevi.Simulator(model), agents=1000, record=record).to_frame().mean()
    )
    assert means.action == pytest.approx(0.53, abs=0.05) and means.entry == 1


def test_details_of_a_batch_and_of_a_plan_without_its_own_node():
    model, toll = efevi.tasks.tmaze(paying=True).model, efevi.Potential(0, reads="action")
    batch = jax.vmap(lambda gamma: efevi.plan(model, horizon=2, gamma=gamma))(jnp.ones(3))
    assert "Ambiguity(cue)" in str(batch.schedule)
    with pytest.raises(ValueError, match="batch of plans"):
        _ = batch.named_probs
    plan = efevi.plan(model, horizon=2, nodes=[toll], without="Potential")
    np.testing.assert_array_equal(plan.states[0], batch.states[0][0])
    with pytest.raises(ValueError, match=r"Ambiguity\(cue\)"):
        efevi.plan(model, horizon=2, without="Goal")


def test_the_shapes_of_annotations_are_checked():
    with pytest.raises(AssertionError, match="probs of draw"):
        logs.draw(jnp.ones((1, 1)), jnp.zeros(()))
