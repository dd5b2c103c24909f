"""efevi's planners as the `policy_search` of pymdp's own rollout."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from efevi.compilation import compiled
from efevi.errors import MEMORY_LIMIT, check_number, check_option, whole_number
from efevi.graph.nodes import Node
from efevi.interop.reading import Layout, Tables, check_policies, read_agent, term_weights
from efevi.model.belief import read_belief
from efevi.planners.blocks.finding import blocks_from
from efevi.planners.blocks.record import Blocks
from efevi.planners.plan import Settings, make_plan, read_nodes
from efevi.planners.planner import Planner, check_planner, uses_blocks
from efevi.planners.ties import Ties, check_ties
from efevi.planners.weights import read_weights
from efevi.probability import logs
from efevi.pytree import PyTree, is_traced

Decision = tuple[Array, dict[str, Array]]
"""pymdp's `q_pi`, and the extras that it adds to its `info`."""

FLOORED = 1e-12
"""pymdp floors probabilities at 2e-16, so where it means 0 it leaves numbers smaller than this."""


class _Manner(NamedTuple):
    """How an agent scores and chooses. It is static, like the agent's own flags."""

    layout: Layout
    settings: Settings
    epistemic: float
    novelty: float
    takes_best_sequence: bool
    samples_a_sequence: bool
    one_by_one: bool
    """`vmap` runs both sides of every branch, which undoes the work that the lattices skip."""


def policy_search(
    horizon: int,
    planner: Planner | None = None,
    *,
    discount: float = 1.0,
    nodes: Sequence[Node] = (),
    factorised: bool = True,
    ties: Ties = "soonest",
    memory_limit: float = MEMORY_LIMIT,
    agent: Any = None,
) -> Callable[..., Decision]:
    """A hook with which a pymdp agent of ``policy_len=1`` acts as one of ``policy_len=horizon``.

    Pass it as ``pymdp.envs.rollout(..., policy_search=hook)``, or call ``hook(agent, qs)`` in
    place of ``agent.infer_policies(qs)``. It reads the agent afresh at each call, so it follows
    what the agent learns, each member of a batch, its `gamma`, its `use_*` flags and how it selects
    actions. The agent's E is the prior over the action at every step.

    Parameters
    ----------
    horizon : int
    planner : VMP, OpenLoop or ClosedLoop, optional
        `OpenLoop` by default. ``ClosedLoop(backup="softmax")`` is sophisticated inference.
    discount, nodes, factorised, ties, memory_limit
        As in `efevi.plan`, but the prediction is pymdp's factorised one by default. With
        ``ties="index"`` the agent also breaks ties as pymdp does, and may put a reward off.
    agent : pymdp.agent.Agent, optional
        The agent that the hook will be called with. pymdp's rollout hides its tables, so
        `ClosedLoop` needs it here to plan on blocks of states, which is far quicker.

    Returns
    -------
    hook : callable
        ``hook(agent, qs, rng_key=None) -> (q_pi, extras)``. `q_pi` is what `agent.sample_action`
        needs in order to choose as the long-horizon agent would: for an agent that takes its best
        sequence, a one-hot vector. `extras` holds the `action_probs`, `policy`, `efe`, `exact`,
        `merged` and `status` of each member's `Plan`.
    """
    horizon = whole_number("horizon", horizon)
    check_number("discount", discount, 0, 1)
    check_ties(ties)
    check_planner(planner)
    settings = Settings(horizon, planner, (), factorised, ties, memory_limit)
    blocks = None if agent is None else _blocks_of(planner, *read_agent(agent))
    return partial(_search, settings, discount, read_nodes(nodes), blocks)


def _blocks_of(planner: Planner | None, layout: Layout, tables: Tables) -> Blocks | None:
    """Those that suit every member of the batch, and any belief."""
    if not uses_blocks(planner) or is_traced((tables["A"], tables["B"])):
        return None

    def pooled(table: Array) -> np.ndarray:
        is_possible = (np.asarray(table) >= FLOORED).any(0)
        return is_possible / is_possible.sum(0)

    return blocks_from(layout.model({name: list(map(pooled, tables[name])) for name in "AB"}), None)


def _search(
    settings: Settings,
    discount: float,
    nodes: tuple[Node, ...],
    blocks: Blocks | None,
    agent: Any,
    qs: Sequence[Array],
    rng_key: Array | None = None,
) -> Decision:
    layout, tables = read_agent(agent)
    _check_agent(agent, layout, tables)
    _check_beliefs(agent, qs)
    is_contingent = settings.planner is not None and settings.planner.is_contingent
    # A contingent plan has no sequences: pymdp draws from its first decision, as it stands.
    by_sequence = agent.sampling_mode == "full" and not is_contingent
    samples = agent.action_selection == "stochastic"
    manner = _Manner(
        layout,
        settings,
        **term_weights(agent),
        takes_best_sequence=by_sequence and not samples,
        samples_a_sequence=by_sequence and samples,
        one_by_one=is_contingent or agent.batch_size == 1,
    )
    blocks = blocks or _blocks_of(settings.planner, layout, tables)
    return _decide_all(manner, discount, nodes, blocks, tables, list(qs), agent.gamma, agent.alpha)


def _check_agent(agent: Any, layout: Layout, tables: Tables) -> None:
    if agent.policy_len != 1:
        raise ValueError(
            f"The agent has policy_len={agent.policy_len}, with which pymdp would take the wrong "
            "action from this hook. Build it with policy_len=1, and give the horizon to "
            "policy_search."
        )
    check_option("sampling_mode", agent.sampling_mode, ("full", "marginal"))
    check_option("action_selection", agent.action_selection, ("deterministic", "stochastic"))
    models = jax.eval_shape(jax.vmap(layout.model), {name: tables[name] for name in "AB"})
    check_policies(agent, models.structure)


def _check_beliefs(agent: Any, qs: Sequence[Array]) -> None:
    shapes = [jnp.shape(q) for q in qs]
    if [(*shape[:1], *shape[2:]) for shape in shapes] != [
        (agent.batch_size, size) for size in agent.num_states
    ]:
        raise ValueError(
            f"qs has shapes {shapes}, but it needs (batch, time, states) for each factor, as "
            f"agent.infer_states gives. The batch is {agent.batch_size} and the states are "
            f"{agent.num_states}."
        )


@compiled(static=1, group=lambda manner, discount, nodes, blocks, tables, *_: tables["A"][0].shape)
def _decide_all(
    manner: _Manner, discount: Array, nodes: tuple[Node, ...], blocks: Blocks | None, *batch: PyTree
) -> Decision:
    decide = partial(_decide, manner, discount, nodes, blocks)
    if manner.one_by_one:
        return jax.lax.map(lambda member: decide(*member), batch)
    return jax.vmap(decide)(*batch)


def _without_floor(probs: Array) -> Array:
    """Put zeros back. Otherwise no two sequences predict equal beliefs, and the lattice fills."""
    return jnp.where(probs < FLOORED, 0, probs)


def _decide(
    manner: _Manner,
    discount: Array,
    nodes: tuple[Node, ...],
    blocks: Blocks | None,
    tables: Tables,
    qs: list[Array],
    gamma: Array,
    alpha: Array,
) -> Decision:
    """One member's `q_pi` and extras."""
    habits = tables["action_prior"]
    if manner.samples_a_sequence:
        # pymdp draws a sequence from q(π)^α, which is the posterior under γα and the prior E^α.
        gamma, habits = gamma * alpha, (habits / habits.max()) ** alpha
    B = [_without_floor(table) for table in tables["B"]]
    A = (
        list(map(_without_floor, tables["A"]))
        if uses_blocks(manner.settings.planner)
        else tables["A"]
    )
    model = manner.layout.model(tables | {"A": A, "B": B, "action_prior": logs.normalise(habits)})
    belief = read_belief(model, [_without_floor(q[-1]) for q in qs])
    weights = read_weights(model, gamma, discount, manner.novelty, manner.epistemic)
    found = make_plan(model, belief, weights, nodes, manner.settings, None, None, blocks)
    q_pi = found.action_probs
    if manner.takes_best_sequence:
        q_pi = jax.nn.one_hot(found.action, model.num_actions)
    if manner.samples_a_sequence:
        # The agent will raise q_pi to the power α once more.
        q_pi = logs.softmax(found.log_action_probs / jnp.where(alpha > 0, alpha, 1))
    names = ("action_probs", "policy", "efe", "exact", "merged", "status")
    return q_pi, {name: getattr(found, name) for name in names}
