"""One model's log-likelihood of one study, for any batch of participants and points."""

import dataclasses
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from efevi.agents.replay import BATCH_SIZE
from efevi.compilation import compiled
from efevi.fitting.data import Data, Trials
from efevi.fitting.rivals import Rival, Scores
from efevi.pytree import PyTree, Result

CHOICES_PER_CALL, MOST_ROWS = 1024, 32
"""A batch is small enough to stay in a processor's cache, and to be shared among the cores."""


class Local(NamedTuple):
    """The log-likelihood at a point, and its shape there."""

    scores: Scores
    slope: Any
    information: Any
    """Fisher's: Σ p ∇log p ∇log pᵀ over the actions of each choice. None without those."""


def _local(rival: Rival, setup: Any, point: Array, trials: Trials) -> Local:
    def at(point: Array) -> tuple[PyTree, Scores]:
        scores = rival.scores(setup, point, trials)
        return (scores.log_likelihood, scores.action_log_probs), scores

    # There are few parameters, and forward mode gives the information too, in far less code.
    (slope, slopes), scores = jax.jacfwd(at, has_aux=True)(point)
    if scores.action_log_probs is None:
        return Local(scores, slope, None)
    chances = jnp.where(trials.scored[..., None], jnp.exp(scores.action_log_probs), 0)[..., None]
    slopes = jnp.where(chances > 0, slopes, 0)
    information = jnp.einsum("tsai,tsaj->ij", chances * slopes, slopes, precision="highest")
    return Local(scores, slope, information)


@compiled(static=2)
def _batched(function: Callable[..., Result], rival: Rival, setup: Any, *rows: PyTree) -> Result:
    return jax.vmap(partial(function, rival, setup))(*rows)


@dataclasses.dataclass(frozen=True, eq=False)
class Objective:
    """A model with the data as it reads them."""

    rival: Rival
    data: Data
    setup: Any
    """The `Setup` of an agent, and else None."""
    x64: bool
    _has_run: set[Any] = dataclasses.field(default_factory=set, repr=False)

    @classmethod
    def of(cls, rival: Rival, data: Data) -> "Objective":
        with data.naming_entries():
            return cls(rival, data, rival.set_up(data.trials), jax.enable_x64.value)

    @property
    def everybody(self) -> np.ndarray:
        return np.arange(len(self.data.layout.participants))

    def local(self, people: np.ndarray, points: np.ndarray) -> Local:
        return self.map(_local, people, points)

    def map(
        self, function: Callable[..., Result], people: np.ndarray, points: np.ndarray
    ) -> Result:
        """``function(rival, setup, point, trials)`` for each pair, in batches of one size."""
        size, count = min(self.rows(CHOICES_PER_CALL), MOST_ROWS), len(people)

        def run(rows: np.ndarray) -> Result:
            trials = self.data.of(people[rows])
            results = _batched(function, self.rival, self.setup, points[rows], trials)
            return jax.tree.map(np.asarray, results)

        batches = np.minimum(np.arange(count + -count % size), count - 1).reshape(-1, size)
        with self.precision():
            # The first call may have to compile, which only one thread should do.
            parts = [] if function in self._has_run else [run(batches[0])]
            parts += on_all_cores(run, batches[len(parts) :])
        self._has_run.add(function)
        return jax.tree.map(lambda *each: np.concatenate(each)[:count], *parts)

    def rows(self, choices: int) -> int:
        """How many participants to take at once, for about so many choices and bounded memory."""
        most = min(choices, BATCH_SIZE // self.setup.plan_size) if self.setup else choices
        return max(1, most // (self.data.length * self.data.trials.actions.shape[1]))

    def precision(self) -> Any:
        """A context in which JAX computes as it did when the fit began."""
        return jax.enable_x64(self.x64)

    def held_out(self) -> "Objective":
        """The same model, scoring only the choices that this one leaves out."""
        return self._scoring(self.data.held_out)

    def _scoring(self, choices: np.ndarray) -> "Objective":
        trials = self.data.trials._replace(scored=choices)
        return dataclasses.replace(self, data=dataclasses.replace(self.data, trials=trials))

    def check(self) -> Local:
        """Refuse data that the model cannot explain at the priors' medians, where it starts."""
        medians = np.zeros((len(self.everybody), len(self.rival.priors)))
        if self.data.held_out.any():
            self.held_out()._checked(medians)
        local = self._checked(medians)
        if local.scores.log_probs is None:
            nothing = self._scoring(np.zeros_like(self.data.held_out))
            if nothing.local(self.everybody, medians).scores.log_likelihood.any():
                raise ValueError(
                    "The Likelihood's sum is not 0 when no choice is scored, so it would count "
                    "forced choices and padding. Sum only where trials.scored is true."
                )
        return local

    def _checked(self, points: np.ndarray) -> Local:
        local, layout = self.local(self.everybody, points), self.data.layout
        is_bad = ~np.isfinite(local.scores.log_likelihood + local.slope.sum(1))
        if local.scores.status is not None:
            is_bad |= local.scores.status.any((1, 2))
        for person in np.flatnonzero(is_bad)[:1]:
            trials = jax.tree.map(lambda x: x[0], self.data.of(np.array([person])))
            with self.data.naming_entries(person):
                self.rival.check(
                    trials, jax.tree.map(partial(np.take, indices=person, axis=0), local.scores)
                )
            raise ValueError(
                f"At the priors' medians, the log-likelihood of participant "
                f"{layout.participants[person]} is {local.scores.log_likelihood[person]}, and its "
                f"gradient {local.slope[person]}. Both must be finite."
            )
        return local


def on_all_cores(
    function: Callable[[Any], Result],
    items: Iterable[Any],
    on_exit: Callable[[], None] = lambda: None,
) -> list[Result]:
    """Map in threads. XLA runs a program of many small kernels on one core, and frees the GIL.

    `on_exit` can tell long calls to stop, since an error or a Ctrl-C waits for those under way.
    """
    x64 = jax.enable_x64.value  # Each thread has its own setting.

    def run(item: Any) -> Result:
        with jax.enable_x64(x64):
            return function(item)

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with ThreadPoolExecutor(cores) as pool:
        try:
            return list(pool.map(run, items))
        finally:
            on_exit()
