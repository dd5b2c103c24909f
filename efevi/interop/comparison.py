"""Ask efevi and pymdp the same question, and set the answers side by side."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from efevi.compilation import compiled
from efevi.errors import check_number, whole_number
from efevi.interop.conventions import sequence
from efevi.interop.reading import from_pymdp, plan_options
from efevi.interop.writing import to_pymdp
from efevi.model.belief import read_belief
from efevi.model.model import Model
from efevi.planners.plan import plan
from efevi.planners.planner import Planner, check_planner
from efevi.planners.problem import SMALLEST_GAMMA
from efevi.planners.result import Plan
from efevi.pytree import float_dtype

TOLERANCES = {"float32": 1e-5, "float64": 1e-9}


class Answer(NamedTuple):
    """One side's first-action marginal, its best sequence of joint actions, and G of that."""

    action_probs: np.ndarray
    policy: tuple[int, ...]
    efe: float

    @property
    def action(self) -> int:
        return self.policy[0]


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The answers of efevi and of pymdp's enumeration to one question. Print it.

    Attributes
    ----------
    efevi, pymdp : Answer
        Each has `action_probs`, `policy`, `action` and `efe`.
    regret : float
        How much worse pymdp scores efevi's best sequence than its own, in units of G. It is 0 if
        the two are the same or tie.
    tolerance : float
    plan : Plan
        efevi's full answer, with `exact` and `merged`.
    """

    efevi: Answer
    pymdp: Answer
    regret: float
    tolerance: float
    plan: Plan

    @property
    def probability_error(self) -> float:
        """The largest difference between the two first-action marginals."""
        return float(np.abs(self.efevi.action_probs - self.pymdp.action_probs).max())

    @property
    def total_variation(self) -> float:
        """Half the summed differences between the two first-action marginals."""
        return float(np.abs(self.efevi.action_probs - self.pymdp.action_probs).sum() / 2)

    @property
    def efe_error(self) -> float:
        """The difference in G of the best sequence."""
        return abs(self.efevi.efe - self.pymdp.efe)

    @property
    def agrees(self) -> bool:
        """Whether the marginals, G and the regret are all within `tolerance`."""
        errors = (self.probability_error, self.efe_error, self.regret)
        return all(error <= self.tolerance for error in errors)

    def __str__(self) -> str:
        lines = [
            f"{name:6} q(u1) = {np.array2string(side.action_probs, precision=6, threshold=12)}, "
            f"best sequence {list(side.policy)}, G = {side.efe:.6f}"
            for name, side in (("efevi", self.efevi), ("pymdp", self.pymdp))
        ]
        lines.append(
            f"They {'agree' if self.agrees else 'do not agree'} within {self.tolerance:g}: "
            f"q(u1) differs by {self.probability_error:.1e} (total variation "
            f"{self.total_variation:.1e}), G by {self.efe_error:.1e}, regret {self.regret:.1e}."
        )
        if not self.plan.exact:
            lines.append(f"The plan of {self.plan.planner} is not exact. Try a wider OpenLoop.")
        elif not self.agrees and self.plan.efe.dtype == np.float32:
            lines.append(
                "In float32, each side's rounding grows with gamma and with G. To rule that out, "
                "build the model and compare under jax.enable_x64(True)."
            )
        return "\n".join(lines)


def compare(
    subject: Any,
    belief: Any = None,
    *,
    horizon: int | None = None,
    gamma: float | None = None,
    planner: Planner | None = None,
    factorised: bool = True,
    index: int | None = None,
    tolerance: float | None = None,
) -> Comparison:
    """Plan with efevi, enumerate every sequence with pymdp, and compare the two.

    Parameters
    ----------
    subject : efevi.Model or pymdp.agent.Agent
        An agent brings its own `gamma` and `use_*` flags. For a model they are pymdp's defaults.
    belief : optional
        Any belief that `efevi.plan` takes, or the `qs` of `agent.infer_states`. Both sides get
        its marginals. By default, the prior D.
    horizon : int
        By default, an agent's `policy_len`. pymdp's cost is exponential in it.
    gamma : float, optional
    planner : VMP or OpenLoop, optional
    factorised : bool
        False shows what changes when efevi keeps the correlations that pymdp drops.
    index : int, optional
        Which member of a batched agent to compare, if they or their beliefs differ.
    tolerance : float, optional
        By default 1e-5 in float32 and 1e-9 in float64.
    """
    check_planner(planner)
    if planner is not None and planner.is_contingent:
        raise ValueError(
            "compare enumerates action sequences, and ClosedLoop answers another question. "
            "Pass VMP() or OpenLoop()."
        )
    model, agent, member, options = _both_sides(subject, horizon, index)
    options |= {"factorised": factorised} | ({} if gamma is None else {"gamma": gamma})
    if tolerance is None:
        tolerance = TOLERANCES[float_dtype().name]
    check_number("tolerance", tolerance, 0)
    marginals = _marginals(model, belief, index)
    ours = plan(model, marginals, horizon=agent.policy_len, planner=planner, **options)
    policy = tuple(ours.policy.tolist())
    theirs, regret = _enumerate(agent, member, marginals, options["gamma"], model, policy)
    answer = Answer(np.asarray(ours.action_probs, float), policy, float(ours.efe))
    return Comparison(answer, theirs, regret, tolerance, ours)


def _both_sides(subject: Any, horizon: Any, index: Any) -> tuple[Model, Any, int, dict[str, Any]]:
    """The model, an agent of that horizon, its member to ask, and the options of `plan`."""
    if isinstance(subject, Model):
        if horizon is None or index is not None:
            raise ValueError("To compare on a model, give a horizon and no index.")
        agent = to_pymdp(subject, policy_len=whole_number("horizon", horizon))
        return subject, agent, 0, plan_options(agent)
    model, options = from_pymdp(subject, index), plan_options(subject, index)
    if horizon is None or whole_number("horizon", horizon) == subject.policy_len:
        return model, subject, int(index or 0), options
    flags = {
        name: getattr(subject, name) for name in ("use_states_info_gain", "use_param_info_gain")
    }
    return model, to_pymdp(model, policy_len=horizon, **flags), 0, options


def _marginals(model: Model, belief: Any, index: int | None) -> list[Any]:
    if isinstance(belief, list | tuple) and all(getattr(q, "ndim", 0) == 3 for q in belief):
        latest = [np.asarray(q)[:, -1] for q in belief]
        if index is None and any((q != q[0]).any() for q in latest):
            raise ValueError(
                f"The {len(latest[0])} members of the batch hold different beliefs. Compare them "
                "one at a time: pass the agent with index=..., or one member's belief."
            )
        belief = [q[int(index or 0)] for q in latest]
    return [q.astype(float_dtype()) for q in read_belief(model, belief)]


@compiled(group=lambda agent, member, marginals, gamma: tuple(q.shape for q in marginals))
def _infer_policies(agent: Any, member: int, marginals: list[Any], gamma: float) -> Any:
    """pymdp's own q(π), −G and E for one member of an agent."""

    def own(table: Any) -> Any:
        return jnp.full(1, gamma, float) if table is agent.gamma else table[member][None]

    alone = jax.tree.map(own, agent)
    return *alone.infer_policies([q[None, None] for q in marginals]), alone.E


def _enumerate(
    agent: Any,
    member: int,
    marginals: list[Any],
    gamma: float,
    model: Model,
    rival: tuple[int, ...],
) -> tuple[Answer, float]:
    """pymdp's answer, and how much worse than its best sequence it finds `rival`."""
    results = _infer_policies(agent, member, marginals, float(gamma))
    q_pi, neg_efe, habits = (np.asarray(result, float)[0] for result in results)
    with np.errstate(divide="ignore"):
        scores = neg_efe + np.log(habits / habits.max()) / max(gamma, SMALLEST_GAMMA)
    count, best = model.num_actions, scores.argmax()
    policy = tuple(sequence(best, count, len(rival)).tolist())
    regret = scores[best] - scores[functools.reduce(lambda place, u: place * count + u, rival)]
    return Answer(q_pi.reshape(count, -1).sum(1), policy, float(-neg_efe[best])), float(regret)
