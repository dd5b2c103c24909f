"""Call one compiled chunk of a rollout over and over, which bounds memory and shows progress."""

import math
import weakref
from functools import partial

import jax
import numpy as np

from efevi.agents import devices
from efevi.agents.program import Program, changing_tables, check_status
from efevi.errors import MEMORY_LIMIT, check_memory
from efevi.pytree import PyTree

AGENTS_PER_DEVICE = 1024
CHUNK_MEMORY = 2**30
"""The working memory that the agents on one device aim to share."""
_WORKING_MEMORY: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()


class Chunks:
    """A rollout, cut into chunks of `size` agents and `program.trials` trials."""

    def __init__(
        self, program: Program, shared: PyTree, varied: PyTree, agents: int, trials: int
    ) -> None:
        self.program, self.shared, self.varied = program, shared, varied
        self.agents, self.trials = agents, trials
        self.start = changing_tables(varied["model"] if "model" in varied else shared[0].model)
        if "model" not in varied:
            self.start = jax.tree.map(lambda t: np.broadcast_to(t, (agents, *t.shape)), self.start)
        self._split(AGENTS_PER_DEVICE)

    def _split(self, per_device: int) -> None:
        """Make the chunks equal, so that one compilation serves them all."""
        count = math.ceil(self.agents / (per_device * jax.device_count()))
        self.per_device = math.ceil(self.agents / count / jax.device_count())
        self.size = self.per_device * jax.device_count()

    def _rows(self, first: int) -> tuple[PyTree, ...]:
        numbers = np.minimum(np.arange(first, first + self.size, dtype=np.int32), self.agents - 1)
        return numbers, *jax.tree.map(lambda x: np.asarray(x)[numbers], (self.varied, self.start))

    def _allocate(self, traced: jax.stages.Traced) -> tuple[PyTree, PyTree]:
        """Room for what is kept and what is learned, whose shapes tracing gives at no cost."""
        learned, (kept, _) = traced.out_info
        per_agent = self.trials * _bytes(kept, 2) + _bytes(learned, 1)
        check_memory(
            f"The results of {self.agents:,} agents over {self.trials:,} trials",
            self.agents * per_agent,
            "Pass record= to keep only what you need.",
        )
        return _empty(kept, self.agents, self.trials), _empty(learned, self.agents)

    def _fit_in_memory(self, needed: int) -> None:
        each = needed / self.per_device
        check_memory("One agent's trials", each, "Take fewer steps.", 4 * MEMORY_LIMIT)
        if needed > CHUNK_MEMORY:
            self._split(max(1, int(CHUNK_MEMORY / each)))

    def run(self, progress: bool) -> tuple[PyTree, PyTree]:
        """What each trial kept, and what each agent learned."""
        from tqdm import tqdm

        traced = devices.trace(self.program, (*self.shared, np.int32(0)), self._rows(0))
        results, final = self._allocate(traced)
        self._fit_in_memory(_working_memory(traced))
        total, quiet = self.agents * self.trials, None if progress else True
        with tqdm(total=total, unit="trial", delay=3, leave=False, disable=quiet) as bar:
            for first in range(0, self.agents, self.size):
                agents = slice(first, first + self.size)
                numbers, own, learned = self._rows(first)
                for trial in range(0, self.trials, self.program.trials):
                    learned, (kept, status) = devices.map_rows(
                        self.program, (*self.shared, np.int32(trial)), (numbers, own, learned)
                    )
                    check_status(status, first, trial)
                    trials = slice(trial, trial + self.program.trials)
                    jax.tree.map(partial(_store, (agents, trials)), results, kept)
                    bar.update(min(self.size, self.agents - first) * self.program.trials)
                jax.tree.map(partial(_store, agents), final, learned)
        return results, final


def _working_memory(traced: jax.stages.Traced) -> int:
    """In bytes on each device, or 0 if the backend does not say.

    Asking JAX again would take longer than a small rollout.
    """
    if traced.jaxpr not in _WORKING_MEMORY:
        analysis: PyTree = traced.lower().compile().memory_analysis()
        _WORKING_MEMORY[traced.jaxpr] = analysis.temp_size_in_bytes if analysis else 0
    return _WORKING_MEMORY[traced.jaxpr]


def _bytes(tree: PyTree, leading_axes: int) -> int:
    return sum(math.prod(x.shape[leading_axes:]) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _empty(tree: PyTree, *leading: int) -> PyTree:
    return jax.tree.map(lambda x: np.empty((*leading, *x.shape[len(leading) :]), x.dtype), tree)


def _store(where: PyTree, whole: np.ndarray, part: np.ndarray) -> None:
    """The last chunk is padded with copies of the last agent, which are left out."""
    whole[where] = part[: len(whole[where])]
