import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats

import efevi
from efevi import fitting
from efevi.fitting import AgentModel, Likelihood, LogNormal, Normal
from efevi.fitting.population import Density

TRIALS = 40
TASK = efevi.from_rules(
    states={"arm": ["none", "left", "right"]},
    outcomes={"light": ["off", "on"]},
    actions=["left", "right"],
    transitions={"arm": lambda action: action},
    observations={"light": lambda arm: "on" if arm == "right" else "off"},
    prior={"arm": "none"},
)
STEPS = [{"action": "choice", "scored": "free"}, {"light": "light"}]
PRIORS = {"gamma": LogNormal(1, 1), "bias": Normal(0, 2)}


def stakes(columns, gamma, bias):
    return {"C": {"light": {"on": columns["stake"] + bias / gamma}}}


def logits(trials, gamma, bias):
    return (gamma * trials.columns["stake"] + bias)[:, None, None] * np.arange(2)


def each_choice(trials, gamma, bias):
    return jax.nn.log_sigmoid(logits(trials, gamma, bias)[..., 1] * (2 * trials.actions - 1))


def total(trials, gamma, bias):
    return jnp.sum(each_choice(trials, gamma, bias), where=trials.scored)


# All four are one logistic regression of the choice on the stake.
MODELS = {
    "agent": AgentModel(lambda gamma, bias: efevi.Agent(TASK, 1, gamma), PRIORS, stakes, "stake"),
    **{f.__name__: Likelihood(f, PRIORS, ["stake"]) for f in (logits, each_choice, total)},
}


@pytest.fixture(scope="module")
def data():
    """Three people with unequal numbers of trials, some forced, in shuffled rows."""
    random, counts = np.random.default_rng(0), [TRIALS, 25, 33]
    table = pd.DataFrame({"participant": np.repeat(["a", "b", "c"], counts)})
    table["trial"] = table.groupby("participant").cumcount() + 1
    table["stake"] = random.choice([-1.0, 0.0, 0.5, 2.0], len(table))
    is_right = random.random(len(table)) < special.expit(1.5 * table["stake"] - 0.5)
    table["choice"], table["light"] = np.where(is_right, [["right"], ["on"]], [["left"], ["off"]])
    table["free"], table["late"] = random.random(len(table)) < 0.9, table["trial"] > 20
    return table.sample(frac=1, random_state=0)


@pytest.fixture(scope="module")
def result(data):
    return efevi.fit(MODELS, data, steps=STEPS)


def log_likelihood(rows, log_gamma, bias):
    odds = np.exp(log_gamma)[..., None] * rows["stake"].to_numpy() + bias[..., None]
    return special.log_expit(np.where(rows["choice"] == "right", odds, -odds)).sum(-1)


def log_joint(rows, log_gamma, bias):
    prior = stats.norm.logpdf(log_gamma) + stats.norm.logpdf(bias, 0, 2)
    return log_likelihood(rows[rows["free"]], log_gamma, bias) + prior


@pytest.mark.parametrize("model", MODELS)
def test_the_mode_interval_and_evidence_match_a_search_and_a_grid(data, result, model):
    grid = np.meshgrid(np.arange(-4, 4, 0.05), np.arange(-5, 5, 0.05))
    for person, rows in data.groupby("participant"):
        own = f"participant == '{person}' and model == '{model}'"
        found, (evidence,) = result.estimates.query(own), result.evidence.query(own).itertuples()
        mode = optimize.minimize(lambda x, rows=rows: -log_joint(rows, *x), [0, 0]).x
        gamma, bias = found["estimate"]
        np.testing.assert_allclose([np.log(gamma), bias], mode, atol=0.02)
        logs = log_joint(rows, *grid)
        assert evidence.log_evidence == pytest.approx(special.logsumexp(logs, b=0.05**2), abs=0.2)
        weights = special.softmax(logs)
        spread = np.sqrt(np.sum(weights * (grid[1] - np.sum(weights * grid[1])) ** 2))
        assert found["upper"].iloc[1] - bias == pytest.approx(1.96 * spread, rel=0.1)
        assert evidence.converged and evidence.choices == rows["free"].sum()
        assert evidence.bic == pytest.approx(
            2 * np.log(evidence.choices) - 2 * evidence.log_likelihood
        )


def test_regressors_line_up_with_the_rows(data, result):
    table = result.regressors.query("model == 'agent' and step == 0").merge(
        data, on=["participant", "trial"]
    )
    modes = result.estimates.query("model == 'agent'").pivot_table(
        "estimate", "participant", "parameter"
    )
    gamma, bias = modes.loc[table["participant"], ["gamma", "bias"]].to_numpy().T
    assert len(table) == len(data) and (table["action"] == table["choice"]).all()
    np.testing.assert_allclose(
        table["p_right"], special.expit(gamma * table["stake"] + bias), atol=1e-5
    )
    np.testing.assert_allclose(
        table["Preference(light)_right"], -table["stake"] - bias / gamma, atol=1e-5
    )
    assert (table["belief_arm_none"] == 1).all() and (table["scored"] == table["free"]).all()
    observed = result.plot("stake").axes[0].lines[0].get_ydata().astype(float)
    common = data.query("free")["choice"].mode()[0]
    shares = (
        (data["choice"] == common)[data["free"]]
        .groupby([data["stake"], data["participant"]])
        .mean()
    )
    np.testing.assert_allclose(observed, shares.groupby("stake").mean())


def test_held_out_trials_are_predicted_and_not_fitted(data):
    found = efevi.fit(MODELS["agent"], data, steps=STEPS, held_out="late")
    for person, rows in data.groupby("participant"):
        early, late = rows[~rows["late"]], rows[rows["late"] & rows["free"]]
        mode = optimize.minimize(lambda x, rows=early: -log_joint(rows, *x), [0, 0]).x
        score = found.evidence.set_index("participant").at[person, "held_out_log_likelihood"]
        assert score == pytest.approx(log_likelihood(late, *mode), abs=0.1)


def test_further_starts_escape_a_local_optimum(data):
    def two_peaks(trials, x):
        return trials.scored.any() * jnp.logaddexp(-2 * (x - 0.05) ** 2, 20 - 30 * (x + 1.2) ** 2)

    model = Likelihood(two_peaks, {"x": Normal(0, 1)}, task=TASK)
    one, many = (efevi.fit(model, data, steps=STEPS, starts=starts) for starts in (1, 9))
    assert one.estimates["estimate"].abs().max() < 0.1
    np.testing.assert_allclose(many.estimates["estimate"], -1.2 * 60 / 61, atol=0.01)
    assert many.evidence["optima"].tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("choice", "up", "'up' is not a valid value"),
        ("choice", 2, "2 is not a valid value"),
        ("light", "flip", "probability zero"),
        ("free", "maybe", "neither true nor false"),
        ("free", None, "say if this choice is scored"),
        ("stake", np.nan, "not a finite number"),
        ("stake", "1,5", "not a finite number"),
    ],
)
def test_a_bad_row_is_named(data, column, value, message):
    bad, row = data.astype({column: object}), data.query("participant == 'b' and trial == 7").index
    flipped = bad.loc[row, "light"].map({"on": "off", "off": "on"})
    bad.loc[row, column] = flipped if value == "flip" else value
    with pytest.raises(ValueError, match=f"Participant b, trial 7, column '{column}': .*{message}"):
        efevi.fit(MODELS["agent"], bad, steps=STEPS)


def test_other_slips_are_refused(data, result):
    agent, first = MODELS["agent"], data.index[0]
    for model, table, steps, message in [
        (agent, pd.concat([data, data[:1]]), STEPS, "an earlier row has the same place"),
        (agent, data.drop(columns="stake"), STEPS, "no column 'stake'"),
        (agent, data.assign(choice=data["choice"].drop(first)), STEPS, "after a step without an"),
        (agent, data, [{"action": "choice"}, {"lamp": "light"}], "steps names 'lamp'"),
        (agent, data, None, "no column 'step'"),
        (Likelihood(lambda trials: -1.0, {}, task=TASK), data, STEPS, "not 0 when no choice"),
        (
            Likelihood(lambda t: t.actions * np.ones(2), {}, task=TASK),
            data,
            STEPS,
            "returned shape",
        ),
        (MODELS["logits"], data, STEPS, "give the Likelihood a task"),
        (AgentModel(agent.agent, PRIORS | {"gamma": Normal(1, 1)}), data, STEPS, "gamma=-2.*allow"),
    ]:
        with pytest.raises(ValueError, match=message):
            efevi.fit(model, table, steps=steps)
    fewer = efevi.fit({"other": agent}, data.assign(free=True), steps=STEPS)
    with pytest.raises(ValueError, match="different choices"):
        result | fewer
    with pytest.raises(ValueError, match="strictly between 0 and inf"):
        LogNormal(0, 1)


COIN = Likelihood(
    lambda trials, bias: bias * jnp.ones((TRIALS, 1, 1)) * np.arange(2), {"bias": Normal(0, 2)}
)


def test_recovery_finds_what_was_simulated():
    design = pd.DataFrame({"stake": np.resize([-2.0, -0.5, 0.5, 2.0], TRIALS)})
    recovery = efevi.recover(
        {"agent": MODELS["agent"], "coin": COIN},
        efevi.Simulator(TASK),
        participants=60,
        trials=TRIALS,
        studies=1,
        design=design,
    )
    assert recovery.models["power"].tolist() == [1, 1]
    assert (recovery.parameters["r"] > 0.75).all() and (
        recovery.parameters["coverage"] > 0.88
    ).all()


@pytest.mark.parametrize(("clarity", "error"), [(100, 0.005), (1, 0.06)])
def test_model_selection_matches_the_exact_posterior_by_sampling(clarity, error):
    logs = clarity * np.random.default_rng(1).normal([0, 3, 1], 6, (14, 3))
    found = fitting.select_models(pd.DataFrame(logs, columns=list("abc")))
    shares = np.random.default_rng(2).dirichlet(np.ones(3), 400_000)
    likelihoods = np.exp(logs - logs.max(1, keepdims=True))
    weights = np.prod(shares @ likelihoods.T, 1)
    exceedance = np.bincount(shares.argmax(1), weights) / weights.sum()
    null = likelihoods.mean(1).prod()
    risk = null / (null + weights.mean())
    # The variational answer is the exact one where each person's evidence is clear.
    np.testing.assert_allclose(found["frequency"], weights @ shares / weights.sum(), atol=error / 3)
    np.testing.assert_allclose(found["exceedance"], exceedance, atol=error)
    assert found["omnibus_risk"].iloc[0] == pytest.approx(risk, abs=error)
    protected = (1 - risk) * exceedance + risk / 3
    np.testing.assert_allclose(found["protected_exceedance"], protected, atol=error)
    assert np.abs(protected - exceedance).max() > 0.15


def test_the_samplers_coordinates_keep_the_hierarchical_density(float64, result):
    """The density of the plain model, times the determinant that autodiff finds for the change."""
    design = np.array([[1.0, 0], [1, 1], [1, 1]])
    density = Density(result.of("agent").posteriors, design)

    def plain(position):
        return jnp.concatenate([part.ravel() for part in density.unpack(position)[0]])

    both, gaps = jax.jit(lambda x: (density.unpack(x), jax.jacfwd(plain)(x))), []
    for position in np.random.default_rng(0).normal(size=(5, density.size)):
        ((coefficients, spread, people), log_prior), jacobian = both(position)
        expected = stats.norm.logpdf(coefficients).sum() + stats.halfnorm.logpdf(spread).sum()
        expected += stats.norm.logpdf(people, design @ coefficients, spread).sum()
        gaps.append(log_prior - expected - np.linalg.slogdet(jacobian)[1])
    assert np.ptp(gaps) < 1e-8


def test_the_sampler_finds_a_difference_between_groups():
    pytest.importorskip("numpyro")
    random, people = np.random.default_rng(3), np.arange(23)
    groups = pd.DataFrame({"participant": people, "group": np.where(people % 2, "well", "ill")})
    groups["age"] = random.uniform(20, 70, len(people))
    groups["bias"] = random.normal(1.5 * (people % 2) - 0.04 * (groups["age"] - 45), 0.3)
    table = groups.merge(pd.DataFrame({"trial": range(TRIALS)}), "cross")
    table["choice"] = random.random(len(table)) < special.expit(table["bias"])
    found = efevi.fit(COIN, table, steps=[{"action": "choice"}])
    posterior = fitting.fit_group(found, covariates=["group", "age"], draws=400)
    summary, warnings = fitting.summarise_group(posterior, max_r_hat=1.05)
    effects = summary.set_index("parameter").loc[["bias_effect[group=well]", "bias_effect[age]"]]
    assert warnings == [] and (effects["lower"] * effects["upper"] > 0).all()
    assert (effects["lower"] < [1.5, -0.04]).all() and (effects["upper"] > [1.5, -0.04]).all()
    own = summary.query("parameter == 'bias'")
    assert np.corrcoef(own["estimate"], groups["bias"])[0, 1] > 0.9


@pytest.mark.parametrize(
    ("covariate", "message"),
    [("stake", "must be the same in all"), ("one", "same for everybody"), ("age", "no column")],
)
def test_a_bad_covariate_is_refused(data, covariate, message):
    pytest.importorskip("numpyro")
    found = efevi.fit(MODELS["agent"], data.assign(one=1), steps=STEPS)
    with pytest.raises(ValueError, match=message):
        fitting.fit_group(found, covariates=covariate)


def test_replay_needs_no_pandas():
    code = "import sys, efevi; efevi.replay; assert not {'pandas', 'matplotlib'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)
