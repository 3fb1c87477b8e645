"""Chooses how many rows go into each call of the model."""

import math

_FIRST_ROWS, _MAX_ROWS = 128, 32768
_MAX_SECONDS, _MAX_BYTES = 1.0, 16 << 20
_MAX_GROWTH = 8


class BatchSizer:
    """Grows the batch while a call stays under a second and its rows and outputs under 16 MiB.

    Args:
        fixed: The size that the user chose, if any.
    """

    def __init__(self, fixed: int | None) -> None:
        self._fixed = fixed
        self.size = fixed or _FIRST_ROWS

    def next(self, remaining: int, row_bytes: float) -> int:
        """Returns the next batch's size. Rows are divided evenly, so that no batch is small."""
        if self._fixed:
            return min(self._fixed, remaining)
        size = max(1, min(self.size, int(_MAX_BYTES / max(row_bytes, 1))))
        return math.ceil(remaining / math.ceil(remaining / size))

    def observe(self, rows: int, seconds: float, output_bytes: int) -> None:
        """Adjusts the size after a batch was scored."""
        if self._fixed:
            return
        room = min(_MAX_SECONDS / max(seconds, 1e-9), _MAX_BYTES / max(output_bytes, 1))
        if room < 1:
            self.size = max(1, int(rows * room))
        else:
            self.size = max(self.size, min(int(rows * min(room, _MAX_GROWTH)), _MAX_ROWS))
