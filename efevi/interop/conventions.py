"""pymdp's agent class, and the order in which it lists action sequences."""

import functools
from typing import Any

import numpy as np

from efevi.model.structure import Structure


def agent_class() -> Any:
    """pymdp's `Agent`, or an error that says how to get it."""
    try:
        from pymdp.agent import Agent
    except ImportError as error:
        raise ImportError(
            "efevi.interop needs pymdp 1.0, which is the package inferactively-pymdp, not the one "
            'named pymdp. Install it with: pip install "inferactively-pymdp>=1.0.5,<1.1", or '
            "install efevi with its pymdp extra."
        ) from error
    return Agent


def sequence(index: Any, num_actions: int, length: int) -> np.ndarray:
    """The joint actions of pymdp's policy number `index`, along a new last axis."""
    return np.asarray(index)[..., None] // num_actions ** np.arange(length)[::-1] % num_actions


def policy_table(structure: Structure, length: int) -> np.ndarray:
    """Every sequence, as pymdp lists them: shape (policies, steps, factors)."""
    count = structure.num_actions
    return structure.factor_actions[sequence(np.arange(count**length), count, length)]


def sequence_prior(action_prior: Any, length: int) -> np.ndarray:
    """pymdp's E for actions that are drawn independently at each step."""
    return functools.reduce(np.kron, [np.asarray(action_prior, float)] * length)
