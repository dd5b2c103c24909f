"""An array that grows a few rows at a time."""

import numpy as np


class Rows:
    """Room is kept in advance, so that adding a row does not copy the others."""

    def __init__(self, first: np.ndarray) -> None:
        self._room = self.array = first

    def __len__(self) -> int:
        return len(self.array)

    def extend(self, rows: np.ndarray) -> None:
        old, new = len(self.array), len(self.array) + len(rows)
        if new > len(self._room):
            room = np.empty((new + new // 2, *rows.shape[1:]), self._room.dtype)
            room[:old] = self.array
            self._room = room
        self._room[old:new] = rows
        self.array = self._room[:new]

    @property
    def nbytes(self) -> int:
        return self._room.nbytes
