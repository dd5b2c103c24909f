"""pymdp's bundled environments: the plan from the prior, and the hook in pymdp's own rollout."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from pymdp.envs import rollout

import efevi
from comparisons.models import BUNDLED
from comparisons.parity.report import GAMMAS, LEGEND, Row, exact_row, scientific, show
from efevi.interop import compare, policy_search, to_pymdp

HORIZON = 5
EPISODES, STEPS = 4, 11
TOLERANCE = 1e-5


def run() -> bool:
    """Compare at the beliefs that an agent really meets."""
    title = (
        f"pymdp's environments at horizon {HORIZON}: {EPISODES} episodes of {STEPS + 1} decisions "
        "in pymdp's rollout through the hook.\nAt each, pymdp's own long-horizon agent is given "
        "the same belief. Tolerance: 1e-5."
    )
    tasks = {name: make() for name, make in BUNDLED.items()}
    acting = ({"environment": name, **hook_row(*task)} for name, task in tasks.items())
    note = "action: decisions with the same action + those with another that pymdp scores as a tie."
    acts_alike = show(title, acting, note)
    title = f"The same models through efevi.plan, from the prior, at gamma in {GAMMAS}."
    planning = (
        {"environment": name, **exact_row(list(_plans(model)))}
        for name, (_, model) in tasks.items()
    )
    return show(title, planning, LEGEND) and acts_alike


def _plans(model: efevi.Model) -> Iterator[Any]:
    agent = to_pymdp(model, policy_len=HORIZON)
    return (compare(agent, gamma=gamma) for gamma in GAMMAS)


def hook_method(model: efevi.Model, horizon: int, planner: efevi.Planner | None = None) -> str:
    """The path that the hook takes from the prior. Compiled code cannot report a name."""
    planner = planner or efevi.OpenLoop()
    return efevi.plan(model, horizon=horizon, planner=planner, factorised=True).method


def hook_row(env: Any, model: efevi.Model, horizon: int = HORIZON) -> Row:
    """Roll the hook out, and let pymdp's enumeration judge each of its decisions."""
    agent, hook = to_pymdp(model, batch_size=EPISODES), policy_search(horizon)
    act = jax.jit(lambda agent, key: rollout(agent, env, STEPS, key, policy_search=hook)[1])
    info = act(agent, jax.random.PRNGKey(0))
    judge = to_pymdp(model, policy_len=horizon)
    decisions = jax.tree.map(
        lambda x: np.asarray(x).reshape(-1, *x.shape[2:]),
        {name: info[name] for name in ("qs", "action", "action_probs", "exact")},
    )
    beliefs = [q[:, None, None] for q in decisions["qs"]]
    q_pi, neg_efe = (np.asarray(x, float)[:, 0] for x in jax.lax.map(judge.infer_policies, beliefs))

    openings = np.asarray(judge.policies.policy_arr)[:, 0]
    opens_alike = (openings == decisions["action"][:, None]).all(-1)
    regret = neg_efe.max(1) - np.where(opens_alike, neg_efe, -np.inf).max(1)
    same = opens_alike[np.arange(len(q_pi)), q_pi.argmax(1)]
    marginals = q_pi.reshape(len(q_pi), model.num_actions, -1).sum(-1)
    error = np.abs(marginals - decisions["action_probs"]).max()
    return {
        "method": hook_method(model, horizon),
        "decisions": len(same),
        "exact": decisions["exact"].sum(),
        "q(u1)": scientific(error),
        "action": f"{same.sum()} + {(~same & (regret <= TOLERANCE)).sum()}",
        "ok": bool(error <= TOLERANCE and regret.max() <= TOLERANCE),
    }
