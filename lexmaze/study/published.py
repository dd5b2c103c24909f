"""The values that the paper prints, and how ours stand beside them."""

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from lexmaze.study.estimates import KEYS
from lexmaze.study.settings import PAPER_STREAMS

TITLE = (
    "A Lexical T-Maze for Active Inference: A Proof-of-Concept Model of Context Seeking Under "
    "Ambiguity"
)

TABLE_2 = pd.DataFrame(
    [
        ("target", 0.6931, 0.0, -0.6806, -1.3863),
        ("hint", 0.0, 0.6931, 0.0, 0.0),
        ("target", 0.0, 0.0, -0.4806, -2.0),
        ("answer", 0.0, 0.0, -3.6445, -4.0),
        ("R1", 0.0, 0.0, -3.9056, -4.0),
    ],
    columns=["stage", "entropy", "vfe", "mean_efe", "best_efe"],
)

_WINDOWS = [
    ("informative", "early"),
    ("informative", "late"),
    ("control", "early"),
    ("control", "late"),
    ("contrast", "change"),
]
_CHECKPOINTS = [
    ("informative", "initial"),
    ("informative", "learned"),
    ("control", "initial"),
    ("control", "learned"),
    ("contrast", "learned change"),
]
_TOTALS = [("informative", "all"), ("control", "all")]

# The source, variant and measure, then cells and their values. Text keeps the printed precision.
_PRINTED = [
    ("Table 3", "continuing", "validity", _WINDOWS, "0.611 0.723 0.603 0.563 0.152"),
    ("Table 3", "continuing", "p_hint", _WINDOWS, "0.086 0.228 0.083 0.081 0.144"),
    ("Table 3", "continuing", "requested_hint", _WINDOWS, "0.094 0.213 0.094 0.088 0.125"),
    ("Section 3.3", "continuing", "updates", _TOTALS, "6.59 3.88"),
    ("Table 4", "continuing", "efe_gap", _CHECKPOINTS, "-0.416 -0.179 -0.416 -0.420"),
    ("Table 4", "continuing", "utility", _CHECKPOINTS, "0.950 1.136 0.950 0.961"),
    ("Table 4", "continuing", "feedback_gain", _CHECKPOINTS, "-1.386 -1.755 -1.386 -1.408"),
    ("Table 4", "continuing", "hint_gain", _CHECKPOINTS, "0.020 0.440 0.020 0.027"),
    ("Table 4", "continuing", "p_hint", _CHECKPOINTS, "0.081 0.263 0.081 0.080"),
    (
        "Section 3.4",
        "continuing",
        "hint_information",
        _CHECKPOINTS,
        "0.0199 0.1333 0.0199 0.0164 0.117",
    ),
    ("Section 3.4", "continuing", "favours_hint", _CHECKPOINTS[1:], "0.219"),  # 7 of 32 streams.
    ("Section 3.4", "continuing", "hint_share", _CHECKPOINTS, "0.141 0.421 0.141 0.141"),
    ("Section 3.4", "continuing", "p_hint_without_hint_gain", _CHECKPOINTS, "0.066 " * 4),
    ("Section 3.4", "continuing", "hint_share_without_hint_gain", _CHECKPOINTS, "0.116 " * 4),
    ("Section 3.5", "one-response", "p_hint", _WINDOWS, "0.131 0.314"),
    ("Section 3.5", "one-response", "requested_hint", _WINDOWS, "0.138 0.294"),
    ("Section 3.5", "one-hint", "p_hint", _WINDOWS, "0.112 0.137"),
    ("Section 3.5", "one-hint", "requested_hint", _WINDOWS, "0.125 0.125"),
]


def compare(estimates: pd.DataFrame, streams: int) -> pd.DataFrame:
    """Each published value that the study estimates, beside our mean and our range for 32 streams.

    The range is the 95% prediction interval for the mean of 32 new streams,
    mean ± t · SD · √(1/32 + 1/streams). `within` allows for the paper's rounding, so a value that
    does not vary between streams must agree to every printed digit.
    """
    printed = pd.DataFrame(
        [
            (source, variant, measure, *cell, float(text), len(text.partition(".")[2]))
            for source, variant, measure, cells, values in _PRINTED
            for cell, text in zip(cells, values.split(), strict=False)
        ],
        columns=["source", *KEYS, "paper", "digits"],
    )
    table = printed.merge(estimates.reset_index(), on=KEYS).rename(columns={"mean": "ours"})
    reach = stdtrit(streams - 1, 0.975) * table["sd"] * np.sqrt(1 / PAPER_STREAMS + 1 / streams)
    table["range_low"], table["range_high"] = table["ours"] - reach, table["ours"] + reach
    table["within"] = (table["paper"] - table["ours"]).abs() <= reach + 0.5 / 10 ** table["digits"]
    return table.drop(columns=["sd", "low", "high"])


def matches_table_2(check: pd.DataFrame) -> bool:
    """Whether the deterministic check has the paper's path, and its values to every digit."""
    numbers = TABLE_2.columns[1:]
    return list(check["stage"]) == list(TABLE_2["stage"]) and np.allclose(
        check[numbers], TABLE_2[numbers], rtol=0, atol=0.00005
    )
