"""The progress bar of every long step."""

from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def progress_bar(title: str, wanted: bool, steps: Iterable[Any] | None = None, **more: Any) -> tqdm:
    """A bar that shows only if it is `wanted` and standard error is a terminal."""
    return tqdm(steps, title, disable=None if wanted else True, leave=False, unit="", **more)
