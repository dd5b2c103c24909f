"""Compiled programs: a bounded number in memory, and JAX's cache of them on disk.

`jax.jit` keeps every program that it has compiled. On a CPU each holds megabytes and hundreds of
memory maps, and the system ends a process that has about 65,000 of those.
"""

import functools
import itertools
from collections.abc import Callable, Hashable
from typing import Generic

import jax
import platformdirs
from jax.extend.core import Jaxpr

from efevi.pytree import PyTree, Result

MOST_OPERATIONS = 60_000
"""The traced operations that all programs in memory may have together."""
OPERATIONS_PER_PROGRAM = 200
"""What a program counts for besides its operations."""


class _Program:
    """One `jax.jit`. Dropping it frees its code."""

    def __init__(self, function: Callable[..., PyTree], static: tuple[Hashable, ...]) -> None:
        # The jitted function must not refer to `self`, or only the garbage collector could free it.
        uncounted: list[None] = []

        @functools.wraps(function, assigned=["__name__"], updated=[])
        def traced(*arguments: PyTree) -> PyTree:
            uncounted.append(None)
            return function(*static, *arguments)

        del traced.__wrapped__
        self.run, self.uncounted, self.operations, self.last_call = jax.jit(traced), uncounted, 0, 0


_programs: dict[Hashable, _Program] = {}
_calls = itertools.count()


class Compiled(Generic[Result]):
    """A function that compiles itself, and whose code is dropped once it has long been unused."""

    def __init__(
        self, function: Callable[..., Result], static: int, group: Callable[..., Hashable]
    ) -> None:
        self._function, self._static, self._group = function, static, group

    def __call__(self, *arguments: PyTree) -> Result:
        program, traced = self._program(arguments), arguments[self._static :]
        result = program.run(*traced)
        if program.uncounted:
            program.uncounted.clear()
            program.operations += OPERATIONS_PER_PROGRAM + _count(program.run.trace(*traced).jaxpr)
            _drop_the_oldest()
        return result

    def trace(self, *arguments: PyTree) -> jax.stages.Traced:
        """What a call would run. The call itself then reuses this trace and its compilation."""
        return self._program(arguments).run.trace(*arguments[self._static :])

    def _program(self, arguments: tuple[PyTree, ...]) -> _Program:
        static = arguments[: self._static]
        key = (self, static, self._group(*arguments))
        program = _programs.get(key) or _programs.setdefault(key, _Program(self._function, static))
        program.last_call = next(_calls)
        return program


def compiled(
    static: int = 0, group: Callable[..., Hashable] = lambda *arguments: None
) -> Callable[[Callable[..., Result]], Compiled[Result]]:
    """Use in place of `jax.jit` on anything that can be called with ever new shapes.

    The first `static` arguments are hashable, and each new value compiles anew. Programs are
    dropped together if they share those and ``group(*arguments)``, such as a model's structure.
    """
    return lambda function: Compiled(function, static, group)


def _count(jaxpr: Jaxpr) -> int:
    """The operations of a program, with those in its loops and branches."""
    inner = [part for eqn in jaxpr.eqns for part in jax.tree.leaves(list(eqn.params.values()))]
    return len(jaxpr.eqns) + sum(_count(part) for part in inner if hasattr(part, "eqns"))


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
