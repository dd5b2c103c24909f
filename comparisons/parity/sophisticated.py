"""ClosedLoop's softmax backup against pymdp's unpruned sophisticated inference."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from pymdp.planning.si import si_policy_search

import efevi
from comparisons.parity.report import Row, scientific, show
from efevi.interop import policy_search, to_pymdp
from lexmaze import lexical_model

TOLERANCE = 1e-4
SITUATIONS = (("target", 0.5), ("hint", 0.95), ("answer", 0.3))
"""The stage, and the probability of the first reading. At horizon 4, pymdp gets only the first."""
NODES = {2: 200, 3: 1300, 4: 4800}
"""Room for the whole tree at each horizon. More would only slow pymdp down."""
CASES = ((2, 1.0), (2, 4.0), (3, 1.0), (3, 4.0), (4, 1.0))
"""Horizon and gamma. pymdp compiles its search anew for each."""
SOFTMAX = efevi.ClosedLoop(backup="softmax")


def unpruned_search(horizon: int, gamma: float = 1.0, max_nodes: int | None = None) -> Any:
    """pymdp's tree search, keeping every action and every outcome that can occur."""
    return si_policy_search(
        horizon=horizon,
        max_nodes=max_nodes or NODES[horizon],
        max_branching=5,
        policy_prune_threshold=0,
        observation_prune_threshold=1e-4,
        entropy_stop_threshold=0,
        gamma=gamma,
    )


def run(cases: Sequence[tuple[int, float]] = CASES) -> bool:
    """Both `efevi.plan` and the hook must be within 1e-4."""
    title = (
        "ClosedLoop(backup='softmax') against pymdp's unpruned sophisticated inference, on the\n"
        f"lexical T-maze at validity 0.95, from (stage, P(R1)) in {SITUATIONS}.\nTolerance: 1e-4."
    )
    note = (
        "plan, hook: the largest difference in q(u1). p(hint): from the first situation.\n"
        "nodes: the largest of pymdp's trees. depth: the least that one reached."
    )
    return show(title, itertools.starmap(_row, cases), note)


def _beliefs(model: efevi.Model, horizon: int) -> Iterator[list[Any]]:
    stages = model.factors[0]
    for stage, first in SITUATIONS if horizon < 4 else SITUATIONS[:1]:
        yield [jnp.eye(stages.size)[stages.index(stage)], jnp.array([first, 1 - first])]


def _row(horizon: int, gamma: float) -> Row:
    model = lexical_model(0.95)
    agent = to_pymdp(model, gamma=gamma)
    search, hook = unpruned_search(horizon, gamma), policy_search(horizon, SOFTMAX)
    plans, errors, trees = [], [], []
    for belief in _beliefs(model, horizon):
        qs = [q[None, None] for q in belief]
        theirs, extras = search(agent, qs)
        plans.append(efevi.plan(model, belief, horizon=horizon, gamma=gamma, planner=SOFTMAX))
        errors.append(
            [np.abs(q - theirs).max() for q in (plans[-1].action_probs, hook(agent, qs)[0])]
        )
        trees.append(extras["tree"])
    by_plan, by_hook = np.max(errors, 0)
    return {
        "horizon": horizon,
        "gamma": gamma,
        "situations": len(plans),
        "nodes": max(int(tree.used.sum()) for tree in trees),
        "depth": min(int((tree.horizon * tree.used).max()) for tree in trees),
        "p(hint)": f"{plans[0].named_probs['hint']:.5f}",
        "plan": scientific(by_plan),
        "hook": scientific(by_hook),
        "ok": bool(np.max(errors) <= TOLERANCE and all(plan.exact for plan in plans)),
    }
