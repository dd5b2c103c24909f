"""What each rival model makes of one trial. Beliefs and plans are efevi's."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import efevi
from lexmaze.maze import (
    ANSWER,
    FEEDBACK,
    HINT,
    HINTS,
    INITIAL_COUNTS,
    READINGS,
    lexical_model,
)

HORIZON = 4
"""The study's horizon, and the shortest in which a hint can be followed by a response."""
NO_DATA = -1
BUTTONS = (*READINGS, "hint")

Values = Mapping[str, Any]


class Trials(NamedTuple):
    """One trial, or many along axis 0. Readings are 0 and 1, and −1 stands for none.

    Attributes
    ----------
    prior, cost, payoff_correct, payoff_incorrect : float
    asked : int
        1 for a hint, 0 for answering at once.
    hint, response : int
    experience : array, shape (3, 2)
        The counts over (hint shown, intended reading) from earlier trials with this type of cue.
    """

    prior: Any
    cost: Any
    payoff_correct: Any
    payoff_incorrect: Any
    asked: Any
    hint: Any
    response: Any
    experience: Any


class Worth(NamedTuple):
    """Expected payoffs, in points. Of the parameters, only those of learning change them."""

    r1_over_r2: Any
    hint_over_answer: Any
    """Before its cost. Only the closed-loop model reads it."""


def counts_of(values: Values, trial: Trials) -> Array:
    """The Dirichlet counts of the hint table as a trial starts."""
    validity, total = values["initial_validity"], INITIAL_COUNTS[1:, 0].sum()
    shown = total * (validity * np.eye(2) + (1 - validity) * (1 - np.eye(2)))
    first = jnp.concatenate([INITIAL_COUNTS[:1], shown])
    return first + values["learning_rate"] * trial.experience


@functools.cache
def _button_skeleton(precision: np.dtype) -> efevi.Model:
    """Built once for each precision, since a model keeps the one that it was built in."""

    def press(stage: str, action: str) -> str:
        if stage == "word":
            return action
        return action if stage == "hint" and action in READINGS else "end"

    def show(stage: str, reading: str) -> str:
        if stage in READINGS:
            return "correct" if stage == reading else "incorrect"
        return "none"

    return efevi.from_rules(
        states={"stage": (*BUTTONS, "word", "end"), "reading": READINGS},
        outcomes={"screen": (*HINTS, *FEEDBACK[1:])},
        actions=BUTTONS,
        transitions={"stage": press},
        observations={"screen": show},
        prior={"stage": "word"},
    )


def button_model(counts: Any, trial: Trials) -> efevi.Model:
    """`one-hint` cut down to a participant's buttons: no walking, no waiting, and a free hint."""
    skeleton = _button_skeleton(jnp.result_type(float))
    at_hint = (slice(len(HINTS)), BUTTONS.index("hint"))
    screen = jnp.asarray(skeleton.A[0], float).at[at_hint].set(counts / counts.sum(0))
    # Nobody may decline to respond. Payoffs measured from the lower one make that never pay.
    stake = trial.payoff_correct - trial.payoff_incorrect
    return skeleton.replace(
        A={"screen": screen},
        C={"screen": {"correct": stake}},
        D={"reading": [trial.prior, 1 - trial.prior]},
    )


def after_hint(task: efevi.Model, trial: Trials) -> efevi.Belief:
    """The belief from which the participant responds, whether or not a hint was shown."""
    shown = jnp.where(trial.hint == NO_DATA, NO_DATA, trial.hint + 1)
    return efevi.update(task, {"stage": "hint"}, [shown])


def worth_of(values: Values, trial: Trials, closed_loop: bool) -> Worth:
    """What the responses, and if `closed_loop` the hint, are expected to earn."""
    task = button_model(counts_of(values, trial), trial)
    r1, r2 = (trial.payoff_correct - trial.payoff_incorrect) * after_hint(task, trial)["reading"]
    if not closed_loop:
        return Worth(r1 - r2, jnp.zeros(()))
    # One step leads to at most seven beliefs: three hints, and two responses right or wrong.
    plan = efevi.plan(task, horizon=2, epistemic=0, planner=efevi.ClosedLoop(width=7, rounds=1))
    earns = -plan.alternatives.efe
    return Worth(r1 - r2, earns[-1] - earns[:-1].max())


def maze_plan(values: Values, trial: Trials, variant: str) -> efevi.Plan:
    """The study's open-loop plan at the start of a trial."""
    model = lexical_model(
        counts=counts_of(values, trial),
        correct=trial.payoff_correct,
        incorrect=trial.payoff_incorrect,
        cost=values["cost_weight"] * trial.cost,
        prior=trial.prior,
        variant=variant,
    )
    return efevi.plan(
        model,
        horizon=HORIZON,
        gamma=values["gamma"],
        epistemic=values["curiosity"],
        planner=efevi.VMP(),
    )


def choice_probs(values: Values, trial: Trials, worth: Worth, variant: str | None) -> Array:
    """Rows (answer, hint) and (R1, R2), each summing to 1. No `variant` means closed loop."""
    if variant is None:
        net = worth.hint_over_answer - values["cost_weight"] * trial.cost
        asking = values["gamma"] * net
    else:
        probs = maze_plan(values, trial, variant).action_probs
        # A move too improbable to represent must not turn the gradient into NaN.
        log_probs = jnp.log(probs + jnp.sqrt(jnp.finfo(probs.dtype).tiny))
        asking = log_probs[HINT] - log_probs[ANSWER]
    log_odds = jnp.stack([asking + values["hint_bias"], -values["gamma"] * worth.r1_over_r2])
    intended = jax.nn.sigmoid(log_odds[:, None] * np.array([-1, 1]))
    return (1 - values["lapse"]) * intended + values["lapse"] / 2


def log_probability(probs: Array, trial: Trials) -> Array:
    """Of the buttons that were pressed, given `choice_probs`. A missing press adds 0."""
    pressed = jnp.stack([trial.asked, trial.response])
    chances = jnp.where(pressed == 1, probs[:, 1], probs[:, 0])
    return jnp.log(jnp.where(pressed == NO_DATA, 1, chances)).sum()


@functools.cache
def lessons() -> np.ndarray:
    """The counts that a trial adds, by (hint shown, intended reading), at a learning rate of 1.

    Feedback reveals the reading, so what `efevi.learn` adds depends on no belief or parameter.
    """

    def added(hint: Array, intended: Array) -> Array:
        model = lexical_model()
        revealed = {"reading": jax.nn.one_hot(intended, 2), "stage": "target"}
        learned = efevi.learn(model, revealed, {"hint": hint + 1}, action="hint")
        assert learned.pA is not None and model.pA is not None
        place = [modality.name for modality in model.modalities].index("hint")
        return (learned.pA[place] - model.pA[place])[:, HINT]

    every_pair = jax.vmap(jax.vmap(added, (None, 0)), (0, None))
    with jax.enable_x64(True):
        return np.asarray(jax.jit(every_pair)(np.arange(2), np.arange(2)))
