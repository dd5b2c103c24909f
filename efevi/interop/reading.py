"""Read a pymdp agent as an efevi model, and refuse what efevi does not reproduce."""

import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from efevi.errors import whole_number
from efevi.interop.conventions import agent_class, policy_table, sequence_prior
from efevi.model.model import Model
from efevi.model.structure import Dependencies, Structure
from efevi.pytree import is_traced

Tables = dict[str, Any]
"""An agent's arrays under the names that `Model` gives them."""


class Layout(NamedTuple):
    """The arguments of `Model` that are not arrays. It is hashable, so it can be static."""

    A_dependencies: Dependencies
    B_dependencies: Dependencies
    B_action_dependencies: Dependencies | None
    num_controls: tuple[int, ...] | None

    def model(self, tables: Tables) -> Model:
        return Model(**tables, **self._asdict())


def from_pymdp(agent: Any, index: int | None = None, *, batched: bool = False) -> Model:
    """The generative model of a pymdp agent.

    A, B, C, D and the counts carry over unchanged, so `Plan.efe` is pymdp's `-neg_efe`. C is left
    out if the agent has ``use_utility=False``. E becomes the action prior. γ and the other flags
    belong to a plan and not to a model: `plan_options` reads them.

    Parameters
    ----------
    agent : pymdp.agent.Agent
    index : int, optional
        Which member of the batch to read. It is needed only if their tables differ.
    batched : bool
        Read all the members into one model whose tables keep the batch axis, for `jax.vmap`.

    Raises
    ------
    ValueError
        If the agent uses inductive inference, has its own policy table, or has an E that is not
        one action prior repeated at every step.
    """
    layout, tables = read_agent(agent)
    tables = jax.tree.map(lambda table: table if is_traced(table) else np.asarray(table), tables)
    if batched and index is not None:
        raise ValueError("Give index or batched=True, not both.")
    if batched:
        members = [_member(agent, layout, tables, i) for i in range(agent.batch_size)]
        if any(model.action_prior is not None for model in members):
            members = [_with_a_prior(model) for model in members]
        return jax.tree.map(lambda *parts: jnp.stack(parts), *members)
    return _member(agent, layout, tables, choose_member(agent, index, tables))


def plan_options(agent: Any, index: int | None = None) -> dict[str, Any]:
    """The keywords, besides the horizon, with which `efevi.plan` plans as a pymdp agent does.

    Use them as in ``efevi.plan(from_pymdp(agent), horizon=50, **plan_options(agent))``.
    """
    read_agent(agent)
    gamma = agent.gamma if is_traced(agent.gamma) else np.asarray(agent.gamma).tolist()
    member = choose_member(agent, index, agent.gamma)
    return {"gamma": gamma[member], "factorised": True, "ties": "index", **term_weights(agent)}


def term_weights(agent: Any) -> dict[str, float]:
    """The agent's `use_*` flags as weights of `efevi.plan`."""
    return {
        "epistemic": float(agent.use_states_info_gain),
        "novelty": float(agent.use_param_info_gain),
    }


def read_agent(agent: Any) -> tuple[Layout, Tables]:
    """An agent's layout and its batched tables. `action_prior` is still its E."""
    if not isinstance(agent, agent_class()):
        raise TypeError(
            f"agent must be a pymdp.agent.Agent, not {type(agent).__module__}."
            f"{type(agent).__name__}. For bare or legacy tables, use efevi.Model(A, B, C, D)."
        )
    if agent.use_inductive:
        raise ValueError(
            "efevi does not reproduce inductive inference (use_inductive=True). Turn it off, "
            "and plan with a horizon that reaches the goal."
        )
    is_shared = agent.action_maps is not None
    layout = Layout(
        _frozen(agent.A_dependencies),
        _frozen(agent.B_dependencies),
        _frozen(agent.B_action_dependencies) if is_shared else None,
        tuple(agent.num_controls_multi) if is_shared else None,
    )
    tables = {name: getattr(agent, name) for name in ("A", "B", "C", "D", "pA", "pB")}
    tables |= {"C": agent.C if agent.use_utility else None, "action_prior": agent.E}
    _check_batch_axes(tables, agent.batch_size)
    return layout, tables


def check_policies(agent: Any, structure: Structure) -> None:
    """Refuse an agent whose policies are not every sequence, in pymdp's usual order."""
    with jax.ensure_compile_time_eval():
        policies = np.asarray(agent.policies.policy_arr)
    count = structure.num_actions**agent.policy_len
    if len(policies) != count or not np.array_equal(
        policies, policy_table(structure, agent.policy_len)
    ):
        raise ValueError(
            f"efevi does not reproduce an agent's own policy table (policies=...). This one lists "
            f"{len(policies):,} policies of length {policies.shape[1]}, where efevi weighs all "
            f"{count:,} sequences of length {agent.policy_len}, in pymdp's order. Leave policies "
            "out. To rule actions out, use the action_prior or action_mask of efevi.Model."
        )


def choose_member(agent: Any, index: Any, arrays: Any) -> int:
    """The member of the batch that `index` names, or the first if `arrays` are alike in all."""
    size = agent.batch_size
    if index is not None:
        if whole_number("index", index, 0) >= size:
            raise ValueError(
                f"index is {index}, but the agent's batch has members 0 to {size - 1}."
            )
        return int(index)
    leaves = jax.tree.leaves(arrays)
    if size > 1 and (is_traced(leaves) or any(map(_varies, leaves))):
        raise ValueError(
            f"The agent is a batch of {size} members that are not known to be alike. Choose one "
            "with index=..., or use from_pymdp(agent, batched=True) and jax.vmap."
        )
    return 0


def _varies(array: Any) -> bool:
    values = np.asarray(array)
    return bool((values != values[0]).any())


def _frozen(lists: Any) -> Dependencies:
    return tuple(tuple(map(int, entries)) for entries in lists)


def _check_batch_axes(tables: Tables, size: int) -> None:
    """pymdp adds the batch axis to C and D only if A and B lack it too."""
    for name, least_axes in (("A", 3), ("B", 4), ("C", 2), ("D", 2)):
        for place, table in enumerate(tables[name] or ()):
            if table.ndim < least_axes or table.shape[0] != size:
                raise ValueError(
                    f"The agent's {name}[{place}] has shape {table.shape}, without its leading "
                    f"batch axis of size {size}. Give every table that axis, or none of them."
                )


def _member(agent: Any, layout: Layout, tables: Tables, index: int) -> Model:
    tables = jax.tree.map(operator.itemgetter(index), tables)
    habits = tables.pop("action_prior")
    model = layout.model(tables)
    check_policies(agent, model.structure)
    return model.replace(action_prior=_action_prior(habits, model.num_actions, agent.policy_len))


def _with_a_prior(model: Model) -> Model:
    uniform = np.full(model.num_actions, 1 / model.num_actions)
    return model.replace(action_prior=uniform) if model.action_prior is None else model


def _action_prior(habits: Any, num_actions: int, length: int) -> Any:
    """The prior over each step's action that E amounts to, or None if it is uniform."""
    if is_traced(habits):
        if length > 1:
            raise ValueError(
                "Under jit or vmap, efevi cannot check that E over sequences is one action prior "
                "repeated. Call from_pymdp outside, and pass the model in: it is a pytree."
            )
        return habits / habits.sum()
    if habits.shape != (num_actions**length,) or not (habits.min() >= 0 and habits.sum() > 0):
        raise ValueError(
            f"E must hold {num_actions**length:,} weights, one per policy, none negative and not "
            f"all 0. It has shape {habits.shape}, and runs from {habits.min()} to {habits.max()}."
        )
    if habits.min() == habits.max():
        return None
    habits = habits / habits.sum(dtype=float)
    prior = habits.reshape(num_actions, -1).sum(1)
    if not np.allclose(habits, sequence_prior(prior, length), rtol=1e-5, atol=1e-30):
        raise ValueError(
            "efevi does not reproduce a non-uniform E over sequences, unless it is one action "
            "prior repeated at every step. Give an agent with policy_len=1 an E over actions, or "
            "use the action_prior of efevi.Model."
        )
    return prior
