import jax
import jax.numpy as jnp
import numpy as np
import pytest
from equinox import tree_at
from pymdp.envs import PymdpEnv, rollout

import efevi
from comparisons import models
from comparisons.parity import cue_chain, sophisticated
from efevi.interop import policy_search, to_pymdp

HORIZON, BATCH = 3, 3
MODEL = models.random_model(3, (3, 2), (3,), (2, 2), counts=3.0)
HOOK = policy_search(HORIZON)
GAMMAS = jnp.array([0.5, 2.0, 8.0])
QS = [jax.random.dirichlet(jax.random.PRNGKey(size), jnp.ones(size), (BATCH, 2)) for size in (3, 2)]
infer_policies = jax.jit(lambda agent, qs: agent.infer_policies(qs))


def agents(model=MODEL, **options):
    """One agent for the hook, and pymdp's own long-horizon agent."""
    options = {"batch_size": BATCH, "gamma": GAMMAS, **options}
    return to_pymdp(model, **options), to_pymdp(model, policy_len=HORIZON, **options)


def episodes(agent, env, hook, steps=8):
    act = jax.jit(lambda agent, key: rollout(agent, env, steps, key, policy_search=hook)[1])
    return act(agent, jax.random.PRNGKey(0))


def test_a_batch_that_learns_acts_as_pymdps_long_horizon_agents_do():
    world = models.random_model(4, (3, 2), (3,), (2, 2))
    env = PymdpEnv(world.A, world.B, world.D)
    short, long = agents(learn_A=True, learn_B=True, use_param_info_gain=True)
    ours, theirs = episodes(short, env, HOOK), episodes(long, env, None)
    np.testing.assert_array_equal(ours["action"], theirs["action"])
    assert len(np.unique(ours["action"].reshape(-1, 2), axis=0)) > 1
    np.testing.assert_allclose(ours["efe"], -theirs["neg_efe"].max(-1), atol=1e-5)
    marginals = theirs["qpi"].reshape(BATCH, -1, 4, 16).sum(-1)
    np.testing.assert_allclose(ours["action_probs"], marginals, atol=1e-5)
    assert not np.allclose(ours["A"][0][:, -1], short.A[0], atol=0.01)
    assert theirs.keys() - ours.keys() == {"neg_efe"}


def test_the_best_sequence_and_the_marginal_are_told_apart():
    """One sequence is best, but the other first action has more that are nearly as good."""
    B = np.zeros((3, 3, 2))
    B[[1, 2], 0, [0, 1]] = B[[1, 0], 1, [0, 1]] = B[2, 2] = 1
    model = efevi.Model([np.eye(3)], [B], [[-9, 1, 0.9]], [[1, 0, 0]])
    for mode, action in (("full", 0), ("marginal", 1)):
        short, long = agents(model, batch_size=1, gamma=1.0, sampling_mode=mode)
        qs = [short.D[0][:, None]]
        assert long.sample_action(infer_policies(long, qs)[0]) == action
        assert short.sample_action(HOOK(short, qs)[0]) == action


def test_sampled_sequences_start_as_pymdps_do():
    alpha = jnp.array([0.0, 0.3, 4.0])
    model = MODEL.replace(action_prior=[0.1, 0.2, 0.3, 0.4])
    short, long = agents(model, alpha=alpha, action_selection="stochastic")

    def drawn(q_pi):
        return jax.nn.softmax(alpha[:, None] * jnp.log(q_pi))

    theirs = drawn(infer_policies(long, QS)[0]).reshape(BATCH, 4, -1).sum(-1)
    np.testing.assert_allclose(drawn(HOOK(short, QS)[0]), theirs, atol=1e-5)


def test_sampled_marginals_draw_the_same_actions_from_the_same_keys():
    options = {"action_selection": "stochastic", "sampling_mode": "marginal", "alpha": 2.0}
    short, long = agents(use_utility=False, **options)
    keys = jax.random.split(jax.random.PRNGKey(1), (50, BATCH))
    ours, theirs = HOOK(short, QS)[0], infer_policies(long, QS)[0]
    np.testing.assert_allclose(ours, theirs.reshape(BATCH, 4, -1).sum(-1), atol=1e-5)
    np.testing.assert_array_equal(
        jax.vmap(lambda key: short.sample_action(ours, key))(keys),
        jax.vmap(lambda key: long.sample_action(theirs, key))(keys),
    )


def test_pymdps_floored_beliefs_still_give_an_exact_plan():
    model = models.tmaze()[1]
    agent = to_pymdp(model)
    qs = [jnp.array([[[1, 2e-16, 5e-17, 1e-32, 1e-20]]]), agent.D[1][:, None]]
    extras = policy_search(12, efevi.OpenLoop(width=5))(agent, qs)[1]
    assert extras["exact"].all()
    expected = efevi.plan(model, horizon=12).action_probs
    np.testing.assert_allclose(extras["action_probs"][0], expected, atol=1e-5)


def test_the_hook_follows_a_chain_of_cues_to_the_cheese():
    env, model = models.cue_chaining(
        grid_shape=(2, 6),
        cue1_location=(0, 3),
        cue2_locations=((1, 3), (0, 5)),
        reward_locations=((1, 4), (1, 5)),
    )
    found = cue_chain.score(env, to_pymdp(model), policy_search(8, efevi.VMP()))
    assert (found["worlds"], found["cheese"], found["shocked"]) == (4, 4, 0)


def test_closed_loop_through_the_hook_is_sophisticated_inference():
    assert sophisticated.run([(2, 1.0)])


@pytest.mark.parametrize(
    ("options", "feature"),
    [
        ({"policy_len": 2}, "policy_len=2"),
        ({"policies": jnp.array([[[0, 0]], [[1, 1]]])}, "own policy table"),
        ({"use_inductive": True, "H": [jnp.eye(3)[0], jnp.eye(2)[0]]}, "inductive inference"),
        ({"action_selection": "greedy"}, "action_selection"),
    ],
)
def test_the_hook_refuses_a_feature_by_name_under_jit(options, feature):
    with pytest.raises(ValueError, match=feature):
        jax.jit(HOOK)(to_pymdp(MODEL, batch_size=BATCH, **options), QS)


def test_the_hook_refuses_bad_arguments():
    agent = to_pymdp(MODEL, batch_size=BATCH)
    with pytest.raises(ValueError, match=r"\(batch, time, states\)"):
        HOOK(agent, [q[:, 0] for q in QS])
    with pytest.raises(ValueError, match="2 time rows"):
        HOOK(tree_at(lambda a: a.C, agent, [jnp.zeros((BATCH, 2, 3))]), QS)
    with pytest.raises(ValueError, match="horizon"):
        policy_search(0)
    with pytest.raises(TypeError, match="planner"):
        policy_search(3, efevi.VMP)
