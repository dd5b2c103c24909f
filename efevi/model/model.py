"""The generative model."""

import dataclasses
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property, wraps
from typing import Any

import jax
from jax import Array

from efevi.errors import check_option
from efevi.model import layout, validation
from efevi.model.containers import Labelled, unwrap
from efevi.model.counts import History, new_history
from efevi.model.inputs import per_variable, read_tables, with_table_labels
from efevi.model.labels import described_by
from efevi.model.structure import Dependencies, Structure, Variable
from efevi.probability.tables import Table
from efevi.pytree import Result

TABLES = ("A", "B", "C", "D", "pA", "pB", "pD", "goal", "reward", "action_prior", "action_mask")
LEAVES = (*TABLES, "history")


@jax.tree_util.register_pytree_node_class
class Model:
    """A factored, discrete generative model in pymdp's layout, without the batch axis.

    A model is validated, immutable and a pytree. Wherever a list has one entry per factor or
    modality, a dictionary by name serves as well for C, D and the counts. Tables that carry labels,
    such as DataFrames, are matched by them.

    Parameters
    ----------
    A : list of tables, shape (outcomes, parent states...)
        p(outcome | states) for each modality. A table is dense or sparse.
    B : list of tables, shape (next state, parent states..., actions)
        p(next state | states, action) for each factor. An uncontrolled factor has one action.
        A table may also be a dictionary of matrices by action.
    C : list of arrays, shape (outcomes,) or (steps, outcomes), optional
        Log-preferences, used as given. −inf forbids an outcome. Row 0 is the first future step.
    D : list of arrays, shape (states,), optional
        The prior over each factor. By default the mean of `pD`, or else uniform.
    A_dependencies, B_dependencies : list of lists, optional
        The parent factors of each table. By default, all factors for A and itself for B.
    B_action_dependencies : list of lists, optional
        The controls that drive each factor, one action axis of B each, so that factors can share
        a control. By default each factor has its own.
    A_action_dependencies : list of lists, optional
        The controls of the last action that each modality depends on, one last axis of A each.
        Before the first action, such a modality can only be missing.
    num_controls : list of int, optional
        The size of each control, needed only if the action axes are already flattened.
    goal : array, one axis per factor in `goal_dependencies`, optional
        The probability that each state at the last step meets the goal.
    reward : array, shape (states of `reward_dependencies`..., joint actions), optional
        What each action pays in the state that it is taken in. It counts as a preference, and a
        `Simulator` pays it.
    action_prior : array, shape (joint actions,), optional
        The prior over the action at every step. An action with prior 0 is never chosen.
    action_mask : bool array, shape (states of `mask_dependencies`..., joint actions), optional
        Which actions each state allows. An action must be allowed in every possible state.
    goal_dependencies, reward_dependencies, mask_dependencies : list, optional
        The factors that the goal, the reward and the mask read. All of them by default.
    pA, pB, pD : list of arrays or None, optional
        Dirichlet counts, shaped like their tables. A table whose entry is None is not learned.
    states, outcomes : dict, optional
        The name of each factor or modality, in order, with its labels (or None).
    actions : list or dict, optional
        The labels of the one control, or the name of each control with its labels.
    """

    A: tuple[Table, ...]
    B: tuple[Table, ...]
    C: tuple[Any, ...] | None
    D: tuple[Array, ...]
    pA: tuple[Any, ...] | None
    pB: tuple[Any, ...] | None
    pD: tuple[Any, ...] | None
    goal: Array | None
    reward: Array | None
    action_prior: Array | None
    action_mask: Array | None
    history: History | None
    structure: Structure

    def __init__(
        self,
        A: Any,
        B: Any,
        C: Any = None,
        D: Any = None,
        *,
        A_dependencies: Any = None,
        A_action_dependencies: Any = None,
        B_dependencies: Any = None,
        B_action_dependencies: Any = None,
        num_controls: Sequence[int] | None = None,
        goal: Any = None,
        goal_dependencies: Any = None,
        reward: Any = None,
        reward_dependencies: Any = None,
        action_prior: Any = None,
        action_mask: Any = None,
        mask_dependencies: Any = None,
        pA: Any = None,
        pB: Any = None,
        pD: Any = None,
        states: Mapping[str, Any] | None = None,
        outcomes: Mapping[str, Any] | None = None,
        actions: Any = None,
    ) -> None:
        keywords = layout.Keywords(
            states=states,
            outcomes=outcomes,
            actions=actions,
            num_controls=num_controls,
            A_dependencies=A_dependencies,
            A_action_dependencies=A_action_dependencies,
            B_dependencies=B_dependencies,
            B_action_dependencies=B_action_dependencies,
            goal_dependencies=goal_dependencies,
            mask_dependencies=mask_dependencies,
            reward_dependencies=reward_dependencies,
        )

        def unwrapped(name: str, tables: Any, each: str) -> list[Labelled]:
            entries = enumerate(validation.as_list(name, tables, each))
            return [unwrap(f"{name}[{place}]", table, keywords.labels) for place, table in entries]

        A, B = unwrapped("A", A, "modality"), unwrapped("B", B, "factor")
        structure = layout.structure_of(
            [table.values for table in A],
            [table.values for table in B],
            keywords.with_defaults(described_by(A, B)),
        )
        values = (A, B, C, D, pA, pB, pD, goal, reward, action_prior, action_mask)
        given = dict(zip(TABLES, values, strict=True))
        structure = with_table_labels(structure, given)
        tables = read_tables(structure, given)
        self.__dict__.update(tables, history=new_history(tables) or None, structure=structure)

    def replace(self, **tables: Any) -> "Model":
        """A copy with new tables, validated like the first, which compiles nothing new.

        A dictionary changes only the factors or modalities that it names, as in
        ``model.replace(C={"feedback": [0, 3, -4]})``. New counts are a new start for forgetting.
        """
        for name, value in tables.items():
            check_option("A table to replace", name, TABLES)
            old = getattr(self, name)
            if isinstance(value, Mapping) and isinstance(old, tuple):
                tables[name] = per_variable(self.structure, name, value, old)
        read = read_tables(self.structure, tables, self.action_mask)
        return self.with_tables(**read, history=self._history_after(tables, new_history(read)))

    def _history_after(self, replaced: Mapping[str, Any], new: History) -> History | None:
        """Counts that `replace` was not given anew keep their history."""
        history = dict(new)
        for name, old in (self.history or {}).items():
            if name not in replaced:
                history[name] = old
            elif name in new:
                given = per_variable(self.structure, name, replaced[name])
                is_kept = map(operator.is_, given, getattr(self, name))
                history[name] = tuple(
                    (old if kept else new[name])[place] for place, kept in enumerate(is_kept)
                )
        return history or None

    def with_tables(self, **tables: Any) -> "Model":
        """A copy with new tables that are already known to be valid."""
        kept = [tables.get(name, self.__dict__[name]) for name in LEAVES]
        return Model.tree_unflatten(tables.get("structure", self.structure), kept)

    @property
    def factors(self) -> tuple[Variable, ...]:
        """The state variables, each with `name`, `size`, `labels`, `label(i)` and `index(x)`."""
        return self.structure.factors

    @property
    def modalities(self) -> tuple[Variable, ...]:
        """The outcome variables."""
        return self.structure.modalities

    @property
    def action(self) -> Variable:
        """The joint action, in pymdp's order: the first control changes slowest."""
        return self.structure.action

    @property
    def num_actions(self) -> int:
        return self.structure.num_actions

    @property
    def A_dependencies(self) -> Dependencies:
        return self.structure.A_dependencies

    @property
    def A_action_dependencies(self) -> Dependencies:
        return self.structure.A_action_dependencies

    @property
    def B_dependencies(self) -> Dependencies:
        return self.structure.B_dependencies

    @cached_property
    def preference_rows(self) -> int:
        """The fewest rows that any per-step C has, or 0 if there is none."""
        return min((len(c) for c in self.C or () if c is not None and c.ndim == 2), default=0)

    @cached_property
    def _remembered(self) -> dict[Hashable, Any]:
        return {}

    def tree_flatten(self) -> tuple[list[Any], Structure]:
        values = self.__dict__
        return [values[name] for name in LEAVES], values["structure"]

    @classmethod
    def tree_unflatten(cls, structure: Structure, tables: Any) -> "Model":
        model = object.__new__(cls)
        model.__dict__.update(zip(LEAVES, tables, strict=True), structure=structure)
        return model

    def __getstate__(self) -> dict[str, Any]:
        """The tables and the structure, without what has been worked out from them."""
        return {name: self.__dict__[name] for name in (*LEAVES, "structure")}

    def __setattr__(self, name: str, value: Any) -> None:
        raise dataclasses.FrozenInstanceError(f"A Model is immutable. Use replace({name}=...).")

    def __repr__(self) -> str:
        def sizes(named: Sequence[Variable]) -> dict[str, int]:
            return {variable.name: variable.size for variable in named}

        return (
            f"Model(factors={sizes(self.factors)}, modalities={sizes(self.modalities)}, "
            f"actions={self.num_actions})"
        )


def remembered(work_out: Callable[..., Result]) -> Callable[..., Result]:
    """Cache ``work_out(model, *hashable)`` on the model, so that the result goes when it does."""

    @wraps(work_out)
    def recall(model: Model, *arguments: Hashable) -> Result:
        results, key = model._remembered, (work_out, arguments)
        if key not in results:
            results[key] = work_out(model, *arguments)
        return results[key]

    return recall


@remembered
def without_labels(model: Model) -> Model:
    """The model as compiled code gets it, so that new labels compile nothing."""
    return model.with_tables(structure=model.structure.without_labels)
