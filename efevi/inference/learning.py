"""Dirichlet learning of A, B and D."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from efevi.errors import check_number, check_option
from efevi.inference.filtering import Action, filter_step, prior_belief, update
from efevi.model.belief import Belief, read_belief
from efevi.model.events import MISSING, Observation, read_action, read_observation
from efevi.model.inputs import per_variable
from efevi.model.model import Model
from efevi.probability import logs
from efevi.probability.tables import Sparse
from efevi.pytree import Record, static

Counts = dict[str, dict[int, Array]]
"""By table name, then by the number of the modality or factor."""


class Learning(Record):
    """How an agent learns the tables that have Dirichlet counts (`pA`, `pB`, `pD` in `Model`).

    Each update sets ``counts += rate × expected − forgetting × (counts − first counts)``, and the
    table to the mean of the result. An entry whose count is 0 stays impossible.

    Parameters
    ----------
    rate : float
    forgetting : float
        The share of what was learned that is lost at each update, from 0 to 1.
    when : "step" or "trial"
        Learn A and B after each observation, or once after the trial from all of its evidence.
        D is always learned after the trial.
    only : dict, optional
        Limit learning to some tables or parts of them. ``{"A": {"hint": mask}}`` learns only that
        modality, and only where `mask`, which broadcasts against its table, is true.
    """

    rate: Any = 1.0
    forgetting: Any = 0.0
    when: Literal["step", "trial"] = static(default="step")
    only: Mapping[str, Mapping[Any, Any]] | None = None

    def __post_init__(self) -> None:
        check_number("rate", self.rate, 0)
        check_number("forgetting", self.forgetting, 0, 1)
        check_option("when", self.when, ("step", "trial"))
        for name in self.only or ():
            check_option("A key of only", name, ("A", "B", "D"))

    def masks(self, model: Model, names: str) -> dict[str, dict[int, Any]]:
        """Where each of the tables in `names` learns."""
        chosen: dict[str, dict[int, Any]] = {}
        for name in names:
            counts = getattr(model, f"p{name}") or ()
            masks = [None if entry is None else True for entry in counts]
            if self.only is not None:
                masks = per_variable(model.structure, name, self.only.get(name, {}))
            for place, mask in enumerate(masks):
                if mask is not None:
                    _check_learnable(model, name, place, mask)
                    chosen.setdefault(name, {})[place] = mask
        return chosen


def _check_learnable(model: Model, name: str, place: int, mask: Any) -> None:
    counts, table = getattr(model, f"p{name}"), getattr(model, name)[place]
    if counts is None or counts[place] is None:
        raise ValueError(
            f"{name}[{place}] cannot be learned without counts. Give the model p{name}."
        )
    if isinstance(table, Sparse):
        raise TypeError(f"{name}[{place}] is sparse, and only a dense table can be learned.")
    sizes = zip(jnp.shape(mask)[::-1], table.shape[::-1], strict=False)
    if jnp.ndim(mask) > table.ndim or any(size not in (1, full) for size, full in sizes):
        raise ValueError(
            f"The mask for {name}[{place}] has shape {jnp.shape(mask)}, which does not broadcast "
            f"to the table's shape {table.shape}."
        )


def learn(
    model: Model,
    belief: Any,
    observation: Any,
    action: Any = None,
    *,
    learning: Learning | None = None,
    first: Model | None = None,
) -> Model:
    """Learn A and B from one step. The first four arguments are those of `update`.

    Parameters
    ----------
    belief
        The belief *before* the action and the observation.
    learning : Learning, optional
    first : Model, optional
        The model whose counts forgetting returns to. Without it nothing is forgotten.
    """
    if model.pA is None and model.pB is None:
        raise ValueError("learn needs Dirichlet counts. Give the model pA or pB.")
    seen = read_observation(model.structure, observation)
    taken = None if action is None else read_action(model.structure, action)
    update(model, belief, seen, taken)  # Raises if the observation is impossible.
    return learn_step(
        model, read_belief(model, belief), seen, taken, learning or Learning(), first or model
    )


@jax.jit
def learn_step(
    model: Model,
    belief: Belief,
    seen: Observation,
    action: Action,
    learning: Learning,
    first: Model,
) -> Model:
    def surprise(varied: Model) -> Array:
        return filter_step(varied, belief, seen, action).free_energy

    return _learned(model, surprise, learning.masks(model, "AB"), learning, first)


@jax.jit
def learn_trial(
    model: Model, seen: Observation, actions: Array, learning: Learning, first: Model
) -> Model:
    """Learn from a whole trial, so that later evidence corrects earlier beliefs.

    `seen` has time on axis 0, and `actions[t]` follows `seen[t]`.
    """

    def surprise(varied: Model) -> Array:
        def one_step(belief: Belief, event: tuple[Observation, Array]) -> tuple[Belief, Array]:
            belief = filter_step(varied, belief, *event)
            return belief, belief.free_energy

        before = jnp.concatenate([jnp.array([MISSING]), actions])[: len(seen.indices)]
        return lax.scan(one_step, prior_belief(varied), (seen, before))[1].sum()

    names = "ABD" if learning.when == "trial" else "D"
    return _learned(model, surprise, learning.masks(model, names), learning, first)


def _learned(
    model: Model,
    surprise: Callable[[Model], Array],
    masks: Counts,
    learning: Learning,
    first: Model,
) -> Model:
    """The expected count of an entry is the derivative of log p(observations) in its log."""
    if not masks:
        return model

    def with_entries(base: Model, entries: Counts, prefix: str = "") -> Model:
        tables = {
            prefix + name: tuple(
                new.get(i, old) for i, old in enumerate(getattr(base, prefix + name))
            )
            for name, new in entries.items()
        }
        return base.with_tables(**tables)

    def chosen(source: Model, prefix: str = "") -> Counts:
        return {name: {i: getattr(source, prefix + name)[i] for i in masks[name]} for name in masks}

    def log_evidence(shifts: Counts) -> Array:
        varied = jax.tree.map(lambda table, shift: table * jnp.exp(shift), chosen(model), shifts)
        return -surprise(with_entries(model, varied))

    evidence, expected = jax.value_and_grad(log_evidence)(
        jax.tree.map(jnp.zeros_like, chosen(model))
    )

    def add(counts: Array, new: Array, start: Array, mask: Any) -> Array:
        change = learning.rate * new - learning.forgetting * (counts - start)
        return counts + jnp.where((counts > 0) & (evidence > -jnp.inf) & (mask != 0), change, 0)

    def mean(table: Array, counts: Array, mask: Any) -> Array:
        learns = jnp.any((counts > 0) & (mask != 0), 0)
        return jnp.where(learns, logs.normalise(counts, 0), table)

    counts = jax.tree.map(add, chosen(model, "p"), expected, chosen(first, "p"), masks)
    tables = jax.tree.map(mean, chosen(model), counts, masks)
    return with_entries(with_entries(model, tables), counts, "p")
