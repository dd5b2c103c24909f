"""The files that a study writes."""

import dataclasses
import json
from pathlib import Path

import pandas as pd

from lexmaze.output import Outputs, csv_with
from lexmaze.study.figures import save_figures
from lexmaze.study.report import report
from lexmaze.study.results import Results

FIGURES = ("figure1", "figure2", "figure3", "figure4", "variants", "maps")
OUTPUTS: Outputs = {
    "comparison.csv": csv_with(
        "source variant measure condition period paper digits ours range_low range_high within"
    ),
    "curves.csv": csv_with("variant condition measure trial mean sem"),
    "estimates.csv": csv_with("variant measure condition period mean sd low high"),
    "map_cost.csv": csv_with("horizon validity cost p_hint"),
    "map_horizon.csv": csv_with("horizon validity cost p_hint"),
    "table2.csv": csv_with(
        "step stage action q_R1 q_R2 entropy vfe complexity inaccuracy mean_efe best_efe"
    ),
    "table3.csv": csv_with(
        "variant measure informative_early informative_late control_early control_late contrast "
        "contrast_low contrast_high"
    ),
    "table4.csv": csv_with(
        "condition likelihood efe_gap utility feedback_gain hint_gain p_hint "
        "p_hint_without_hint_gain p_hint_without_gain"
    ),
    "trials.csv": csv_with(
        "variant condition stream trial validity p_hint requested_hint responded correct updated"
    ),
    "settings.json": r'(?s)\{\s*"streams":.*"check_horizon":',
    "report.md": "# The lexical T-maze study\n\nA simulation of",
    **{f"{name}.{kind}": None for name in FIGURES for kind in ("png", "pdf")},
}


def write_files(study: Results, folder: Path) -> None:
    """Every study writes the same names, so that none of an earlier one's files is left behind."""
    for name, part in vars(study).items():
        if isinstance(part, pd.DataFrame):
            part.to_csv(folder / f"{name}.csv", index=False, float_format="%.7g")
    for number, piece in enumerate(study.trial_pieces()):
        as_numbers = piece.astype(dict.fromkeys(piece.select_dtypes(bool), "int8"))
        as_numbers.to_csv(folder / "trials.csv", mode="a", header=number == 0, index=False)
    settings = json.dumps(dataclasses.asdict(study.settings), indent=2)
    (folder / "settings.json").write_text(settings + "\n", encoding="utf-8")
    (folder / "report.md").write_text(report(study), encoding="utf-8")
    save_figures(study, folder)
