"""One call of `plan`, checked and split into what is static and what is traced."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np

from efevi.errors import check_number
from efevi.graph import edges
from efevi.graph.nodes import Node
from efevi.graph.schedule import compile_schedule
from efevi.model.belief import AnyBelief, blocks_of
from efevi.model.model import Model
from efevi.model.reading import to_device
from efevi.model.structure import position
from efevi.planners.planner import Planner
from efevi.planners.problem import Problem, Solution
from efevi.planners.reach import Reach, cut_block, cut_model
from efevi.planners.ties import Ties
from efevi.probability.joint import Block
from efevi.pytree import float_dtype, is_traced
from efevi.wiring import Form, factor_graph


@dataclasses.dataclass(frozen=True, eq=False)
class Options:
    """The static part of a request. Each distinct value is compiled once."""

    planner: Planner
    form: Form
    support: int
    horizon: int
    without: tuple[str, ...]
    has_novelty: bool
    has_bans: bool
    factorised: bool
    ties: Ties
    memory_limit: float
    may_search: bool


shared_options = functools.cache(Options)
"""Equal options are one object, which `jit` recognises without comparing their fields."""


class Request(NamedTuple):
    """The traced part of a request.

    `weights` is γ, the discount, the novelty weight and then the epistemic weights. They travel
    as one array because each argument of a compiled call costs as much as a short plan.
    """

    model: Model
    belief: AnyBelief
    weights: Any
    steps_left: Any
    time: Any
    nodes: tuple[Node, ...]
    reach: Reach | None


_RANGES = {
    "gamma": (0, np.inf),
    "discount": (0, 1),
    "novelty": (0, np.inf),
    "epistemic": (0, np.inf),
}


_PLAIN = frozenset({int, float})


def read_weights(model: Model, gamma: Any, discount: Any, novelty: Any, epistemic: Any) -> Any:
    """Check the weights of the objective and pack them."""
    scalars = (gamma, discount, novelty, epistemic)
    if _PLAIN.issuperset(map(type, scalars)):
        return _on_device(scalars, jax.enable_x64.value)
    if isinstance(epistemic, Mapping):
        named, epistemic = epistemic, [1.0] * len(model.modalities)
        for key, value in named.items():
            epistemic[position(model.modalities, key, "modality")] = value
    if isinstance(epistemic, list | tuple) or getattr(epistemic, "shape", ()) != ():
        if len(epistemic) != len(model.modalities):
            raise ValueError(
                f"epistemic has {len(epistemic)} weights, but the model has "
                f"{len(model.modalities)} modalities. Give one number, or one for each."
            )
        return _pack(gamma, discount, novelty, *epistemic)
    return _pack(*scalars)


def _pack(*values: Any) -> Any:
    names = [*_RANGES, *["epistemic"] * (len(values) - len(_RANGES))]
    for name, value in zip(names, values, strict=True):
        check_number(name, value, *_RANGES[name])
    return jnp.array(values, float) if is_traced(values) else np.array(values, float)


@functools.lru_cache(maxsize=1024)
def _on_device(values: tuple[float, ...], x64: bool) -> Any:
    """Copying even four numbers to the device takes as long as a short plan, so do it once."""
    return to_device(_pack(*values))


def graph_of(options: Options, request: Request) -> nx.DiGraph:
    """The graph that a request runs."""
    model = jax.tree.map(_as_float, request.model)
    weights = jnp.asarray(request.weights, float)
    return factor_graph(
        model,
        options.form,
        epistemic=weights[3:],
        novelty=weights[2] if options.has_novelty else None,
        extra=request.nodes,
        without=options.without,
    )


def _as_float(leaf: Any) -> Any:
    return leaf.astype(float_dtype()) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf


def problem_of(options: Options, request: Request) -> Problem:
    factors, weights = request.model.factors, jnp.asarray(request.weights, float)
    model, blocks = request.model, blocks_of(request.belief)
    if request.reach is not None:
        model = cut_model(model, request.reach)
        blocks = [cut_block(block, request.reach) for block in blocks]
    belief = [
        Block(tuple(edges.state(factors[f].name) for f in block.axes), _as_float(block.values))
        for block in blocks
    ]
    steps_left: Any = options.horizon
    if request.steps_left is not None:
        steps_left = jnp.clip(request.steps_left, 1, options.horizon).astype(jnp.int32)
    return Problem(
        schedule=compile_schedule(graph_of(options, request._replace(model=model))),
        belief=belief,
        horizon=options.horizon,
        gamma=weights[0],
        discount=weights[1],
        steps_left=steps_left,
        time=0 if request.time is None else jnp.asarray(request.time).astype(jnp.int32),
        has_bans=options.has_bans or bool(request.nodes),
        factorised=options.factorised,
        ties=options.ties,
        memory_limit=options.memory_limit,
        may_search=options.may_search,
    )


def solve(options: Options, request: Request) -> Solution:
    solution = options.planner.solve(problem_of(options, request), options.form, options.support)
    if not (options.factorised or getattr(request.belief, "exact", True)):
        solution.report = dataclasses.replace(solution.report, exact=False)
    return solution
