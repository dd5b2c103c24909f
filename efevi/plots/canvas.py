"""Colours and files. Figures are made without pyplot, so nothing global changes."""

import io
from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from efevi.errors import listing

INK, GREY, BLUE, GREEN, RED, AMBER = (
    "#22262b",
    "#aab1b9",
    "#2f6fb3",
    "#2e9370",
    "#c9503c",
    "#e0a526",
)


def new_figure(width: float, height: float) -> Figure:
    return Figure((width, height), dpi=110, layout="constrained")


def check_path(path: str | Path, animated: bool = False) -> None:
    """Refuse a path that a picture cannot be saved to, before any work is spent on it."""
    path = Path(path)
    suffixes = (
        [".gif"] if animated else [f".{s}" for s in FigureCanvasBase.get_supported_filetypes()]
    )
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"{path} must end in {listing(suffixes, most=20)}.")
    if path.is_dir():
        raise ValueError(f"{path} is a folder. Give the name of a file.")


def write(path: str | Path, picture: io.BytesIO) -> None:
    """Write a picture that is already complete, so that a failure to draw overwrites nothing."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(picture.getvalue())


def save(figure: Figure, path: str | Path) -> None:
    """Save a figure in the format that the path's ending names."""
    check_path(path)
    figure.savefig(picture := io.BytesIO(), format=Path(path).suffix[1:].lower())
    write(path, picture)
