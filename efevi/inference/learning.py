"""Dirichlet learning of A, B and D."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from efevi.compilation import compiled
from efevi.errors import check_number, check_option
from efevi.inference.filtering import Action, filter_step, prior_belief, update
from efevi.model.belief import Belief, read_belief
from efevi.model.events import MISSING, Observation, read_action, read_observation
from efevi.model.inputs import per_variable
from efevi.model.model import Model, without_labels
from efevi.probability import logs
from efevi.probability.tables import Sparse
from efevi.pytree import PyTree, Record, is_traced, static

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
                    mask = jnp.asarray(mask) if is_traced(mask) else np.asarray(mask)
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


def learn_step(
    model: Model,
    belief: Belief,
    seen: Observation,
    action: Action,
    learning: Learning,
    first: Model,
) -> Model:
    """`learn` on inputs already read."""
    belief = belief.replace(structure=model.structure.without_labels)
    return _learn(_step_surprise, model, (belief, seen, action), learning, "AB", first)


def learn_trial(
    model: Model, seen: Observation, actions: Array, learning: Learning, first: Model
) -> Model:
    """Learn from a whole trial, so that later evidence corrects earlier beliefs.

    `seen` has time on axis 0, and `actions[t]` follows `seen[t]`.
    """
    names = "ABD" if learning.when == "trial" else "D"
    return _learn(_trial_surprise, model, (seen, actions), learning, names, first)


def _step_surprise(model: Model, belief: Belief, seen: Observation, action: Action) -> Array:
    return filter_step(model, belief, seen, action).free_energy


def _trial_surprise(model: Model, seen: Observation, actions: Array) -> Array:
    def one_step(belief: Belief, event: tuple[Observation, Array]) -> tuple[Belief, Array]:
        belief = filter_step(model, belief, *event)
        return belief, belief.free_energy

    before = jnp.concatenate([jnp.array([MISSING]), actions])[: len(seen.indices)]
    return lax.scan(one_step, prior_belief(model), (seen, before))[1].sum()


def _learn(
    surprise: Callable[..., Array],
    model: Model,
    events: PyTree,
    learning: Learning,
    names: str,
    first: Model,
) -> Model:
    """Update the tables in `names` from ``surprise(model, *events)``, which is −log p(events)."""
    if not (masks := learning.masks(model, names)):
        return model
    models = (without_labels(model), without_labels(first))
    learned = _updated(surprise, *models, events, masks, learning.rate, learning.forgetting)
    return model.with_tables(**learned)


@compiled(static=1, group=lambda surprise, model, *_: model.structure)
def _updated(
    surprise: Callable[..., Array],
    model: Model,
    first: Model,
    events: PyTree,
    masks: Counts,
    rate: Array,
    forgetting: Array,
) -> dict[str, PyTree]:
    """The new tables and counts, by name.

    The expected count of an entry θ is ∂ log p(events) / ∂ log θ.
    """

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
        return -surprise(with_entries(model, varied), *events)

    evidence, expected = jax.value_and_grad(log_evidence)(
        jax.tree.map(jnp.zeros_like, chosen(model))
    )

    def add(counts: Array, new: Array, start: Array, mask: Any) -> Array:
        change = rate * new - forgetting * (counts - start)
        return counts + jnp.where((counts > 0) & (evidence > -jnp.inf) & (mask != 0), change, 0)

    def mean(table: Array, counts: Array, mask: Any) -> Array:
        learns = jnp.any((counts > 0) & (mask != 0), 0)
        return jnp.where(learns, logs.normalise(counts, 0), table)

    counts = jax.tree.map(add, chosen(model, "p"), expected, chosen(first, "p"), masks)
    tables = jax.tree.map(mean, chosen(model), counts, masks)
    learned = with_entries(with_entries(model, tables), counts, "p")
    return {name: getattr(learned, name) for table in masks for name in (table, f"p{table}")}
