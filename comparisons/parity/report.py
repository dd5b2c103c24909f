"""The tables that the checks print."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from efevi.interop import Comparison

Row = dict[str, Any]
"""One line of a table. A row that can fail has the column `ok`."""

GAMMAS = (1.0, 4.0, 16.0)
PRECISIONS = ("float32", "float64")
LEGEND = (
    "method: the path that efevi took, as Plan.method names it.\n"
    "q(u1), EFE: the largest differences in the first-action marginal and in the best policy's G.\n"
    "policy, action: cases with the same choice + cases with another that pymdp scores as a tie."
)


def exact_row(comparisons: Sequence[Comparison]) -> Row:
    """The worst of some cases, each of which must be exact and within its tolerance."""

    def same_or_tied(choice: str) -> str:
        same = [getattr(c.efevi, choice) == getattr(c.pymdp, choice) for c in comparisons]
        tied = [c.regret <= c.tolerance for c in comparisons]
        return f"{sum(same)} + {np.greater(tied, same).sum()}"

    return {
        "method": methods_of(c.plan.method for c in comparisons),
        "cases": len(comparisons),
        "exact": sum(c.plan.exact for c in comparisons),
        "q(u1)": scientific(np.max([c.probability_error for c in comparisons])),
        "EFE": scientific(np.max([c.efe_error for c in comparisons])),
        "policy": same_or_tied("policy"),
        "action": same_or_tied("action"),
        "ok": all(c.agrees and c.plan.exact for c in comparisons),
    }


def methods_of(methods: Iterable[str]) -> str:
    """Which of a planner's paths ran in some cases."""
    return " / ".join(sorted(set(methods)))


def scientific(number: float) -> str:
    return f"{number:.1e}"


def show(title: str, rows: Iterable[Row], note: str = "") -> bool:
    """Print a title at once and its table when the rows are ready. Return whether all are ok."""
    print(f"{title}\n", flush=True)
    table = pd.DataFrame(rows)
    words = {"ok": {True: "yes", False: "NO"}.get}
    print(table.to_string(index=False, formatters=words), end="\n\n")  # type: ignore[arg-type]
    if note:
        print(note, end="\n\n", flush=True)
    return bool(np.all(table.get("ok", True)))
