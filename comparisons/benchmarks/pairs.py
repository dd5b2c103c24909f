"""The same question put to efevi and to jitted pymdp."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax

import efevi
from comparisons.benchmarks.timing import Setup, Timing, compare_each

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


def ways_to_ask(case: str, model: efevi.Model, ours: Callable[[bool], Any]) -> dict[str, Setup]:
    """``ours(factorised)`` by default, and also factorised if the model links its factors."""
    links = (*model.A_dependencies, *model.B_dependencies)
    ways: dict[str, Setup] = {case: partial(ours, False)}
    if any(len(factors) > 1 for factors in links):
        ways[f"{case}, `factorised=True`"] = partial(ours, True)
    return ways


def time_plans(
    case: str,
    model: efevi.Model,
    horizon: int,
    gamma: float = 4.0,
    planner: efevi.Planner | None = None,
    also_factorised: bool = True,
) -> list[Timing]:
    """`efevi.plan` as a user calls it, from a list of marginals, beside `infer_policies`."""
    belief = list(model.D)

    def plan(factorised: bool) -> efevi.Plan:
        return efevi.plan(
            model, belief, horizon=horizon, gamma=gamma, planner=planner, factorised=factorised
        )

    def ours(factorised: bool) -> Callable[[], Any]:
        return lambda: plan(factorised).action_probs

    def theirs() -> Callable[[], Any]:
        infer, qs = pymdp_planner(model, horizon, gamma)
        return partial(infer, qs)

    ways = ways_to_ask(case, model, ours) if also_factorised else {case: partial(ours, False)}
    enumerable = pymdp_can_plan(model, horizon) and not isinstance(planner, efevi.ClosedLoop)
    timings = compare_each(ways, theirs if enumerable else None)
    return [
        dataclasses.replace(timing, note=_how(plan(factorised)))
        for timing, factorised in zip(timings, (False, True), strict=False)
    ]


def time_plan(case: str, model: efevi.Model, horizon: int, **settings: Any) -> Timing:
    """`time_plans`, without `factorised`."""
    return time_plans(case, model, horizon, also_factorised=False, **settings)[0]


def _how(made: efevi.Plan) -> str:
    return f"{type(made.planner).__name__}, {made.method}, {'exact' if made.exact else 'not exact'}"
