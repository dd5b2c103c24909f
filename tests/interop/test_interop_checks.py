import sys
import types
from pathlib import Path

import jax
import numpy as np
import pytest

import efevi
from comparisons import models
from comparisons.__main__ import main
from comparisons.long import held_out
from comparisons.parity import cue_chain, environments, lattice, lexical, long, merged
from comparisons.parity.report import exact_row
from efevi.interop import comparison


def test_the_lexical_grid_agrees_with_pymdps_625_policies(capsys):
    assert lexical.run(horizons=[4])
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("float32", "float64", "state form", "KL control"))


def test_the_state_form_avoids_a_noisy_hint():
    def hint_first(validity, epistemic):
        model = lexical.goal_model(validity)
        return efevi.plan(model, horizon=4, epistemic=epistemic).named_probs["hint"]

    found = [hint_first(1.0, 1.0), hint_first(0.6, 0.0), hint_first(0.6, 1.0)]
    assert found == pytest.approx([0.017, 0.017, 0.009], abs=5e-4)


def test_the_command_fails_if_the_planner_is_slightly_wrong(monkeypatch, capsys):
    def wrong(*arguments, gamma, **options):
        return efevi.plan(*arguments, gamma=1.001 * gamma, **options)

    monkeypatch.setattr(comparison, "plan", wrong)
    monkeypatch.setattr(lexical, "PRECISIONS", ("float32",))
    monkeypatch.setattr(lexical.run, "__defaults__", ([4],))
    assert main([]) == 1
    assert "DISAGREES" in capsys.readouterr().out


def test_the_hook_is_judged_by_pymdp_in_its_graph_world():
    row = environments.hook_row(*models.graph_world(), horizon=3)
    assert row["ok"] and row["exact"] == row["decisions"]


@pytest.mark.parametrize(("first_cue", "is_out_of_sight"), [((0, 3), True), ((0, 1), False)])
def test_pymdps_cue_chain_rows_fail_if_a_cue_is_in_sight(first_cue, is_out_of_sight, monkeypatch):
    task = models.cue_chaining(
        grid_shape=(2, 6),
        cue1_location=first_cue,
        cue2_locations=((1, 3), (0, 5)),
        reward_locations=((1, 4), (1, 5)),
    )
    monkeypatch.setattr(cue_chain, "large_cue_chain", lambda: task)
    monkeypatch.setattr(cue_chain, "OWN_HORIZONS", [1])
    monkeypatch.setattr(cue_chain, "HOOK_HORIZONS", [])
    assert cue_chain.run() == is_out_of_sight


@pytest.mark.parametrize("family", lattice.FAMILIES)
def test_the_exact_lattice_agrees_with_pymdp(family):
    row = lattice.exact_lattice_row("float32", family, range(1))
    assert row["ok"] and row["method"] == "lattice"


def test_the_quick_part_of_the_long_check(monkeypatch):
    families = [held_out.ledge, held_out.moving_target]
    *_, total = long.rows(families, cases=2, seed=0)
    assert total["ok"] and total["method"] == "merged lattice" and total["TV cases"] >= 3

    plan = efevi.plan
    monkeypatch.setattr(efevi, "plan", lambda **case: plan(**case | {"epistemic": 0.0}))
    assert not next(long.rows(families[:1], cases=1, seed=0))["ok"]


def test_a_merged_plan_is_close_but_does_not_count_as_exact(early_merging):
    found = efevi.interop.compare(models.random_model(0, actions=(5,)), horizon=7, gamma=4.0)
    assert found.total_variation <= merged.WORST_LIMIT
    assert not exact_row([found])["ok"]


@pytest.mark.parametrize(
    ("arguments", "module", "expected"),
    [
        (["speed"], "speed", {"out": Path("results")}),
        (["benchmarks", "--only", "hook"], "page", {"out": Path("docs"), "only": ["hook"]}),
    ],
)
def test_the_timing_commands_get_their_options(arguments, module, expected, monkeypatch):
    given = {}
    fake = types.SimpleNamespace(main=given.update)
    monkeypatch.setitem(sys.modules, f"comparisons.benchmarks.{module}", fake)
    assert main(arguments) == 0
    assert given == expected


@pytest.mark.parametrize("make", [models.random_model, models.slippery_grid])
def test_a_seed_fixes_the_model(make):
    jax.tree.map(np.testing.assert_array_equal, make(1), make(1))
    assert not np.array_equal(make(1).B[0], make(2).B[0])
