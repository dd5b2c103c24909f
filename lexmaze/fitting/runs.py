"""What `lexmaze simulate`, `fit` and `recover` do, print and write."""

import sys
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from lexmaze.fitting import hierarchical
from lexmaze.fitting.estimation import Fit, fit
from lexmaze.fitting.files import find_files, read_trials
from lexmaze.fitting.plots import plot_hint_rates, plot_recovery
from lexmaze.fitting.recovery import recover
from lexmaze.fitting.sheets import write_sheet
from lexmaze.fitting.simulation import simulate
from lexmaze.output import check_output, staged

DPI = 120
FIT_TABLES = ("estimates", "evidence", "comparison", "regressors")
RECOVERY_TABLES = ("parameters", "models", "studies", "estimates")


def run_simulate(options: Namespace) -> None:
    check_output(options.out.parent, [options.out.name], [options.design])
    table = simulate(model=options.model, **_experiment(options), **_settings(options))
    with staged(options.out.parent) as folder:
        write_sheet(table, folder / options.out.name)
    print(f"Wrote {len(table):,} simulated trials to {options.out}.")


def run_fit(options: Namespace) -> None:
    names = [f"{name}.csv" for name in (*FIT_TABLES, "hierarchical")]
    check_output(options.out, names, find_files(options.files))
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
    result = fit(table, models=options.models, **_settings(options))
    _show(result.comparison)
    _warn(result.warnings)
    with staged(options.out) as folder:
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
    table, warnings = hierarchical.summarise_hierarchical(data)
    write_sheet(table, folder / "hierarchical.csv")
    data.to_netcdf(str(folder / "hierarchical.nc"))
    _show(table[table["participant"] == hierarchical.GROUP].drop(columns="participant"))
    _warn(warnings)


def run_recover(options: Namespace) -> None:
    names = {name: f"recovery-{name}.csv" for name in RECOVERY_TABLES}
    if options.out:
        check_output(options.out, names.values(), [options.design])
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
        with staged(options.out) as folder:
            for name, file in names.items():
                write_sheet(getattr(result, name), folder / file)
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
