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
from efevi.model.containers import unwrap
from efevi.model.counts import CountHistory, first_counts
from efevi.model.events import MISSING, Observation, read_action, read_observation
from efevi.model.inputs import per_variable, table_axes
from efevi.model.labels import aligned
from efevi.model.model import Model, without_labels
from efevi.model.structure import Variable
from efevi.model.validation import check_entries, place_in
from efevi.probability import logs
from efevi.probability.tables import Sparse
from efevi.pytree import PyTree, Record, is_traced, static

Entries = dict[str, dict[int, Array]]
"""By table name, then by the number of the modality or factor."""
MEAN_TOLERANCE = 1e-3


class Learning(Record):
    """How an agent learns the tables that have Dirichlet counts (`pA`, `pB`, `pD` in `Model`).

    Each update sets ``counts += rate × expected − forgetting × (counts − first counts)``, and the
    table to the mean of the result. The first counts are those from before any learning. An entry
    whose count is 0 stays impossible.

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
        modality, and only where `mask`, which broadcasts against its table, is not 0. A mask of
        numbers scales the rate, so that tables and outcomes can learn at rates of their own.
    """

    rate: Any = 1.0
    forgetting: Any = 0.0
    when: Literal["step", "trial"] = static(default="step")
    only: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        check_number("rate", self.rate, 0)
        check_number("forgetting", self.forgetting, 0, 1)
        check_option("when", self.when, ("step", "trial"))
        for name in self.only or ():
            check_option("A key of only", name, ("A", "B", "D"))

    def masks(self, model: Model, names: str) -> dict[str, dict[int, Any]]:
        """The share of the rate at which the entries of each of the tables in `names` learn."""
        chosen: dict[str, dict[int, Any]] = {}
        for name in names:
            given = True if self.only is None else self.only.get(name, {})
            if getattr(given, "ndim", 0) == 0 and not isinstance(given, Mapping | list | tuple):
                masks = [None if c is None else given for c in getattr(model, f"p{name}") or ()]
            else:
                masks = per_variable(model.structure, name, given)
            for place, mask in enumerate(masks):
                if mask is not None:
                    chosen.setdefault(name, {})[place] = _read_mask(model, name, place, mask)
        return chosen

    def check_counts(self, model: Model, names: str = "ABD") -> None:
        """Refuse counts whose mean is not their table, which the first update would erase."""
        for name, masks in self.masks(model, names).items():
            for place, mask in masks.items():
                table, counts = (getattr(model, key)[place] for key in (name, f"p{name}"))
                if not is_traced((table, counts, mask)):
                    axes = table_axes(model.structure, name, place)
                    _check_mean(
                        f"{name}[{place}]", np.asarray(table), np.asarray(counts), mask, axes
                    )


def _check_mean(
    title: str, table: np.ndarray, counts: np.ndarray, mask: np.ndarray, axes: list[Variable]
) -> None:
    drawn = -len(axes)  # A batch of models has more axes in front.
    learns = ((counts > 0) & (mask != 0)).any(drawn, keepdims=True)
    mean = counts / np.where(learns, counts.sum(drawn, keepdims=True), 1)
    if (differs := learns & (np.abs(mean - table) > MEAN_TOLERANCE)).any():
        entry = tuple(np.argwhere(differs)[0])
        raise ValueError(
            f"{title} holds {table[entry]:.4g} at {place_in(axes, entry[drawn:])}, but the mean of "
            f"its counts p{title} is {mean[entry]:.4g} there, so learning would erase the table. "
            f"Give counts in proportion to it, such as 4 * {title}, or set it to their mean."
        )


def _read_mask(model: Model, name: str, place: int, given: Any) -> Any:
    counts, table = getattr(model, f"p{name}"), getattr(model, name)[place]
    if counts is None or counts[place] is None:
        raise ValueError(
            f"{name}[{place}] cannot be learned without counts. Give the model p{name}."
        )
    if isinstance(table, Sparse):
        raise TypeError(f"{name}[{place}] is sparse, and only a dense table can be learned.")
    if given is True:
        return np.ones(())
    title = f"The mask for {name}[{place}]"
    labelled, axes = unwrap(title, given), table_axes(model.structure, name, place)
    # A mask broadcasts as arrays do, so it has the last axes of its table.
    mask = aligned(title, labelled, axes[len(axes) - len(labelled.axes) :])
    sizes = zip(mask.shape[::-1], table.shape[::-1], strict=False)
    if mask.ndim > table.ndim or any(size not in (1, full) for size, full in sizes):
        raise ValueError(
            f"{title} has shape {mask.shape}, which does not broadcast to the table's shape "
            f"{table.shape}."
        )
    check_entries(title, mask, [Variable("", size) for size in mask.shape])
    return mask


def learn(
    model: Model,
    belief: Any,
    observation: Any,
    action: Any = None,
    *,
    learning: Learning | None = None,
    first: Model | None = None,
    same_step: bool = False,
    factorised: bool = False,
) -> Model:
    """Learn A and B from one step. The arguments not described here are those of `update`.

    Parameters
    ----------
    belief
        The belief *before* the action and the observation.
    learning : Learning, optional
    first : Model, optional
        A model whose counts forgetting returns to, in place of those from before any learning.
    """
    if model.pA is None and model.pB is None:
        raise ValueError("learn needs Dirichlet counts. Give the model pA or pB.")
    learning = learning or Learning()
    learning.check_counts(model, "AB")
    seen = read_observation(model.structure, observation)
    taken = None if action is None else read_action(model.structure, action)
    # This raises if the observation is impossible.
    update(model, belief, seen, taken, same_step=same_step, factorised=factorised)
    start = first_counts(model.history) if first is None else {"pA": first.pA, "pB": first.pB}
    return learn_step(model, read_belief(model, belief), seen, taken, learning, start)


def learn_step(
    model: Model,
    belief: Belief,
    seen: Observation,
    action: Action,
    learning: Learning,
    first: Mapping[str, Any],
) -> Model:
    """`learn` on inputs already read. `first` holds the counts that forgetting returns to."""
    belief = belief.replace(structure=model.structure.without_labels)
    return _learn(_step_surprise, model, (belief, seen, action), learning, "AB", first)


def learn_trial(
    model: Model, seen: Observation, actions: Array, learning: Learning, first: Mapping[str, Any]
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
    # The loop around a single action costs more than its second copy of the filter.
    return lax.scan(one_step, prior_belief(model), (seen, before), unroll=len(before) <= 2)[1].sum()


def _learn(
    surprise: Callable[..., Array],
    model: Model,
    events: PyTree,
    learning: Learning,
    names: str,
    first: Mapping[str, Any],
) -> Model:
    """Update the tables in `names` from ``surprise(model, *events)``, which is −log p(events)."""
    if not (masks := learning.masks(model, names)):
        return model
    rates = (learning.rate, learning.forgetting)
    return model.with_tables(
        **_updated(surprise, without_labels(model), first, events, masks, *rates)
    )


@compiled(static=1, group=lambda surprise, model, *_: model.structure)
def _updated(
    surprise: Callable[..., Array],
    model: Model,
    first: Mapping[str, Any],
    events: PyTree,
    masks: Entries,
    rate: Array,
    forgetting: Array,
) -> dict[str, PyTree]:
    """The new tables, counts and history, by name.

    The expected count of an entry θ is ∂ log p(events) / ∂ log θ.
    """

    def log_evidence(shifts: Entries) -> Array:
        varied = {
            name: tuple(
                table * jnp.exp(own[place]) if place in own else table
                for place, table in enumerate(getattr(model, name))
            )
            for name, own in shifts.items()
        }
        return -surprise(model.with_tables(**varied), *events)

    zeros = {n: {p: jnp.zeros_like(getattr(model, n)[p]) for p in own} for n, own in masks.items()}
    evidence, expected = jax.value_and_grad(log_evidence)(zeros)

    learned: dict[str, PyTree] = {"history": dict(model.history or {})}
    for name, own in masks.items():
        key = f"p{name}"
        tables, counts = list(getattr(model, name)), list(getattr(model, key))
        history = list(learned["history"][key])
        for place, mask in own.items():
            learns, start = (counts[place] > 0) & (mask != 0), first[key][place]
            change = rate * mask * expected[name][place] - forgetting * (counts[place] - start)
            change = jnp.where(learns & (evidence > -jnp.inf), change, 0)
            counts[place], history[place] = _added(counts[place], change, start, history[place])
            tables[place] = jnp.where(
                learns.any(0), logs.normalise(counts[place], 0), tables[place]
            )
        learned |= {name: tuple(tables), key: tuple(counts)}
        learned["history"][key] = tuple(history)
    return learned


def _added(
    counts: Array, change: Array, first: Array, history: CountHistory
) -> tuple[Array, CountHistory]:
    """counts + change by Kahan's summation, which carries the rounding error to the next update."""
    change += history.remainder
    total = counts + change
    # Forgetting all but a tiny first count can round to 0, which could never be learned again.
    total = jnp.where((total <= 0) & (counts > 0), first, total)
    return total, history._replace(remainder=change - (total - counts))
