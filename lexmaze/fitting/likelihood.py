"""The likelihood of participants' choices, with their own hints and feedback replayed."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from efevi.fitting import Likelihood
from lexmaze.batches import in_batches
from lexmaze.fitting.choices import (
    NO_DATA,
    Trials,
    Values,
    Worth,
    choice_probs,
    lessons,
    log_probability,
    worth_of,
)
from lexmaze.fitting.columns import CONDITIONS
from lexmaze.fitting.files import read_trials
from lexmaze.fitting.parameters import LEARNING, PARAMETERS, free_in, with_defaults
from lexmaze.maze import INITIAL_COUNTS, READINGS, VARIANTS

CHUNK = 128
"""Trials are scored this many at a time, so that every size of study shares one compilation."""
RUN_ONCE: dict[str, Any] = {"xla_backend_optimization_level": 0}
"""For functions that see each trial once, optimising takes longer than it saves."""
_COUNTS = tuple(f"experience_{place}" for place in range(INITIAL_COUNTS.size))


def replay(table: pd.DataFrame) -> Trials:
    """The arrays that `log_likelihood` reads, in the row order of ``read_trials(table)``.

    Each trial carries what its participant has seen so far of its type of cue. As in the study, a
    trial teaches only if it has both a hint and feedback.
    """
    return replay_checked(read_trials(table))


def replay_checked(table: pd.DataFrame) -> Trials:
    """`replay`, for a table that `read_trials` returned."""
    hint, response, intended = (reading_codes(table[n]) for n in ("hint", "response", "intended"))
    teaches = (hint != NO_DATA) & (response != NO_DATA) & (intended != NO_DATA)
    taught = lessons()[hint, intended] * teaches[:, None, None]
    experience = np.zeros_like(taught)
    for rows in table.groupby(["participant", "cue"]).indices.values():
        experience[rows[1:]] = taught[rows[:-1]].cumsum(0)
    asked = table["asked"].fillna(NO_DATA).to_numpy(int)
    conditions = {name: table[name].to_numpy(float) for name in CONDITIONS}
    return Trials(**conditions, asked=asked, hint=hint, response=response, experience=experience)


def reading_codes(column: pd.Series) -> np.ndarray:
    return pd.Index(READINGS).get_indexer(column)


def log_likelihood(
    parameters: Mapping[str, Any], trials: Trials, model: str = "efe", variant: str = "one-hint"
) -> Array:
    """The log-probability of each trial's button presses. Works under `jit`, `vmap` and `grad`.

    Parameters
    ----------
    parameters : dict
        By name, one number or one per trial. Those left out take their typical values.
    trials : Trials
        From `replay`.
    model : "efe", "no-info" or "voi"
    variant : str
        The maze in which the open-loop models plan.

    Returns
    -------
    array, shape (trials,)
    """
    values = with_defaults(parameters, model)
    return _log_likelihood(maze_of(model, variant), values, trials)


@partial(jax.jit, static_argnums=0)
def _log_likelihood(maze: str | None, values: Values, trials: Trials) -> Array:
    return jax.vmap(log_probability)(_probs(maze, values, trials, None), trials)


def maze_of(model: str, variant: str) -> str | None:
    """The variant in which a model plans, or None for the closed-loop model."""
    if variant not in VARIANTS:
        raise ValueError(f"variant must be one of {', '.join(VARIANTS)}, not {variant!r}.")
    return None if model == "voi" else variant


def in_chunks(function: Callable[..., Any], values: Values, trials: Trials, *more: Any) -> Any:
    """Run a compiled function of `CHUNK` trials on any number of them, in double precision."""
    values = {name: np.full(len(trials.prior), value, float) for name, value in values.items()}
    with jax.enable_x64(True):
        return in_batches(function, values, trials, *more, size=CHUNK)


@partial(jax.jit, static_argnums=0, compiler_options=RUN_ONCE)
def _worth(closed_loop: bool, values: Values, trials: Trials) -> Worth:
    return jax.vmap(partial(worth_of, closed_loop=closed_loop))(values, trials)


def worth_in(values: Values, trials: Trials, closed_loop: bool) -> Worth:
    """`worth_of` for many trials."""
    return in_chunks(partial(_worth, closed_loop), values, trials)


@partial(jax.jit, static_argnums=0)
def _probs(maze: str | None, values: Values, trials: Trials, worth: Worth | None) -> Array:
    """`choice_probs` for many trials. Each value is one number, or one per trial."""

    def one(values: Values, trial: Trials, worth: Worth | None) -> Array:
        return choice_probs(values, trial, worth or worth_of(values, trial, maze is None), maze)

    values = {name: jnp.asarray(value, float) for name, value in values.items()}
    axes = {name: 0 if value.ndim else None for name, value in values.items()}
    return jax.vmap(one, (axes, 0, 0))(values, trials, worth)


def probs_in(maze: str | None, values: Values, trials: Trials, worth: Worth) -> np.ndarray:
    """`choice_probs` for any number of trials."""
    return in_chunks(partial(_probs, maze), values, trials, worth)


@dataclasses.dataclass(frozen=True)
class Rival:
    """A model as it is fitted: its free parameters, and `values` for the rest."""

    model: str
    maze: str | None
    free: tuple[str, ...]
    values: Values

    @classmethod
    def of(
        cls, model: str, variant: str, free: Sequence[str] | None, fixed: Mapping[str, float] | None
    ) -> "Rival":
        names = free_in(model, free, fixed or {})
        return cls(model, maze_of(model, variant), names, with_defaults(fixed or {}, model))

    @property
    def fits_learning(self) -> bool:
        """If not, `Worth` is the same at every point and is computed once."""
        return any(name in LEARNING for name in self.free)

    @property
    def likelihood(self) -> Likelihood:
        """The model as efevi fits it, to the table that `columns` gives."""
        return _likelihood(self.maze, self.free, self.fits_learning)

    def columns(self, trials: Trials, worth: Worth | None) -> dict[str, Any]:
        """The numbers of each trial. Fixed values are among them, so that models share code."""
        fields = trials._asdict()
        counts = fields.pop("experience").reshape(-1, len(_COUNTS)).T
        known = worth._asdict() if worth else {}
        return {**fields, **dict(zip(_COUNTS, counts, strict=True)), **known, **self.values}


@functools.cache
def _likelihood(maze: str | None, free: tuple[str, ...], fits_learning: bool) -> Likelihood:
    fields = [name for name in Trials._fields if name != "experience"]
    known = () if fits_learning else Worth._fields

    def logits(recorded: Any, **varied: Array) -> Array:
        columns = recorded.columns
        counts = jnp.stack([columns[name] for name in _COUNTS], 1).reshape(
            -1, *INITIAL_COUNTS.shape
        )
        trials = Trials(**{name: columns[name] for name in fields}, experience=counts)
        worth = Worth(*(columns[name] for name in known)) if known else None
        probs = _probs(maze, {name: columns[name] for name in PARAMETERS} | varied, trials, worth)
        return jnp.log(jnp.maximum(probs, jnp.finfo(probs.dtype).tiny))

    priors = {name: PARAMETERS[name] for name in free}
    return Likelihood(logits, priors, [*fields, *_COUNTS, *known, *PARAMETERS])
