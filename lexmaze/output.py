"""Write results so that a failed or interrupted run leaves earlier ones whole."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def staged(folder: str | Path) -> Iterator[Path]:
    """Yield an empty folder, whose files move into `folder` only once all are written.

    Files that `folder` holds under other names are left alone.
    """
    folder = Path(folder)
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file, but the results need a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=folder) as staging:
        yield Path(staging)
        written = sorted(Path(staging).iterdir())
        for file in written:
            if (folder / file.name).is_dir():
                raise ValueError(f"{folder / file.name} is a folder, so it cannot be replaced.")
        for file in written:
            file.replace(folder / file.name)
