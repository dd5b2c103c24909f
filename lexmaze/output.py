"""Write results so that a command replaces only its own files, and all of them or none."""

import contextlib
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from efevi.console import interruptible

Outputs = Mapping[str, str | None]
"""The files that a command writes, by name, each with a pattern for how its text begins.

A picture or another binary file has None. It counts as the command's own if it has the mark of the
library that writes it, and lies beside a text file that is the command's own.
"""
_MARKS = {".png": b"Matplotlib", ".pdf": b"Matplotlib", ".nc": b"arviz"}


def csv_with(columns: str) -> str:
    """The pattern of a CSV file with these columns. A * stands for any text, or more columns."""
    return ",".join(columns.split()).replace("*", ".*") + "\n"


def check_output(folder: Path, outputs: Outputs, inputs: Iterable[Path | None] = ()) -> None:
    """Refuse a `folder` in which these files would replace anything but their earlier selves."""
    for place in (folder, *folder.parents):
        if place.exists() and not place.is_dir():
            raise ValueError(f"{place} is a file, but the results need a folder.")
    read = [path for path in inputs if path and path.exists()]
    present = {folder / name: start for name, start in outputs.items() if (folder / name).exists()}
    # Text files come first, so that a picture is judged only once they have all passed.
    for file in sorted(present, key=lambda file: present[file] is None):
        if file.is_dir():
            raise ValueError(f"{file} is a folder, so a file cannot replace it.")
        if any(map(file.samefile, read)):
            raise ValueError(f"The results would overwrite {file}. Choose another --out.")
        if not (any(present.values()) and _looks_like(file, present[file])):
            raise ValueError(
                f"{file} is in the way: this command did not write it, so it will not replace it. "
                "Move it, or choose another --out."
            )


def _looks_like(file: Path, start: str | None) -> bool:
    if start is None:
        return _MARKS[file.suffix] in file.read_bytes()
    with file.open(encoding="utf-8-sig", errors="replace") as text:
        return re.match(start, text.read(4096)) is not None


@contextlib.contextmanager
def staged(folder: str | Path, outputs: Outputs) -> Iterator[Path]:
    """Yield an empty folder, whose files move into `folder` only once all are written."""
    folder = Path(folder)
    check_output(folder, outputs)
    folder.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(prefix="new-results-", dir=folder))
    try:
        with interruptible():
            yield staging
    except BaseException:
        shutil.rmtree(staging, ignore_errors=True)
        raise
    try:
        check_output(folder, outputs)
        _move_all_or_none(staging, folder)
    except (OSError, ValueError) as error:
        raise type(error)(
            f"{error} Nothing is lost: the new results are in {staging}. If a program such as "
            "Excel holds one of the old ones open, close it."
        ) from None
    staging.rmdir()


def _move_all_or_none(source: Path, folder: Path) -> None:
    names = sorted(file.name for file in source.iterdir())
    # Copies of the old files stay here until all the new ones are in place, or all are out again.
    earlier = Path(tempfile.mkdtemp(prefix="earlier-results-", dir=folder))
    try:
        for name in names:
            if (folder / name).exists():
                shutil.copy2(folder / name, earlier)
        for name in names:
            (source / name).replace(folder / name)
    except BaseException:
        for name in names:
            if not (source / name).exists():
                shutil.copy2(folder / name, source)
                if (earlier / name).exists():
                    (earlier / name).replace(folder / name)
                else:
                    (folder / name).unlink()
        shutil.rmtree(earlier)
        raise
    shutil.rmtree(earlier)
