"""What a fitted model believed and expected on each trial, for EEG or eye tracking."""

from functools import partial

import jax
import jax.numpy as jnp
import pandas as pd
from jax import Array
from jax.scipy.special import entr

import efevi
from lexmaze.fitting.choices import (
    NO_DATA,
    Trials,
    Values,
    Worth,
    after_hint,
    button_model,
    counts_of,
    maze_plan,
)
from lexmaze.fitting.likelihood import RUN_ONCE, Rival, in_chunks, reading_codes, worth_in
from lexmaze.gaps import Gaps, gaps_of
from lexmaze.maze import HINTS

BELIEFS = ("validity", "entropy_before", "entropy_after", "vfe_hint", "vfe_feedback")


def regressors_of(
    rival: Rival, predicted: pd.DataFrame, table: pd.DataFrame, trials: Trials, worth: Worth | None
) -> pd.DataFrame:
    """One row per trial. The rival has each trial's estimates, and `predicted` a row per press."""
    steps = predicted.set_index(["step", "trial"]).sort_index()
    values, pressed = rival.values, steps["log_prob"].where(steps["scored"], 0)
    beliefs = in_chunks(_beliefs, values, trials, reading_codes(table["intended"]))
    if rival.maze is None:
        worth = worth or worth_in(values, trials, closed_loop=True)
        gap = worth.hint_over_answer - values["cost_weight"] * trials.cost
        gaps = Gaps(efe=gap, utility=gap, hint_information=0.0, feedback_information=0.0)
    else:
        gaps = in_chunks(partial(_gaps, rival.maze), values, trials)
    return table.assign(
        model=rival.model,
        p_hint=steps.loc[0, "p_1"].to_numpy(),
        p_r1=steps.loc[1, "p_0"].to_numpy(),
        log_likelihood=pressed.groupby("trial").sum().to_numpy(),
        **dict(zip(BELIEFS, beliefs, strict=True)),
        **{f"{name}_gap": gap for name, gap in gaps._asdict().items()},
    )


@partial(jax.jit, compiler_options=RUN_ONCE)
@jax.vmap
def _beliefs(values: Values, trial: Trials, intended: Array) -> tuple[Array, ...]:
    """The regressors that `BELIEFS` names."""
    counts = counts_of(values, trial)
    task = button_model(counts, trial)
    belief = after_hint(task, trial)
    has_feedback = (trial.response != NO_DATA) & (intended != NO_DATA)
    feedback = jnp.where(has_feedback, len(HINTS) + (trial.response != intended), NO_DATA)
    informed = efevi.update(task, belief, [feedback], action=jnp.maximum(trial.response, 0))
    return (
        jnp.trace(counts[1:]) / counts[1:].sum(),
        entr(task.D[1]).sum(),
        entr(belief.marginals[1]).sum(),
        jnp.where(trial.hint == NO_DATA, jnp.nan, belief.free_energy),
        jnp.where(has_feedback, informed.free_energy, jnp.nan),
    )


@partial(jax.jit, static_argnums=0, compiler_options=RUN_ONCE)
def _gaps(maze: str, values: Values, trials: Trials) -> Gaps:
    return jax.vmap(lambda values, trial: gaps_of(maze_plan(values, trial, maze)))(values, trials)
