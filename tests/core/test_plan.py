"""The entry point: its checks, its compilation and what importing does."""

import subprocess
import sys

import jax
import numpy as np
import pytest
from oracle import Oracle, random_table, random_tables

import efevi
from lexmaze import lexical_model


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"horizon": 0}, ValueError, "horizon must be a whole number of at least 1"),
        ({"horizon": -2}, ValueError, "horizon"),
        ({"horizon": 2.5}, ValueError, "2.5"),
        ({"horizon": "4"}, TypeError, "horizon"),
        ({"gamma": -1}, ValueError, "gamma must be one finite number of at least 0"),
        ({"gamma": np.nan}, ValueError, "gamma"),
        ({"gamma": np.inf}, ValueError, "gamma"),
        ({"gamma": np.ones(2)}, TypeError, "gamma"),
        ({"discount": 1.1}, ValueError, "between 0 and 1"),
        ({"epistemic": [1, 1]}, ValueError, "2 weights.*3 modalities"),
        ({"epistemic": {"smell": 1}}, ValueError, "no modality 'smell'"),
        ({"planner": "vmp"}, TypeError, r"efevi.VMP\(\)"),
        ({"planner": efevi.VMP}, TypeError, r"efevi.VMP\(\)"),
        ({"steps_left": 0}, ValueError, "steps_left"),
        ({"horizon": 10**9}, ValueError, "GiB.*limit of 4 GiB"),
        ({"horizon": 10**12}, ValueError, "GiB.*limit of 4 GiB"),
        ({"horizon": 30, "planner": efevi.OpenLoop(10**7)}, ValueError, "limit of 4 GiB"),
        ({"horizon": 30, "planner": efevi.ClosedLoop(10**6)}, ValueError, "limit of 4 GiB"),
        ({"memory_limit": 100}, ValueError, "raise memory_limit"),
    ],
)
def test_wrong_settings_are_refused(settings, error, message):
    with pytest.raises(error, match=message):
        efevi.plan(lexical_model(), **{"horizon": 2} | settings)


@pytest.mark.parametrize(
    "build",
    [
        lambda: efevi.VMP(form="both"),
        lambda: efevi.VMP(schedule="random"),
        lambda: efevi.VMP(damping=1),
        lambda: efevi.VMP(iterations=0),
        lambda: efevi.OpenLoop(width=0),
        lambda: efevi.ClosedLoop(backup="mean"),
    ],
)
def test_wrong_planners_are_refused(build):
    with pytest.raises(ValueError, match="must be"):
        build()


def test_too_few_rows_of_c_are_refused_or_reported():
    model = lexical_model().replace(C={"hint": np.zeros((3, 3))})
    with pytest.raises(ValueError, match="3 time rows, but the horizon reaches step 4"):
        efevi.plan(model, horizon=4)
    status = jax.vmap(lambda t: efevi.plan(model, horizon=2, time=t).status)(np.arange(3))
    assert status.tolist() == [0, 0, efevi.Status.OUT_OF_RANGE]


def test_every_action_forbidden_is_an_error_or_a_status():
    model = lexical_model().replace(action_mask=np.zeros((5, 2, 5), bool))
    with pytest.raises(efevi.NoPlanError, match="action_mask"):
        efevi.plan(model, horizon=2)
    plan = jax.jit(lambda: efevi.plan(model, horizon=2))()
    assert plan.status == efevi.Status.NO_PLAN
    assert plan.action_probs.tolist() == [0] * 5


def test_novelty_needs_counts():
    with pytest.raises(ValueError, match="pA or pB"):
        efevi.plan(lexical_model(0.9), horizon=2, novelty=1)


@pytest.mark.parametrize("planner", [None, efevi.VMP(), efevi.ClosedLoop(8, rounds=1)])
def test_new_values_compile_nothing(planner, compilations):
    def run(seed):
        model = efevi.Model(**random_tables(seed, zeros=0.1))
        efevi.plan(
            model,
            horizon=3,
            gamma=1 + seed,
            discount=1 / (1 + seed),
            steps_left=1 + seed,
            planner=planner,
        )

    run(0)
    compilations.clear()
    run(1)
    run(2)
    assert not compilations


def test_the_program_does_not_grow_with_the_horizon():
    model = efevi.Model(**random_tables(0))

    def size(planner, horizon):
        return str(
            jax.make_jaxpr(lambda: efevi.plan(model, horizon=horizon, planner=planner).efe)()
        ).count(" = ")

    for planner in (efevi.VMP(), efevi.OpenLoop(), efevi.ClosedLoop()):
        assert size(planner, 100) == size(planner, 1000)


def test_importing_changes_and_loads_nothing():
    script = """
import sys, jax
before = dict(jax.config.values)
import efevi, lexmaze
from jax._src import xla_bridge
assert dict(jax.config.values) == before
assert not xla_bridge.backends_are_initialized()
print(sorted({"matplotlib", "pandas", "gymnasium", "pymdp", "numpyro", "PIL"} & set(sys.modules)))
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert done.stdout.strip() == "[]"


def test_the_entropies_of_a_large_sensor_are_worked_out_on_the_host():
    rng = np.random.default_rng(0)
    A, B = random_table(rng, (40, 60, 2), zeros=0.3), random_table(rng, (60, 60, 2))
    model = efevi.Model([A], [B], [rng.normal(size=40)], A_action_dependencies=[[0]])
    plan, truth = efevi.plan(model, horizon=2), Oracle(model).enumerate(2)
    assert plan._inputs.entropies[0].shape == (60, 2)
    assert plan.efe == pytest.approx(-truth.scores.max(), abs=1e-5)
    np.testing.assert_allclose(plan.action_probs, truth.action_probs, atol=1e-5)
