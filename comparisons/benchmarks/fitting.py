"""Fitting the lexical T-maze: one likelihood gradient beside pymdp's, and the default fit."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from comparisons.benchmarks.timing import Seconds, Timing, clock, compare
from lexmaze import fitting, lexical_model
from lexmaze.maze import ANSWER, HINT, INITIAL_COUNTS

POINT = {"gamma": 3.0, "cost_weight": 1.5, "hint_bias": 0.5, "learning_rate": 0.7, "lapse": 0.03}
Parameters = Mapping[str, Any]


def efevi_log_likelihood(parameters: Parameters, trials: fitting.Trials) -> Array:
    return fitting.log_likelihood(parameters, trials).sum()


def pymdp_log_likelihood(parameters: Parameters, trials: fitting.Trials) -> Array:
    """The same sum for the model `efe`, with pymdp scoring all trials as one batch.

    pymdp gets the same short cuts: counts summed beforehand, and one step for the response.
    """
    count, maze = len(trials.prior), lexical_model(variant="one-hint")

    def tables(trial: fitting.Trials) -> tuple[list[Array], ...]:
        model = lexical_model(
            counts=INITIAL_COUNTS + parameters["learning_rate"] * trial.experience,
            correct=trial.payoff_correct,
            incorrect=trial.payoff_incorrect,
            cost=parameters["cost_weight"] * trial.cost,
            prior=trial.prior,
            variant="one-hint",
        )
        assert model.C is not None
        C = [*model.C[:2], np.zeros(len(INITIAL_COUNTS))]  # No hint is preferred to another.
        return jax.tree.map(jnp.asarray, (list(model.A), list(model.B), C, list(model.D)))

    A, B, C, D = jax.vmap(tables)(trials)

    def first_actions(belief: list[Array], horizon: int) -> Array:
        from pymdp.agent import Agent

        agent = Agent(
            A,
            B,
            C,
            D,
            A_dependencies=[list(parents) for parents in maze.A_dependencies],
            policy_len=horizon,
            gamma=jnp.full(count, parameters["gamma"]),
            batch_size=count,
        )
        q_pi, _ = agent.infer_policies([marginal[:, None] for marginal in belief])
        return q_pi.reshape(count, maze.num_actions, -1).sum(-1)

    evidence = A[2][jnp.arange(count), trials.hint + 1, HINT]
    reading = D[1] * jnp.where(trials.hint[:, None] < 0, 1, evidence)
    gate = jax.nn.one_hot(jnp.full(count, ANSWER), D[0].shape[1])
    moves = first_actions(D, 4)[:, [ANSWER, HINT]] * jnp.exp(parameters["hint_bias"] * np.arange(2))
    responses = first_actions([gate, reading / reading.sum(1, keepdims=True)], 1)[:, 1:3]

    def score(weights: Array, pressed: Array) -> Array:
        chances = weights[jnp.arange(count), pressed] / weights.sum(1)
        chances = (1 - parameters["lapse"]) * chances + parameters["lapse"] / 2
        return jnp.where(pressed < 0, 0, jnp.log(chances)).sum()

    return score(moves, trials.asked) + score(responses, trials.response)


def _gradient(function: Callable[..., Array], trials: fitting.Trials) -> Callable[[], Any]:
    compiled = jax.jit(jax.value_and_grad(function))
    inputs = jax.tree.map(jnp.asarray, (POINT, trials))
    return lambda: compiled(*inputs)


def _default_fit() -> Seconds:
    """The whole command in a new process: first with an empty compile cache, then again."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        fitting.simulate(40, 120).to_csv(folder / "simulated.csv", index=False)
        command = [sys.executable, "-m", "lexmaze", "fit", "simulated.csv", "--out", "fit"]
        settings = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(folder / "cache")}

        def run() -> None:
            subprocess.run(command, cwd=folder, env=settings, check=True, capture_output=True)

        return Seconds(cold=clock(run), warm=clock(run))


def measure() -> list[Timing]:
    trials = fitting.replay(fitting.simulate(1, 120))
    return [
        compare(
            "One likelihood gradient, 120 trials",
            lambda: _gradient(efevi_log_likelihood, trials),
            lambda: _gradient(pymdp_log_likelihood, trials),
            note="Value and gradient in five parameters, batched over trials under one jit.",
        ),
        Timing(
            "lexmaze fit, 40 participants × 120 trials",
            _default_fit(),
            note="The whole command. Warm is a second run, with the compile cache filled.",
        ),
    ]
