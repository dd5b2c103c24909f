"""`plan`: the one entry point to every planner."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from efevi.errors import MEMORY_LIMIT, NoPlanError, check_type, whole_number
from efevi.graph.nodes import Node
from efevi.model.belief import AnyBelief, read_belief
from efevi.model.model import Model
from efevi.planners import facts
from efevi.planners.answers import summarise
from efevi.planners.open_loop.planner import OpenLoop
from efevi.planners.planner import Planner
from efevi.planners.reach import cuttable_factors, find_reach
from efevi.planners.request import Options, Request, read_weights, shared_options
from efevi.planners.result import Plan
from efevi.planners.ties import Ties, check_ties
from efevi.planners.vmp import VMP
from efevi.pytree import is_traced
from efevi.wiring import default_form

_VMP, _OPEN_LOOP = VMP(), OpenLoop()
EPISTEMIC_TERMS = ("Exploration", "Ambiguity")
MAX_CHOSEN_CHAIN = 2**20
"""Past this many joint states, several small factors are cheaper to predict one by one."""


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

        G = Σ_t discount^t (− preference − epistemic × (entropy − ambiguity) − novelty)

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
    horizon = steps = whole_number("horizon", horizon)
    if steps_left is not None and not is_traced(steps_left):
        steps = min(horizon, steps_left := whole_number("steps_left", steps_left))
    elapsed = 0
    if time is not None and not is_traced(time):
        elapsed = time = whole_number("time", time, 0)
    belief = read_belief(model, belief)
    weights = read_weights(model, gamma, discount, novelty, epistemic)
    nodes = _read_nodes(nodes) if nodes else ()
    if planner is not None:
        check_planner(planner)

    settings = _Settings(
        planner,
        (planner or _VMP).support(model, belief),
        horizon,
        (without,) if isinstance(without, str) else tuple(without),
        type(epistemic) not in (int, float) or epistemic != 0,
        type(novelty) not in (int, float) or novelty != 0,
        factorised,
        ties,
        memory_limit,
    )
    # A short plan takes less time than Python needs to set it up, so a model remembers how.
    setup = model.facts.get(settings) or model.facts.setdefault(settings, _set_up(model, settings))
    if elapsed + steps > setup.preference_rows:
        check_preference_rows(model, elapsed + steps)
    # A user's node is written for the whole model, so it cannot be given a cut one.
    reach = find_reach(model, belief, steps) if setup.is_large and not nodes else None
    if not nodes and setup.preference_rows == math.inf:
        time = None  # Nothing reads it, and without it agents share the code of plain calls.
    request = Request(setup.model, belief, weights, steps_left, time, nodes, reach)
    result = _run(setup.options, request)
    if throw and (setup.options.has_bans or nodes) and not is_traced(result.efe) and result.status:
        raise NoPlanError(_why_no_plan(result, model, steps))
    return result


def _run(options: Options, request: Request) -> Plan:
    """A search takes seconds to compile, so it is left out until a plan turns out to need it."""
    summary, needs_search = summarise(options, request)
    if needs_search is not None and (is_traced(needs_search) or needs_search):
        options = shared_options(**vars(options) | {"may_search": True})
        summary, _ = summarise(options, request)
    return Plan(options, request, summary)


class _Settings(NamedTuple):
    """The arguments that select compiled code."""

    planner: Planner | None
    support: int
    horizon: int
    without: tuple[str, ...]
    has_epistemic: bool
    has_novelty: bool
    factorised: bool
    ties: Ties
    memory_limit: float


class _Setup(NamedTuple):
    options: Options
    model: Model
    """In the planner's layout, and without the tables that a plan does not read."""
    preference_rows: float
    is_large: bool


def _set_up(model: Model, settings: _Settings) -> _Setup:
    check_ties(settings.ties)
    planner, support, without = settings.planner, settings.support, settings.without
    if planner is None:
        planner = _default_planner(model, support)
        support = support if planner is _VMP else 0
    form = planner.form_for(model)
    if form == "contingent" and not settings.has_epistemic:
        without += EPISTEMIC_TERMS
    options = shared_options(
        planner=planner,
        form=form,
        support=support,
        horizon=settings.horizon,
        without=without,
        has_novelty=settings.has_novelty,
        has_bans=planner.has_bans(model),
        factorised=settings.factorised,
        ties=settings.ties,
        memory_limit=settings.memory_limit,
        may_search=False,
    )
    unread = ("D", "pD") if settings.has_novelty else ("D", "pA", "pB", "pD")
    tables = planner.layout(model).with_tables(**dict.fromkeys(unread))
    return _Setup(options, tables, facts.preference_rows(model)[0], bool(cuttable_factors(model)))


def check_planner(planner: Any) -> None:
    if not isinstance(planner, Planner):
        raise TypeError(
            f"planner must be efevi.VMP(), efevi.OpenLoop() or efevi.ClosedLoop(), not {planner!r}."
        )


def choose_planner(model: Model, belief: AnyBelief) -> Planner:
    """The planner that `plan` uses when it is given none."""
    return _default_planner(model, _VMP.support(model, belief))


def _default_planner(model: Model, support: int) -> Planner:
    sizes = [model.factors[f].size for f in facts.chain_factors(model)]
    is_exact = support == 1 and math.prod(sizes) <= max([MAX_CHOSEN_CHAIN, *sizes])
    return _VMP if is_exact or default_form(model) == "state" else _OPEN_LOOP


def _read_nodes(nodes: Any) -> tuple[Node, ...]:
    nodes = (nodes,) if isinstance(nodes, Node) else tuple(nodes)
    for node in nodes:
        if not isinstance(node, Node):
            raise TypeError(f"nodes must hold instances of efevi.Node, not {node!r}.")
    return nodes


def check_preference_rows(model: Model, needed: int) -> None:
    """Refuse a per-step C that ends before the plan does."""
    rows, modality = facts.preference_rows(model)
    if rows < needed:
        raise ValueError(
            f"C[{modality}] has {rows} time rows, but the horizon reaches step {needed}. "
            "Add rows, or shorten the horizon."
        )


def _why_no_plan(result: Plan, model: Model, steps: int) -> str:
    causes = []
    if model.goal is not None:
        causes.append("has no chance of meeting the goal at its last step")
    if model.action_mask is not None or model.action_prior is not None:
        causes.append("takes an action that action_mask or action_prior forbids")
    if model.C is not None or not causes:
        causes.append("risks an outcome or state that is forbidden by a log-weight of -inf")
    reasons = ", or ".join(causes)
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
