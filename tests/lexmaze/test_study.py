"""The study with the paper's settings, as the command writes it."""

import dataclasses
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import lexmaze
from lexmaze import Settings
from lexmaze.cli import main
from lexmaze.study import files, published
from lexmaze.study.check import deterministic_check
from lexmaze.study.report import report

TABLE_2 = [
    [0.6931, 0, -0.6806, -1.3863],
    [0, 0.6931, 0, 0],
    [0, 0, -0.4806, -2],
    [0, 0, -3.6445, -4],
    [0, 0, -3.9056, -4],
]
CHECKED = ["entropy", "vfe", "mean_efe", "best_efe"]


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    main(["reproduce", "--out", str(folder)])
    return folder


@pytest.fixture(scope="module")
def own_study():
    """The shapes of the default study, so that nothing compiles again."""
    return lexmaze.run_study(
        variants="continuing", cost=0.2, informative_validity=1, control_validity=0, resamples=200
    )


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_table_2_comes_out_to_every_printed_digit(out):
    table = pd.read_csv(out / "table2.csv")
    assert list(table.stage) == ["target", "hint", "target", "answer", "R1"]
    np.testing.assert_array_equal(table[CHECKED].round(4), TABLE_2)
    np.testing.assert_allclose(table.complexity, [0, np.log(2), 0, 0, 0], atol=1e-6)
    np.testing.assert_allclose(table.inaccuracy, 0, atol=1e-6)
    assert published.matches_table_2(table)
    assert not published.matches_table_2(table.assign(vfe=table.vfe + 0.0001))


def test_the_other_reading_gives_the_same_table():
    table = deterministic_check(Settings(), intended="R2")
    assert table.stage.iloc[-1] == "R2"
    np.testing.assert_array_equal(table[CHECKED].round(4), TABLE_2)


def test_a_check_that_never_responds_is_cut_short():
    table = deterministic_check(Settings(check_correct=-1))
    assert len(table) == 10
    assert not published.matches_table_2(table)


def test_the_initial_rows_of_table_4_come_out_to_every_printed_digit(out):
    table = pd.read_csv(out / "table4.csv")
    initial = table[table.likelihood == "initial"]
    printed = initial[["efe_gap", "utility", "feedback_gain", "hint_gain", "p_hint"]].round(3)
    np.testing.assert_array_equal(printed, [[-0.416, 0.95, -1.386, 0.02, 0.081]] * 2)
    terms = table.utility + table.feedback_gain + table.hint_gain
    np.testing.assert_allclose(terms, table.efe_gap, atol=1e-5)
    np.testing.assert_allclose(table.p_hint_without_hint_gain, 0.066443, atol=1e-6)


def test_trials_csv_has_each_trial_once_and_gives_table_3(out):
    trials = pd.read_csv(out / "trials.csv")
    keys = ["variant", "condition", "stream", "trial"]
    assert len(trials) == len(trials[keys].drop_duplicates()) == 3 * 2 * 32 * 30
    assert set(trials.variant) == {"continuing", "one-response", "one-hint"}
    assert set(trials.trial) == set(range(1, 31))
    np.testing.assert_allclose(trials[trials.trial == 1].validity, 0.6)

    early, late = (
        trials[trials.trial.between(*window)].groupby(keys[:2]).mean()
        for window in ((1, 5), (26, 30))
    )
    for row in pd.read_csv(out / "table3.csv").itertuples():
        change = (late - early)[row.measure][row.variant]
        assert row.control_late == pytest.approx(late[row.measure][row.variant, "control"], 1e-5)
        assert row.contrast == pytest.approx(change["informative"] - change["control"], abs=1e-6)
        assert row.contrast_low <= row.contrast <= row.contrast_high


def test_the_conditions_share_their_random_numbers(out):
    first = pd.read_csv(out / "trials.csv").query("trial == 1")
    requests = first.pivot(index=["variant", "stream"], columns="condition")["requested_hint"]
    assert requests.informative.any()
    assert (requests.informative == requests.control).all()


def test_the_horizon_map_has_the_known_values(out):
    cells = pd.read_csv(out / "map_horizon.csv").query("validity == 0.6").set_index("horizon")
    assert list(cells.index) == list(range(2, 101))
    np.testing.assert_allclose(cells.p_hint[[4, 8, 100]], [0.080547, 0.021105, 0.016704], atol=2e-6)


def test_the_cost_map_agrees_with_a_study_at_that_cost(out, own_study):
    cell = pd.read_csv(out / "map_cost.csv").query("horizon == 4 & validity == 0.6 & cost == 0.2")
    assert cell.p_hint.item() == pytest.approx(own_study.trials().p_hint[0], abs=1e-6)
    assert cell.p_hint.item() < 0.07


def test_the_report_settings_and_figures_are_written(out):
    text = " ".join((out / "report.md").read_text(encoding="utf-8").split())
    assert "32 random streams cannot be replayed" in text
    verdicts = pd.read_csv(out / "comparison.csv").within
    assert (text.count("| yes |"), text.count("| **no** |")) == (sum(verdicts), sum(~verdicts))
    assert Settings(**json.loads((out / "settings.json").read_text())) == Settings()
    for name in ("figure1", "figure2", "figure3", "figure4", "variants", "maps"):
        assert (out / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        assert (out / f"{name}.pdf").read_bytes().startswith(b"%PDF")


def test_other_settings_take_effect_and_get_no_verdict(own_study):
    last = own_study.trials().query("trial == 30").groupby("condition").validity
    # A hint that is always right can only raise the estimate, and one always wrong only lower it.
    assert last.max()["informative"] > 0.61 and last.min()["informative"] > 0.59999
    assert last.min()["control"] < 0.59 and last.max()["control"] < 0.60001
    assert own_study.comparison.within.isna().all()
    assert "cost = 0.2" in report(own_study)


def test_trials_come_out_the_same_in_pieces(own_study, monkeypatch):
    whole = own_study.trials()
    monkeypatch.setattr("lexmaze.study.results.ROWS_PER_PIECE", 200)
    assert len(list(own_study.trial_pieces())) == 12
    pd.testing.assert_frame_equal(own_study.trials(), whole)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError("No space left on device")])
def test_a_failure_while_writing_leaves_earlier_results_whole(out, monkeypatch, failure):
    def fail(study, folder):
        assert (folder / "trials.csv").exists()
        raise failure

    before = contents(out)
    monkeypatch.setattr(files, "save_figures", fail)
    with pytest.raises(SystemExit, match=r"interrupted|No space"):
        main(["reproduce", "--out", str(out), "--seed", "1", "--variants", "continuing"])
    assert contents(out) == before


def test_every_setting_is_an_option(monkeypatch, tmp_path):
    def stop(out, settings, progress):
        raise ValueError(repr(settings))

    wanted, options = {}, ["--variants", "one-hint"]
    for field in dataclasses.fields(Settings):
        if field.metadata:
            wanted[field.name] = 3 if field.metadata["allowed"].kind is int else 0.25
            options += ["--" + field.name.replace("_", "-"), str(wanted[field.name])]
    monkeypatch.setattr("lexmaze.study.commands.reproduce", stop)
    with pytest.raises(SystemExit) as stopped:
        main(["reproduce", "--out", str(tmp_path), *options])
    assert repr(Settings(**wanted, variants="one-hint")) in str(stopped.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            "--informative-validity 1.3",
            "informative_validity must be a number from 0 to 1, not 1.3",
        ),
        ("--initial-validity 1", "above 0 and below 1"),
        ("--horizon 0", "horizon must be a whole number from 1"),
        ("--precision nan", "gamma must be"),
        ("--cost -0.05", "cost must be a number from 0"),
        ("--streams 1", "streams must be a whole number from 2"),
        ("--seed -1", "seed must be"),
        ("--window 31", "only 30 trials"),
        ("--streams 200000 --trials 100", "limit of 10,000,000"),
        ("--variants one-hint one-hint", "each once"),
        ("--variants endless", "continuing, one-response, one-hint"),
    ],
)
def test_bad_settings_are_refused_before_any_work(tmp_path, options, message):
    with pytest.raises(SystemExit, match=message):
        main(["reproduce", "--out", str(tmp_path / "new"), *options.split()])
    assert not (tmp_path / "new").exists()


def test_a_file_in_place_of_the_folder_is_refused_before_any_work(tmp_path, capsys):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(SystemExit, match="need a folder"):
        main(["reproduce", "--out", str(tmp_path / "file")])
    assert capsys.readouterr().err == ""


def test_settings_from_python_are_read_like_options():
    assert Settings(horizon=4.0, gamma=np.float32(4), seed=7, window=5).departures() == {}
    assert Settings(trials=4).departures() == {"trials": 4, "window": 2}
    with pytest.raises(ValueError, match="whole number"):
        Settings(horizon=2.5)
    with pytest.raises(TypeError, match="cost must be a number"):
        Settings(cost="0.1")


def test_importing_loads_no_heavy_library():
    heavy = {"pandas", "matplotlib", "pymdp", "numpyro", "arviz"}
    code = f"import sys, lexmaze.cli; print({heavy} & set(sys.modules))"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout == "set()\n"


def test_matplotlib_joins_arabic_and_sets_it_right_to_left():
    from matplotlib.textpath import TextPath

    shaped = TextPath((0, 0), "كتب", size=100)
    by_hand = TextPath((0, 0), "\u202d\ufe90\ufe98\ufedb", size=100)  # Joined forms, left to right.
    np.testing.assert_allclose(shaped.vertices, by_hand.vertices, atol=0.1)
