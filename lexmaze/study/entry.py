"""Run the whole study, and write it out.

pandas and Matplotlib load only once a study runs, so that `import lexmaze` stays quick.
"""

import dataclasses
import sys
from pathlib import Path
from typing import Any

from lexmaze.output import staged
from lexmaze.study.learning import run_experiment
from lexmaze.study.results import Results
from lexmaze.study.settings import Settings


class Study(Results):
    """The `Results` of a study, which can be written to a folder."""

    def save(self, folder: str | Path) -> None:
        """Write the tables, figures, settings and report. A failure leaves `folder` as it was."""
        from lexmaze.study.files import OUTPUTS, write_files

        with staged(folder, OUTPUTS) as staging:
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
    from lexmaze.study.files import OUTPUTS, write_files

    with staged(out, OUTPUTS) as staging:
        study = run_study(settings, progress=progress)
        _say("Tables, figures and report", progress)
        write_files(study, staging)
    return study


def _say(message: str, aloud: bool) -> None:
    if aloud:
        print(message, file=sys.stderr, flush=True)
