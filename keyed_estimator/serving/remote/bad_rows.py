"""Confirms that a row is bad before it is blamed.

With batching on, TensorFlow Serving fails a whole batch when any caller's row fails. A broken
server fails every row. So one failed call proves nothing: a row is bad only if it fails alone,
repeatedly, while a control row passes.
"""

import random
import time
from collections.abc import Callable

import numpy as np

from keyed_estimator.core.errors import GraphError, ServerError
from keyed_estimator.serving.remote.retries import Retries
from keyed_estimator.serving.remote.transport import Arrays

Send = Callable[[Arrays], dict[str, np.ndarray]]

_ROUNDS = 2
# How often the row is sent in a round: usually, and once good rows have been seen to fail.
_REPEATS, _REPEATS_IF_UNRELIABLE = 2, 12
_LONGEST_PAUSE_SECONDS = 0.02
_CONTROL_CALLS = 8


class BadRowCheck:
    """Holds what is known about one version of a served model. Threads may share it."""

    def __init__(self, url: str, retries: Retries) -> None:
        self._url = url
        self._retries = retries
        self._control: Arrays | None = None
        # Until a row has passed, rows of a failed batch are the candidates for the control.
        self._candidates: list[Arrays] = []
        self._errors_depend_on_rows = False
        self._good_rows_have_failed = False

    def run(self, send: Send, feeds: Arrays) -> dict[str, np.ndarray]:
        """Sends the feeds. If they are a single row and it fails, finds out whose fault that is.

        Raises:
            GraphError: Several rows failed together, or a single row is confirmed to be bad.
            ServerError: The server fails whichever row it is sent.
        """
        count = count_rows(feeds)
        try:
            outputs = send(feeds)
        except GraphError as error:
            if _is_one_row(feeds):
                return self._confirm(send, feeds, error)
            if self._control is None and not self._candidates:
                positions = np.linspace(count - 1, 0, min(count, _CONTROL_CALLS), dtype=int)
                self._candidates = [take_rows(feeds, [position]) for position in positions]
            raise
        if count:
            self._control = take_rows(feeds, [0])
        return outputs

    def _confirm(self, send: Send, row: Arrays, error: GraphError) -> dict[str, np.ndarray]:
        for _ in range(_ROUNDS):
            self._wait_for_control(send, row, error)
            for _ in range(_REPEATS_IF_UNRELIABLE if self._good_rows_have_failed else _REPEATS):
                if self._good_rows_have_failed:  # The pause moves the row to another batch.
                    time.sleep(random.uniform(0, _LONGEST_PAUSE_SECONDS))
                try:
                    outputs = send(row)
                except GraphError as repeated:
                    error = repeated
                else:
                    self._control, self._good_rows_have_failed = take_rows(row, [0]), True
                    return outputs
        raise error

    def _wait_for_control(self, send: Send, row: Arrays, error: GraphError) -> None:
        """Returns once the server has shown that it does not fail every row."""
        fails_every_row = ServerError(
            f"{self._url} fails every row that it is sent, so no row is blamed. Check the model "
            f"and the server's other callers. It says: {error.status}: {error}",
            error.status,
            self._url,
        )

        def failure_of(control: Arrays) -> str | None:
            try:
                # A signature with a fixed batch size is sent copies of one row.
                send(take_rows(control, [0] * count_rows(row)))
            except GraphError as failure:
                return str(failure)
            return None

        def attempt(_: float) -> None:
            if control := self._control:
                for _ in range(_CONTROL_CALLS):
                    if failure_of(control) is None:
                        return
                    self._good_rows_have_failed = True
            elif self._errors_depend_on_rows or self._find_control(failure_of, row):
                return
            raise fails_every_row

        self._retries.call(attempt, lambda failure, _: failure is fails_every_row)

    def _find_control(self, failure_of: Callable[[Arrays], str | None], row: Arrays) -> bool:
        """Looks for a row that passes. Failing that, looks for an error that depends on the row."""
        own_message, messages = failure_of(row), set()
        if own_message is None:
            self._control, self._good_rows_have_failed = take_rows(row, [0]), True
            return True
        for candidate in *self._candidates, *_made_up_rows(row):
            if (message := failure_of(candidate)) is None:
                self._control = candidate
                return True
            messages.add(message)
        self._errors_depend_on_rows = messages != {own_message} and failure_of(row) == own_message
        return self._errors_depend_on_rows


def count_rows(feeds: Arrays) -> int:
    """Returns the length that the inputs share, or 1 if they share none. Scalars do not count."""
    lengths = {len(array) for array in feeds.values() if array.ndim}
    return lengths.pop() if len(lengths) == 1 else 1


def take_rows(feeds: Arrays, positions: list[int] | slice) -> Arrays:
    """Selects rows. Scalar inputs stay whole, and so do inputs that share no batch dimension."""
    count = count_rows(feeds)
    return {n: a[positions] if a.shape[:1] == (count,) else a for n, a in feeds.items()}


def _is_one_row(feeds: Arrays) -> bool:
    """Returns whether the feeds hold one row, or copies of one that fill a fixed batch size."""
    return count_rows(feeds) == 1 or all(
        np.array_equal(array[1:], array[:-1], equal_nan=array.dtype.kind == "f")
        for array in feeds.values()
        if array.ndim
    )


def _made_up_rows(row: Arrays) -> list[Arrays]:
    """Returns a row of ones and a row of zeros, in the shapes of the given row."""
    first = take_rows(row, [0])
    return [
        {name: np.full_like(a, text if a.dtype == object else number) for name, a in first.items()}
        for number, text in ((1, b"1"), (0, b""))
    ]
