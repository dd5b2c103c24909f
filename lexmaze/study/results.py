"""What a study finds. pandas loads only when a table is asked for."""

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from lexmaze.study.learning import Run
from lexmaze.study.settings import Settings

if TYPE_CHECKING:
    import pandas as pd

ROWS_PER_PIECE = 500_000
TRIAL_COLUMNS = ("validity", "p_hint", "requested_hint", "responded", "correct", "updated")


@dataclasses.dataclass(frozen=True)
class Results:
    """The results of a study. Every table is also written as a CSV file of its name.

    Attributes
    ----------
    settings : Settings
    runs : dict
        By variant and then condition, the arrays behind `trials`, and the final counts.
    table2, table3, table4 : DataFrame
        The deterministic check, the early and late windows, and the decomposition of EFE.
    estimates : DataFrame
        Every measure's mean, SD and 95% bootstrap interval.
    curves : DataFrame
        The mean and standard error at each trial.
    comparison : DataFrame
        Our values beside the paper's. `within` is missing if the settings are not the paper's.
    map_cost, map_horizon : DataFrame
        p(hint first) over validity and cost, and over validity and horizon.
    """

    settings: Settings
    runs: dict[str, dict[str, Run]] = dataclasses.field(repr=False)
    table2: "pd.DataFrame"
    table3: "pd.DataFrame"
    table4: "pd.DataFrame"
    estimates: "pd.DataFrame"
    curves: "pd.DataFrame"
    comparison: "pd.DataFrame"
    map_cost: "pd.DataFrame"
    map_horizon: "pd.DataFrame"

    def trials(self) -> "pd.DataFrame":
        """One row per simulated trial. Streams and trials count from 1."""
        import pandas as pd

        return pd.concat(self.trial_pieces(), ignore_index=True)

    def trial_pieces(self) -> Iterator["pd.DataFrame"]:
        """The rows of `trials` a piece at a time, for studies too large for one table."""
        import pandas as pd

        size = max(1, ROWS_PER_PIECE // self.settings.trials)
        for variant, conditions in self.runs.items():
            for condition, run in conditions.items():
                for first in range(0, self.settings.streams, size):
                    piece = {name: run.trials[name][first : first + size] for name in TRIAL_COLUMNS}
                    stream, trial = np.indices(piece["p_hint"].shape).reshape(2, -1) + 1
                    keys = {"variant": variant, "condition": condition}
                    places = {"stream": first + stream, "trial": trial}
                    yield pd.DataFrame(keys | places | {k: v.ravel() for k, v in piece.items()})
