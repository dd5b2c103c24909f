import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import random_tables

import efevi

pytestmark = pytest.mark.usefixtures("early_merging")

MERGING = efevi.OpenLoop(width=4)


def objective(model, planner, horizon, varied, **settings):
    """A number from the plan, as a function of one step along a fixed direction in `varied`."""

    def moved(table, step):
        direction = np.random.default_rng(1).normal(size=table.shape)
        shifted = table * jnp.exp(step * direction)
        return shifted / shifted.sum(0)

    def value(step):
        tables = {
            name: [moved(t, step) for t in getattr(model, name)] for name in "ABD" if name in varied
        }
        if "C" in varied:
            tables["C"] = [c + step * np.arange(len(c)) for c in model.C]
        weights = {
            name: 0.8 + step for name in ("gamma", "epistemic", "discount") if name in varied
        }
        plan = efevi.plan(
            model.replace(**tables), horizon=horizon, planner=planner, **weights, **settings
        )
        return plan.action_probs[1] + 0.1 * plan.efe

    return value


WEIGHTS = ("C", "gamma", "epistemic", "discount")


@pytest.mark.parametrize(
    ("planner", "horizon", "tables", "varied", "settings"),
    [
        (efevi.VMP(), 5, {"deterministic": True}, ("A", "D", *WEIGHTS), {}),
        (efevi.VMP(form="state", iterations=4), 3, {}, ("A", "B", "D", *WEIGHTS), {}),
        (None, 3, {"coupled": True}, ("A", "B", "D", *WEIGHTS), {}),
        (MERGING, 5, {"deterministic": True}, ("A", *WEIGHTS), {}),
        (MERGING, 5, {}, ("A", *WEIGHTS), {}),
        (efevi.ClosedLoop(rounds=1), 2, {}, ("A", "B", "C", "D", "gamma"), {"epistemic": 0}),
        (efevi.ClosedLoop(backup="softmax", rounds=1), 2, {}, ("A", "B", "D", *WEIGHTS), {}),
        (efevi.ClosedLoop(400, rounds=1), 3, {}, ("A", "B", "D", *WEIGHTS), {}),
    ],
)
def test_gradients_match_finite_differences(float64, planner, horizon, tables, varied, settings):
    value = objective(
        efevi.Model(**random_tables(5, **tables)), planner, horizon, varied, **settings
    )
    both = jax.jit(jax.value_and_grad(value))
    slope = (both(1e-6)[0] - both(-1e-6)[0]) / 2e-6
    assert abs(slope) > 1e-3
    assert both(0.0)[1] == pytest.approx(float(slope), rel=1e-5)


@pytest.mark.parametrize(
    ("planner", "varied"), [(MERGING, "B"), (MERGING, "D"), (efevi.ClosedLoop(), "A")]
)
def test_gradients_that_merging_would_spoil_are_refused(planner, varied):
    value = objective(efevi.Model(**random_tables(5)), planner, 5, varied)
    with pytest.raises(ValueError, match="gradient in"):
        jax.grad(value)(0.0)


@pytest.mark.parametrize("backup", ["max", "softmax"])
def test_closed_loop_gradients_pass_through_beliefs_that_are_equal(float64, backup):
    """Useless looks give equal beliefs, each with a derivative of its own."""
    A = np.dstack([np.full((2, 2), 0.5)] * 2 + [[[0.8, 0.3], [0.2, 0.7]]])
    model = efevi.Model(
        [A],
        [np.dstack([np.eye(2)] * 3)],
        D=[[0.4, 0.6]],
        A_action_dependencies=[[0]],
        reward=[[1, -1, 0], [-1, 1, 0]],
    )
    value = objective(model, efevi.ClosedLoop(24, backup, rounds=1), 4, ("A", "D"))
    both = jax.jit(jax.value_and_grad(value))
    # A small step makes those beliefs differ, so only a wider lattice stays exact.
    wide = jax.jit(objective(model, efevi.ClosedLoop(216, backup), 4, ("A", "D")))
    assert both(0.0)[1] == pytest.approx(float(wide(1e-6) - wide(-1e-6)) / 2e-6, rel=1e-5)


def test_a_closed_loop_gradient_that_turns_out_inexact_is_refused():
    value = objective(efevi.Model(**random_tables(5)), efevi.ClosedLoop(2, rounds=1), 2, "A")
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="only if its plan is exact"):
        jax.grad(value)(0.0).block_until_ready()


@pytest.mark.parametrize("planner", [efevi.VMP(iterations=3), efevi.OpenLoop()])
def test_one_hot_tables_and_a_hard_goal_give_finite_gradients(planner):
    def value(model):
        plan = efevi.plan(model, horizon=4, planner=planner)
        return plan.action_probs[2] + plan.efe

    leaves = jax.tree.leaves(jax.grad(value)(efevi.tasks.tmaze().model))
    assert all(np.isfinite(leaf).all() for leaf in leaves)
    assert any(np.abs(leaf).max() > 0 for leaf in leaves)
