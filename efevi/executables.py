"""Compiled code on disk, under a key that is known without tracing.

JAX's own cache is keyed by the lowered program, so each process must trace and lower it again, and
that is most of what a short command does. Here the key is the function, its static arguments, the
shapes of the others, efevi's source and all of JAX's settings.
"""

import contextlib
import hashlib
import io
import math
import os
import pickle
import platform
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np
from jax.experimental import serialize_executable
from jax.stages import Compiled

KNOWN_PACKAGES = ("efevi", "jax", "jaxlib", "numpy", "builtins", "copyreg")
"""Those whose code the key accounts for."""


class _KnownCodeOnly(pickle.Pickler):
    def reducer_override(self, part: Any) -> Any:
        is_code = isinstance(part, type | types.FunctionType)
        if is_code and part.__module__.partition(".")[0] not in KNOWN_PACKAGES:
            raise pickle.PicklingError(f"{part} may have changed since it was compiled.")
        return NotImplemented


class Executables:
    """A folder of compiled programs. Like JAX's cache, it holds code, and must be trusted."""

    def __init__(self, folder: Path) -> None:
        self.folder, source = folder, hashlib.sha256()
        for path in sorted(Path(__file__).parent.rglob("*.py")):
            source.update(path.read_bytes())
        processor = platform.node(), np.show_config("dicts").get("SIMD Extensions")
        versions = sys.version, jax.__version__, jaxlib.__version__, np.__version__
        self.origin = source.hexdigest(), processor, versions, os.environ.get("XLA_FLAGS")

    def find(
        self, function: Callable[..., Any], question: object, build: Callable[[], Compiled]
    ) -> Compiled | None:
        """A function's code for a question, built and stored if need be. None if it cannot be."""
        name = f"{function.__module__}.{function.__qualname__}"
        is_known = name.startswith("efevi.") and "<" not in name
        is_plain = jax.default_backend() == "cpu" and jax.device_count() == 1
        if not is_known or not is_plain or jax.config.values["jax_disable_jit"]:
            return None
        if (key := self._key((name, question))) is None:
            return None
        path = self.folder / key
        with contextlib.suppress(Exception):  # A missing or damaged file is only made again.
            content = path.read_bytes()
            if content[:32] == hashlib.sha256(content[32:]).digest():
                return serialize_executable.deserialize_and_load(*pickle.loads(content[32:]))
        code = build()
        with contextlib.suppress(Exception):  # The command works without its cache.
            content = pickle.dumps(serialize_executable.serialize(code))
            self.folder.mkdir(parents=True, exist_ok=True)
            draft = path.with_suffix(f".{os.getpid()}")
            draft.write_bytes(hashlib.sha256(content).digest() + content)
            draft.replace(path)
        return code

    def _key(self, question: object) -> str | None:
        pickler = _KnownCodeOnly(described := io.BytesIO())
        pickler.fast = True  # Equal values then give equal bytes, whichever objects they share.
        try:
            pickler.dump((question, self.origin, repr(sorted(jax.config.values.items()))))
        except (pickle.PicklingError, AttributeError, TypeError, ValueError):
            return None
        return hashlib.sha256(described.getvalue()).hexdigest()


def compile_afresh(jitted: Any, arguments: tuple[Any, ...]) -> Compiled:
    """Compile past JAX's own cache, since code that was loaded from it cannot be stored again.

    An option at its default value gives the program a key of its own, under which none is written.
    """
    setting = "jax_persistent_cache_min_compile_time_secs"
    usual = jax.config.values[setting]
    jax.config.update(setting, math.inf)
    try:
        return jitted.lower(*arguments).compile({"xla_embed_ir_in_executable": False})
    finally:
        jax.config.update(setting, usual)
