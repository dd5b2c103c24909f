import json

import pytest
from PIL import Image

import efevi
from efevi.cli import main


def test_a_run_prints_the_walk_and_the_beliefs(capsys):
    main(["run", "tmaze"])
    lines = capsys.readouterr().out.splitlines()
    assert lines[1].split() == [
        "0",
        "2",
        "start",
        "rewarded",
        "arm:",
        "left",
        "0.50,",
        "right",
        "0.50",
        "South",
    ]
    assert lines[-1] == "Success after 4 steps, with return 1."


@pytest.mark.parametrize("planner", ["vmp", "open-loop", "closed-loop"])
def test_json_is_all_that_is_printed(capsys, planner):
    main(["run", "tmaze", "--planner", planner, "--episodes", "5", "--json"])
    assert json.loads(capsys.readouterr().out) == {
        "success_rate": 1,
        "mean_steps": 4,
        "mean_return": 1,
    }


def test_a_horizon_too_short_is_a_failed_episode(capsys):
    main(["run", "tmaze", "--horizon", "1", "--json"])
    assert json.loads(capsys.readouterr().out)["success_rate"] == 0


def test_pictures_are_written(tmp_path):
    names = {
        "gif": "walk.gif",
        "graph": "graph.png",
        "convergence": "energy.png",
        "branches": "plan.png",
    }
    main(
        [
            "run",
            "tmaze",
            "--planner",
            "closed-loop",
            *(f"--{k}={tmp_path / 'new' / v}" for k, v in names.items()),
        ]
    )
    assert Image.open(tmp_path / "new" / "walk.gif").n_frames == 5
    for name in names.values():
        darkest, lightest = Image.open(tmp_path / "new" / name).convert("L").getextrema()
        assert darkest < 80 < lightest


def test_the_drawing_shows_the_graph_that_ran():
    def labels(**settings):
        plan = efevi.plan(efevi.tasks.tmaze().model, horizon=4, **settings)
        return {text.get_text() for text in efevi.plots.draw_graph(plan).axes[0].texts}

    assert labels() - labels(without="Ambiguity(cue)") == {"Ambiguity\ncue"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tmaze", "--horizon", "0"], "horizon must be"),
        (["tmaze", "--episodes", "0"], "episodes must be"),
        (["tmaze", "--seed", "-1"], "seed must be"),
        (["tmaze", "--gamma", "nan"], "gamma must be"),
        (["tmaze", "--graph", "graph.docx"], "must end in"),
        (["tmaze", "--branches", "plan.png"], "Only ClosedLoop"),
        (["doorkey", "--view", "4"], "odd number"),
        (["wumpus", "--death-cost", "-1"], "death_cost"),
    ],
)
def test_wrong_input_gives_one_message_and_overwrites_nothing(tmp_path, arguments, message):
    earlier = tmp_path / "walk.gif"
    earlier.write_text("earlier")
    with pytest.raises(SystemExit, match=message):
        main(["run", *arguments, "--gif", str(earlier)])
    assert earlier.read_text() == "earlier"
