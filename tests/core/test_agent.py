import itertools

import jax
import numpy as np
import pytest
from oracle import Oracle, random_tables
from scipy.special import digamma, gammaln

import efevi
from lexmaze import lexical_model


def counted(seed=0, **extra):
    tables = random_tables(seed, zeros=0)
    counts = {f"p{name}": [3 * table for table in tables[name]] for name in "ABD"}
    return efevi.Model(**tables, **counts | extra)


@pytest.mark.parametrize("choose", ["best", "marginal"])
def test_each_way_of_choosing(choose):
    model = efevi.Model(**random_tables(3), action_prior=[0.2, 0.5, 0.3])
    truth = Oracle(model).enumerate(3)
    agent = efevi.Agent(model, 3, choose=choose, planner=efevi.OpenLoop())
    likeliest = truth.policy[0] if choose == "best" else truth.action_probs.argmax()
    assert agent.step(agent.reset(), None)[0].action == likeliest

    agent = agent.replace(sample=True, alpha=2.0)
    keys = jax.random.split(jax.random.key(0), 20_000)
    actions = jax.vmap(lambda key: agent.step(agent.reset(), None, key)[0].action)(keys)
    weights = (
        (truth.posterior**2).reshape(3, -1).sum(1) if choose == "best" else truth.action_probs**2
    )
    np.testing.assert_allclose(
        np.bincount(actions) / len(keys), weights / weights.sum(), atol=0.012
    )
    with pytest.raises(ValueError, match="needs a key"):
        agent.step(agent.reset(), None)


def test_rows_of_c_advance_with_the_episode():
    go = np.eye(2)[:, None].repeat(2, 1)
    wanted = [1, 0, 0, 1]
    model = efevi.Model([np.eye(2)], [go], [np.eye(2)[wanted]], [[1, 0]])
    agent, world = efevi.Agent(model, 4, countdown=True), efevi.Simulator(model)
    assert next(efevi.run_episodes(agent, world)).actions == wanted
    assert efevi.rollout(agent, world).trials.action[0, 0].tolist() == [*wanted, -1]
    with pytest.raises(ValueError, match="4 time rows"):
        efevi.rollout(agent.replace(countdown=False), world)


def expected_counts(model, observations, actions):
    """By a sum over every path of joint states."""
    oracle = Oracle(model)
    counts = {name: [np.zeros(table.shape) for table in getattr(model, name)] for name in "ABD"}
    for path in itertools.product(range(8), repeat=len(observations)):
        weight = oracle.D[path[0]] * np.prod(
            [oracle.B[u][b, a] for u, a, b in zip(actions, path, path[1:], strict=False)]
        )
        for state, seen in zip(path, observations, strict=True):
            weight *= np.prod(
                [a[o, state] for a, o in zip(oracle.A, seen, strict=True) if o is not None]
            )
        values = oracle.states[list(path)]
        for f in range(2):
            counts["D"][f][values[0, f]] += weight
            for t, action in enumerate(actions):
                counts["B"][f][values[t + 1, f], values[t, f], action * (f == 0)] += weight
        for m, parents in enumerate(model.A_dependencies):
            for state, seen in zip(values, observations, strict=True):
                if seen[m] is not None:
                    counts["A"][m][(seen[m], *state[list(parents)])] += weight
    return jax.tree.map(lambda table: table / counts["D"][0].sum(), counts)


def test_learning_after_a_trial_adds_the_smoothed_counts():
    model, observations, actions = counted(), [[0, 1], [2, None], [1, 0]], [2, 0]
    agent = efevi.Agent(model, 2, learning=efevi.Learning(rate=0.5, when="trial"))
    learned = agent.finish(agent.reset(), observations, actions)
    for name, added in expected_counts(model, observations, actions).items():
        for place, new in enumerate(added):
            counts = getattr(model, f"p{name}")[place] + 0.5 * new
            np.testing.assert_allclose(getattr(learned, f"p{name}")[place], counts, atol=1e-5)
            np.testing.assert_allclose(
                getattr(learned, name)[place], counts / counts.sum(0), atol=1e-5
            )


def test_learning_at_a_step_adds_that_step():
    model = counted()
    learned, added = (
        efevi.learn(model, None, [2, 1], 1),
        expected_counts(model, [[None, None], [2, 1]], [1]),
    )
    np.testing.assert_allclose(learned.pA[0] - model.pA[0], added["A"][0], atol=1e-5)
    np.testing.assert_allclose(learned.pB[0] - model.pB[0], added["B"][0], atol=1e-5)


def test_only_the_chosen_parts_learn_and_forgetting_returns_to_the_first_counts():
    model = counted()
    only = efevi.Learning(only={"A": {1: np.arange(4) < 2}})
    learned = efevi.learn(model, None, [2, 1], 1, learning=only)
    assert (np.asarray(learned.pA[1] != model.pA[1])).tolist() == [
        [False] * 4,
        [True, True, False, False],
    ]
    np.testing.assert_array_equal(learned.pA[0], model.pA[0])
    np.testing.assert_array_equal(learned.B[0], model.B[0])
    faded = efevi.learn(learned, None, None, learning=efevi.Learning(forgetting=0.25), first=model)
    np.testing.assert_allclose(
        faded.pA[1] - model.pA[1], 0.75 * (learned.pA[1] - model.pA[1]), atol=1e-6
    )


def test_counts_on_one_modality_teach_only_that_one():
    model = lexical_model()
    learned = efevi.learn(model, {"reading": "R2"}, ["hint", "none", "R2"], "hint")
    assert learned.pA[:2] == (None, None)
    assert (learned.pA[2] - model.pA[2])[2, 3, 1] == pytest.approx(1)
    assert float((learned.pA[2] - model.pA[2]).sum()) == pytest.approx(1)
    np.testing.assert_array_equal(learned.A[2][:, :3], model.A[2][:, :3])


@pytest.mark.parametrize("scale", [1e-8, 1.0, 1e6])
def test_novelty_is_the_expected_divergence_between_dirichlets(scale):
    counts = scale * np.array([1.0, 3.0])
    model = efevi.Model([[[0.25], [0.75]]], [np.ones((1, 1, 1))], pA=[counts[:, None]])

    def divergence(after):
        norms = (
            gammaln(after.sum())
            - gammaln(after).sum()
            - gammaln(counts.sum())
            + gammaln(counts).sum()
        )
        return norms + (after - counts) @ (digamma(after) - digamma(after.sum()))

    expected = 0.25 * divergence(counts + np.eye(2)[0]) + 0.75 * divergence(counts + np.eye(2)[1])
    plan = efevi.plan(model, horizon=1, epistemic=0, novelty=1.0)
    assert -plan.efe == pytest.approx(1 / (8 * scale) if scale > 1 else expected, rel=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"choose": "full"}, "choose must be"),
        ({"alpha": -1}, "alpha"),
        ({"gamma": -1}, "gamma"),
        ({"learning": efevi.Learning()}, "needs Dirichlet counts"),
        ({"learning": efevi.Learning(only={"B": {"stage": True}})}, "without counts"),
    ],
)
def test_wrong_agents_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        efevi.Agent(lexical_model(0.9), 2, **settings)


@pytest.mark.parametrize("deterministic", [True, False])
def test_a_step_in_one_call_equals_the_oracles_filter_and_plan(deterministic, monkeypatch):
    model = efevi.Model(**random_tables(3, deterministic=deterministic, zeros=0))
    agent = efevi.Agent(model, 3, planner=efevi.VMP() if deterministic else efevi.OpenLoop())
    oracle, state, action = Oracle(model), agent.reset(), None
    joint = np.outer(*model.D).ravel()
    monkeypatch.setattr("efevi.agents.agent.filter_step", None)  # Only two calls would need it.
    for observation in ([0, 1], [2, 0], [1, 1]):
        state, plan = agent.step(state, observation)
        joint, evidence = oracle.filter(joint, observation, action)
        truth, action = oracle.enumerate(3, joint=joint), int(state.action)
        assert state.belief.free_energy == pytest.approx(-np.log(evidence), abs=1e-5)
        np.testing.assert_allclose(plan.action_probs, truth.action_probs, atol=1e-5)
        assert plan.exact and action == truth.policy[0]
    np.testing.assert_allclose(state.belief.joint().ravel(), joint, atol=1e-6)
    np.testing.assert_allclose(plan.action_marginals, truth.marginals, atol=1e-5)


def test_a_step_that_makes_the_path_certain_gets_the_sweep():
    """Only the posterior shows that, so this step must plan after it has filtered."""
    model = efevi.Model([np.eye(3)], [np.stack([np.eye(3), np.eye(3)[::-1]], -1)], [[0, 0, 1]])
    agent = efevi.Agent(model, 2, planner=efevi.VMP())
    state, plan = agent.step(agent.reset(), [0])
    assert plan.exact and plan.policy.tolist() == [1, 0]
    assert agent.step(state, [2])[1].policy.tolist() == [0, 0]
