import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import random_tables

import efevi
from efevi.agents.history import read_history
from efevi.agents.replay import for_replay

TRIALS, STEPS = 3, 3
STAKES = np.array([1.0, -2.0, 0.5])


def small_model(seed=0, certain=False, **more):
    """Two states and two actions, with counts on A, B or D as `more` says."""
    random = np.random.default_rng(seed)
    A = random.dirichlet(np.ones(2), 2).T
    B = np.dstack([np.eye(2), np.eye(2)[::-1]]) if certain else random.dirichlet([1, 1], (2, 2)).T
    D = np.array([1.0, 0.0] if certain else [0.3, 0.7])
    tables = {"A": A, "B": B, "D": D}
    counts = {f"p{name}": [3 * tables[name]] for name in more.pop("learns", "A")}
    return efevi.Model([A], [B], C=[[0.0, 1.0]], D=[D], **counts, **more)


def random_history(seed):
    """Trials of three, one and two steps, with a missing observation and a forced choice."""
    random = np.random.default_rng(seed)
    observations = random.integers(2, size=(TRIALS, STEPS + 1, 1))
    actions = random.integers(2, size=(TRIALS, STEPS))
    actions[1, 1:] = observations[1, 2:] = actions[2, 2] = observations[2, 3] = -1
    observations[0, 1] = -1
    scored = np.ones((TRIALS, STEPS), bool)
    scored[2, 0] = False
    return observations, actions, scored


def by_steps(agent, observations, actions, scored):
    """The same trials through `Agent.step`, with the probabilities that a sampling agent uses."""
    agent, model, key = agent.replace(sample=True), agent.model, jax.random.key(0)
    log_probs, surprise, efe = np.zeros(actions.shape), np.zeros(observations.shape[:2]), {}
    for trial, (seen, taken) in enumerate(zip(observations, actions, strict=True)):
        state = agent.reset(model.replace(C=[[0.0, STAKES[trial]]]))
        taken = taken[taken >= 0]
        seen = [[None if o < 0 else int(o)] for (o,) in seen[: len(taken) + 1]]
        for step, action in enumerate(taken):
            after, plan = agent.step(state, seen[step], key)
            probs = agent.choice(state.replace(belief=after.belief), key).probs
            log_probs[trial, step] = scored[trial, step] * np.log(probs[action])
            surprise[trial, step], efe[trial, step] = after.belief.free_energy, plan
            state = after.replace(action=np.int32(action))
        state = agent.observe(state, seen[-1])
        surprise[trial, len(taken)] = state.belief.free_energy
        model = agent.finish(state, seen, taken)
    return log_probs, surprise, efe, model


AGENTS = {
    "vmp": ({"certain": True}, {"planner": efevi.VMP(), "steps": 3}, "step"),
    "open": ({"learns": "ABD"}, {"planner": efevi.OpenLoop(), "choose": "marginal"}, "trial"),
    "closed": ({"action_prior": [0.3, 0.7]}, {"planner": efevi.ClosedLoop(), "steps": 3}, "step"),
}


def agent_of(name, step=0.0, **changes):
    """An agent, with its tables and weights moved a `step` along one direction."""
    tables, settings, when = AGENTS[name]
    model = small_model(**tables)
    counts = model.pA[0] * jnp.exp(step * np.array([[1.0, -0.5], [0.3, 2.0]]))
    model = model.replace(A=[counts / counts.sum(0)], pA=[counts])
    learning = efevi.Learning(0.7 + step, 0.1 + step, when)
    weights = {"gamma": 1.5 + step, "epistemic": 0.8 - step, "novelty": 0.5 + step, "alpha": 2.0}
    return efevi.Agent(model, 2, **weights | settings | changes, learning=learning)


def run(agent, seed=0):
    observations, actions, scored = random_history(seed)
    tables = {"C": [np.stack([0 * STAKES, STAKES], 1)]}
    return efevi.replay(agent, observations, actions, scored=scored, per_trial=tables)


@pytest.mark.parametrize("name", AGENTS)
def test_replay_equals_a_loop_over_steps_and_its_gradient_finite_differences(float64, name):
    agent = agent_of(name)
    for seed in range(4):
        result = run(agent, seed)
        log_probs, surprise, _, model = by_steps(agent, *random_history(seed))
        np.testing.assert_allclose(result.log_probs, log_probs, atol=1e-9)
        np.testing.assert_allclose(result.surprise, surprise, atol=1e-9)
        np.testing.assert_allclose(result.model.pA[0], model.pA[0], atol=1e-9)
        assert np.count_nonzero(log_probs) == 5

    slope = jax.jit(jax.grad(lambda step: run(agent_of(name, step)).log_probs.sum()))(0.0)
    above, below = (run(agent_of(name, step)).log_probs.sum() for step in (1e-6, -1e-6))
    assert abs(slope) > 0.01
    assert slope == pytest.approx(float(above - below) / 2e-6, rel=1e-5)


def test_the_terms_are_those_of_each_steps_plan(float64):
    agent = agent_of("vmp")
    result, plans = run(agent), by_steps(agent, *random_history(0))[2]
    for place, plan in plans.items():
        np.testing.assert_allclose(result.efe[place], plan.alternatives.efe, atol=1e-9)
        for name, term in plan.alternatives.terms.items():
            np.testing.assert_allclose(result.terms[name][place], term.sum(1), atol=1e-9)
    np.testing.assert_allclose(result.beliefs[0][0, 0], [1, 0])


@pytest.mark.parametrize("backup", ["max", "softmax"])
def test_the_whole_tree_agrees_with_closed_loop_where_outcomes_are_left_out(backup):
    """A look has two outcomes and a guess has two others, so half the branches are dropped."""
    planner, actions = efevi.ClosedLoop(backup=backup, rounds=1), np.zeros((1, 3), int)
    for seed in range(5):
        random = np.random.default_rng(seed)
        A = np.zeros((4, 2, 2))
        A[:2, :, 0], A[2:, :, 1] = random.dirichlet([1, 1], (2, 2)).transpose(0, 2, 1)
        model = efevi.Model(
            [A],
            [random.dirichlet([1, 1], (2, 2)).T],
            C=[random.normal(size=4)],
            A_action_dependencies=[[0]],
            reward=random.normal(size=(2, 2)),
        )
        agent = efevi.Agent(model, 3, 2.0, 0.7, 0.9, planner, countdown=True)
        observations = np.array([[[-1], [0], [1], [0]]])
        history = read_history(agent, observations, actions, None)
        assert for_replay(agent, {}, history)[1].branches == 2
        ours = efevi.replay(agent, observations, actions).action_log_probs[0, 0]
        np.testing.assert_allclose(ours, agent.plan(agent.reset()).log_action_probs, atol=2e-5)


def test_a_closed_loop_too_large_for_the_tree_is_replayed_by_its_planner():
    model = efevi.Model(**random_tables(5))
    agent = efevi.Agent(model, 2, epistemic=0, planner=efevi.ClosedLoop(2, rounds=1))
    observations, actions = np.zeros((1, 2, len(model.A)), int), np.ones((1, 1), int)
    assert for_replay(agent, {}, read_history(agent, observations, actions, None))[1] is None
    result = efevi.replay(agent, observations, actions)
    plan = agent.step(agent.reset(), observations[0, 0])[1]
    assert result.log_probs[0, 0] == pytest.approx(float(plan.log_action_probs[1]), abs=1e-5)
    assert not result.exact.any()


def sure_agent(stake=1.0, planner=None, **tables):
    """Action 1 shows outcome 1, which is worth `stake`."""
    B = np.eye(2)[:, None].repeat(2, 1)
    model = efevi.Model([np.eye(2)], [B], C=[[0.0, stake]], D=[[1.0, 0.0]], **tables)
    return efevi.Agent(model, 1, planner=planner)


@pytest.mark.parametrize("planner", [efevi.VMP(), efevi.OpenLoop(), efevi.ClosedLoop()])
def test_an_unlikely_choice_stays_finite_in_float32(planner):
    def log_prob(stake):
        return efevi.replay(sure_agent(stake, planner), [[[0], [0]]], [[0]]).log_probs.sum()

    value, slope = jax.jit(jax.value_and_grad(log_prob))(120.0)
    assert value.dtype == np.float32
    assert (value, slope) == pytest.approx((-120, -1))


@pytest.mark.parametrize(
    ("observations", "actions", "options", "message"),
    [
        ([[[0], [2]]], [[0]], {}, r"observations\[0, 1, 0\]: 2 is not a value"),
        ([[[0], [0]]], [[0.5]], {}, r"actions\[0, 0\]: 0.5 is not a value"),
        ([[[0], [np.nan]]], [[0]], {}, "nan is not a value"),
        ([[[0], [1]]], [[0]], {}, r"observations\[0, 1, 0\]: the outcome 1 .* probability zero"),
        ([[[0], [0]]], [[-1]], {}, "after a step without an action"),
        ([[[0]]], [[0]], {}, r"which is \(1, 2, 1\)"),
        ([[[0], [0]]], [[0]], {"scored": [True, False]}, "scored has shape"),
        ([[[0], [0]]], [[0]], {"per_trial": {"C": [[0, 1]]}}, "first axis must run over"),
        ([[[0], [0]]], [[0]], {"per_trial": {"D": [[[0.5, 0.4]]]}}, "In trial 0, at per_trial"),
        ([[[0], [0]]], [[0]], {"per_trial": {"pA": []}}, "A key of per_trial"),
        ([[[0], [0]]], [[0]], {"per_trial": {"C": [[[-np.inf, 0]]]}}, "could never choose 0"),
    ],
)
def test_a_bad_entry_is_refused(observations, actions, options, message):
    with pytest.raises(ValueError, match=message):
        efevi.replay(sure_agent(), observations, actions, **options)


def test_a_learned_table_cannot_change_by_trial():
    agent = agent_of("vmp")
    with pytest.raises(ValueError, match=r"A\[0\] is learned"):
        efevi.replay(agent, [[[0], [0]]], [[0]], per_trial={"A": [[np.eye(2)]]})


def test_traced_bad_entries_get_a_status_and_no_probability():
    observations = np.array([[[0], [0]], [[0], [1]], [[0], [7]], [[0], [0]]])
    result = jax.jit(efevi.replay)(sure_agent(), observations, np.array([[0], [0], [0], [5]]))
    assert result.status.max(1).tolist() == [0, 2, 3, 3]
    assert np.isfinite(result.log_probs[:, 0]).tolist() == [True, False, False, False]


def test_a_rollout_changes_by_trial():
    agent = sure_agent()
    swapped = agent.model.replace(A=[np.eye(2)[::-1]])
    worlds = [efevi.Simulator(model) for model in (agent.model, swapped, agent.model)]
    blind = agent.replace(model=agent.model.replace(A=[[[0.9, 0.1], [0.1, 0.9]]]))
    stakes = {"C": [[[0, 1], [0, 1], [1, 0]]]}
    trials = efevi.rollout(blind, worlds, trials=3, per_trial=stakes).trials
    assert trials.action[0, :, 0].tolist() == [1, 1, 0]
    assert trials.observation[0, :, 1, 0].tolist() == [1, 0, 0]
    with pytest.raises(ValueError, match="3 environments, but trials is 2"):
        efevi.rollout(blind, worlds, trials=2)
    with pytest.raises(ValueError, match="trial 1 differs from the first"):
        efevi.rollout(blind, [worlds[0], efevi.Simulator(swapped, [0, 1])], trials=2)
