"""The record that every planner returns."""

import dataclasses
from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax
import networkx as nx
import numpy as np
from jax import Array

from efevi.graph.schedule import Schedule, compile_schedule
from efevi.planners import answers
from efevi.planners.answers import Alternatives, Summary
from efevi.planners.closed_loop.contingent import ContingentPlan
from efevi.planners.methods import PASSES, Method
from efevi.planners.request import Options, Request, graph_of
from efevi.pytree import visible


@jax.tree_util.register_pytree_node_class
class Plan:
    """A planner's answer. Everything not listed under Attributes is computed when first read.

    Actions are joint indices in pymdp's order. Steps past `steps_left` hold the action −1.

    Attributes
    ----------
    action_probs : array, shape (actions,)
        q(u₁). For `ClosedLoop`, the softmax of γ times the action values.
    policy : int array, shape (horizon,)
        The best sequence, with ties broken as `ties` says. For `ClosedLoop`, the
        actions taken if the most probable outcome always follows.
    action : int scalar
        The first action of `policy`.
    efe : scalar
        G of the best plan. Lower is better.
    """

    def __init__(self, options: Options, request: Request, summary: Summary) -> None:
        self._options, self._request = options, request
        self.action_probs, self.policy, self.action, self.efe, self._diagnostics = summary

    @cached_property
    def _numbers(self) -> Any:
        return visible(self._diagnostics)

    def _diagnostic(self, place: int, kind: type) -> Any:
        value = self._numbers[..., place]
        return (
            kind(value) if isinstance(value, np.ndarray) and not value.ndim else value.astype(kind)
        )

    @property
    def status(self) -> Any:
        """An `efevi.Status`. If it is `NO_PLAN`, `action_probs` is all zeros."""
        return self._diagnostic(answers.STATUS, int)

    @property
    def method(self) -> Any:
        """How the answer was found, such as ``"tree"`` or ``"merged lattice"``.

        It is not available under `jit`. A batch of plans gives an array of names.
        """
        names = np.array([method.name.lower().replace("_", " ") for method in Method])
        name = names[self._diagnostic(answers.METHOD, int)]
        return name if name.ndim else str(name)

    @property
    def mode(self) -> Any:
        """The most probable first action under `action_probs`, with ties broken as for `policy`."""
        return self._diagnostic(answers.MODE, int)

    @property
    def exact(self) -> Any:
        """Whether the answer is proved to equal that of full enumeration."""
        return self._diagnostic(answers.EXACT, bool)

    @property
    def merged(self) -> Any:
        """The largest share of weight, at any step, on beliefs that did not fit the width."""
        return self._diagnostic(answers.MERGED, float)

    @property
    def iterations(self) -> Any:
        """How many sweeps were made."""
        return self._diagnostic(answers.ITERATIONS, int)

    @property
    def residual(self) -> Any:
        """How much a log-message would change in one more iteration."""
        return self._diagnostic(answers.RESIDUAL, float)

    @property
    def converged(self) -> Any:
        return self.residual <= getattr(self.planner, "tolerance", np.inf)

    @property
    def free_energy(self) -> Any:
        """−log Z of the graph after each iteration. Traced or batched, the last one is repeated."""
        energies = self._numbers[..., answers.FREE_ENERGY :]
        return energies[: self.iterations] if type(self.iterations) is int else energies

    @property
    def planner(self) -> Any:
        """The planner that ran."""
        return self._options.planner

    def _compute(self, compute: Callable[..., Any], *inputs: Any) -> Any:
        return answers.detail(compute, self.efe.ndim, self._options, self._request, *inputs)

    @cached_property
    def action_marginals(self) -> Array:
        """q(u_t) at every step, shape (horizon, actions)."""
        return self._compute(answers.action_marginals)

    @cached_property
    def mean_efe(self) -> Array:
        """The mean of G under the posterior over sequences."""
        return self._compute(answers.mean_efe)

    @cached_property
    def states(self) -> list[Array]:
        """For each factor, its prediction after each step of `policy`, shape (horizon, states)."""
        return self._compute(answers.states, self.policy)

    @cached_property
    def terms(self) -> dict[str, Array]:
        """Each node's share of G at each step of `policy`, by name. Empty for `ClosedLoop`."""
        return self._compute(answers.terms, self.policy)

    @cached_property
    def alternatives(self) -> Alternatives:
        """For each first action, its best sequence, its G and its terms."""
        return self._compute(answers.alternatives)

    @property
    def is_contingent(self) -> bool:
        """Whether the plan reacts to outcomes, so that `contingent` exists."""
        return self._options.form == "contingent"

    @cached_property
    def contingent(self) -> ContingentPlan:
        """The `ContingentPlan` of a `ClosedLoop` planner."""
        if not self.is_contingent:
            raise ValueError("Only ClosedLoop makes a contingent plan. Pass planner=ClosedLoop().")
        return self._compute(answers.contingent)

    @cached_property
    def graph(self) -> nx.DiGraph:
        """The time slice that ran, as a networkx graph."""
        return graph_of(self._options, self._request)

    @property
    def schedule(self) -> Schedule:
        """The order of the messages in `graph`, and the passes that ran them. Print it."""
        ran = np.unique(self._diagnostic(answers.METHOD, int))
        passes = tuple(line for method in ran for line in PASSES[Method(method)])
        return dataclasses.replace(compile_schedule(self.graph), passes=passes)

    @property
    def action_label(self) -> Any:
        return self._request.model.action.label(self.action)

    @property
    def policy_labels(self) -> list[Any]:
        return [self._request.model.action.label(u) for u in self.policy.tolist() if u >= 0]

    @property
    def named_probs(self) -> dict[Any, float]:
        """`action_probs` by label."""
        action = self._request.model.action
        return {action.label(u): chance for u, chance in enumerate(self.action_probs.tolist())}

    def tree_flatten(self) -> tuple[tuple[Request, Summary], Options]:
        summary = Summary(self.action_probs, self.policy, self.action, self.efe, self._diagnostics)
        return (self._request, summary), self._options

    @classmethod
    def tree_unflatten(cls, options: Options, parts: tuple[Request, Summary]) -> "Plan":
        return cls(options, *parts)

    def __repr__(self) -> str:
        if not isinstance(self._numbers, np.ndarray) or self._numbers.ndim > 1:
            return f"Plan(action={self.action!r}, efe={self.efe!r})"
        shown = f"action={self.action_label!r}, efe={float(self.efe):.6g}, exact={self.exact}"
        if not self.converged:
            shown += f", converged=False, residual={self.residual:.2g}"
        return f"Plan({shown})"
