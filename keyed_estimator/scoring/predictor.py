"""Scores rows that are held in memory: dicts, pandas or Arrow in, and the same kind out."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa

from keyed_estimator.core import arrays
from keyed_estimator.core.errors import BadRowsError, UsageError, quoted
from keyed_estimator.core.keys import is_binary_name
from keyed_estimator.core.rows import SERIALIZED, Columns, Rows
from keyed_estimator.core.signature import Backend
from keyed_estimator.core.values import CONVERSION_ERRORS, column_of
from keyed_estimator.savedmodel.locate import find_model
from keyed_estimator.scoring.mapping import ColumnMapping, Names
from keyed_estimator.scoring.scorer import Scorer

_log = logging.getLogger(__name__)

Errors = list[dict[str, Any]]


class Predictor:
    """Scores rows with a SavedModel in this process.

    Args:
        model: A SavedModel, a folder of versions, or a trainer's folder.
        keys: The columns that identify a row. None means the keys that the signature has, if any.
        keep: More columns to copy to the result.
        select: The outputs to give. None means all.
        signature: None means `serving_default`, else `predict`, else the only one.
        tags: Those of the graph to load. None means `serve`, or the only graph.
        batch_size: Rows a call. None adapts it.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        keys: Names = None,
        keep: Names = None,
        select: Names = None,
        signature: str | None = None,
        tags: Sequence[str] | None = None,
        batch_size: int | None = None,
    ) -> None:
        # Imported here, so that a REST client, which shares this module, needs no TensorFlow.
        from keyed_estimator.savedmodel.runner import LoadedModel

        self._model = LoadedModel(find_model(model), tags=tags)
        backend = self._model.backend(signature)
        mapping = ColumnMapping.of(backend.signature, keys=keys, keep=keep, select=select)
        self._scorer = Scorer(backend, mapping, batch_size=batch_size)

    def predict(self, rows: Any) -> Any:
        """Returns each row's keys, kept columns and outputs, in the order of the rows.

        Args:
            rows: A dict, dicts, a pandas DataFrame, or an Arrow table or record batch. The result
                is of the same kind. Text outputs are `str`, unless they are not UTF-8 or their
                name ends in `_bytes`.

        Raises:
            UsageError: A column that the model needs is in none of the rows.
            BadRowsError: Some rows failed. It carries their errors and the others' predictions.
        """
        return predict_all(self._scorer, rows)

    def close(self) -> None:
        """Frees the model."""
        self._model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def predict_rows(
    backend: Backend,
    rows: Any,
    *,
    keys: Names = None,
    keep: Names = None,
    select: Names = None,
    batch_size: int | None = None,
) -> Any:
    """Does what `Predictor.predict` does, on any backend."""
    mapping = ColumnMapping.of(backend.signature, keys=keys, keep=keep, select=select)
    return predict_all(Scorer(backend, mapping, batch_size=batch_size), rows)


def predict_all(scorer: Scorer, rows: Any) -> Any:
    """Scores rows of any kind, and raises unless every one has a prediction."""
    predictions: Any
    if isinstance(rows, Mapping):
        return predict_all(scorer, [rows])[0]
    if isinstance(rows, pa.Table | pa.RecordBatch):
        _check_columns(scorer, rows.schema.names)
        predictions, errors = score_arrow(scorer, rows)
    elif hasattr(rows, "iloc") and hasattr(rows, "columns"):
        predictions, errors = _score_frame(scorer, rows)
    else:
        dicts = [as_dict(row) for row in rows] if isinstance(rows, Iterable) else [as_dict(rows)]
        if dicts:
            _check_columns(scorer, list({name: None for row in dicts for name in row}))
        by_row, errors = score_dicts(scorer, dicts)
        predictions = list(by_row.values())
    if errors:
        first = errors[0]
        raise BadRowsError(
            f"{len(errors)} of {len(errors) + len(predictions)} rows failed. The first is row "
            f"{first['row']}, with the key {first['key']}: {first['message']}",
            errors,
            predictions,
        )
    return predictions


def as_dict(row: Any) -> Mapping[str, Any]:
    """A dict, a named tuple, a Beam row, or a tf.Example (serialized or not) as a mapping."""
    if isinstance(row, Mapping):
        return row
    if hasattr(row, "_asdict"):
        return row._asdict()
    if isinstance(row, bytes) or hasattr(row, "SerializeToString"):
        return {SERIALIZED: row if isinstance(row, bytes) else row.SerializeToString()}
    raise UsageError(
        f"A row must be a dict of column names and values, but got {type(row).__name__}. "
        "Give dicts, a pandas DataFrame or an Arrow table."
    )


def score_dicts(
    scorer: Scorer, dicts: Sequence[Mapping[str, Any]]
) -> tuple[dict[int, dict[str, Any]], Errors]:
    """Returns the predictions by row, and the errors. Keys are the very objects that came in."""
    mapping = scorer.mapping
    names = [name for name in _read_by(mapping) if any(name in row for row in dicts)]
    rows = Rows(len(dicts), {name: column_of([row.get(name) for row in dicts]) for name in names})
    good, outputs, errors = _score(scorer, rows)
    values = {name: _python_values(name, column) for name, column in outputs.items()}
    predictions = {
        row: {name: dicts[row].get(name) for name in mapping.carried}
        | {name: column[position] for name, column in values.items()}
        for position, row in enumerate(good.tolist())
    }
    for error in errors:
        error["key"] = {name: dicts[error["row"]].get(name) for name in mapping.keys}
    return predictions, errors


def score_arrow(scorer: Scorer, table: pa.Table | pa.RecordBatch) -> tuple[Any, Errors]:
    """Returns the predictions, in the kind of `table`, and the errors."""
    mapping = scorer.mapping
    names = [name for name in _read_by(mapping) if name in table.schema.names]
    rows = Rows(table.num_rows, {name: arrays.plain(table[name]) for name in names})
    good, outputs, errors = _score(scorer, rows)
    carried = {name: rows.column(name).take(good) for name in mapping.carried}
    carried |= {name: carried[name].cast(table[name].type) for name in carried if name in names}
    for error in errors:
        error["key"] = {name: rows.column(name)[error["row"]].as_py() for name in mapping.keys}
    return type(table).from_pydict(carried | outputs), errors


def _score_frame(scorer: Scorer, frame: Any) -> tuple[Any, Errors]:
    mapping = scorer.mapping
    _check_columns(scorer, list(frame.columns))
    names = [name for name in _read_by(mapping) if name in frame.columns]
    rows = Rows(len(frame), {name: _series_column(frame[name]) for name in names})
    good, outputs, errors = _score(scorer, rows)
    for error in errors:
        error["key"] = frame[list(mapping.keys)].iloc[[error["row"]]].to_dict("index").popitem()[1]
    values = {name: column.to_numpy(zero_copy_only=False) for name, column in outputs.items()}
    return frame[list(mapping.carried)].iloc[good].assign(**values), errors


def _series_column(series: Any) -> pa.Array:
    try:
        if series.dtype != object:
            return arrays.plain(pa.array(series, from_pandas=True))
    except CONVERSION_ERRORS:
        pass
    return column_of([None if no else v for v, no in zip(series, series.isna(), strict=True)])


def _read_by(mapping: ColumnMapping) -> Iterator[str]:
    names = (*mapping.carried, *mapping.column_dtypes, *mapping.signature.inputs, SERIALIZED)
    return iter(dict.fromkeys(names))


def _check_columns(scorer: Scorer, present: Sequence[str]) -> None:
    if SERIALIZED in present and scorer.mapping.signature.example_input:
        return
    if absent := scorer.mapping.check_columns(present, "The input"):
        _log.warning("The input has no column %s, so the model's default applies.", quoted(absent))


def _score(scorer: Scorer, rows: Rows) -> tuple[np.ndarray, Columns, Errors]:
    batches = list(scorer.score(rows))
    good = np.concatenate([arrays.NONE, *(batch.start + batch.good for batch in batches)])
    outputs = {}
    for name in scorer.mapping.outputs:
        pieces = [batch.outputs[name] for batch in batches if batch.outputs]
        column = pa.concat_arrays(pieces or [pa.array([], scorer.mapping.output_type(name))])
        text, refused = arrays.map_leaves(column, arrays.as_text)
        outputs[name] = column if refused.size or is_binary_name(name) else text
    errors = [
        {"row": batch.start + row, "key": {}, **failure._asdict()}
        for batch in batches
        for row, failure in sorted(batch.rows.failures.items())
    ]
    return good, outputs, errors


def _python_values(name: str, column: pa.Array) -> list[Any]:
    """One row's bytes must not turn its neighbours' text into bytes."""

    def decoded(value: Any) -> Any:
        return [*map(decoded, value)] if isinstance(value, list) else arrays.text_or_bytes(value)

    mixed = arrays.is_bytes(arrays.leaf_type(column.type)) and not is_binary_name(name)
    return decoded(column.to_pylist()) if mixed else column.to_pylist()
