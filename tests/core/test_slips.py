"""A newcomer's slips with rules, agents and simulators get the right answer or a clear error."""

import numpy as np
import pytest

import efevi

RULES = {
    "states": {"soil": ["dry", "wet"], "pump": ["works", "broken"]},
    "outcomes": {"leaf": ["wilt", "green"], "gauge": ["off", "on"]},
    "actions": ["wait", "water"],
    "transitions": {
        "soil": lambda action, pump: "wet" if (action, pump) == ("water", "works") else "dry"
    },
    "observations": {
        "leaf": lambda soil, p=0.9: {"green": p, "wilt": 1 - p} if soil == "wet" else "wilt",
        "gauge": lambda pump: "on" if pump == "works" else "off",
    },
    "preferences": {"leaf": {"green": 3}},
    "prior": {"soil": "dry", "pump": "works"},
}


def garden(**changes):
    return efevi.from_rules(**RULES | changes)


@pytest.fixture(scope="module")
def learner():
    model = garden()
    model = model.replace(pA={"leaf": 4 * model.A[0]})
    return efevi.Agent(model, horizon=2, learning=efevi.Learning(when="trial"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"transitions": {"soil": lambda soil, act: soil}}, r"transitions\['soil'\] takes 'act'"),
        ({"transitions": {"soil": lambda soil: "Wet"}}, r"gave 'Wet' at \{'soil': 'dry'\}"),
        ({"transitions": {"soil": lambda soil: soil == "wet"}}, "False is not one of the labels"),
        ({"transitions": {"soil": lambda soil: [0.2, 0.8]}}, "a dictionary of probabilities"),
        ({"transitions": {"soil": "wet"}}, "must be a function"),
        ({"goal": lambda soil: soil}, "goal gave 'dry'.*a number or a bool"),
    ],
)
def test_a_wrong_rule_is_named_with_its_inputs(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        garden(**changes)


@pytest.mark.parametrize("play", [efevi.rollout, efevi.run_episodes])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"actions": ["water", "wait"]}, "values of 'action'.*same order"),
        ({"actions": ["wait", "water", "dig"]}, "2 joint actions.*has 3"),
        ({"outcomes": {"leaf": ["green", "wilt"], "gauge": ["off", "on"]}}, "values of 'leaf'"),
        ({"outcomes": {"gauge": ["off", "on"], "leaf": ["wilt", "green"]}}, "the modalities"),
    ],
)
def test_a_world_that_the_agent_would_misread_is_refused(learner, play, changes, message):
    with pytest.raises(ValueError, match=message):
        play(learner, efevi.Simulator(garden(**changes)))


def test_arguments_of_the_wrong_kind_say_what_to_pass(learner):
    model = learner.model
    for slip, message in [
        (lambda: efevi.rollout(learner, model), r"efevi.Simulator\(model\)"),
        (lambda: efevi.run_episodes(model, efevi.Simulator(model)), "an efevi.Agent"),
        (lambda: efevi.Agent(model, 2, learning=True), r"efevi.Learning\(\)"),
        (lambda: learner.step(None, None), "reset or step"),
        (lambda: efevi.update(None, model, None), "an efevi.Model"),
        (lambda: efevi.plots.draw_graph(model), "efevi.plan"),
    ]:
        with pytest.raises(TypeError, match=message):
            slip()


def test_actions_are_replayed_and_learned_from_by_label(learner):
    state = learner.observe(learner.reset().replace(action="water"), ["wilt", "on"])
    assert state.belief["soil"].tolist() == [0, 1]
    seen = [["wilt", "on"], ["green", "on"], ["wilt", "on"]]
    added = learner.finish(state, seen, ["water", "wait"]).pA[0] - learner.model.pA[0]
    np.testing.assert_allclose(added, [[2, 0], [0, 1]], atol=1e-5)


def test_a_trial_that_cannot_have_happened_is_refused(learner):
    with pytest.raises(ValueError, match="7 is not a valid"):
        learner.finish(learner.reset(), [["wilt", "on"]] * 2, [7])
    with pytest.raises(ValueError, match="'green' of modality 'leaf' has probability zero"):
        learner.finish(learner.reset(), [["wilt", "on"], ["green", "on"]], ["wait"])


def test_a_simulator_takes_rules_for_its_rewards_and_its_end(learner):
    world = efevi.Simulator(
        garden(), reward=lambda soil: 2 * (soil == "wet"), terminal=lambda soil: soil == "wet"
    )
    assert world.reward.tolist() == [[0, 0], [2, 2]]
    (episode,) = efevi.run_episodes(learner, world, steps=10**6)
    assert (episode.actions, episode.total_reward) == ([1], 2)
