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
        (efevi.ClosedLoop(backup="softmax", rounds=1), 2, {}, WEIGHTS, {}),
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


@pytest.mark.parametrize("planner", [efevi.VMP(iterations=3), efevi.OpenLoop()])
def test_one_hot_tables_and_a_hard_goal_give_finite_gradients(planner):
    def value(model):
        plan = efevi.plan(model, horizon=4, planner=planner)
        return plan.action_probs[2] + plan.efe

    leaves = jax.tree.leaves(jax.grad(value)(efevi.tasks.tmaze().model))
    assert all(np.isfinite(leaf).all() for leaf in leaves)
    assert any(np.abs(leaf).max() > 0 for leaf in leaves)
