import jax
import numpy as np
import pytest

import efevi
from lexmaze import lexical_environment, lexical_model
from lexmaze.maze import COMMANDS, HINT


def walk(variant, commands):
    """What a world with a perfect hint and the reading R1 shows after each command."""
    model = lexical_environment(1.0, variant=variant).model
    stage, shown = 0, []
    for command in commands:
        stage = np.asarray(model.B[0])[:, stage, COMMANDS.index(command)].argmax()
        place, feedback, hint = (np.asarray(table)[:, stage] for table in model.A)
        columns = zip(model.modalities, (place, feedback[:, 0], hint[:, 0]), strict=True)
        shown.append(tuple(modality.label(column.argmax()) for modality, column in columns))
    return shown


def test_the_tables_are_those_of_pymdps_tmaze():
    from pymdp.envs import TMaze

    ours, theirs = lexical_model(0.8), TMaze(cue_validity=0.8)
    for name in "ABD":
        for our_table, their_table in zip(getattr(ours, name), getattr(theirs, name), strict=True):
            np.testing.assert_allclose(our_table, their_table, atol=1e-6)


def test_the_agent_keeps_a_silent_hint_that_the_world_never_shows():
    believed, true = lexical_model().A[2], lexical_environment(0.95).model.A[2]
    np.testing.assert_allclose(believed[:, HINT, 0], np.array([0.05, 2.4, 1.6]) / 4.05, rtol=1e-6)
    np.testing.assert_allclose(true[:, HINT, 0], [0, 0.95, 0.05], rtol=1e-6)


def test_a_continuing_trial_repeats_hints_and_feedback():
    shown = walk("continuing", ["R1", "hint", "hint", "target", "answer", "R2", "R1", "answer"])
    assert shown[:3] == [("target", "none", "none"), *[("hint", "none", "R1")] * 2]
    assert shown[5:] == [*[("R2", "incorrect", "none")] * 2, ("answer", "none", "none")]


@pytest.mark.parametrize("variant", ["one-response", "one-hint"])
@pytest.mark.parametrize("command", COMMANDS)
def test_a_response_leads_to_a_silent_end(variant, command):
    shown = walk(variant, ["answer", "R1", command, command])
    assert shown[1:] == [("R1", "correct", "none"), *[("end", "none", "none")] * 2]


def test_one_hint_is_silent_on_staying_and_on_coming_back():
    commands = ["hint", "hint", "target", "hint", "target", "answer", "R1"]
    shown = walk("one-hint", commands)
    assert [place for place, _, _ in shown] == commands
    assert [hint for _, _, hint in shown] == ["R1"] + ["none"] * 6
    assert shown[-1][1] == "correct"


def test_a_model_can_be_built_from_traced_numbers():
    def p_hint(validity, cost):
        model = lexical_model(validity, cost=cost)
        return efevi.plan(model, horizon=3, planner=efevi.VMP()).action_probs[HINT]

    by_validity, by_cost = jax.jit(jax.grad(p_hint, (0, 1)))(0.8, 0.05)
    assert by_validity > 0 > by_cost


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"validity": 1.3}, "validity must be a probability from 0 to 1, not 1.3"),
        ({"prior": float("nan")}, "prior must be a probability"),
        ({"variant": "endless"}, "continuing, one-response, one-hint"),
        ({"counts": np.ones((2, 2))}, r"shape \(3, 2\)"),
        ({"validity": 0.9, "counts": np.ones((3, 2))}, "not both"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        lexical_model(**arguments)
