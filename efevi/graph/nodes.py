"""The nodes of the graph. Each term of expected free energy is one rule, written here once."""

from collections.abc import Mapping
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from efevi.graph.edges import ACTION
from efevi.probability import logs
from efevi.probability.joint import Conditional, Name
from efevi.probability.tables import pick, rearrange
from efevi.pytree import Record, is_traced, static


class Step(Record):
    """Where a node stands in time.

    Attributes
    ----------
    time : int scalar
        0 at the first future step of an episode.
    is_last : bool scalar
        Whether this is the last step of the plan.
    model : Model
        The model that is being planned with. For an agent, it holds what has been learned so far.
    """

    time: Array
    is_last: Array
    model: Any = None


class Node(Record, kw_only=True):
    """A term of the objective: a rule from the belief on some edges to a log-message on them.

    A node adds ``weight × E_belief[log_message]`` to −G at every step. Subclasses are frozen
    dataclasses and pytrees, so their fields can be traced and differentiated.

    Parameters
    ----------
    reads : tuple of str
        Edges, each one of ``"state:FACTOR"``, ``"outcome:MODALITY"``, ``"previous:FACTOR"`` and
        ``"action"``.
    name : str
        Shown in schedules, drawings and `Plan.terms`. The class name by default.
    weight : float

    Attributes
    ----------
    fixed : bool
        Set this on a subclass whose message ignores the belief. It is then given None for the
        belief, and costs far less.
    epistemic : bool
        Set this to read, in the state form, the posterior of the previous iteration.
    """

    reads: tuple[str, ...] = static()
    name: str = static(default="")
    weight: Any = 1.0

    fixed: ClassVar[bool] = False
    epistemic: ClassVar[bool] = False
    sum_product: ClassVar[bool] = False
    """Score log E[exp(message)] in place of E[message]."""
    may_forbid: ClassVar[bool] = True
    """The message can hold −inf."""
    ignores_labels: ClassVar[bool] = False
    """The rule is unchanged by renumbering the first edge, so impossible values can be left out."""

    def __post_init__(self) -> None:
        reads = (self.reads,) if isinstance(self.reads, str) else tuple(self.reads)
        self.__dict__.update(reads=reads, name=self.name or type(self).__name__)

    @property
    def is_constant(self) -> bool:
        """Whether the rule is known to be the same at every step, so that once is enough."""
        return type(self).log_message in (
            Potential.log_message,
            Exploration.log_message,
            Novelty.log_message,
        )

    def log_message(self, belief: Any, step: Step) -> Array:
        """The log-message, with one axis per edge in `reads`, or a scalar.

        `belief` is the joint distribution of those edges, with the same axes.
        """
        raise NotImplementedError(f"{type(self).__name__} must define log_message(belief, step).")


class Potential(Node):
    """A table of log-weights with one axis per edge that it reads. −inf forbids an entry."""

    table: Any
    fixed = True

    def __post_init__(self) -> None:
        super().__post_init__()
        indexes = getattr(self.table, "axes", ())
        if any(list(index) != list(range(len(index))) for index in indexes):
            raise TypeError(
                f"Node {self.name!r} does not know the model, so it cannot match a table's labels. "
                "Put the table in the model's order, and pass it as an array."
            )
        table = self.table if is_traced(self.table) else np.array(self.table, float)
        if isinstance(table, np.ndarray) and not (table < np.inf).all():
            raise ValueError(
                f"The table of node {self.name!r} holds {table[~(table < np.inf)][0]}. "
                "A log-weight must be finite, or -inf to forbid an entry."
            )
        self.__dict__["table"] = jnp.asarray(table, float)

    def log_message(self, belief: None, step: Step) -> Array:
        return self.table


class Preference(Potential):
    """C(y), perhaps with a row per step. Its term is E[C], and not log E[exp C]."""

    @property
    def is_constant(self) -> bool:
        return self.table.ndim == 1

    def log_message(self, belief: None, step: Step) -> Array:
        return self.table if self.table.ndim == 1 else pick(self.table, step.time)


class Goal(Potential):
    """log p̂(x) at the last step. Its term is the log of the probability of meeting the goal."""

    sum_product = True

    def log_message(self, belief: None, step: Step) -> Array:
        return jnp.where(step.is_last, self.table, 0)

    @property
    def chances(self) -> Array:
        """p̂(x)."""
        return jnp.exp(self.table) if self.sum_product else self.table


class GoalReward(Goal):
    """p̂(x) at the last step, so that its term is the probability of meeting the goal."""

    sum_product = False


class Reward(Potential):
    """r(x, u), on the states that a step leaves and its action."""


class Mask(Potential):
    """−inf for the actions that a state forbids."""


class Ambiguity(Potential):
    """−H[p(y | x)], on the edges that an observation reads."""

    epistemic = True


class Exploration(Node):
    """−log q(first edge | the other edges), whose term is the entropy of the prediction."""

    epistemic = True
    may_forbid = False
    ignores_labels = True

    def log_message(self, belief: Array, step: Step) -> Array:
        return logs.surprisal(belief if belief.ndim == 1 else logs.normalise(belief, 0))


class Novelty(Node):
    """Information about a learned table, as pymdp scores it: Σ q(drawn) gain(drawn, x) q(x).

    `table` and `gain` have the variable drawn on axis 0, then the edges that the node reads.
    """

    table: Array
    gain: Array
    may_forbid = False

    def log_message(self, belief: Array, step: Step) -> Array:
        drawn = jnp.tensordot(self.table, belief, belief.ndim, precision="highest")
        return jnp.tensordot(drawn, self.gain, 1, precision="highest")


class TableNode(Conditional):
    """A table of the model. If it reads the action, `columns` has its column for each joint one."""

    columns: Any

    def given(self, known: Mapping[Name, Array]) -> Conditional:
        if ACTION in self.inputs:
            known = {**known, ACTION: pick(jnp.asarray(self.columns), known[ACTION])}
        return super().given(known)

    def by_joint_action(self) -> Conditional:
        """The tables of all joint actions, stacked on a last axis for `vmap`."""
        return Conditional(self.output, self.inputs[:-1], rearrange(self.table, self.per_action))

    def per_action(self, array: Array) -> Array:
        """An array laid out like the table, with a column for each joint action."""
        if ACTION not in self.inputs or self.columns.tolist() == list(range(array.shape[-1])):
            return array  # Picking would only copy it.
        return pick(array, jnp.asarray(self.columns), -1)


class Observation(TableNode):
    """p(y | x', u)."""


class Transition(TableNode):
    """p(x' | x, u)."""
