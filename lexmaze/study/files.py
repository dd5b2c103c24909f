"""The files that a study writes."""

import dataclasses
import json
from pathlib import Path

import pandas as pd

from lexmaze.study.figures import save_figures
from lexmaze.study.report import report
from lexmaze.study.results import Results


def write_files(study: Results, folder: Path) -> None:
    """Every study writes the same names, so that none of an earlier one's files is left behind."""
    for name, table in vars(study).items():
        if isinstance(table, pd.DataFrame):
            table.to_csv(folder / f"{name}.csv", index=False, float_format="%.7g")
    for number, piece in enumerate(study.trial_pieces()):
        as_numbers = piece.astype(dict.fromkeys(piece.select_dtypes(bool), "int8"))
        as_numbers.to_csv(folder / "trials.csv", mode="a", header=number == 0, index=False)
    settings = json.dumps(dataclasses.asdict(study.settings), indent=2)
    (folder / "settings.json").write_text(settings + "\n", encoding="utf-8")
    (folder / "report.md").write_text(report(study), encoding="utf-8")
    save_figures(study, folder)
