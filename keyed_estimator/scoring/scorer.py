"""Scores batches of rows on a local or a served model, and accounts for every row."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keyed_estimator.core import arrays
from keyed_estimator.core.errors import GraphError, ModelError, UsageError
from keyed_estimator.core.rows import Columns, Rows
from keyed_estimator.core.signature import Backend
from keyed_estimator.core.values import JSON, is_empty, values_of
from keyed_estimator.scoring.feeds import Feeds
from keyed_estimator.scoring.mapping import ColumnMapping, arrow_type

_Result = tuple[np.ndarray, Columns]


@dataclass(frozen=True)
class Scored:
    """The outcome of one batch: each of its rows is in `good` or in `rows.failures`.

    Attributes:
        start: The position of the batch's first row among those given to the scorer.
        good: The rows with a prediction, in rising order.
        outputs: The model's outputs for those rows. Empty if there are none.
    """

    start: int
    rows: Rows
    good: np.ndarray
    outputs: Columns


class Scorer:
    """Runs one signature on rows.

    Args:
        batch_size: Rows a call. None adapts it to the size of the rows and the model's speed.
        check: Called before each call of the model. It may raise to stop the work.
    """

    def __init__(
        self,
        backend: Backend,
        mapping: ColumnMapping,
        *,
        batch_size: int | None = None,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        self.mapping = mapping
        self._backend = backend
        self._sizer = BatchSizer(batch_size)
        self._check = check

    @property
    def batch_size(self) -> int:
        """The rows that are best gathered before the next call of `score`."""
        return self._sizer.size

    def score(self, rows: Rows) -> Iterator[Scored]:
        """Scores the rows in order, a batch at a time.

        Raises:
            ModelError: The model's results cannot be matched to the rows.
        """
        start = 0
        row_bytes = sum(column.nbytes for column in rows.columns.values()) / max(rows.size, 1)
        while start < rows.size:
            stop = start + self._sizer.next(rows.size - start, row_bytes)
            began = time.perf_counter()
            scored = self._score_batch(start, rows.slice(start, stop))
            output_bytes = sum(column.nbytes for column in scored.outputs.values())
            self._sizer.observe(stop - start, time.perf_counter() - began, output_bytes)
            yield scored
            start = stop

    def _score_batch(self, start: int, rows: Rows) -> Scored:
        for key in self.mapping.keys:
            message = f"The key {key!r} is empty."
            rows.failures.add(_empty_rows(rows.column(key)), "missing_key", message)
        feeds = Feeds(self.mapping.signature, rows)
        results: list[_Result] = []
        for group in feeds.groups():
            step = self.mapping.fixed_batch_size or len(group)
            for first in range(0, len(group), step):
                results += self._run_or_halve(feeds, group[first : first + step], rows)
        return Scored(start, rows, *_merged(results))

    def _run_or_halve(self, feeds: Feeds, positions: np.ndarray, rows: Rows) -> list[_Result]:
        self._check()
        try:
            return [(positions, self._run(feeds, positions))]
        except GraphError as error:
            if len(positions) == 1:
                rows.failures.add(positions, "model_error", str(error))
                return []
        halves = np.array_split(positions, 2)
        return [result for half in halves for result in self._run_or_halve(feeds, half, rows)]

    def _run(self, feeds: Feeds, positions: np.ndarray) -> Columns:
        mapping, count = self.mapping, len(positions)
        fed = np.resize(positions, mapping.fixed_batch_size or count)  # Pads with repeats.
        results = self._backend.run(feeds.tensors(fed), mapping.outputs + mapping.echoes)
        columns = {}
        for name in mapping.outputs + mapping.echoes:
            result = np.asarray(results[name], object if isinstance(results[name], bytes) else None)
            if mapping.is_unbatched and result.shape[:1] != (1,):
                result = result[np.newaxis]
            if result.shape[:1] != (len(fed),):
                raise ModelError(
                    f"The model was given {len(fed)} rows, but its output {name!r} has the shape "
                    f"{list(result.shape)}, so it cannot be matched to keys. If that output is "
                    "not one for each row, leave it out with --select."
                )
            if name in mapping.outputs:
                columns[name] = self._column(name, result[:count])
            elif not feeds.echoes(name, positions, result[:count]):
                raise ModelError(
                    f"The model's output {name!r} is not the key that it was given, so it "
                    "reorders or changes rows. No prediction of this batch can be trusted."
                )
        return columns

    def _column(self, name: str, result: np.ndarray) -> pa.Array:
        """An output in Arrow. Only dimensions that the signature declares are of fixed size."""
        dtype = self.mapping.signature.outputs[name].dtype
        flat = result.astype(np.float32).ravel() if dtype == "bfloat16" else result.ravel()
        column = pa.array(flat, arrow_type(dtype))
        declared = self.mapping.row_shape(name) or ()
        for axis in range(result.ndim - 1, 0, -1):
            size = result.shape[axis]
            if size and declared[axis - 1 : axis] == (size,):
                column = pa.FixedSizeListArray.from_arrays(column, size)
            else:
                offsets = np.arange(np.prod(result.shape[:axis]) + 1, dtype=np.int32) * size
                column = pa.ListArray.from_arrays(offsets, column)
        return column


class BatchSizer:
    """Chooses batch sizes: as large as pays, within a second's work and a bound on memory."""

    FIRST, MOST = 128, 32768
    SECONDS, BYTES = 1.0, 16 << 20

    def __init__(self, fixed: int | None) -> None:
        if fixed is not None and fixed < 1:
            raise UsageError(f"--batch-size must be at least 1, but is {fixed}.")
        self._fixed = fixed
        self.size = fixed or self.FIRST

    def next(self, remaining: int, row_bytes: float) -> int:
        """The size of the next batch. Rows are shared out evenly, so that none is left small."""
        if self._fixed:
            return min(self._fixed, remaining)
        size = max(1, min(self.size, int(self.BYTES / max(row_bytes, 1))))
        return -(-remaining // -(-remaining // size))

    def observe(self, rows: int, seconds: float, output_bytes: int) -> None:
        """Learns from a batch that was scored."""
        if self._fixed:
            return
        room = min(self.SECONDS / max(seconds, 1e-9), self.BYTES / max(output_bytes, 1))
        if room < 1:
            self.size = max(1, int(rows * room))
        else:
            self.size = max(self.size, min(int(rows * min(room, 8)), self.MOST))


def _empty_rows(key: pa.Array) -> np.ndarray:
    if key.type == JSON:
        return np.flatnonzero([is_empty(value) for value in values_of(key)])
    empty = key.is_null(nan_is_null=True)
    if arrays.is_text(key.type) or arrays.is_bytes(key.type):
        empty = pc.or_kleene(empty, pc.equal(pc.binary_length(key), 0))
    if arrays.is_text(key.type):
        empty = pc.or_kleene(empty, pc.ascii_is_space(key))
    return np.flatnonzero(arrays.mask(empty))


def _merged(results: list[_Result]) -> _Result:
    """Puts the results of several calls back in row order."""
    if len(results) <= 1:
        return results[0] if results else (arrays.NONE, {})
    positions = np.concatenate([positions for positions, _ in results])
    order = np.argsort(positions)
    columns = {}
    for name in results[0][1]:
        try:
            columns[name] = pa.concat_arrays([part[name] for _, part in results]).take(order)
        except pa.ArrowInvalid as error:
            raise ModelError(
                f"The model's output {name!r} changes rank from one call to the next. "
                "Leave it out with --select."
            ) from error
    return positions[order], columns
