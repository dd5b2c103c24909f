"""A short report in Markdown, with our values beside the paper's."""

import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import pandas as pd

import efevi
from lexmaze.study.published import TABLE_2, TITLE, matches_table_2
from lexmaze.study.results import Results
from lexmaze.study.settings import PAPER_STREAMS

MEASURES = {
    "validity": "Estimated hint validity",
    "p_hint": "p(hint first)",
    "requested_hint": "Sampled hint-first rate",
    "responded": "Trials with a response",
    "correct": "Trials with a correct first response",
    "updates": "Updates per stream",
    "efe_gap": "EFE gap",
    "utility": "Utility term",
    "feedback_gain": "Feedback information term",
    "hint_gain": "Hint information term",
    "hint_information": "Information in one hint",
    "favours_hint": "Streams whose best policy is hint-first",
    "hint_share": "P(hint given hint or answer)",
    "p_hint_without_hint_gain": "p(hint first), no hint information",
    "p_hint_without_gain": "p(hint first), no information",
    "hint_share_without_hint_gain": "P(hint given hint or answer), no hint information",
}
_CHECK_COLUMNS = {
    "entropy": "Entropy",
    "vfe": "VFE",
    "complexity": "Complexity",
    "inaccuracy": "Inaccuracy",
    "mean_efe": "Posterior-mean EFE",
    "best_efe": "Best-policy EFE",
}
_SAMPLING = (
    f"The paper's {PAPER_STREAMS} random streams cannot be replayed, so a value that depends on "
    "them can agree only within sampling error. Our range is the 95% prediction interval for the "
    f"mean of {PAPER_STREAMS} new streams. About one such value in twenty falls outside it by "
    "chance, and related values tend to do so together. With few streams of our own the range is "
    "rough, and it is too narrow where they missed a rare event: `--streams 4096` is the sharper "
    "test. A value that does not vary between our streams must agree to every printed digit."
)
_VARIANTS = (
    "The paper does not spell out its stopping variants. In our `one-response`, a response and its "
    "feedback lead to a silent end. Our `one-hint` also shows a hint only on the first step at the "
    "hint stage; later steps there still cost."
)


def verdict(study: Results) -> str:
    """How the study stands beside the paper, in two sentences."""
    if departures := study.settings.departures():
        changed = ", ".join(f"{name} = {value}" for name, value in departures.items())
        return f"The settings differ from the paper's ({changed}), so its values are not a test."
    agrees = "matches" if matches_table_2(study.table2) else "does NOT match"
    within = study.comparison["within"]
    return (
        f"The deterministic check {agrees} Table 2 to every printed digit. {within.sum()} of "
        f"{len(within)} other published values lie within our range for {PAPER_STREAMS} streams."
    )


def report(study: Results) -> str:
    """The whole report."""
    settings, window = study.settings, study.settings.window_length
    parts = [
        "# The lexical T-maze study",
        f'A simulation of "{TITLE}": {settings.streams:,} simulated streams per condition, '
        f"{settings.trials} trials each, seed {settings.seed}, efevi {efevi.__version__} on JAX "
        f"{jax.__version__}. All settings are in `settings.json`.",
        f"**{verdict(study)}**",
        "## Deterministic check (Table 2, Figure 2)",
        "In nats. Where the path is the paper's, its values are in brackets.",
        _check_table(study.table2),
        "## Learning (Table 3, Figure 3)",
        f"Early is the first {window} trials and late the last {window}. The contrast is the "
        "informative change less the control change, with its 95% interval from "
        f"{settings.resamples:,} bootstrap resamples of the paired streams.",
        _learning_table(study.table3),
        "## Decomposition and ablations (Table 4, Figure 4)",
        f"The `{settings.variants[0]}` variant, rescored from the start of a trial. The gap is "
        "G of the best answer-first policy less G of the best hint-first one, and the three terms "
        "add up to it.",
        _decomposition_table(study.table4),
        "## Beside the paper",
        _SAMPLING,
        _VARIANTS,
        _comparison_table(study.comparison),
    ]
    wrapped = [
        part if part.startswith("|") else textwrap.fill(part, 100, break_on_hyphens=False)
        for part in parts
    ]
    return "\n\n".join(wrapped) + "\n"


def _number(value: float, digits: int = 3) -> str:
    return f"{value:z.{digits}f}".replace("-", "−")


def _markdown(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def _check_table(check: pd.DataFrame) -> str:
    same_path = list(check["stage"]) == list(TABLE_2["stage"])

    def cell(step: int, column: str) -> str:
        ours = _number(check[column][step], 4)
        printed = same_path and column in TABLE_2
        return f"{ours} ({_number(TABLE_2[column][step], 4)})" if printed else ours

    rows = (
        [stage, *(cell(step, column) for column in _CHECK_COLUMNS)]
        for step, stage in enumerate(check["stage"])
    )
    return _markdown(["Stage", *_CHECK_COLUMNS.values()], rows)


def _learning_table(table: pd.DataFrame) -> str:
    rows = (
        [
            row.variant,
            MEASURES[row.measure],
            f"{_number(row.informative_early)} → {_number(row.informative_late)}",
            f"{_number(row.control_early)} → {_number(row.control_late)}",
            f"{_number(row.contrast)} [{_number(row.contrast_low)}, {_number(row.contrast_high)}]",
        ]
        for row in table.itertuples()
    )
    header = ["Variant", "Measure", "Informative, early → late", "Control", "Contrast"]
    return _markdown(header, rows)


def _decomposition_table(table: pd.DataFrame) -> str:
    rows = (
        [f"{condition}, {likelihood}", *map(_number, values)]
        for condition, likelihood, *values in table.itertuples(index=False)
    )
    return _markdown(["Likelihood", *(MEASURES[name] for name in table.columns[2:])], rows)


def _comparison_table(table: pd.DataFrame) -> str:
    def span(row: Any) -> str:
        low, high = (_number(end, row.digits) for end in (row.range_low, row.range_high))
        return low if low == high else f"{low} to {high}"

    rows = (
        [
            row.source,
            row.variant,
            MEASURES[row.measure],
            f"{row.condition}, {row.period}",
            _number(row.paper, row.digits),
            _number(row.ours, row.digits),
            span(row),
            {True: "yes", False: "**no**", None: "other settings"}[row.within],
        ]
        for row in table.itertuples()
    )
    header = ["Source", "Variant", "Measure", "Where", "Paper", "Ours"]
    return _markdown([*header, f"Our range for {PAPER_STREAMS} streams", "Within"], rows)
