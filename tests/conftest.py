import gc
import os

import jax
import pytest
import shapes

from efevi import compilation

# The tests spend their time compiling small programs, which is quicker without the optimisers.
QUICK_COMPILATION = "--xla_backend_optimization_level=0"
if jax.__version_info__ < (0, 11):  # XLA ends the process at a flag that it does not know.
    QUICK_COMPILATION += " --xla_cpu_use_fusion_emitters=false"
    QUICK_COMPILATION += " --xla_cpu_parallel_codegen_split_count=1"
os.environ.setdefault("XLA_FLAGS", QUICK_COMPILATION)
for options in compilation.CPU_OPTIONS.values():
    options.pop("xla_backend_optimization_level", None)
# The random sweep goes round more programs than a user's process keeps.
compilation.MOST_OPERATIONS *= 2
os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
shapes.check_package("efevi")
jax.config.update("jax_traceback_in_locations_limit", 0)
# Tracing makes millions of small objects, and Python would search them all for cycles too often.
gc.set_threshold(50_000, 20, 100)


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    """Neighbouring tests share compiled code, so each worker takes one long run of them."""
    if config.getoption("dist", "no") == "load":
        config.option.dist = "worksteal"


@pytest.fixture(autouse=True, scope="session")
def private_compile_cache(tmp_path_factory):
    """Commands under test must not write to the user's cache folder.

    This process writes to none, since it would hardly ever read what it wrote.
    """
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(tmp_path_factory.mktemp("jax")))
    jax.config.update("jax_enable_compilation_cache", False)


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def optimised(monkeypatch):
    """Use LLVM's optimiser, for a test that runs its code for longer than it compiles it."""
    for options in compilation.CPU_OPTIONS.values():
        monkeypatch.setitem(options, "xla_backend_optimization_level", 2)


@pytest.fixture
def early_merging(monkeypatch):
    """Let a narrow OpenLoop merge at horizons that are still quick to enumerate."""
    monkeypatch.setattr("efevi.planners.open_loop.planner.UNMERGED_LEAVES_IF_FEW", 16)
    monkeypatch.setattr("efevi.planners.open_loop.planner.UNMERGED_WORK", 0)
    # Code that was compiled under other limits must not be shared.
    monkeypatch.setattr(compilation, "_programs", _EARLY_MERGING_PROGRAMS)


_EARLY_MERGING_PROGRAMS = {}


@pytest.fixture
def compilations():
    """A list that gains the name of each program that JAX lowers for compilation."""
    names = []

    def listen(event, seconds, **about):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            names.append(about["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)
