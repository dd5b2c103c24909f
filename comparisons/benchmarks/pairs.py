"""The same question put to efevi and to jitted pymdp."""

import math
from collections.abc import Callable
from typing import Any

import jax

import efevi
from comparisons.benchmarks.timing import Timing, compare

MAX_POLICIES = 400_000
MAX_WORK = 3e10
"""pymdp is not asked to do more multiplications than this, or to hold a larger table."""


def pymdp_planner(model: efevi.Model, horizon: int, gamma: float) -> tuple[Any, list[Any]]:
    """`infer_policies` under `jit`, and its argument.

    The agent is closed over, which is pymdp's fastest use: as an argument, its table of policies
    would be hashed at every call.
    """
    agent = efevi.interop.to_pymdp(model, policy_len=horizon, gamma=gamma)
    return jax.jit(lambda qs: agent.infer_policies(qs)[0]), [d[:, None] for d in agent.D]


def pymdp_can_plan(model: efevi.Model, horizon: int) -> bool:
    entries = sum(math.prod(table.shape) for table in (*model.A, *model.B))
    policies = model.num_actions ** min(horizon, 30)
    return policies <= MAX_POLICIES and entries < 2e8 and policies * horizon * entries <= MAX_WORK


def time_plan(
    case: str,
    model: efevi.Model,
    horizon: int,
    gamma: float = 4.0,
    planner: efevi.Planner | None = None,
) -> Timing:
    """`efevi.plan` as a user calls it, from a list of marginals, beside `infer_policies`."""
    belief = list(model.D)

    def plan() -> efevi.Plan:
        return efevi.plan(model, belief, horizon=horizon, gamma=gamma, planner=planner)

    def theirs() -> Callable[[], Any]:
        infer, qs = pymdp_planner(model, horizon, gamma)
        return lambda: infer(qs)

    enumerable = pymdp_can_plan(model, horizon) and not isinstance(planner, efevi.ClosedLoop)
    timing = compare(case, lambda: lambda: plan().action_probs, theirs if enumerable else None)
    made = plan()
    note = f"{type(made.planner).__name__}, {made.method}, {'exact' if made.exact else 'not exact'}"
    return Timing(timing.case, timing.efevi, timing.pymdp, note)
