"""Stop or refuse the gradients that a lattice of beliefs would get wrong."""

import dataclasses
from collections.abc import Iterable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from efevi.graph.schedule import Term
from efevi.planners.problem import Problem
from efevi.pytree import PyTree, Result, anywhere_in_batch


def refused(problem: Problem, merged: Iterable[str], reason: str) -> Problem:
    """Refuse gradients in what shapes the beliefs on the `merged` state edges.

    Equal beliefs share a node, but they need not have equal derivatives.
    """

    def guard(part: Result, axes: Iterable[str]) -> Result:
        return _without_gradient(part, reason) if {*merged} & {*axes} else part

    schedule = problem.schedule
    problem = problem.with_schedule(
        transitions={
            edge: table.replace(table=guard(table.table, [edge]))
            for edge, table in schedule.transitions.items()
        },
        observations=tuple(
            table.replace(table=guard(table.table, table.inputs)) for table in schedule.observations
        ),
    )
    return dataclasses.replace(problem, belief=[guard(b, b.axes) for b in problem.belief])


def first_order_only(problem: Problem, values: Array, allowed: Array | bool, reason: str) -> Array:
    """`values`, with a first derivative in A, B and the belief if `allowed`, and no second one."""
    schedule = problem.schedule
    tables = [table.table for table in (*schedule.transitions.values(), *schedule.observations)]

    def raise_now() -> None:
        raise ValueError(reason)

    @jax.custom_jvp
    def guard(values: Array, watched: PyTree, is_allowed: Array) -> Array:
        return values

    def derivative(primals: PyTree, tangents: PyTree) -> tuple[Array, PyTree]:
        (values, watched, is_allowed), slope = primals, tangents[0]
        if _are_zero(tangents[1]) or _are_zero(slope):
            return values, slope
        if allowed is False:
            raise_now()
        # Only the running program knows whether the plan is exact, so it must do the raising.
        fail = partial(jax.pure_callback, raise_now, jax.ShapeDtypeStruct((), values.dtype))
        one = lax.cond(anywhere_in_batch(~is_allowed), fail, lambda: jnp.ones((), values.dtype))
        return values, slope * _without_gradient((one, watched), reason)[0]

    guard.defjvp(derivative, symbolic_zeros=True)
    return guard(values, (tables, list(problem.belief)), jnp.asarray(allowed))


def _are_zero(tangents: PyTree) -> bool:
    return all(isinstance(leaf, SymbolicZero) for leaf in jax.tree.leaves(tangents))


def stopped(problem: Problem) -> Problem:
    """The problem without gradients, for work that only chooses which beliefs to keep."""
    schedule = problem.schedule
    problem = problem.with_schedule(
        terms=tuple(Term(*_stop((term.node, term.via))) for term in schedule.terms),
        transitions={edge: _stop(table) for edge, table in schedule.transitions.items()},
        observations=_stop(schedule.observations),
        log_action_prior=_stop(schedule.log_action_prior),
    )
    names = ("belief", "gamma", "discount", "model")
    return dataclasses.replace(problem, **{name: _stop(getattr(problem, name)) for name in names})


def _stop(tree: Result) -> Result:
    """Arrays on the host stay there."""
    return jax.tree.map(lambda x: lax.stop_gradient(x) if isinstance(x, jax.Array) else x, tree)


def _without_gradient(tree: Result, reason: str) -> Result:
    @jax.custom_jvp
    def guard(values: PyTree) -> PyTree:
        return values

    def refuse(primals: PyTree, tangents: PyTree) -> PyTree:
        if not _are_zero(tangents):
            raise ValueError(reason)
        return primals[0], tangents[0]

    guard.defjvp(refuse, symbolic_zeros=True)
    return guard(tree)
