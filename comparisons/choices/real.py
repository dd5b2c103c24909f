"""Fit rival models to the public data of Zhang et al. (andlab-um/FreeEnergyEEG), from a folder."""

import time
from pathlib import Path

import numpy as np
import pandas as pd

import efevi
from comparisons.choices import example
from comparisons.choices.models import MODELS

FITTED_TRIALS = 80
COLUMNS = ["NoAsk", "Resp_1", "Context", "Resp_2", "Apple"]
KEYS = ["left", "right", " "]


def run(folder: Path, only: str | None = None, copies: int = 1) -> bool:
    """Print every model's fit and its predictions of held-out trials, or time one model's fit."""
    data = _read(folder)
    people = data["participant"]
    data = pd.concat(data.assign(participant=people + f"/{copy}") for copy in range(copies))
    if only is not None and only not in MODELS:
        raise ValueError(f"--only must be one of {', '.join(map(repr, MODELS))}, not {only!r}.")
    start = time.perf_counter()
    result = efevi.fit({only: MODELS[only]} if only else MODELS, data, steps=example.STEPS)
    seconds, table = time.perf_counter() - start, result.comparison.set_index("model")
    shown = ["log_likelihood", "log_posterior", "bic", "best_for", "protected_exceedance"]
    print(table[shown].round(2).to_string(), *result.warnings, sep="\n")
    print(f"Fitted {data['participant'].nunique()} people in {seconds:.1f} s, with compilation.")
    if only is None:
        _predict_the_last_trials(data)
    return bool(result.evidence["converged"].all())


def _read(folder: Path) -> pd.DataFrame:
    if not (paths := sorted(folder.glob("uncertainty_*.csv"))):
        raise ValueError(f"{folder} holds no file uncertainty_*.csv.")
    for path in paths:
        table = pd.read_csv(path)
        for name in COLUMNS:
            if name not in table:
                raise ValueError(f"{path} has no column {name!r}. Use the files as published.")
            is_number = pd.to_numeric(table[name], errors="coerce").notna()
            is_valid = table[name].isin(KEYS) if name == "Resp_1" else is_number
            for row, value in table.loc[~is_valid, name].head(1).items():
                raise ValueError(f"{path}, row {row + 2}: {name} cannot be {value!r}.")
    return example.read(folder)


def _predict_the_last_trials(data: pd.DataFrame) -> None:
    data = data.assign(late=data["trial"] >= FITTED_TRIALS)
    evidence = efevi.fit(MODELS, data, steps=example.STEPS, held_out="late").evidence
    each = evidence.pivot_table("held_out_log_likelihood", "participant", "model", sort=False)
    choices = evidence["held_out_choices"].sum() // len(MODELS)
    table = pd.DataFrame(
        {"log_likelihood": each.sum(), "best_for": each.idxmax(axis=1).value_counts()}
    )
    print(f"\nThe {choices:,} choices after trial {FITTED_TRIALS}, from a fit to those before:")
    print(table.fillna(0).round(1).to_string())
    print(f"Chance gives {choices * np.log(0.5):.1f}.")
