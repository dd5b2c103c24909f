"""Run the whole study, and write it out.

pandas and Matplotlib load only once a study runs, so that `import lexmaze` stays quick.
"""

import dataclasses
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lexmaze.output import staged
from lexmaze.study.learning import Run, run_experiment
from lexmaze.study.settings import Settings

if TYPE_CHECKING:
    import pandas as pd

ROWS_PER_PIECE = 500_000
TRIAL_COLUMNS = ("validity", "p_hint", "requested_hint", "responded", "correct", "updated")


@dataclasses.dataclass(frozen=True)
class Study:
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

    def save(self, folder: str | Path) -> None:
        """Write the tables, figures, settings and report. A failure leaves `folder` as it was."""
        from lexmaze.study.files import write_files

        with staged(folder) as staging:
            write_files(self, staging)


def run_study(settings: Settings | None = None, *, progress: bool = False, **changes: Any) -> Study:
    """Run every part of the study, and write nothing.

    Parameters
    ----------
    settings : Settings, optional
        By default, the paper's.
    progress : bool
        Say on standard error which part is running.
    **changes
        Fields of `Settings` to change, as in ``run_study(horizon=8, cost=0.2)``.
    """
    settings = dataclasses.replace(settings or Settings(), **changes)
    from lexmaze.study import check, estimates, maps, published

    runs = {}
    for variant in settings.variants:
        _say(f"Learning experiment: {variant}", progress)
        runs[variant] = run_experiment(settings, variant, progress)
    _say("Decomposition, ablations and bootstrap", progress)
    estimated = estimates.estimate(settings, runs)
    comparison = published.compare(estimated, settings.streams)
    _say("Deterministic check and maps", progress)
    map_cost, map_horizon = maps.hint_maps(settings)
    return Study(
        settings=settings,
        runs=runs,
        table2=check.deterministic_check(settings),
        table3=estimates.learning_table(estimated),
        table4=estimates.decomposition_table(estimated, settings.variants[0]),
        estimates=estimated.reset_index(),
        curves=estimates.learning_curves(runs),
        comparison=comparison.assign(within=None) if settings.departures() else comparison,
        map_cost=map_cost,
        map_horizon=map_horizon,
    )


def reproduce(
    out: str | Path, settings: Settings | None = None, *, progress: bool = False, **changes: Any
) -> Study:
    """`run_study`, and write its tables, figures, settings and report into the folder `out`.

    The settings and the folder are checked before any work. A run that fails or is interrupted
    leaves earlier results whole.
    """
    settings = dataclasses.replace(settings or Settings(), **changes)
    from lexmaze.study.files import write_files

    with staged(out) as staging:
        study = run_study(settings, progress=progress)
        _say("Tables, figures and report", progress)
        write_files(study, staging)
    return study


def _say(message: str, aloud: bool) -> None:
    if aloud:
        print(message, file=sys.stderr, flush=True)
