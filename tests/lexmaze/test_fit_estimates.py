import sys

import numpy as np
import pandas as pd
import pytest
from scipy.special import logsumexp
from scipy.stats import entropy, norm

from lexmaze import fitting
from lexmaze.batches import take
from lexmaze.cli import main
from lexmaze.fitting.likelihood import probs_in


@pytest.fixture(scope="module")
def data():
    return fitting.simulate(4, 120, seed=11)


@pytest.fixture(scope="module")
def result(data):
    return fitting.fit(data)


def test_simulation_is_seeded_and_follows_its_design(data):
    pd.testing.assert_frame_equal(fitting.simulate(4, 120, seed=11), data)
    assert not fitting.simulate(4, 120, seed=12)["asked"].equals(data["asked"])
    conditions = ["participant", "cue", "prior", "cost", "payoff_correct"]
    assert set(data.groupby(conditions).size()) == {2}
    hinted = data.dropna(subset="hint")
    agrees = (hinted["hint"] == hinted["intended"]).groupby(hinted["cue"]).mean()
    assert agrees["reliable"] > 0.85 and 0.4 < agrees["unreliable"] < 0.7


@pytest.mark.parametrize("model", ["efe", "voi"])
def test_the_mode_interval_and_evidence_match_a_grid(result, model):
    trials = take(result.trials, np.tile(np.arange(120), 41))
    worth = take(result.worth, np.tile(np.arange(120), 41))
    axes = np.linspace(-2, 4, 41), np.linspace(-4, 4, 41)
    points = np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, 2)
    rival, pressed = result.rivals[model], np.stack([trials.asked, trials.response], 1)

    def along_biases(log_gamma):
        values = rival.values | {"gamma": np.exp(log_gamma), "hint_bias": axes[1].repeat(120)}
        probs = np.take_along_axis(
            probs_in(rival.maze, values, trials, worth), pressed[..., None], 2
        )
        return np.log(probs).reshape(41, -1).sum(1)

    logs = np.concatenate(list(map(along_biases, axes[0])))
    logs += norm.logpdf(points, [np.log(4), 0], [1, 2]).sum(1)
    weights = np.exp(logs - logsumexp(logs))
    own = f"participant == 'sim1' and model == '{model}'"
    found, evidence = result.estimates.query(own), result.evidence.query(own)["log_evidence"].item()
    gamma, bias = found["estimate"]
    np.testing.assert_allclose([np.log(gamma), bias], points[logs.argmax()], atol=0.15)
    spread = np.sqrt(weights @ (points - weights @ points) ** 2)
    np.testing.assert_allclose(found["width_kept"] * [1, 2], spread, rtol=0.25)
    assert evidence == pytest.approx(logsumexp(logs) + np.log(0.15 * 0.2), abs=0.25)


def test_a_participants_fit_does_not_depend_on_the_others(data, result):
    short = data[(data["participant"] == "sim2") | (data["trial"] < 30)]
    alone, together = (
        found.estimates.query("participant == 'sim2'") for found in (fitting.fit(short), result)
    )
    pd.testing.assert_frame_equal(alone, together)


def test_parameters_and_models_are_recovered():
    recovery = fitting.recover(20, 120, studies=1, seed=5)
    assert (recovery.parameters["r"] >= 0.8).all()
    assert (recovery.parameters["coverage"] >= 0.8).all()
    assert recovery.models["power"].tolist() == [1, 1, 1]
    assert recovery.warnings == []


def test_recovery_names_what_a_design_cannot_identify():
    design = fitting.default_design().assign(cost=0.0)
    recovery = fitting.recover(
        8, 60, studies=1, models=["voi"], design=design, free=["hint_bias", "cost_weight"]
    )
    assert recovery.warnings == ["This design cannot identify cost_weight in voi."]


def test_a_fit_that_did_not_converge_is_named(data, result, monkeypatch):
    assert result.warnings == []
    monkeypatch.setattr("efevi.fitting.search.MAX_ITERATIONS", 0)
    stopped = fitting.fit(data)
    assert "The fit of voi did not converge for sim1, sim2, sim3, sim4." in stopped.warnings
    assert not stopped.estimates["converged"].any()


def test_extreme_participants_get_finite_estimates(data):
    first = data[data["participant"] == "sim1"]
    people = {
        "always": first.assign(asked=1, hint=first["intended"]),
        "never": first.assign(asked=0, hint=None, response="R1"),
        "absent": first.assign(asked=None, hint=None, response=None),
        "rich": first.assign(payoff_correct=1e4, payoff_incorrect=-1e5, cost=1e3),
        "brief": first[:1],
    }
    found = fitting.fit(pd.concat(rows.assign(participant=who) for who, rows in people.items()))
    assert np.isfinite(found.estimates[["estimate", "lower", "upper"]]).all(axis=None)
    assert np.isfinite(found.comparison["log_evidence"]).all()
    assert "absent made no choices, so those estimates are the prior's." in found.warnings


def test_regressors_follow_their_definitions(result):
    table = result.regressors
    sums = table.groupby("model")["log_likelihood"].sum()
    expected = result.comparison.set_index("model")["log_likelihood"]
    np.testing.assert_allclose(sums[expected.index], expected)
    terms = table[["utility_gap", "hint_information_gap", "feedback_information_gap"]]
    np.testing.assert_allclose(terms.sum(axis=1), table["efe_gap"], atol=1e-9)
    assert (table.query("model != 'efe'")["hint_information_gap"] == 0).all()

    first = table.dropna(subset="hint").iloc[0]
    assert first["validity"] == pytest.approx(0.6)
    shown = np.array([2.4, 1.6] if first["hint"] == "R1" else [1.6, 2.4]) / 4.05
    joint = shown * [first["prior"], 1 - first["prior"]]
    assert first["vfe_hint"] == pytest.approx(-np.log(joint.sum()))
    assert first["entropy_after"] == pytest.approx(entropy(joint))
    truth = joint[int(first["intended"] == "R2")] / joint.sum()
    assert first["vfe_feedback"] == pytest.approx(-np.log(truth))


def test_the_gaps_are_those_of_the_studys_table_4():
    trial = pd.DataFrame({"asked": [0], "hint": [None], "response": ["R1"], "intended": ["R1"]})
    found = fitting.fit(trial, models=["efe"], variant="continuing", free=["hint_bias"])
    gaps = ["efe_gap", "utility_gap", "feedback_information_gap", "hint_information_gap"]
    assert found.regressors[gaps].iloc[0].round(3).tolist() == [-0.416, 0.95, -1.386, 0.02]


def test_simulate_then_fit_on_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    main(["simulate", "--participants", "3", "--trials", "120", "--seed", "1", "--out", "s.csv"])
    simulated = pd.read_csv("s.csv").replace({"participant": {"sim1": "=cmd()"}})
    simulated.assign(word="=A1").to_csv("s.csv", index=False)
    for folder in ("one", "two"):
        main(["fit", "s.csv", "--out", folder])
    assert capsys.readouterr().err == ""
    for file in (tmp_path / "one").iterdir():
        assert file.read_bytes() == (tmp_path / "two" / file.name).read_bytes()
    assert (tmp_path / "one" / "hint-rates.png").stat().st_size > 10_000
    estimates = pd.read_csv("one/estimates.csv")
    assert len(estimates) == 3 * 3 * 2 and "'=cmd()" in set(estimates["participant"])
    assert set(pd.read_csv("one/regressors.csv")["word"]) == {"'=A1"}

    before = (tmp_path / "one" / "estimates.csv").read_bytes()
    simulated.assign(prior=2).to_csv("bad.csv", index=False)
    for arguments, message in [
        ("fit bad.csv --out one", r"bad\.csv, row 2, column 'prior'"),
        ("fit nothing.csv --out one", "no file or folder"),
        ("fit one/estimates.csv --out one", "would overwrite"),
        ("fit s.csv --out s.csv", "is a file"),
        ("fit s.csv --out one --free gamma --fix gamma=2", "both free and fixed"),
        ("simulate --out one", "is a folder"),
        ("simulate --out s.csv --trials 0", "trials must be a whole number"),
        ("simulate --out s.csv --centre lapse=0.1", "lapse is not free"),
    ]:
        with pytest.raises(SystemExit, match=message):
            main(arguments.split())
    assert (tmp_path / "one" / "estimates.csv").read_bytes() == before


def test_recover_on_the_command_line(tmp_path, capsys):
    main(
        ["recover", "--participants", "5", "--trials", "120", "--studies", "1", f"--out={tmp_path}"]
    )
    assert "power" in capsys.readouterr().out
    assert len(pd.read_csv(tmp_path / "recovery-parameters.csv")) == 6
    assert (tmp_path / "recovery.png").stat().st_size > 10_000


def test_the_hierarchical_fit_agrees_with_the_modes(tmp_path, monkeypatch, capsys):
    pytest.importorskip("numpyro")
    arviz = pytest.importorskip("arviz")
    monkeypatch.chdir(tmp_path)
    fitting.simulate(8, 120, seed=3, model="voi").to_csv("s.csv", index=False)
    main(["fit", "s.csv", "--out", "fit", "--models", "voi", "--hierarchical", "--draws", "200"])
    draws = arviz.from_netcdf("fit/hierarchical.nc").posterior
    assert dict(draws["gamma"].sizes) == {"chain": 2, "draw": 200, "participant": 8}
    pooled, modes = (pd.read_csv(f"fit/{name}.csv") for name in ("hierarchical", "estimates"))
    both = pooled.merge(modes, on=["participant", "parameter"], suffixes=("_pooled", ""))
    assert len(both) == 16 and both["estimate_pooled"].between(both["lower"], both["upper"]).all()
    assert (both["r_hat"] < 1.1).all()
    group = pooled.set_index("parameter").loc["gamma_median"]
    assert group["lower"] < 4 < group["upper"]
    assert "warmup" not in capsys.readouterr().err

    main(["fit", "s.csv", "--out", "fit", "--models", "voi"])
    assert "are from an earlier fit" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("simulate --out new/s.csv --participants 1000000000", "past the limit of 2,000,000"),
        ("recover --out new --trials 1000000000", "past the limit of 2,000,000"),
        ("recover --out new --studies 1000000000", "from 1 to 10,000"),
        ("recover --out new --studies 5000 --participants 5000", "past the limit of 1,000,000"),
        ("recover --out s.csv/new", "s.csv is a file"),
        ("fit s.csv --out new --hierarchical --draws 1000000000", "past the limit of 20,000,000"),
        ("fit s.csv --out new --hierarchical --chains 1000000000", "from 2 to 100"),
        (f"fit s.csv --out new --hierarchical --seed {2**64}", "seed must be"),
        ("fit s.csv --out new --hierarchical --only participant=sim1", "two participants"),
    ],
)
def test_a_job_that_cannot_finish_is_refused_before_any_work(
    data, tmp_path, monkeypatch, capsys, arguments, message
):
    monkeypatch.chdir(tmp_path)
    data.to_csv("s.csv", index=False)
    with pytest.raises(SystemExit, match=message):
        main(arguments.split())
    assert capsys.readouterr().out == "" and not (tmp_path / "new").exists()


def test_a_terminal_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    fitting.simulate(1, 2, progress=True)
    assert "Simulating" in capsys.readouterr().err
