"""`plan`: the one entry point to every planner."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from efevi.errors import MEMORY_LIMIT, NoPlanError, Status, check_type, whole_number
from efevi.graph.nodes import Node
from efevi.model.belief import Belief, read_belief
from efevi.model.model import Model, remembered, without_labels
from efevi.planners import default
from efevi.planners.blocks.finding import blocks_from
from efevi.planners.blocks.record import Blocks
from efevi.planners.hints import Hints, find_hints, is_certain, is_path_certain
from efevi.planners.layouts import has_sure_moves, sensor_entropies
from efevi.planners.planner import Planner, check_planner, uses_blocks
from efevi.planners.problem import EPISTEMIC_TERMS, MOST_STEPS, Inputs, Options
from efevi.planners.questions import Solved, summarise
from efevi.planners.reach import cuttable_factors, find_reach
from efevi.planners.result import Plan
from efevi.planners.ties import Ties, check_ties
from efevi.planners.weights import Weights, read_weights
from efevi.pytree import is_traced


def plan(
    model: Model,
    belief: Any = None,
    *,
    horizon: int,
    gamma: Any = 1.0,
    epistemic: Any = 1.0,
    discount: Any = 1.0,
    planner: Planner | None = None,
    novelty: Any = 0.0,
    nodes: Sequence[Node] = (),
    without: str | Sequence[str] = (),
    factorised: bool = False,
    ties: Ties = "soonest",
    steps_left: Any = None,
    time: Any = None,
    memory_limit: float = MEMORY_LIMIT,
    throw: bool = True,
) -> Plan:
    """Minimise expected free energy over the next `horizon` steps.

    The posterior over action sequences is q(π) ∝ p(π) exp(−γ G(π)), where

        G = Σ_t discount^t (− preference − reward − epistemic × (entropy − ambiguity) − novelty)

    and the first step has t = 0. The call compiles itself, and works under `jit`, `vmap` and
    `grad`.

    Parameters
    ----------
    model : Model
    belief : Belief, list of vectors, dict by factor name, or None
        The belief about the present states. None stands for the prior D.
    horizon : int
    gamma : float
        The precision γ.
    epistemic : float, list or dict
        The weight of Exploration and Ambiguity, for all modalities or for each. 0 is KL control.
    discount : float
    planner : VMP, OpenLoop or ClosedLoop, optional
        By default, `VMP` for the state form or where it is provably exact, and else `OpenLoop`.
    novelty : float
        The weight of information about the tables that have Dirichlet counts.
    nodes : list of Node
        Terms of your own.
    without : str or list of str
        Terms to take out of the graph, such as ``"Ambiguity"`` or ``"Exploration(hint)"``.
    factorised : bool
        Predict each factor from the marginals of its parents, as pymdp does.
    ties : "soonest" or "index"
        Among plans whose G is equal within rounding, take the one that meets the goal or earns
        its value soonest, or the one with the lowest action indices, as pymdp does.
    steps_left : int, optional
        End the plan after this many steps, if fewer than `horizon`. It may be traced, and a new
        value compiles nothing.
    time : int, optional
        The steps that the episode has already taken, which is the first row of C to use.
    memory_limit : float
        Refuse a plan that would need more bytes than this.
    throw : bool
        Whether to raise if no plan exists. Traced code cannot, and gets `Plan.status`.

    Raises
    ------
    NoPlanError
        If every sequence is forbidden or misses a hard goal, or if a search past its width finds
        no other. The message says which.
    """
    check_type("model", model, Model, "an efevi.Model")
    check_planner(planner)
    check_ties(ties)
    horizon = whole_number("horizon", horizon)
    if steps_left is not None and not is_traced(steps_left):
        steps_left = whole_number("steps_left", steps_left)
    if time is not None and not is_traced(time):
        time = whole_number("time", time, 0)
    belief = read_belief(model, belief)
    weights = read_weights(model, gamma, discount, novelty, epistemic)
    nodes = read_nodes(nodes)
    settings = Settings(horizon, planner, read_names(without), factorised, ties, memory_limit)
    result = make_plan(model, belief, weights, nodes, settings, steps_left, time)
    if (
        throw
        and result.may_fail
        and not is_traced(result.action)
        and result.status == Status.NO_PLAN
    ):
        raise NoPlanError(_why_no_plan(result, model, belief, len(result.policy_labels)))
    return result


class Settings(NamedTuple):
    """The checked arguments of `plan` that are not numbers."""

    horizon: int
    planner: Planner | None
    without: tuple[str, ...]
    factorised: bool
    ties: Ties
    memory_limit: float = MEMORY_LIMIT
    hints: Hints | None = None
    """Those found earlier, by a caller that is about to trace the values."""


def make_plan(
    model: Model,
    belief: Belief,
    weights: Weights,
    nodes: tuple[Node, ...],
    settings: Settings,
    steps_left: ArrayLike | None,
    time: ArrayLike | None,
    blocks: Blocks | None = None,
) -> Plan:
    """`plan` on checked arguments. `blocks` stand in for those that a traced model hides."""
    options, inputs = pose(model, belief, weights, nodes, settings, steps_left, time, blocks)
    return as_plan(summarise(options, inputs), options, inputs, model, belief, settings.horizon)


def pose(
    model: Model,
    belief: Belief,
    weights: Weights,
    nodes: tuple[Node, ...],
    settings: Settings,
    steps_left: ArrayLike | None,
    time: ArrayLike | None,
    blocks: Blocks | None = None,
) -> tuple[Options, Inputs]:
    """The question that compiled code gets. This is the one place that decides what runs."""
    horizon = settings.horizon
    hints = settings.hints or hints_for(model, belief, weights, settings.planner)
    steps = min(horizon, _if_visible(steps_left, horizon))
    if model.preference_rows:
        check_preference_rows(model, _if_visible(time, 0) + steps)
    options, tables, entropies, shares_code = _prepared(model, settings, hints, bool(nodes))
    if is_traced(steps_left):
        steps_left = jnp.minimum(jnp.asarray(steps_left), min(horizon, MOST_STEPS))
    elif shares_code or steps_left is not None:
        steps_left = np.int32(min(steps, MOST_STEPS))
    if blocks is None and settings.hints is None and uses_blocks(options.planner):
        blocks = blocks_from(model, belief)
    # A user's node is written for the whole model, so it cannot be given a cut one.
    reach = None if nodes or blocks else find_reach(model, belief, steps)
    return options, Inputs(
        tables,
        belief.log_blocks,
        weights.packed,
        steps_left,
        # Where nothing reads the time, agents share the code of plain calls without it.
        time if nodes or model.preference_rows else None,
        nodes,
        reach,
        blocks,
        model if nodes else None,
        belief.fault,
        None if reach or blocks else entropies,
    )


def is_posed_alike_after_filtering(model: Model, belief: Belief, planner: Planner | None) -> bool:
    """Whether `pose` decides the same for this belief as for any that it may be filtered to.

    A path that is certain stays so, and one that moves by chance never is. Supports, blocks and
    the states in reach all change.
    """
    wanted = (planner or default.IF_CERTAIN).wanted_hints
    if cuttable_factors(model) or any(hint != "is_path_certain" for hint in wanted):
        return False
    return not wanted or False in has_sure_moves(model) or bool(is_path_certain(model, belief))


def as_plan(
    solved: Solved, options: Options, inputs: Inputs, model: Model, belief: Belief, horizon: int
) -> Plan:
    """The plan that `summarise` found, after a search if it needs one."""
    summary, stored, needs_search = solved
    # A search takes seconds to compile, so it is left out until a plan turns out to need it.
    if needs_search is not None and (is_traced(needs_search) or needs_search):
        options = options._replace(may_search=True)
        summary, stored, _ = summarise(options, inputs)
    is_exact = belief.exact or options.factorised
    return Plan(summary, stored, inputs, options, model.structure, horizon, is_exact)


def names_variables(nodes: Sequence[Node], without: Sequence[str]) -> bool:
    """Whether compiled code must know the model's names, because these arguments use them."""
    return bool(nodes) or any(name not in EPISTEMIC_TERMS for name in without)


def hints_for(model: Model, belief: Belief, weights: Weights, planner: Planner | None) -> Hints:
    """The hints that a planner reads, or that the choice of one does."""
    return find_hints(model, belief, weights, (planner or default.IF_CERTAIN).wanted_hints)


def _if_visible(number: Any, otherwise: int) -> int:
    return otherwise if number is None or is_traced(number) else int(number)


@remembered
def _prepared(
    model: Model, settings: Settings, hints: Hints, has_nodes: bool
) -> tuple[Options, Model, tuple[Array | None, ...] | None, bool]:
    """What runs, the tables and entropies that it reads, and whether horizons share its code.

    The tables are in the planner's layout, and stripped of all that compiled code need not know.
    """
    horizon, named = settings.horizon, settings.planner
    planner = named or default.default_planner(model, hints)
    shared_horizon = planner.shared_horizon(model, horizon)
    decides_later = not named and default.must_decide_later(model, hints, horizon)
    options = Options(
        planner,
        hints._replace(has_bans=True) if has_nodes else hints,
        shared_horizon or horizon,
        settings.without,
        settings.factorised,
        settings.ties,
        settings.memory_limit,
        # These two are always traced, so they cannot wait to see whether a search is needed.
        may_search=decides_later or settings.hints is not None,
        decides_later=decides_later,
    )
    unread = ("D", "pD", "history") + (() if hints.has_novelty else ("pA", "pB"))
    laid_out = planner.layout(model)
    tables, entropies = laid_out.with_tables(**dict.fromkeys(unread)), sensor_entropies(laid_out)
    if not (has_nodes or names_variables((), settings.without)):
        tables = without_labels(tables)
    return options, tables, entropies if jax.tree.leaves(entropies) else None, bool(shared_horizon)


def read_names(names: str | Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def read_nodes(nodes: Node | Sequence[Node]) -> tuple[Node, ...]:
    nodes = (nodes,) if isinstance(nodes, Node) else tuple(nodes or ())
    for node in nodes:
        if not isinstance(node, Node):
            raise TypeError(f"nodes must hold instances of efevi.Node, not {node!r}.")
    # A plan reads its nodes again for its details, by when the user may have changed a buffer.
    return nodes and jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, nodes)


def check_preference_rows(model: Model, needed: int) -> None:
    """Refuse a per-step C that ends before the plan does."""
    if 0 < (rows := model.preference_rows) < needed:
        modality = [c is not None and c.shape[:-1] == (rows,) for c in model.C or ()].index(True)
        raise ValueError(
            f"C[{modality}] has {rows} time rows, but the horizon reaches step {needed}. "
            "Add rows, or shorten the horizon."
        )


def _why_no_plan(result: Plan, model: Model, belief: Belief, steps: int) -> str:
    causes = []
    if model.goal is not None:
        causes.append("has no chance of meeting the goal at its last step")
    if model.action_mask is not None or model.action_prior is not None:
        causes.append("takes an action that action_mask or action_prior forbids")
    if model.C is not None or model.reward is not None or not causes:
        causes.append("risks an outcome or state that is forbidden by a log-weight of -inf")
    reasons = ", or ".join(causes)
    if not (result.is_contingent or is_certain(model, belief)):
        reasons += ". A plan that reacts to what it sees may exist: try planner=efevi.ClosedLoop()"
    if result.merged > 0:
        return (
            f"No allowed sequence of {steps} actions was found, but the search did not prove that "
            f"none exists: the beliefs outgrew the planner's width. Each that it tried {reasons}. "
            "Widen the planner, change the horizon or loosen a constraint."
        )
    return (
        f"No plan exists: every sequence of {steps} actions {reasons}. "
        "Change the horizon or loosen a constraint."
    )
