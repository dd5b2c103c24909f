"""The paired learning experiment: agents find out how far the hint can be trusted."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

import efevi
from lexmaze.maze import FEEDBACK, HINT, HINTS, lexical_environment
from lexmaze.study.settings import Settings

_STAGE, _FEEDBACK, _HINT = range(3)
_READING = 1


class Run(NamedTuple):
    """One condition of one variant.

    Attributes
    ----------
    trials : dict of arrays, shape (streams, trials)
        What was recorded: in the study, the measures of `measure_trial`.
    counts : array, shape (streams, 3, 2)
        The counts over (hint shown, intended reading) after the last trial.
    """

    trials: dict[str, Any]
    counts: np.ndarray


def run_experiment(
    settings: Settings, variant: str = "continuing", progress: bool = False
) -> dict[str, Run]:
    """Run both conditions, on the same random numbers and through the same compiled program."""
    return {
        condition: run_condition(settings, variant, validity, measure_trial, progress)
        for condition, validity in settings.validities.items()
    }


def run_condition(
    settings: Settings,
    variant: str,
    validity: float,
    record: Callable[[efevi.Model, efevi.Trajectory], dict[str, Any]],
    progress: bool = False,
) -> Run:
    """Run every stream with a hint of this true `validity`. The agents learn between trials."""
    agent = efevi.Agent(
        settings.model(variant),
        horizon=settings.horizon,
        gamma=settings.gamma,
        planner=efevi.VMP(),
        choose="marginal",
        sample=True,
        alpha=settings.alpha,
    )
    result = efevi.rollout(
        agent,
        lexical_environment(validity, prior=settings.prior, variant=variant),
        steps=settings.steps,
        trials=settings.trials,
        agents=settings.streams,
        seed=settings.seed,
        after_trial=LearnFromFeedback(settings.learning_rate),
        record=record,
        progress=progress,
    )
    return Run(result.trials, result.learned["pA"][_HINT][:, :, HINT].copy())


@dataclasses.dataclass(frozen=True)
class LearnFromFeedback:
    """The paper's rule: pair a trial's first hint with the belief at its first feedback.

    A trial that lacks either teaches nothing. Rules of equal rate share a compiled program.
    """

    rate: float = 1.0

    def __call__(self, model: efevi.Model, trial: efevi.Trajectory) -> efevi.Model:
        hints = trial.observation[:, _HINT]
        shown = _at_first(hints > 0, hints[:, None] == jnp.arange(len(HINTS)))
        reading = _at_first(trial.observation[:, _FEEDBACK] > 0, trial.beliefs[_READING])
        return with_counts(model, hint_counts(model) + self.rate * jnp.outer(shown, reading))


def measure_trial(model: efevi.Model, trial: efevi.Trajectory) -> dict[str, Array]:
    """What is kept of a trial. The first three describe its first decision."""
    feedback, counts = trial.observation[:, _FEEDBACK], hint_counts(model)[1:]
    responded = jnp.any(feedback > 0)
    return {
        "validity": jnp.mean(jnp.diag(counts) / counts.sum(0)),
        "p_hint": trial.action_probs[0, HINT],
        "requested_hint": trial.action[0] == HINT,
        "responded": responded,
        "correct": feedback[jnp.argmax(feedback > 0)] == FEEDBACK.index("correct"),
        "updated": responded & jnp.any(trial.observation[:, _HINT] > 0),
    }


def hint_counts(model: Any) -> Array:
    """A lexical model's counts over (hint shown, intended reading)."""
    return model.pA[_HINT][:, HINT]


def with_counts(model: Any, counts: Array) -> efevi.Model:
    """A lexical model with other counts, and with their mean as its hint likelihood."""
    at_hint = (np.arange(model.factors[_STAGE].size) == HINT)[:, None]
    table = jnp.where(at_hint, (counts / counts.sum(0))[:, None], model.A[_HINT])
    return model.replace(A={"hint": table}, pA={"hint": at_hint * counts[:, None]})


def _at_first(happens: Array, rows: Array) -> Array:
    """The row of the first step at which something happens, or zeros if it never does."""
    return rows[jnp.argmax(happens)] * happens.any()
