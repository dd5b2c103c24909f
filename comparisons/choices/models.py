"""Rival accounts of the choices in `example`."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import efevi
from comparisons.choices.example import PRIORS, agent
from efevi.fitting import AgentModel, Likelihood, LogitNormal, LogNormal, Normal, Trials

SAFE, COST = 6.0, 1.0
START, STAYED, YES = 0, 1, 1
CONTEXTS = np.array([[0.5, 0.5], [1, 0], [0, 1]])
"""The chance of high and of low, by the cue shown."""


def model_free(trials: Trials, precision: Array, rate: Array) -> Array:
    """Values of staying and asking, and of the gamble in each context, moved toward each payoff."""

    def one_trial(values: tuple[Array, Array], trial: Trials) -> tuple[Any, Array]:
        (first, gamble), (asked, gambled) = values, trial.actions
        context = jnp.asarray(CONTEXTS)[trial.observations[1, 0]]
        payoff = 3.0 * (trial.observations[2, 1] - 1)
        logits = precision * jnp.stack([first, jnp.array([SAFE, context @ gamble])])
        first += rate * (np.arange(2) == asked) * (payoff - COST * asked - first)
        return (first, gamble + rate * gambled * context * (payoff - gamble)), logits

    return jax.lax.scan(one_trial, (jnp.full(2, SAFE), jnp.full(2, SAFE)), trials)[1]


def biased(asking: Array, blind: Array, **others: Any) -> efevi.Agent:
    """Asking, and gambling without the cue, are each liked or disliked for their own sake."""
    plain = agent(**others, epistemic=0, planner=efevi.ClosedLoop())
    reward = jnp.zeros((5, 2, 2)).at[START, :, YES].set(asking).at[STAYED, :, YES].set(blind)
    return plain.replace(model=plain.model.replace(reward=reward))


closed_loop = partial(agent, planner=efevi.ClosedLoop())
MODELS = {
    "model-free": Likelihood(
        model_free, {"precision": LogNormal(0.5, 1.5), "rate": LogitNormal(1 / 6, 1.5)}
    ),
    "closed loop, no information": AgentModel(
        partial(closed_loop, epistemic=0), {name: PRIORS[name] for name in ("count", "worth")}
    ),
    "open loop": AgentModel(agent, PRIORS),
    "closed loop": AgentModel(closed_loop, PRIORS),
    "closed loop, two biases": AgentModel(
        biased,
        {name: PRIORS[name] for name in ("count", "worth", "novelty")}
        | dict.fromkeys(("asking", "blind"), Normal(0, 2)),
    ),
}
