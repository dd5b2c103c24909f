"""What `lexmaze simulate`, `fit` and `recover` do, print and write."""

import sys
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from efevi.fitting import summarise_group
from lexmaze.fitting import hierarchical
from lexmaze.fitting.estimation import Fit, fit_checked, rivals_of
from lexmaze.fitting.files import find_files, read_trials
from lexmaze.fitting.plots import plot_hint_rates, plot_recovery
from lexmaze.fitting.recovery import recover
from lexmaze.fitting.sheets import write_sheet
from lexmaze.fitting.simulation import simulate
from lexmaze.output import Outputs, check_output, csv_with, staged

DPI = 120
FIT_TABLES = ("estimates", "evidence", "comparison", "regressors")
RECOVERY_TABLES = ("parameters", "models", "studies", "estimates")
_ESTIMATES = "participant model parameter estimate lower upper width_kept converged"
SIMULATED = csv_with("participant trial * true_validity true_model*")
FIT_OUTPUTS: Outputs = {
    "estimates.csv": csv_with(_ESTIMATES),
    "evidence.csv": csv_with("participant model choices log_likelihood log_evidence bic converged"),
    "comparison.csv": csv_with("model log_likelihood log_evidence bic log_bayes_factor best_for"),
    "regressors.csv": csv_with("participant block trial * model p_hint * feedback_information_gap"),
    "hint-rates.png": None,
}
HIERARCHICAL_OUTPUTS: Outputs = {
    "hierarchical.csv": csv_with("participant parameter estimate lower upper r_hat ess"),
    "hierarchical.nc": None,
}
RECOVERY_OUTPUTS: Outputs = {
    "recovery-parameters.csv": csv_with("model parameter r r_natural coverage verdict"),
    "recovery-models.csv": csv_with("model picked_* power"),
    "recovery-studies.csv": csv_with("model study seed picked margin not_converged"),
    "recovery-estimates.csv": csv_with(f"{_ESTIMATES} true study"),
    "recovery.png": None,
}


def run_simulate(options: Namespace) -> None:
    outputs = {options.out.name: SIMULATED}
    check_output(options.out.parent, outputs, [options.design])
    table = simulate(model=options.model, **_experiment(options), **_settings(options))
    with staged(options.out.parent, outputs) as folder:
        write_sheet(table, folder / options.out.name)
    print(f"Wrote {len(table):,} simulated trials to {options.out}.")


def run_fit(options: Namespace) -> None:
    outputs = {**FIT_OUTPUTS, **(HIERARCHICAL_OUTPUTS if options.hierarchical else {})}
    check_output(options.out, outputs, find_files(options.files))
    if any(path.resolve() == options.out.resolve() for path in options.files):
        raise ValueError(f"{options.out} holds the participant files. Choose another --out.")
    table = read_trials(
        options.files,
        columns=options.column,
        codes=options.code,
        only=options.only,
        encoding=options.encoding,
    )
    if options.hierarchical:
        hierarchical.check_sampling(table["participant"].nunique(), **_sampling(options))
    _describe(table)
    rivals = rivals_of(options.models, options.variant, options.free, dict(options.fix))
    result = fit_checked(table, rivals, progress=True)
    _show(result.comparison)
    _warn(result.warnings)
    with staged(options.out, outputs) as folder:
        for name in FIT_TABLES:
            write_sheet(getattr(result, name), folder / f"{name}.csv")
        plot_hint_rates(result).savefig(folder / "hint-rates.png", dpi=DPI)
        if options.hierarchical:
            _sample(result, options, folder)
    if not options.hierarchical and (options.out / "hierarchical.csv").exists():
        _warn([f"hierarchical.csv and hierarchical.nc in {options.out} are from an earlier fit."])
    print(f"Wrote the estimates, the comparison, the regressors and a plot to {options.out}.")


def _sample(result: Fit, options: Namespace, folder: Path) -> None:
    print(f"Sampling the group model of {result.best_model}.", flush=True)
    data = hierarchical.fit_hierarchical(result, **_sampling(options), progress=sys.stderr.isatty())
    table, warnings = summarise_group(data, hierarchical.MAX_R_HAT)
    write_sheet(table, folder / "hierarchical.csv")
    data.to_netcdf(str(folder / "hierarchical.nc"))
    _show(table[table["participant"] == hierarchical.GROUP].drop(columns="participant"))
    _warn(warnings)


def run_recover(options: Namespace) -> None:
    if options.out:
        check_output(options.out, RECOVERY_OUTPUTS, [options.design])
    result = recover(
        studies=options.studies, models=options.models, **_experiment(options), **_settings(options)
    )
    print(
        f"{options.studies} simulated studies per model, "
        f"of {options.participants} participants with {options.trials} trials each.\n"
    )
    _show(result.parameters)
    if len(result.models) > 1:
        _show(result.models)
    _warn(result.warnings)
    if options.out:
        with staged(options.out, RECOVERY_OUTPUTS) as folder:
            for name in RECOVERY_TABLES:
                write_sheet(getattr(result, name), folder / f"recovery-{name}.csv")
            plot_recovery(result).savefig(folder / "recovery.png", dpi=DPI)


def _settings(options: Namespace) -> dict[str, Any]:
    fixed = dict(options.fix)
    return {"variant": options.variant, "free": options.free, "fixed": fixed, "progress": True}


def _experiment(options: Namespace) -> dict[str, Any]:
    given = {name: getattr(options, name) for name in ("participants", "trials", "seed", "design")}
    return given | {"centres": dict(options.centre)}


def _sampling(options: Namespace) -> dict[str, Any]:
    return {name: getattr(options, name) for name in ("draws", "chains", "seed")}


def _describe(table: pd.DataFrame) -> None:
    """Counts in which a mistyped participant or cue stands out."""
    missing, each = table[["asked", "response"]].isna().sum(), table["participant"].value_counts()
    cues = table["cue"].value_counts()
    print(
        f"Read {len(table):,} trials of {len(each):,} participants ({each.min()} to {each.max()} "
        f"each), with {len(cues)} types of cue ({cues.min():,} to {cues.max():,} trials each).\n"
        f"{table['asked'].sum():,} with a hint asked for, {missing['asked']:,} without a choice, "
        f"{missing['response']:,} without a response.\n",
        flush=True,
    )
    assumed = table.attrs["assumed"].items()
    _warn(f"No column for {name}, so it is taken as {value!r}." for name, value in assumed)


def _show(table: pd.DataFrame) -> None:
    print(table.to_string(index=False, float_format="{:.2f}".format), end="\n\n", flush=True)


def _warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"Note: {warning}", file=sys.stderr)
