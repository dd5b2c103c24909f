"""Keep compiled code on disk between runs."""

import jax
import platformdirs


def enable_compile_cache() -> None:
    """Turn on JAX's persistent cache, as the commands do. Importing efevi never does.

    The folder is JAX_COMPILATION_CACHE_DIR if that is set, and else the user's cache folder.
    """
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", platformdirs.user_cache_dir("efevi"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
