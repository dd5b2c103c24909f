"""The compiled functions behind a plan: a summary for every call, and details on demand."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from efevi.errors import Status
from efevi.graph import edges
from efevi.graph.nodes import Potential
from efevi.planners import facts
from efevi.planners.closed_loop.contingent import ContingentPlan
from efevi.planners.closed_loop.solution import Branching
from efevi.planners.problem import Solution
from efevi.planners.reach import Reach, uncut
from efevi.planners.request import Options, Request, problem_of, solve
from efevi.probability import joint

STATUS, METHOD, EXACT, MERGED, ITERATIONS, RESIDUAL, MODE, FREE_ENERGY = range(8)
"""Places in `Summary.diagnostics`."""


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
def summarise(options: Options, request: Request) -> tuple[Summary, Array | None]:
    """The summary, and `Report.needs_search`."""
    solution = solve(options, request)
    action_probs, free_energy = solution.posterior()
    order, merits = solution.problem.order, solution.first_merits()
    policy, score = solution.sequence(order.first_best(merits))
    mode = order.mode(action_probs, merits)
    report = solution.report
    status = jnp.where(action_probs.sum() > 0, Status.OK, Status.NO_PLAN)
    if (rows := facts.preference_rows(request.model)[0]) < np.inf:
        reach = solution.problem.time + solution.problem.steps_left
        status = jnp.where(reach > rows, Status.OUT_OF_RANGE, status)
    found = (report.method, report.exact, report.merged, report.iterations, report.residual)
    numbers = jnp.array([status, *found, mode], float)
    energies = free_energy[None] if report.free_energy is None else report.free_energy
    policy = _until_the_end(solution, policy)
    diagnostics = jnp.concatenate([numbers, energies])
    return Summary(action_probs, policy, policy[0], 0 - score, diagnostics), report.needs_search


def _until_the_end(solution: Solution, policy: Array) -> Array:
    return jnp.where(solution.problem.times < solution.problem.steps_left, policy, -1)


def action_marginals(options: Options, request: Request) -> Array:
    solution = solve(options, request)
    active = solution.problem.times < solution.problem.steps_left
    return jnp.where(active[:, None], solution.action_marginals(), 0)


def mean_efe(options: Options, request: Request) -> Array:
    return solve(options, request).mean_efe()


def contingent(options: Options, request: Request) -> ContingentPlan:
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


def terms(options: Options, request: Request, policy: Array) -> dict[str, Array]:
    if options.form == "contingent":
        return {}
    scores = problem_of(options, request).replay(policy)[0]
    return {name: 0 - score for name, score in scores.items()}


def alternatives(options: Options, request: Request) -> Alternatives:
    solution = solve(options, request)
    policies, scores = solution.alternatives()
    policies = _until_the_end(solution, policies)
    shares = jax.vmap(partial(terms, options, request))(policies)
    return Alternatives(policies, 0 - scores, shares)


def states(options: Options, request: Request, policy: Array) -> list[Array]:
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
def detail(compute: Callable[..., Any], batch_axes: int, options: Options, *inputs: Any) -> Any:
    """Run one of the functions above, over any leading axes that `vmap` gave the plan."""
    run = partial(compute, options)
    for _ in range(batch_axes):
        run = jax.vmap(run)
    return run(*inputs)
