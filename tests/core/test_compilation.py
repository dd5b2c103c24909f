"""What selects compiled code, and how much of it is kept."""

from pathlib import Path

import jax
import numpy as np
import pytest
from oracle import Oracle, random_tables

import efevi
from comparisons.long.grids import line, one_hot
from efevi import compilation
from efevi.compilation import CPU_OPTIONS

MAPS = Path("/proc/self/maps")


def labelled(number):
    return efevi.Model(
        [np.eye(3)],
        [line(3, 0)],
        [[0, 0, 1]],
        [one_hot(3, 0)],
        pA=[np.eye(3)],
        states={f"room {number}": [f"{name}{number}" for name in "abc"]},
        outcomes={f"sight {number}": [(name, number) for name in "abc"]},
        actions=[f"left {number}", f"right {number}"],
    )


def test_labels_compile_nothing_and_still_show(compilations):
    def use(number):
        model = labelled(number)
        agent, world = efevi.Agent(model, 2, learning=efevi.Learning()), efevi.Simulator(model)
        plan = efevi.plan(model, horizon=2, novelty=1, planner=efevi.VMP())
        assert plan.action_label == f"right {number}"
        assert {f"Ambiguity(sight {number})", f"Novelty(outcome:sight {number})"} < {*plan.terms}
        episode = next(efevi.run_episodes(agent, world))
        assert episode.moments[-1].belief.named()[f"room {number}"][f"c{number}"] == 1
        assert episode.model.structure == model.structure
        assert efevi.rollout(agent, world).to_frame().action[0] == f"right {number}"
        assert efevi.smooth(model, [[("a", number)]], [])[f"room {number}"][0, 0] == 1

    use(0)
    assert compilations
    compilations.clear()
    for number in range(1, 20):
        use(number)
    assert compilations == []


def test_nearby_horizons_share_code(compilations):
    model = labelled(0)
    plans = [efevi.plan(model, horizon=horizon) for horizon in range(65, 81)]
    assert [plan.policy.shape for plan in plans] == [(horizon,) for horizon in range(65, 81)]
    assert [float(plan.efe) for plan in plans] == pytest.approx([1 - h for h in range(65, 81)])
    assert len(compilations) == 1


def test_a_shared_horizon_gives_the_plan_of_its_own():
    """Horizon 9 runs the code of horizon 10, and its goal is at step 9."""
    tables = random_tables(0, deterministic=True, actions=2)
    tables["C"][0] = np.random.default_rng(0).normal(size=(9, 3))
    model = efevi.Model(
        **tables, goal=np.linspace(0.1, 1, 8).reshape(4, 2), action_prior=[0.3, 0.7]
    )
    truth, plan = (
        Oracle(model).enumerate(9, discount=0.9),
        efevi.plan(model, horizon=9, discount=0.9),
    )
    assert plan.policy.tolist() == truth.policy.tolist()
    np.testing.assert_allclose(plan.action_marginals, truth.marginals, atol=1e-5)
    assert plan.mean_efe == pytest.approx(truth.mean_efe, abs=1e-4)
    assert plan.alternatives.policy.shape == plan.alternatives.terms["Goal"].shape == (2, 9)
    assert plan.states[0].shape == (9, 4)


@pytest.mark.skipif(not MAPS.exists(), reason="Only Linux lists a process's memory maps.")
def test_old_programs_are_freed_and_one_in_use_is_kept(monkeypatch, compilations):
    monkeypatch.setattr(compilation, "_programs", {})
    monkeypatch.setattr(compilation, "MOST_OPERATIONS", 2500)

    def plan(size):
        efevi.plan(efevi.Model([np.eye(size)], [line(size, 0.1)]), horizon=2)
        return len(MAPS.read_text().splitlines())

    maps = [plan(size) for new in range(3, 15) for size in (2, new)]
    assert len(compilations) == 13
    assert maps[-1] - maps[9] < maps[3] - maps[1]


def test_each_size_has_its_options_and_compiles_once(monkeypatch, compilations):
    """Both sizes are in one group. Inside a user's jit there can be no options."""
    used, jit = [], jax.jit

    def spy(function, compiler_options=None):
        used.append(compiler_options)
        return jit(function, compiler_options=compiler_options)

    total = compilation.compiled()(lambda values: values.sum())
    monkeypatch.setattr(jax, "jit", spy)
    for count in (4000, 10**6, 4000, 10**6):
        assert float(total(np.ones(count))) == count
    assert len(compilations) == 2
    assert used[-2:] == [CPU_OPTIONS[2**12], {}]
    assert jit(lambda: total(np.ones(4000)))() == 4000


def test_an_option_that_xla_refuses_is_left_out(monkeypatch):
    options = {"xla_cpu_withdrawn": True, "xla_cpu_scheduler_type": "RENAMED"}
    monkeypatch.setattr(compilation, "CPU_OPTIONS", {np.inf: options})
    assert compilation.compiled()(lambda x: x + 1)(1) == 2
    assert options == {}


def test_optimised_code_agrees_with_the_oracle(monkeypatch):
    """The other tests run without LLVM's optimiser."""
    monkeypatch.setattr(compilation, "_programs", {})
    monkeypatch.setitem(CPU_OPTIONS[2**12], "xla_backend_optimization_level", 1)
    monkeypatch.delitem(CPU_OPTIONS, 2**9, raising=False)
    model = efevi.Model(**random_tables(0))
    truth, plan = Oracle(model).enumerate(3), efevi.plan(model, horizon=3)
    assert plan.policy.tolist() == truth.policy.tolist()
    np.testing.assert_allclose(plan.action_probs, truth.action_probs, atol=1e-5)
