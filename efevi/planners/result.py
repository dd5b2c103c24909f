"""The record that every planner returns."""

import dataclasses
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array

from efevi.graph.schedule import Schedule, compile_schedule
from efevi.model.structure import Structure, Variable
from efevi.planners import questions
from efevi.planners.closed_loop.contingent import ContingentPlan
from efevi.planners.methods import PASSES, Method
from efevi.planners.planner import Planner
from efevi.planners.problem import Inputs, Options, graph_of
from efevi.planners.questions import DIAGNOSTICS, Alternatives, Stored, Summary
from efevi.pytree import Record, Result, first_rows, static, visible
from efevi.wiring import labelled_term

if TYPE_CHECKING:
    import networkx as nx


class Plan(Record):
    """A planner's answer. The details, from `action_marginals` on, are computed when first read.

    Actions are joint indices in pymdp's order. Steps past `steps_left` hold the action −1. The
    diagnostics, from `status` to `free_energy`, are plain numbers unless traced or batched.
    """

    _summary: Summary
    _stored: Stored | None
    _inputs: Inputs
    _options: Options = static()
    _structure: Structure = static()
    _horizon: int = static()
    _has_exact_belief: bool = static()

    @property
    def action_probs(self) -> Array:
        """q(u₁), shape (actions,). For `ClosedLoop`, the softmax of γ times the action values."""
        return self._summary.action_probs

    @property
    def log_action_probs(self) -> Array:
        """log q(u₁), which stays finite where `action_probs` only rounds to 0."""
        return self._summary.log_action_probs

    @cached_property
    def policy(self) -> Array:
        """The best sequence, shape (horizon,), with ties broken as `ties` says.

        For `ClosedLoop`, the actions taken if the most probable outcome always follows.
        """
        return self._cut(self._summary.policy)

    @property
    def action(self) -> Array:
        """The first action of `policy`."""
        return self._summary.action

    @cached_property
    def efe(self) -> Array:
        """G of the best plan. Lower is better."""
        efe = self._summary.efe
        return self._compute(questions.efe) if efe is None else efe

    @cached_property
    def _numbers(self) -> Array | np.ndarray:
        return visible(self._summary.diagnostics)

    def _diagnostic(self, name: str, kind: type) -> Any:
        value = self._numbers[..., DIAGNOSTICS.index(name)]
        return (
            kind(value) if isinstance(value, np.ndarray) and not value.ndim else value.astype(kind)
        )

    @property
    def status(self) -> Any:
        """An `efevi.Status`. If it is not OK, `action_probs` is all zeros."""
        return self._diagnostic("status", int)

    @property
    def method(self) -> Any:
        """How the answer was found, such as ``"tree"`` or ``"merged lattice"``.

        It is not available under `jit`. A batch of plans gives an array of names.
        """
        names = np.array([method.name.lower().replace("_", " ") for method in Method])
        name = names[self._diagnostic("method", int)]
        return name if name.ndim else str(name)

    @property
    def mode(self) -> Any:
        """The most probable first action under `action_probs`, with ties broken as for `policy`."""
        return self._diagnostic("mode", int)

    @property
    def exact(self) -> Any:
        """Whether the answer is proved to equal that of full enumeration."""
        return self._diagnostic("exact", bool) & self._has_exact_belief

    @property
    def merged(self) -> Any:
        """The largest share of weight, at any step, on beliefs that did not fit the width."""
        return self._diagnostic("merged", float)

    @property
    def iterations(self) -> Any:
        """How many sweeps were made."""
        return self._diagnostic("iterations", int)

    @property
    def residual(self) -> Any:
        """How much a log-message would change in one more iteration."""
        return self._diagnostic("residual", float)

    @property
    def converged(self) -> Any:
        """Whether `residual` fell to the planner's tolerance. One sweep always has."""
        return self._diagnostic("converged", bool)

    @property
    def goal_chance(self) -> Any:
        """For a planner that puts the goal first, the chance of meeting it. Otherwise 1."""
        return self._diagnostic("goal_chance", float)

    @property
    def free_energy(self) -> Any:
        """−log Z of the graph after each iteration. Traced or batched, the last one is repeated."""
        energies = self._numbers[..., len(DIAGNOSTICS) :]
        return energies[: self.iterations] if type(self.iterations) is int else energies

    @property
    def planner(self) -> Planner:
        """The planner that ran."""
        return self._options.planner

    @property
    def may_fail(self) -> bool:
        """False if nothing is forbidden, so that `status` is OK without waiting to see."""
        return self._options.hints.has_bans

    def without_messages(self) -> "Plan":
        """The same plan in little memory. Each detail of it then solves the problem again."""
        return self.replace(_stored=None)

    def _cut(self, arrays: Result, axis: int = 0) -> Result:
        """Leave out the steps that were compiled past the horizon."""
        axis += self.action.ndim
        return jax.tree.map(lambda array: first_rows(array, self._horizon, axis), arrays)

    def _named(self, terms: dict[str, Array]) -> dict[str, Array]:
        if self._inputs.model.structure == self._structure:
            return terms
        form = self.planner.form_for(self._inputs.model)
        return {labelled_term(name, self._structure, form): terms[name] for name in terms}

    def _compute(self, question: Callable[..., Result]) -> Result:
        stored = self._stored
        if stored is None and not self.action.ndim and not self._options.decides_later:
            # The planner's code is at hand, so no detail need compile it again.
            stored = questions.summarise(self._options, self._inputs)[1]
        asked = (self._options, self._inputs, stored, self._summary.policy)
        return questions.detail(question, self.action.ndim, *asked)

    @cached_property
    def action_marginals(self) -> Array:
        """q(u_t) at every step, shape (horizon, actions)."""
        return self._cut(self._compute(questions.action_marginals))

    @cached_property
    def mean_efe(self) -> Array:
        """The mean of G under the posterior over sequences."""
        return self._compute(questions.mean_efe)

    @cached_property
    def states(self) -> list[Array]:
        """For each factor, its prediction after each step of `policy`, shape (horizon, states)."""
        return self._cut(self._compute(questions.states))

    @cached_property
    def terms(self) -> dict[str, Array]:
        """Each node's share of G at each step of `policy`, by name.

        For `ClosedLoop` these are expectations under the whole contingent plan.
        """
        return self._named(self._cut(self._compute(questions.terms)))

    @cached_property
    def alternatives(self) -> Alternatives:
        """For each first action, its best sequence, its G and its terms."""
        policies, efe, terms = self._compute(questions.alternatives)
        return Alternatives(self._cut(policies, 1), efe, self._named(self._cut(terms, 1)))

    @property
    def is_contingent(self) -> bool:
        """Whether the plan reacts to outcomes, so that `contingent` exists."""
        return self.planner.is_contingent

    @cached_property
    def contingent(self) -> ContingentPlan:
        """The `ContingentPlan` of a `ClosedLoop` planner."""
        if not self.is_contingent:
            raise ValueError("Only ClosedLoop makes a contingent plan. Pass planner=ClosedLoop().")
        return ContingentPlan(self._compute(questions.contingent), self._structure, self._horizon)

    @cached_property
    def graph(self) -> "nx.DiGraph":
        """The time slice that ran, as a networkx graph. For a batch, that of its first plan."""
        inputs = self._inputs
        if self.action.ndim:
            inputs = jax.tree.map(lambda batch: batch[(0,) * self.action.ndim], inputs)
        model = inputs.model.with_tables(structure=self._structure)
        return graph_of(self._options, inputs._replace(model=model))

    @property
    def schedule(self) -> Schedule:
        """The order of the messages in `graph`, and the passes that ran them. Print it."""
        ran = np.unique(self._diagnostic("method", int))
        passes = tuple(line for method in ran for line in PASSES[Method(method)])
        return dataclasses.replace(compile_schedule(self.graph), passes=passes)

    @property
    def _action_variable(self) -> Variable:
        if self.action.ndim:
            raise ValueError("This is a batch of plans. For labels, take one with jax.tree.map.")
        return self._structure.action

    @property
    def action_label(self) -> Any:
        return self._action_variable.label(self.action)

    @property
    def policy_labels(self) -> list[Any]:
        return [self._action_variable.label(u) for u in self.policy.tolist() if u >= 0]

    @property
    def named_probs(self) -> dict[Any, float]:
        """`action_probs` by label."""
        action = self._action_variable
        return {action.label(u): chance for u, chance in enumerate(self.action_probs.tolist())}

    def __repr__(self) -> str:
        if not isinstance(self._numbers, np.ndarray) or self._numbers.ndim > 1:
            return f"Plan(action={self.action!r}, efe={self.efe!r})"
        shown = f"action={self.action_label!r}, efe={float(self.efe):.6g}, exact={self.exact}"
        if not self.converged:
            shown += f", converged=False, residual={self.residual:.2g}"
        return f"Plan({shown})"
