"""Build a pymdp agent from an efevi model, and refuse what pymdp cannot express."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from efevi.errors import check_memory, whole_number
from efevi.interop.conventions import agent_class, sequence_prior
from efevi.model.model import Model
from efevi.planners.plan import check_preference_rows
from efevi.probability.tables import Table, as_dense
from efevi.pytree import is_traced

MAX_POLICIES = 2_000_000
"""pymdp lists its policies as Python tuples, and this many take it several gigabytes."""


def to_pymdp(model: Model, *, policy_len: int = 1, **options: Any) -> Any:
    """A pymdp agent with this model.

    The action prior becomes E. A missing C becomes zeros, so `neg_efe` is efevi's −G. A table
    without counts, beside others that have them, gets counts of 0. Labels and `pD` are left behind.

    Parameters
    ----------
    model : Model
    policy_len : int
        pymdp's horizon. Leave it at 1 for an agent that plans through `policy_search`.
    **options
        Further keywords of `pymdp.agent.Agent`, such as `gamma`, `batch_size` or `learn_A`.

    Raises
    ------
    ValueError
        If the model has a goal, a reward, an action mask, a −inf in C or a modality that depends on
        the action, or if pymdp would have to list more than 2,000,000 policies.
    """
    if not isinstance(model, Model):
        raise TypeError(f"model must be an efevi.Model, not {type(model).__name__}.")
    policy_len = whole_number("policy_len", policy_len)
    _check_expressible(model)
    _check_policy_count(model, policy_len)
    check_preference_rows(model, policy_len)
    A, B = _dense("A", model.A), _dense("B", model.B)
    preferences = model.C or (None,) * len(A)
    tables: dict[str, Any] = {
        "A": A,
        "B": B,
        "C": [jnp.zeros(len(a)) if c is None else c for a, c in zip(A, preferences, strict=True)],
        "D": list(model.D),
        "pA": _counts("A", model.pA, A, options),
        "pB": _counts("B", model.pB, B, options),
        "A_dependencies": [list(parents) for parents in model.A_dependencies],
        "B_dependencies": [list(parents) for parents in model.B_dependencies],
    }
    if model.action_prior is not None:
        tables["E"] = jnp.asarray(sequence_prior(model.action_prior, policy_len))
    if not _has_one_control_per_factor(model):
        tables |= _with_shared_controls(model, B, tables["pB"])
    if repeated := sorted(tables.keys() & options.keys()):
        raise ValueError(f"{repeated[0]} comes from the model. Change it there, not in to_pymdp.")
    return agent_class()(**tables, policy_len=policy_len, **options)


def _check_expressible(model: Model) -> None:
    if model.goal is not None:
        raise ValueError("pymdp has no state goal. Take the goal out, and say it through C.")
    if model.reward is not None:
        raise ValueError(
            "pymdp has no reward on state and action. Take it out, and say it through C."
        )
    for m, controls in enumerate(model.structure.A_action_dependencies):
        if controls:
            raise ValueError(
                f"pymdp has no A_action_dependencies, and A[{m}] depends on the last action. Add a "
                "factor that records that action, and let the modality read it."
            )
    if model.action_mask is not None:
        raise ValueError("pymdp has no action_mask. Take it out, and let B ignore those actions.")
    for m, table in enumerate(model.C or ()):
        if table is not None and not is_traced(table) and np.isneginf(table).any():
            raise ValueError(f"C[{m}] holds -inf, which gives NaN in pymdp. Use a finite penalty.")
    for f, parents in enumerate(model.B_dependencies):
        if f not in parents:
            raise ValueError(
                f"pymdp needs each factor to depend on itself, but B_dependencies[{f}] is "
                f"{list(parents)}. Add {f} to it, with an axis of B[{f}] to match."
            )


def _check_policy_count(model: Model, length: int) -> None:
    if length * math.log(model.num_actions) > math.log(MAX_POLICIES):
        raise ValueError(
            f"pymdp would list {model.num_actions}^{length} policies, past the limit of "
            f"{MAX_POLICIES:,}. Shorten the horizon, or keep policy_len=1 and plan through "
            f"efevi.interop.policy_search(horizon={length})."
        )


def _dense(name: str, tables: tuple[Table, ...]) -> list[Array]:
    size = sum(math.prod(table.shape) for table in tables)
    check_memory(f"A dense {name} for pymdp", 4 * size, "Use a smaller model.")
    return [as_dense(table) for table in tables]


def _counts(name: str, counts: Any, tables: list[Array], options: dict[str, Any]) -> Any:
    """Counts for all the tables or for none, as pymdp needs them."""
    is_learned = options.get(f"learn_{name}")
    if counts is None and not is_learned:
        return None
    given = zip(counts or (None,) * len(tables), tables, strict=True)
    filled = [jnp.zeros_like(table) if count is None else count for count, table in given]
    for place, count in enumerate(filled):
        if is_learned and not is_traced(count) and not np.asarray(count).sum(0).all():
            raise ValueError(
                f"With learn_{name}=True pymdp rebuilds every column of {name} from its counts, "
                f"but p{name}[{place}] has columns without any. Give them large counts."
            )
    return filled


def _has_one_control_per_factor(model: Model) -> bool:
    """Whether the joint actions are the plain product of the last axes of B."""
    sizes = [table.shape[-1] for table in model.B]
    return math.prod(sizes) == model.num_actions and np.array_equal(
        model.structure.factor_actions, list(np.ndindex(*sizes))
    )


def _with_shared_controls(model: Model, B: list[Array], pB: Any) -> dict[str, Any]:
    """pymdp takes shared controls with one axis each, and flattens them itself."""
    sizes = [control.size for control in model.structure.controls]
    drivers = [list(controls) for controls in model.structure.B_action_dependencies]

    def unflattened(tables: list[Array]) -> list[Array]:
        return [
            table.reshape(*table.shape[:-1], *([sizes[c] for c in controls] or [1]))
            for table, controls in zip(tables, drivers, strict=True)
        ]

    return {
        "B": unflattened(B),
        "pB": pB and unflattened(pB),
        "B_action_dependencies": drivers,
        "num_controls": sizes,
    }
