"""Check the jaxtyping annotations of a package on every call that the tests make.

Only shapes and dtypes are checked, so that wrong input still reaches the package's own errors.
"""

import functools
import inspect
import sys
import typing

import jax
import jaxtyping
import numpy as np


def check_package(name):
    """Wrap the annotated functions and methods of every module that is already imported."""
    modules = [module for key, module in sys.modules.items() if key.split(".")[0] == name]
    classes = {c for m in modules for c in vars(m).values() if inspect.isclass(c)}
    for owner in [*modules, *(c for c in classes if c.__module__.split(".")[0] == name)]:
        for attribute, value in list(vars(owner).items()):
            if isinstance(value, property) and checked(value.fget) is not value.fget:
                setattr(owner, attribute, property(checked(value.fget)))
            elif inspect.isfunction(value) and checked(value) is not value:
                setattr(owner, attribute, checked(value))


@functools.cache
def checked(function):
    hints = getattr(function, "__annotations__", {})
    hints = {name: hint for name, hint in hints.items() if _has_shapes(hint)}
    if not hints:
        return function
    signature = inspect.signature(function)

    @functools.wraps(function)
    def wrapper(*arguments, **keywords):
        result = function(*arguments, **keywords)
        values = signature.bind(*arguments, **keywords).arguments | {"return": result}
        with jaxtyping.jaxtyped("context"):
            for name in [name for name in hints if name in values]:
                _check(f"{name} of {function.__qualname__}", values[name], hints[name])
        return result

    return wrapper


def _is_array_type(hint):
    return inspect.isclass(hint) and issubclass(hint, jaxtyping.AbstractArray)


def _fields(hint):
    return hint.__annotations__ if inspect.isclass(hint) and hasattr(hint, "_fields") else {}


def _has_shapes(hint):
    parts = [*typing.get_args(hint), *_fields(hint).values()]
    return _is_array_type(hint) or any(map(_has_shapes, parts))


def _check(title, value, hint):
    """The axes of one call must agree with each other, and so must those of one record."""
    if _is_array_type(hint):
        if isinstance(value, np.ndarray | np.generic) and hint.array_type is not np.ndarray:
            value = jax.numpy.asarray(value)
        assert isinstance(value, hint), f"{title} is {jax.typeof(value)}, not {hint.__name__}."
    elif _fields(hint):
        with jaxtyping.jaxtyped("context"):
            for name, part in _fields(hint).items():
                _check(f"{name} in {title}", getattr(value, name), part)
    elif typing.get_origin(hint) is tuple and ... not in typing.get_args(hint):
        for part, part_hint in zip(value, typing.get_args(hint), strict=True):
            _check(title, part, part_hint)
    elif type(None) in typing.get_args(hint) and value is not None:
        _check(title, value, typing.get_args(hint)[0])
