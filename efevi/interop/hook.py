"""efevi's planners as the `policy_search` of pymdp's own rollout."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from efevi.errors import MEMORY_LIMIT, check_number, check_option, whole_number
from efevi.graph.nodes import Node
from efevi.interop.reading import Layout, Tables, check_policies, read_agent, term_weights
from efevi.planners.plan import plan
from efevi.planners.planner import Planner, check_planner
from efevi.planners.ties import Ties, check_ties
from efevi.probability import logs

Search = Callable[..., tuple[Array, dict[str, Array]]]

FLOORED = 1e-12
"""pymdp floors probabilities at 2e-16, so where it means 0 it leaves numbers smaller than this."""


class _Manner(NamedTuple):
    """How an agent scores and chooses. It is static, like the agent's own flags."""

    layout: Layout
    epistemic: float
    novelty: float
    takes_best_sequence: bool
    samples_a_sequence: bool


def policy_search(
    horizon: int,
    planner: Planner | None = None,
    *,
    discount: float = 1.0,
    nodes: Sequence[Node] = (),
    factorised: bool = True,
    ties: Ties = "soonest",
    memory_limit: float = MEMORY_LIMIT,
) -> Search:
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
    is_contingent = planner is not None and planner.is_contingent
    make_plan = partial(
        plan,
        horizon=horizon,
        planner=planner,
        discount=discount,
        nodes=nodes,
        factorised=factorised,
        ties=ties,
        memory_limit=memory_limit,
    )

    @partial(jax.jit, static_argnums=0)
    def decide_all(manner: _Manner, *inputs: Any) -> Any:
        return _over_batch(partial(_decide, make_plan, manner), inputs, is_contingent)

    def search(agent: Any, qs: Sequence[Array], rng_key: Any = None) -> Any:
        layout, tables = read_agent(agent)
        _check_agent(agent, layout, tables)
        _check_beliefs(agent, qs)
        # A contingent plan has no sequences: pymdp draws from its first decision, as it stands.
        by_sequence = agent.sampling_mode == "full" and not is_contingent
        samples = agent.action_selection == "stochastic"
        manner = _Manner(
            layout,
            **term_weights(agent),
            takes_best_sequence=by_sequence and not samples,
            samples_a_sequence=by_sequence and samples,
        )
        return decide_all(manner, tables, list(qs), agent.gamma, agent.alpha)

    return search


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


def _over_batch(function: Callable[..., Any], inputs: tuple[Any, ...], one_by_one: bool) -> Any:
    """`vmap` runs both sides of every branch, which undoes the work that the lattices skip."""
    if one_by_one or len(inputs[-1]) == 1:
        return jax.lax.map(lambda member: function(*member), inputs)
    return jax.vmap(function)(*inputs)


def _without_floor(probs: Array) -> Array:
    """Put zeros back. Otherwise no two sequences predict equal beliefs, and the lattice fills."""
    return jnp.where(probs < FLOORED, 0, probs)


def _decide(
    make_plan: Callable[..., Any],
    manner: _Manner,
    tables: Tables,
    qs: list[Array],
    gamma: Array,
    alpha: Array,
) -> tuple[Array, dict[str, Array]]:
    """One member's `q_pi` and extras."""
    habits = tables["action_prior"]
    if manner.samples_a_sequence:
        # pymdp draws a sequence from q(π)^α, which is the posterior under γα and the prior E^α.
        gamma, habits = gamma * alpha, (habits / habits.max()) ** alpha
    B = [_without_floor(table) for table in tables["B"]]
    model = manner.layout.model(tables | {"B": B, "action_prior": logs.normalise(habits)})
    belief = [_without_floor(q[-1]) for q in qs]
    found = make_plan(
        model, belief, gamma=gamma, epistemic=manner.epistemic, novelty=manner.novelty
    )
    q_pi = found.action_probs
    if manner.takes_best_sequence:
        q_pi = jax.nn.one_hot(found.action, model.num_actions)
    if manner.samples_a_sequence:
        # The agent will raise q_pi to the power α once more.
        q_pi = logs.softmax(logs.log(q_pi) / jnp.where(alpha > 0, alpha, 1))
    names = ("action_probs", "policy", "efe", "exact", "merged", "status")
    return q_pi, {name: getattr(found, name) for name in names}
