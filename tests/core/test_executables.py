"""The code that commands keep on disk."""

import subprocess
import sys

import jax
import numpy as np
import pytest
from oracle import Oracle, random_tables

import efevi
from efevi import compilation
from efevi.executables import Executables


@pytest.fixture
def start_process(monkeypatch, tmp_path):
    """Forget all code in memory, as a new process would have, and keep the folder."""

    def start():
        monkeypatch.setattr(compilation, "_programs", {})
        monkeypatch.setattr(compilation, "_executables", Executables(tmp_path))

    return start


def assert_plans_rightly(seed, horizon=1):
    model = efevi.Model(**random_tables(seed))
    plan, truth = efevi.plan(model, horizon=horizon), Oracle(model).enumerate(horizon)
    np.testing.assert_allclose(plan.action_probs, truth.action_probs, atol=1e-5)


def test_stored_code_serves_new_values_and_no_other_question(start_process, compilations, tmp_path):
    start_process()
    assert_plans_rightly(0)
    start_process()
    compilations.clear()
    assert_plans_rightly(1)
    assert compilations == []

    assert_plans_rightly(1, horizon=2)
    assert len(compilations) == 1

    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    start_process()
    assert_plans_rightly(2)
    assert len(compilations) == 2


def test_a_node_of_the_users_is_never_stored(start_process, tmp_path):
    """Its code could change while its name stays."""
    start_process()
    model = efevi.Model(**random_tables(0))
    assert efevi.plan(model, horizon=1, nodes=[LastAction(reads="action")]).action == 2
    assert list(tmp_path.iterdir()) == []


class LastAction(efevi.Node):
    def log_message(self, belief, step):
        return 100 * jax.numpy.arange(3.0)


def test_code_is_stored_soundly_when_jaxs_own_cache_already_has_it(tmp_path):
    script = f"""if True:
        import jax, efevi
        from efevi import compilation
        jax.config.update("jax_compilation_cache_dir", {str(tmp_path)!r})
        compilation.prepare_for_a_command()
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        store = compilation._executables
        model = efevi.Model([[[0.9, 0.2], [0.1, 0.8]]], [jax.numpy.eye(2)[..., None]])
        for compilation._executables in (None, store, store):
            compilation._programs.clear()
            assert abs(efevi.update(model, None, [0]).free_energy - 0.597837) < 1e-5
    """
    subprocess.run([sys.executable, "-c", script], check=True)
    assert list((tmp_path / "executables").iterdir())
