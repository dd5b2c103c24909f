"""Why a plan asks for the hint or does not (the paper's Table 4)."""

from typing import Any, NamedTuple

import efevi
from lexmaze.maze import ANSWER, HINT


class Gaps(NamedTuple):
    """G(best plan that answers first) − G(best that asks first), and the terms that sum to it."""

    efe: Any
    utility: Any
    hint_information: Any
    feedback_information: Any


def gaps_of(plan: efevi.Plan) -> Gaps:
    """A positive gap favours the hint."""
    best = plan.alternatives

    def gap(*nodes: str) -> Any:
        return sum((best.terms[node][ANSWER] - best.terms[node][HINT]).sum() for node in nodes)

    return Gaps(
        efe=best.efe[ANSWER] - best.efe[HINT],
        utility=gap("Preference(stage)", "Preference(feedback)"),
        hint_information=gap("Exploration(hint)", "Ambiguity(hint)"),
        feedback_information=gap("Exploration(feedback)", "Ambiguity(feedback)"),
    )
