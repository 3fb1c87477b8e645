"""`PredictWithKeys`: keyed scoring inside a pipeline of the user's own."""

import os
from collections.abc import Iterator
from typing import Any

import apache_beam as beam
import pyarrow as pa
from apache_beam.utils.windowed_value import WindowedValue

from keyed_estimator.batch.model import ModelSource
from keyed_estimator.beam.executor import COUNTERS
from keyed_estimator.core.errors import UsageError
from keyed_estimator.scoring.mapping import ColumnMapping, Names
from keyed_estimator.scoring.predictor import as_dict, score_arrow, score_dicts
from keyed_estimator.scoring.scorer import BatchSizer, Scorer


class PredictWithKeys(beam.PTransform):
    """Gives each row either a prediction or an error, under its key.

        scored = rows | PredictWithKeys("export", keys="id")
        scored.predictions  # {"id": "a", "scores": [...]}
        scored.errors       # {"key": {"id": "b"}, "code": ..., "message": ..., "row": {...}}

    A dict or a Beam row gives a dict. An Arrow batch gives one batch of predictions, and a dict
    for each failed row. Each result has the timestamp, window and pane of its row. Rows wait for a
    batch no longer than their bundle lasts, so a stream is not held up.

    Args:
        model: A SavedModel, a folder of versions, a trainer's folder, or a served model's URL.
            Its version is settled here, and it is loaded once in each worker process.
        keys: The columns that identify a row. None means the keys that the signature has.
        keep, select, signature, tags, batch_size: As for `Predictor`.
        connection: For a served model, the options of `Client`.

    Raises:
        UsageError: The names do not fit the signature, or the runner is `DaskRunner`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        keys: Names = None,
        keep: Names = None,
        select: Names = None,
        signature: str | None = None,
        tags: Names = None,
        batch_size: int | None = None,
        **connection: Any,
    ) -> None:
        super().__init__()
        BatchSizer(batch_size)  # Refuses a bad size here, and not on a worker.
        source = ModelSource.find(model, signature=signature, tags=tags, **connection)
        mapping = ColumnMapping.of(source.read_signature(), keys=keys, keep=keep, select=select)
        if not mapping.keys:
            raise UsageError(
                f"Signature {mapping.signature.name!r} has no key of its own, and Beam keeps no "
                "order. Name the column that identifies a row with keys=."
            )
        self._fn = _Predict(source, mapping, batch_size)

    def expand(self, rows: Any) -> Any:
        if type(rows.pipeline.runner).__name__ == "DaskRunner":
            raise UsageError(
                "DaskRunner mixes tagged outputs and runs only one branch of a pipeline, so rows "
                "would be lost or taken for predictions. Use batch_predict there."
            )
        predict = beam.ParDo(self._fn).with_outputs("errors", main="predictions")
        return rows | "Predict" >> predict


class _Predict(beam.DoFn):
    def __init__(self, source: ModelSource, mapping: ColumnMapping, batch_size: int | None) -> None:
        self._source, self._mapping, self._batch_size = source, mapping, batch_size

    def setup(self) -> None:
        self._scorer = Scorer(self._source.shared(), self._mapping, batch_size=self._batch_size)

    def start_bundle(self) -> None:
        self._waiting: list[WindowedValue] = []

    def process(
        self,
        element: Any,
        timestamp: Any = beam.DoFn.TimestampParam,
        window: Any = beam.DoFn.WindowParam,
        pane: Any = beam.DoFn.PaneInfoParam,
    ) -> Iterator[Any]:
        row = WindowedValue(element, timestamp, (window,), pane)
        if isinstance(element, pa.RecordBatch | pa.Table):
            yield from self._score_batch(row)
            return
        self._waiting.append(row)
        if len(self._waiting) >= self._scorer.batch_size:
            yield from self._score_waiting()

    def finish_bundle(self) -> Iterator[Any]:
        yield from self._score_waiting()

    def _score_batch(self, batch: WindowedValue) -> Iterator[Any]:
        predictions, errors = score_arrow(self._scorer, batch.value)
        _count(predictions.num_rows, len(errors))
        if predictions.num_rows:
            yield batch.with_value(predictions)
        for error in errors:
            yield _failed(batch, error, batch.value.slice(error["row"], 1).to_pylist()[0])

    def _score_waiting(self) -> Iterator[Any]:
        rows, self._waiting = self._waiting, []
        dicts = [as_dict(row.value) for row in rows]
        predictions, errors = score_dicts(self._scorer, dicts)
        _count(len(predictions), len(errors))
        for position, prediction in predictions.items():
            yield rows[position].with_value(prediction)
        for error in errors:
            yield _failed(rows[error["row"]], error, dict(dicts[error["row"]]))


def _failed(origin: WindowedValue, error: dict[str, Any], row: dict[str, Any]) -> Any:
    return beam.pvalue.TaggedOutput("errors", origin.with_value(error | {"row": row}))


def _count(predicted: int, failed: int) -> None:
    counts = {"rows_in": predicted + failed, "rows_predicted": predicted, "rows_failed": failed}
    for name, count in counts.items():
        beam.metrics.Metrics.counter(COUNTERS, name).inc(count)
