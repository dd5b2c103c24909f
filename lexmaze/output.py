"""Write results so that a failed or interrupted run leaves earlier ones whole."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path


def check_output(
    folder: Path, names: Iterable[str] = (), inputs: Iterable[Path | None] = ()
) -> None:
    """Refuse a `folder` that cannot take files of these `names`, or would lose an input to them."""
    for place in (folder, *folder.parents):
        if place.exists() and not place.is_dir():
            raise ValueError(f"{place} is a file, but the results need a folder.")
    read = [path for path in inputs if path and path.exists()]
    for file in (folder / name for name in names):
        if file.is_dir():
            raise ValueError(f"{file} is a folder, so a file cannot replace it.")
        if file.exists() and any(map(file.samefile, read)):
            raise ValueError(f"The results would overwrite {file}. Choose another --out.")


@contextlib.contextmanager
def staged(folder: str | Path) -> Iterator[Path]:
    """Yield an empty folder, whose files move into `folder` only once all are written.

    Files that `folder` holds under other names are left alone.
    """
    folder = Path(folder)
    check_output(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=folder) as staging:
        yield Path(staging)
        written = sorted(Path(staging).iterdir())
        check_output(folder, [file.name for file in written])
        for file in written:
            file.replace(folder / file.name)
