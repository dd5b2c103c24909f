"""What selects compiled code, and how much of it is kept."""

from pathlib import Path

import numpy as np
import pytest
from oracle import Oracle, random_tables

import efevi
from comparisons.long.grids import line, one_hot
from efevi import compilation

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
