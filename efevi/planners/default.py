"""The planner that runs when none is named: `VMP` where it is exact, and else `OpenLoop`."""

import math

import jax.numpy as jnp
from jax import Array

from efevi.model.model import Model
from efevi.planners.hints import Hints
from efevi.planners.open_loop.planner import UNMERGED_LEAVES, OpenLoop
from efevi.planners.planner import Planner
from efevi.planners.problem import Inputs, Options
from efevi.planners.vmp.planner import VMP
from efevi.probability import joint
from efevi.probability.tables import Sparse, as_sparse
from efevi.wiring import default_form

IF_CERTAIN, OTHERWISE = VMP(), OpenLoop()
MAX_CHAIN = 2**20
"""Past this many joint states, several small factors are cheaper to predict one by one."""
MAX_HIDDEN_ARCS = 2**24
"""The most steps × states × actions for which `VMP` is compiled in case it turns out to apply."""


def default_planner(model: Model, hints: Hints) -> Planner:
    is_exact = hints.is_path_certain and (
        len(model.structure.chain) == 1 or _chain_states(model) <= MAX_CHAIN
    )
    return IF_CERTAIN if is_exact or default_form(model) == "state" else OTHERWISE


def must_decide_later(model: Model, hints: Hints, horizon: int) -> bool:
    """Whether tracing hides if `VMP` is exact, on a model where `OpenLoop` might not be."""
    if hints.is_path_certain is not None or default_form(model) == "state":
        return False
    states, actions, width = _chain_states(model), model.num_actions, OTHERWISE.width
    is_small_tree = horizon * math.log(actions) <= math.log(UNMERGED_LEAVES * width)
    return not is_small_tree and width < states <= MAX_HIDDEN_ARCS / (horizon * actions)


def as_if_certain(options: Options, inputs: Inputs) -> tuple[Array, Options, Inputs]:
    """In traced code, whether the path is certain, and what `VMP` would be given if it were."""
    model, B = inputs.model, list(inputs.model.B)
    facts = []
    for factor in model.structure.chain:
        table, log_probs = as_sparse(B[factor]), joint.marginal(inputs.log_belief, [factor], True)
        facts += [(table.probs > 0).sum(0).max() == 1, (log_probs.values > -jnp.inf).sum() == 1]
        likeliest = jnp.take_along_axis(table.indices, table.probs.argmax(0)[None], 0)
        B[factor] = Sparse(likeliest, jnp.ones(likeliest.shape), table.size)
    options = options._replace(
        planner=IF_CERTAIN, hints=options.hints._replace(is_path_certain=True)
    )
    return jnp.array(facts).all(), options, inputs._replace(model=model.with_tables(B=tuple(B)))


def _chain_states(model: Model) -> int:
    return math.prod(model.factors[f].size for f in model.structure.chain)
