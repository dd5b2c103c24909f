"""The lexical T-maze against every policy that pymdp enumerates."""

import itertools
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from equinox import tree_at

import efevi
from comparisons.parity.report import GAMMAS, LEGEND, PRECISIONS, Row, exact_row, show
from efevi.interop import Comparison, compare, to_pymdp
from lexmaze import lexical_model

BELIEFS = (0.5, 0.57, 0.2, 1.0)
"""The probability of the first reading."""
VALIDITIES = (None, 0.5, 0.95, 1.0)
"""None is the learning study's first table, of validity 0.6 and a small chance of no hint."""
STRIDES = {6: 7, 7: 11}
"""pymdp is slow at these horizons, so they take every nth case. Each value of the grid occurs."""


def run(horizons: Sequence[int] = range(1, 8)) -> bool:
    """Compare in both precisions, then show what the other objectives choose."""
    title = (
        f"Lexical T-maze against pymdp: every stage, P(R1) in {BELIEFS}, the study's first\n"
        f"hint table and validities {VALIDITIES[1:]}, gamma in {GAMMAS}. Tolerance: 1e-5 in "
        "float32, 1e-9 in float64."
    )
    passed = show(title, _rows(horizons), LEGEND)
    show("Other objectives, from the start, at horizon 4 and gamma 1.", _objectives(), _reasons())
    print("efevi agrees with pymdp." if passed else "efevi DISAGREES with pymdp.", end="\n\n")
    return passed


def _rows(horizons: Sequence[int]) -> Iterator[Row]:
    for precision, horizon in itertools.product(PRECISIONS, horizons):
        with jax.enable_x64(precision == "float64"):
            row = exact_row(list(comparisons(horizon)))
        yield {"precision": precision, "horizon": horizon, "policies": 5**horizon, **row}


def comparisons(horizon: int) -> Iterator[Comparison]:
    """One comparison for each point of the grid."""
    models = [lexical_model(validity) for validity in VALIDITIES]
    # pymdp takes a while to list its policies, so one agent is given each hint table in turn.
    agent = to_pymdp(models[0], policy_len=horizon)
    agents = [tree_at(lambda a: a.A, agent, jax.tree.map(_batch_of_one, list(m.A))) for m in models]
    stages = np.eye(models[0].factors[0].size)
    grid = itertools.product(stages, BELIEFS, agents, GAMMAS)
    for stage, first, agent, gamma in itertools.islice(grid, 0, None, STRIDES.get(horizon)):
        yield compare(agent, [stage, np.array([first, 1 - first])], gamma=gamma)


def _batch_of_one(table: jax.Array) -> jax.Array:
    return table[None]


def goal_model(validity: float) -> efevi.Model:
    """The maze as the state form needs it: no C, and the right response as the last step's goal."""
    model = lexical_model(validity)
    is_correct = np.asarray(model.A[1])[model.modalities[1].index("correct")]
    return model.replace(C=None, goal=is_correct)


def _objectives() -> Iterator[Row]:
    for validity in (0.6, 1.0):
        outcomes, goal = lexical_model(validity), goal_model(validity)
        for name, model, epistemic in (
            ("outcome form (pymdp)", outcomes, 1.0),
            ("outcome form, no information", outcomes, 0.0),
            ("state form", goal, 1.0),
            ("KL control", goal, 0.0),
        ):
            plan = efevi.plan(model, horizon=4, epistemic=epistemic)
            yield {
                "validity": validity,
                "objective": name,
                "p(hint first)": f"{plan.named_probs['hint']:.3f}",
                "p(answer first)": f"{plan.named_probs['answer']:.3f}",
                "best policy": " ".join(plan.policy_labels),
            }


def _reasons() -> str:
    def nats(validity: float) -> tuple[jax.Array, jax.Array]:
        model = lexical_model(validity)
        terms, ask = efevi.plan(model, horizon=1).alternatives.terms, model.action.index("hint")
        return abs(terms["Exploration(hint)"][ask, 0]), abs(terms["Ambiguity(hint)"][ask, 0])

    (entropy, noisy), (_, perfect) = nats(0.6), nats(1.0)
    return (
        f"Why they differ. In the outcome form a hint earns the entropy of what it may show, "
        f"{entropy:.3f} nats,\nless its ambiguity: {noisy:.3f} at validity 0.6 and {perfect:.3f} "
        "at 1. The rest is its information about the\nreading. The state form takes the entropy "
        "of the moves instead, which is 0 here, and keeps the\nambiguity. So a noisy hint is only "
        "a cost, and a perfect one is worth what it is to KL control,\nwhich has neither term."
    )
