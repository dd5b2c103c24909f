"""Compiled programs: a bounded number in memory, and JAX's cache of them on disk.

`jax.jit` keeps every program that it has compiled. On a CPU each holds megabytes and hundreds of
memory maps, and the system ends a process that has about 65,000 of those.
"""

import functools
import gc
import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any, Generic

import jax
import platformdirs
from jax.extend.core import Jaxpr, JaxprEqn, find_top_trace

from efevi.executables import Executables, compile_afresh
from efevi.pytree import PyTree, Result

MOST_OPERATIONS = 60_000
"""The traced operations that all programs in memory may have together."""
OPERATIONS_PER_PROGRAM = 200
"""What a program counts for besides its operations."""

# Kernels this short take less time than waking a second thread for them.
_ONE_THREAD = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
# Loops this short gain nothing from vector code, or from a library of matrix products.
_PLAIN_LOOPS: dict[str, Any] = {**_ONE_THREAD, "xla_cpu_experimental_ynn_fusion_type": ""}
if jax.__version_info__ < (0, 11):
    _PLAIN_LOOPS |= {"xla_cpu_use_fusion_emitters": False}
CPU_OPTIONS: dict[float, dict[str, Any]] = {
    2**12: {**_PLAIN_LOOPS, "xla_backend_optimization_level": 1},
    2**18: {**_ONE_THREAD},
    math.inf: {},
}
"""XLA's options for a program, by its *size*: a bound on the entries of its largest array."""


class _OtherSizeError(Exception):
    """The arguments belong with the code of another size, which the exception holds."""


class _Program:
    """One function's code, for any shapes. Dropping it frees that code."""

    def __init__(self, function: Callable[..., PyTree], static: tuple[Hashable, ...]) -> None:
        # The jitted function must not refer to `self`, or only the garbage collector could free it.
        uncounted: list[None] = []

        def traced(*arguments: PyTree) -> PyTree:
            uncounted.append(None)
            return function(*static, *arguments)

        traced.__name__ = function.__name__
        self.plain, self.uncounted = jax.jit(traced), uncounted
        self.operations, self.last_call = 0, 0
        self.by_size: dict[float, Any] = {}
        self.size = min(CPU_OPTIONS)
        self.stored: dict[Hashable, Any] | None = {}

    def use(self, how: Callable[..., Result], arguments: tuple[PyTree, ...]) -> Result:
        """``how(jitted, arguments)``. Only an outermost `jit` may have options."""
        if not is_eager() or not _is_on_cpu():
            return how(self.plain, arguments)
        size = self.size
        while True:
            if size not in self.by_size:
                self.by_size[size] = _with_options(self.plain, size)
            try:
                return how(self.by_size[size], arguments)
            except _OtherSizeError as error:
                size = self.size = error.args[0]
            except jax.errors.JaxRuntimeError as error:
                if not _drop_refused_options(str(error)):
                    raise
                del self.by_size[size]


def is_eager() -> bool:
    """Whether no JAX transformation is under way, not even one that hides no value."""
    return type(find_top_trace(())).__name__ == "EvalTrace"


@functools.cache
def _is_on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def _with_options(plain: Any, size: float) -> Any:
    """A `jit` with the options of one size, which refuses arguments that make another."""

    def of_this_size(*arguments: PyTree) -> PyTree:
        operations = _operations(plain.trace(*arguments).jaxpr)
        arrays = (array for eqn in operations for array in (*eqn.invars, *eqn.outvars))
        largest = max((getattr(array.aval, "size", 0) for array in arrays), default=0)
        if (needed := min(bound for bound in CPU_OPTIONS if largest <= bound)) != size:
            raise _OtherSizeError(needed)
        return plain(*arguments)

    of_this_size.__name__ = plain.__name__
    return jax.jit(of_this_size, compiler_options=CPU_OPTIONS[size])


def _drop_refused_options(message: str) -> bool:
    """XLA's options come and go between its releases. Returns whether the message names one."""
    refused = [(known, name) for known in CPU_OPTIONS.values() for name in known if name in message]
    for known, name in refused:
        del known[name]
    return bool(refused)


_programs: dict[Hashable, _Program] = {}
_calls = itertools.count()
_executables: Executables | None = None


class Compiled(Generic[Result]):
    """A function that compiles itself, and whose code is dropped once it has long been unused."""

    def __init__(
        self, function: Callable[..., Result], static: int, group: Callable[..., Hashable]
    ) -> None:
        self._function, self._static, self._group = function, static, group

    def __call__(self, *arguments: PyTree) -> Result:
        program, traced = self._program(arguments), arguments[self._static :]
        stored = _executables and self._stored(_executables, program, arguments)
        result = stored(*traced) if stored else program.use(_call, traced)
        if program.uncounted:
            program.uncounted.clear()
            operations = _operations(program.plain.trace(*traced).jaxpr)
            program.operations += OPERATIONS_PER_PROGRAM + sum(1 for _ in operations)
            _drop_the_oldest()
        return result

    def trace(self, *arguments: PyTree) -> jax.stages.Traced:
        """What a call would run. The call itself then reuses this trace and its compilation."""
        program = self._program(arguments)
        program.stored = None
        return program.use(_trace, arguments[self._static :])

    def _stored(self, store: Executables, program: _Program, arguments: tuple[PyTree, ...]) -> Any:
        """The code for these shapes from the disk, or None if it cannot be kept there."""
        if program.stored is None or not is_eager():
            return None
        static, traced = arguments[: self._static], arguments[self._static :]
        leaves, layout = jax.tree.flatten(traced)
        kinds = tuple((kind.shape, kind.dtype, kind.weak_type) for kind in map(jax.typeof, leaves))
        if (layout, kinds) not in program.stored:
            question = static, layout, repr(kinds), CPU_OPTIONS
            build = functools.partial(program.use, compile_afresh, traced)
            program.stored[layout, kinds] = store.find(self._function, question, build)
        return program.stored[layout, kinds]

    def _program(self, arguments: tuple[PyTree, ...]) -> _Program:
        static = arguments[: self._static]
        key = (self, static, self._group(*arguments))
        program = _programs.get(key) or _programs.setdefault(key, _Program(self._function, static))
        program.last_call = next(_calls)
        return program


def _call(jitted: Any, arguments: tuple[PyTree, ...]) -> PyTree:
    return jitted(*arguments)


def _trace(jitted: Any, arguments: tuple[PyTree, ...]) -> jax.stages.Traced:
    return jitted.trace(*arguments)


def compiled(
    static: int = 0, group: Callable[..., Hashable] = lambda *arguments: None
) -> Callable[[Callable[..., Result]], Compiled[Result]]:
    """Use in place of `jax.jit` on anything that can be called with ever new shapes.

    The first `static` arguments are hashable, and each new value compiles anew. Programs are
    dropped together if they share those and ``group(*arguments)``, such as a model's structure.
    """
    return lambda function: Compiled(function, static, group)


def _operations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """The operations of a program, with those in its loops and branches."""
    for eqn in jaxpr.eqns:
        yield eqn
        for value in eqn.params.values():
            for part in value if isinstance(value, tuple) else (value,):
                if hasattr(part, "eqns"):
                    yield from _operations(part)


def _drop_the_oldest() -> None:
    """Keep the programs that were called last, up to `MOST_OPERATIONS`, and always the latest."""
    newest_first = sorted(_programs.copy().items(), key=lambda item: -item[1].last_call)
    totals = itertools.accumulate(
        max(p.operations, OPERATIONS_PER_PROGRAM) for _, p in newest_first
    )
    for place, ((key, _), total) in enumerate(zip(newest_first, totals, strict=True)):
        if total > MOST_OPERATIONS * (1 if place else 2):
            _programs.pop(key, None)


def enable_compile_cache() -> None:
    """Turn on JAX's persistent cache, as the commands do. Importing efevi never does.

    The folder is JAX_COMPILATION_CACHE_DIR if that is set, and else the user's cache folder.
    """
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", platformdirs.user_cache_dir("efevi"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


def prepare_for_a_command() -> None:
    """Suit compilation to a process that ends soon, and that will be run again."""
    global _executables
    enable_compile_cache()
    # LLVM's optimiser takes most of a tiny program's compile time, and thousands of calls to pay.
    CPU_OPTIONS[2**9] = {**CPU_OPTIONS[2**12], "xla_backend_optimization_level": 0}
    jax.config.update("jax_traceback_in_locations_limit", 0)
    # The modules live until the end, and tracing makes many small objects but few cycles.
    gc.freeze()
    gc.set_threshold(50_000, 20)
    folder = jax.config.values["jax_compilation_cache_dir"]
    if jax.config.values["jax_enable_compilation_cache"] and folder and "://" not in folder:
        _executables = Executables(Path(folder) / "executables")
