"""From streams to means and intervals, and from those to the paper's tables."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from lexmaze.study.learning import Run
from lexmaze.study.rescoring import rescore
from lexmaze.study.settings import Settings

KEYS = ["variant", "measure", "condition", "period"]
TRIAL_MEASURES = ("validity", "p_hint", "requested_hint", "responded", "correct")
DECOMPOSITION = (
    "efe_gap",
    "utility",
    "feedback_gain",
    "hint_gain",
    "p_hint",
    "p_hint_without_hint_gain",
    "p_hint_without_gain",
)

Runs = Mapping[str, Mapping[str, Run]]
"""By variant, then by condition."""
Samples = dict[tuple[str, ...], np.ndarray]
"""One value per stream, by `KEYS`."""


def estimate(settings: Settings, runs: Runs) -> pd.DataFrame:
    """Each measure's mean and SD over streams, with a 95% bootstrap interval, indexed by `KEYS`.

    A measure of trials has the periods `early` and `late`, and a rescored one `initial` and
    `learned`. The condition `contrast` is the informative change less the control change, stream
    by stream, in the period `change` or `learned change`.
    """
    samples: Samples = {}
    for variant, conditions in runs.items():
        samples |= _learning_samples(variant, conditions, settings.window_length)
    samples |= _rescored_samples(settings, settings.variants[0], runs[settings.variants[0]])
    values = np.stack(list(samples.values()), 1, dtype=float)
    low, high = bootstrap_interval(values, settings.resamples, settings.seed)
    columns = {"mean": values.mean(0), "sd": values.std(0, ddof=1), "low": low, "high": high}
    return pd.DataFrame(columns, pd.MultiIndex.from_tuples(samples, names=KEYS))


def bootstrap_interval(values: np.ndarray, resamples: int, seed: int) -> np.ndarray:
    """The 95% percentile interval of each column's mean. A resample keeps rows, and so pairs.

    A resample is held as how often it drew each stream, so no copy of `values` is made.
    """
    streams, random = len(values), np.random.default_rng(seed)
    means = []
    for batch in np.array_split(range(resamples), 1 + resamples // 100):
        drawn = [
            np.bincount(random.integers(streams, size=streams), minlength=streams) for _ in batch
        ]
        means.append(np.array(drawn, float) @ values / streams)
    return np.percentile(np.concatenate(means), [2.5, 97.5], axis=0)


def _learning_samples(variant: str, conditions: Mapping[str, Run], window: int) -> Samples:
    samples: Samples = {}
    for measure in TRIAL_MEASURES:
        change = {}
        for condition, run in conditions.items():
            early = run.trials[measure][:, :window].mean(1, dtype=float)
            late = run.trials[measure][:, -window:].mean(1, dtype=float)
            samples[variant, measure, condition, "early"] = early
            samples[variant, measure, condition, "late"] = late
            change[condition] = late - early
        samples[variant, measure, "contrast", "change"] = change["informative"] - change["control"]
    for condition, run in conditions.items():
        samples[variant, "updates", condition, "all"] = run.trials["updated"].sum(1)
    return samples


def _rescored_samples(settings: Settings, variant: str, conditions: Mapping[str, Run]) -> Samples:
    initial = rescore(settings, variant, settings.counts()[None])
    learned = {name: rescore(settings, variant, run.counts) for name, run in conditions.items()}
    samples: Samples = {}
    for measure, start in initial.items():
        for condition, measures in learned.items():
            samples[variant, measure, condition, "initial"] = start.repeat(settings.streams)
            samples[variant, measure, condition, "learned"] = measures[measure]
        samples[variant, measure, "contrast", "learned change"] = np.subtract(
            learned["informative"][measure], learned["control"][measure], dtype=float
        )
    return samples


def learning_table(estimates: pd.DataFrame) -> pd.DataFrame:
    """The paper's Table 3, for every variant."""
    contrasts = estimates.xs(("contrast", "change"), level=["condition", "period"])
    table = pd.DataFrame(index=contrasts.index)
    for condition in ("informative", "control"):
        for period in ("early", "late"):
            means = estimates["mean"].xs((condition, period), level=["condition", "period"])
            table[f"{condition}_{period}"] = means
    table[["contrast", "contrast_low", "contrast_high"]] = contrasts[["mean", "low", "high"]]
    return table.reset_index()


def decomposition_table(estimates: pd.DataFrame, variant: str) -> pd.DataFrame:
    """The paper's Table 4, with p(hint first) under both ablations."""
    means = estimates["mean"].to_dict()
    return pd.DataFrame(
        {"condition": condition, "likelihood": period}
        | {measure: means[variant, measure, condition, period] for measure in DECOMPOSITION}
        for condition in ("informative", "control")
        for period in ("initial", "learned")
    )


def learning_curves(runs: Runs) -> pd.DataFrame:
    """Each measure's mean over streams at each trial, with its standard error."""
    return pd.concat(
        (
            _curve(run.trials[measure], variant=variant, condition=condition, measure=measure)
            for variant, conditions in runs.items()
            for condition, run in conditions.items()
            for measure in TRIAL_MEASURES
        ),
        ignore_index=True,
    )


def _curve(values: np.ndarray, **keys: str) -> pd.DataFrame:
    streams, trials = values.shape
    numbers = {
        "trial": np.arange(1, trials + 1),
        "mean": values.mean(0, dtype=float),
        "sem": values.std(0, ddof=1, dtype=float) / np.sqrt(streams),
    }
    return pd.DataFrame({**keys, **numbers})
