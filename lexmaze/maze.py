"""The lexical T-maze as a labelled model and an environment.

An ambiguous word has two readings. The agent may ask for a hint before it goes through the answer
gate and commits to one. A command names its destination, and does nothing unless that is adjacent.
"""

import functools
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import efevi

COMMANDS = ("target", "R1", "R2", "hint", "answer")
READINGS = ("R1", "R2")
FEEDBACK = ("none", "correct", "incorrect")
HINTS = ("none", "R1", "R2")
VARIANTS = ("continuing", "one-response", "one-hint")
HINT, ANSWER = COMMANDS.index("hint"), COMMANDS.index("answer")

INITIAL_COUNTS = np.array([[0.05, 0.05], [2.4, 1.6], [1.6, 2.4]])
"""The study's Dirichlet counts over (hint shown, intended reading)."""

LINKS = [{"target", "hint"}, {"target", "answer"}, {"answer", "R1"}, {"answer", "R2"}]
_AGAIN = " again"
"""Marks the stages of `one-hint` that follow the hint, so that a second visit can be silent."""


def _next_stage(variant: str, stage: str, command: str) -> str:
    place = stage.removesuffix(_AGAIN)
    if variant != "continuing" and place in (*READINGS, "end"):
        return "end"
    reached = command if {place, command} in LINKS else place
    has_had_hint = variant == "one-hint" and (stage == "hint" or stage != place)
    return reached + _AGAIN if has_had_hint and reached not in READINGS else reached


def _feedback(stage: str, reading: str) -> str:
    return "none" if stage not in READINGS else "correct" if stage == reading else "incorrect"


@functools.cache
def _skeleton(variant: str, x64: bool) -> efevi.Model:
    """The maze with a perfect hint and no preferences, in the float type that JAX is set to."""
    if variant not in VARIANTS:
        raise ValueError(f"variant must be one of {', '.join(VARIANTS)}, not {variant!r}.")
    places = COMMANDS if variant == "continuing" else (*COMMANDS, "end")
    repeats = [place + _AGAIN for place in ("target", "hint", "answer") if variant == "one-hint"]
    return efevi.from_rules(
        states={"stage": [*places, *repeats], "reading": READINGS},
        outcomes={"stage": places, "feedback": FEEDBACK, "hint": HINTS},
        actions=COMMANDS,
        transitions={"stage": lambda stage, action: _next_stage(variant, stage, action)},
        observations={
            "stage": lambda stage: stage.removesuffix(_AGAIN),
            "feedback": _feedback,
            "hint": lambda stage, reading: reading if stage == "hint" else "none",
        },
        prior={"stage": "target"},
    )


def lexical_model(
    validity: Any = None,
    *,
    counts: Any = None,
    correct: Any = 3.0,
    incorrect: Any = -4.0,
    cost: Any = 0.05,
    prior: Any = 0.5,
    variant: str = "continuing",
) -> efevi.Model:
    """The agent's model. The defaults are those of the learning study. Numbers may be traced.

    Parameters
    ----------
    validity : float, optional
        The probability that the hint names the intended reading. Such a model does not learn.
    counts : array, shape (3, 2), optional
        In place of `validity`: Dirichlet counts over (hint shown, intended reading), which the
        model can learn. By default `INITIAL_COUNTS`.
    correct, incorrect : float
        The log-preferences for feedback.
    cost : float
        What each step at the hint costs.
    prior : float
        The probability that R1 is intended.
    variant : str
        ``continuing``: a trial goes on after a response. ``one-response``: it then goes to a silent
        end. ``one-hint``: likewise, and only the first step at the hint shows one.
    """
    if validity is not None and counts is not None:
        raise ValueError("Give validity or counts, not both.")
    for name, chance in {"validity": validity, "prior": prior}.items():
        if isinstance(chance, numbers.Real) and not 0 <= float(chance) <= 1:
            raise ValueError(f"{name} must be a probability from 0 to 1, not {chance}.")
    skeleton = _skeleton(variant, jax.enable_x64.value)
    stages = skeleton.factors[0].size
    at_hint = (np.arange(stages) == HINT)[:, None]
    if validity is None:
        counts = INITIAL_COUNTS if counts is None else counts
        if np.shape(counts) != INITIAL_COUNTS.shape:
            raise ValueError(f"counts must have shape (3, 2), not {np.shape(counts)}.")
        counts = counts if isinstance(counts, jnp.ndarray) else np.asarray(counts, float)
        shown, learned = counts / counts.sum(0), {"hint": at_hint * counts[:, None]}
    else:
        agrees = np.array([[0, 0], [1, 0], [0, 1]])
        shown, learned = validity * agrees + (1 - validity) * agrees[:, ::-1], None
    silent = np.array([1, 0, 0])[:, None, None]
    return skeleton.replace(
        A={"hint": at_hint * shown[:, None] + ~at_hint * silent},
        C={"stage": {"hint": -cost}, "feedback": {"correct": correct, "incorrect": incorrect}},
        D={"reading": [prior, 1 - prior]},
        pA=learned,
    )


def lexical_environment(
    validity: Any = 0.95, *, prior: Any = 0.5, variant: str = "continuing"
) -> efevi.Simulator:
    """The world in which a hint has a true `validity`. A response earns +1 or −1."""
    model = lexical_model(validity, prior=prior, variant=variant)
    reward = np.zeros([factor.size for factor in model.factors])
    reward[[COMMANDS.index(reading) for reading in READINGS]] = 2 * np.eye(2) - 1
    return efevi.Simulator(model, reward)
