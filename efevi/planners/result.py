"""The record that every planner returns."""

import dataclasses
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
from jax import Array

from efevi.errors import Status
from efevi.graph import edges
from efevi.graph.nodes import Potential
from efevi.graph.schedule import Schedule, compile_schedule
from efevi.planners import facts
from efevi.planners.closed_loop.contingent import ContingentPlan
from efevi.planners.closed_loop.planner import Branching
from efevi.planners.problem import Solution
from efevi.planners.reach import Reach, uncut
from efevi.planners.request import Options, Request, graph_of, problem_of, solve
from efevi.probability import joint
from efevi.pytree import visible

_STATUS, _EXACT, _MERGED, _ITERATIONS, _RESIDUAL, _FREE_ENERGY = range(6)


class Summary(NamedTuple):
    """What every call computes. The diagnostics share one array, which makes the call faster."""

    action_probs: Array
    policy: Array
    action: Array
    efe: Array
    diagnostics: Array


class Alternatives(NamedTuple):
    """The best plan that starts with each action. Axis 0 is that action.

    Attributes
    ----------
    policy : int array, shape (actions, horizon)
    efe : array, shape (actions,)
    terms : dict of arrays, shape (actions, horizon)
        Each node's share of G at each step, by name. Empty for `ClosedLoop`.
    """

    policy: Array
    efe: Array
    terms: dict[str, Array]


@partial(jax.jit, static_argnums=0)
def summarise(options: Options, request: Request) -> Summary:
    solution = solve(options, request)
    action_probs, free_energy = solution.posterior()
    policy, score = solution.best(jnp.zeros_like(action_probs))
    report = solution.report
    status = jnp.where(action_probs.sum() > 0, Status.OK, Status.NO_PLAN)
    if (rows := facts.preference_rows(request.model)[0]) < np.inf:
        reach = solution.problem.time + solution.problem.steps_left
        status = jnp.where(reach > rows, Status.OUT_OF_RANGE, status)
    numbers = jnp.array(
        [status, report.exact, report.merged, report.iterations, report.residual], float
    )
    energies = free_energy[None] if report.free_energy is None else report.free_energy
    policy = _until_the_end(solution, policy)
    return Summary(action_probs, policy, policy[0], 0 - score, jnp.concatenate([numbers, energies]))


def _until_the_end(solution: Solution, policy: Array) -> Array:
    return jnp.where(solution.problem.times < solution.problem.steps_left, policy, -1)


def _action_marginals(options: Options, request: Request) -> Array:
    solution = solve(options, request)
    active = solution.problem.times < solution.problem.steps_left
    return jnp.where(active[:, None], solution.action_marginals(), 0)


def _mean_efe(options: Options, request: Request) -> Array:
    return solve(options, request).mean_efe()


def _contingent(options: Options, request: Request) -> ContingentPlan:
    solution, structure = solve(options, request), request.model.structure
    assert isinstance(solution, Branching)
    parts = solution.contingent()
    reach = request.reach or Reach(
        (None,) * len(structure.factors), (None,) * len(structure.modalities)
    )
    states = uncut(parts.pop("states"), [f.size for f in structure.factors], reach.states)
    columns = solution.space.joint_outcomes
    outcomes = uncut(columns, [m.size for m in structure.modalities], reach.outcomes)
    return ContingentPlan(
        **parts, states=states, outcomes=jnp.stack(outcomes, 1), structure=structure
    )


def _terms(options: Options, request: Request, policy: Array) -> dict[str, Array]:
    if options.form == "contingent":
        return {}
    scores = problem_of(options, request).replay(policy)[0]
    return {name: 0 - score for name, score in scores.items()}


def _alternatives(options: Options, request: Request) -> Alternatives:
    solution = solve(options, request)
    policies, scores = solution.alternatives()
    # If every sequence that starts with an action is forbidden, the search lands on another.
    is_open = policies[:, 0] == jnp.arange(len(policies))
    policies = _until_the_end(
        solution, policies.at[:, 0].set(jnp.arange(len(policies), dtype=jnp.int32))
    )
    terms = jax.vmap(partial(_terms, options, request))(policies)
    return Alternatives(policies, jnp.where(is_open, 0 - scores, jnp.inf), terms)


def _states(options: Options, request: Request, policy: Array) -> list[Array]:
    from_every_factor = dataclasses.replace(options, form="outcome", without=())
    names = [edges.state(factor.name) for factor in request.model.factors]
    readers = tuple(Potential(0.0, reads=(edge,), name=edge) for edge in names)
    timeline = problem_of(from_every_factor, request._replace(nodes=readers, reach=None)).replay(
        policy
    )[1]
    return [
        jax.vmap(lambda blocks, e=edge: joint.marginal(blocks, [e]).values)(timeline)
        for edge in names
    ]


@partial(jax.jit, static_argnums=(0, 1, 2))
def _detail(compute: Callable[..., Any], batch_axes: int, options: Options, *inputs: Any) -> Any:
    run = partial(compute, options)
    for _ in range(batch_axes):
        run = jax.vmap(run)
    return run(*inputs)


@jax.tree_util.register_pytree_node_class
class Plan:
    """A planner's answer. Everything not listed under Attributes is computed when first read.

    Actions are joint indices in pymdp's order. Steps past `steps_left` hold the action −1.

    Attributes
    ----------
    action_probs : array, shape (actions,)
        q(u₁). For `ClosedLoop`, the softmax of γ times the action values.
    policy : int array, shape (horizon,)
        The best sequence. Ties, within rounding, go to the lowest index. For `ClosedLoop`, the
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
        return self._diagnostic(_STATUS, int)

    @property
    def exact(self) -> Any:
        """Whether the answer is proved to equal that of full enumeration."""
        return self._diagnostic(_EXACT, bool)

    @property
    def merged(self) -> Any:
        """The largest share of weight, at any step, on beliefs that did not fit the width."""
        return self._diagnostic(_MERGED, float)

    @property
    def iterations(self) -> Any:
        """How many sweeps were made."""
        return self._diagnostic(_ITERATIONS, int)

    @property
    def residual(self) -> Any:
        """How much a log-message would change in one more iteration."""
        return self._diagnostic(_RESIDUAL, float)

    @property
    def converged(self) -> Any:
        return self.residual <= getattr(self.planner, "tolerance", np.inf)

    @property
    def free_energy(self) -> Any:
        """−log Z of the graph after each iteration. Traced or batched, the last one is repeated."""
        energies = self._numbers[..., _FREE_ENERGY:]
        return energies[: self.iterations] if type(self.iterations) is int else energies

    @property
    def planner(self) -> Any:
        """The planner that ran."""
        return self._options.planner

    def _compute(self, compute: Callable[..., Any], *inputs: Any) -> Any:
        return _detail(compute, self.efe.ndim, self._options, self._request, *inputs)

    @cached_property
    def action_marginals(self) -> Array:
        """q(u_t) at every step, shape (horizon, actions)."""
        return self._compute(_action_marginals)

    @cached_property
    def mean_efe(self) -> Array:
        """The mean of G under the posterior over sequences."""
        return self._compute(_mean_efe)

    @cached_property
    def states(self) -> list[Array]:
        """For each factor, its prediction after each step of `policy`, shape (horizon, states)."""
        return self._compute(_states, self.policy)

    @cached_property
    def terms(self) -> dict[str, Array]:
        """Each node's share of G at each step of `policy`, by name. Empty for `ClosedLoop`."""
        return self._compute(_terms, self.policy)

    @cached_property
    def alternatives(self) -> Alternatives:
        """For each first action, its best sequence, its G and its terms."""
        return self._compute(_alternatives)

    @property
    def is_contingent(self) -> bool:
        """Whether the plan reacts to outcomes, so that `contingent` exists."""
        return self._options.form == "contingent"

    @cached_property
    def contingent(self) -> ContingentPlan:
        """The `ContingentPlan` of a `ClosedLoop` planner."""
        if not self.is_contingent:
            raise ValueError("Only ClosedLoop makes a contingent plan. Pass planner=ClosedLoop().")
        return self._compute(_contingent)

    @cached_property
    def graph(self) -> nx.DiGraph:
        """The time slice that ran, as a networkx graph."""
        return graph_of(self._options, self._request)

    @property
    def schedule(self) -> Schedule:
        """The order of the messages in `graph`. Print it."""
        return compile_schedule(self.graph)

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
        return f"Plan(action={self.action_label!r}, efe={float(self.efe):.6g}, exact={self.exact})"
