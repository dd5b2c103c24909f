"""NumPyro's NUTS on a hierarchical model, with one compiled step and the chains side by side."""

import math
import threading
from collections.abc import Callable
from functools import partial
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from efevi.compilation import compiled
from efevi.fitting.data import Trials
from efevi.fitting.objective import Objective, on_all_cores
from efevi.fitting.population import Density
from efevi.pytree import PyTree

CHOICES_AT_ONCE = 4096
FIRST_STEP_SIZE = 0.3
UNKNOWN_ENERGY = 1e12


class Sampler:
    """The density is already round, so only the step size adapts during warm-up."""

    def __init__(
        self, objective: Objective, density: Density, warmup: int, draws: int, depth: int
    ) -> None:
        from numpyro.infer.hmc import hmc

        self.objective, self.density, self.warmup, self.draws = objective, density, warmup, draws
        self.depth = depth
        self._start, self._advance = hmc(potential_fn_gen=self._potential, algo="NUTS")

    def _potential(self, trials: Trials) -> Callable[[Array], Array]:
        return partial(self.density.potential, partial(self._log_likelihood, trials))

    def _log_likelihood(self, trials: Trials, points: Array) -> Array:
        objective = self.objective

        def one(point: Array, own: Trials) -> Array:
            return objective.rival.scores(objective.setup, point, own).log_likelihood

        # Taking each slope inside the map keeps the intermediate values of only one batch.
        fixed, both, count = lax.stop_gradient(points), jax.value_and_grad(one), len(points)
        batches = math.ceil(count / objective.rows(CHOICES_AT_ONCE))
        rows = np.arange(count + -count % batches).reshape(batches, -1) % count
        found = lax.map(
            lambda own: jax.vmap(both)(*own), jax.tree.map(itemgetter(rows), (fixed, trials))
        )
        values, slopes = (jnp.concatenate(part)[:count] for part in found)
        return values.sum() + jnp.sum(slopes * (points - fixed))

    def run(
        self, chains: int, seed: int, report: Callable[[], object]
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The positions and the statistics, with axes (chains, draws)."""
        from numpyro.infer.util import ParamInfo

        trials = jax.device_put(self.objective.data.of(self.objective.everybody))
        random, has_stopped = np.random.default_rng(seed), threading.Event()

        @jax.jit
        def begin(position: Array, key: Array) -> PyTree:
            # Any first move of the warm-up is accepted, which saves compiling the density twice.
            start = ParamInfo(position, jnp.full((), UNKNOWN_ENERGY, float), position)
            options = {
                "adapt_mass_matrix": False,
                "trajectory_length": None,
                "max_tree_depth": self.depth,
            }
            return self._start(
                start,
                self.warmup,
                step_size=FIRST_STEP_SIZE,
                rng_key=key,
                model_args=(trials,),
                **options,
            )

        @compiled()
        def step(state: PyTree, trials: Trials) -> PyTree:
            return self._advance(state, (trials,))

        def chain(state: PyTree) -> PyTree:
            kept: list[PyTree] = []
            while len(kept) < self.warmup + self.draws and not has_stopped.is_set():
                state = step(state, trials)
                kept.append(jax.tree.map(np.asarray, (state.z, _statistics(state))))
                report()
            return kept[self.warmup :]

        starts = random.normal(size=(chains, self.density.size))
        keys = random.integers(2**32, size=(chains, 2), dtype=np.uint32)
        states = [step(begin(*start), trials) for start in zip(starts, keys, strict=True)]
        runs = on_all_cores(chain, states, on_exit=has_stopped.set)
        return _stacked([_stacked(run) for run in runs])


def _statistics(state: PyTree) -> dict[str, Array]:
    """By ArviZ's names."""
    return {
        "diverging": state.diverging,
        "energy": state.energy,
        "n_steps": state.num_steps,
        "acceptance_rate": state.accept_prob,
        "step_size": state.adapt_state.step_size,
    }


def _stacked(trees: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)
