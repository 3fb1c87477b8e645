"""Opens a part in any format, and writes the lines of an error file."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO

from keyed_estimator.core.rows import Columns
from keyed_estimator.core.values import to_json, values_of
from keyed_estimator.formats import conform
from keyed_estimator.formats.layout import Warn
from keyed_estimator.formats.part import PartSpec, Writer
from keyed_estimator.formats.text_writers import CsvWriter, JsonLinesWriter
from keyed_estimator.formats.typed_writers import ParquetWriter, TfRecordWriter

_WRITERS: dict[str, type[Writer]] = {
    "jsonl": JsonLinesWriter,
    "csv": CsvWriter,
    "parquet": ParquetWriter,
    "tfrecord": TfRecordWriter,
}


def open_writer(spec: PartSpec, file: BinaryIO, warn: Warn) -> Writer:
    """A writer of one part."""
    return _WRITERS[spec.format](file, spec, warn)


def error_lines(spec: PartSpec, keys: Columns, details: Sequence[Mapping[str, Any]]) -> bytes:
    """Failed rows as JSON Lines. A key always gets through: if it is not text, then as base64."""

    def spelled(name: str, value: Any) -> Any:
        if isinstance(value, float) and not math.isfinite(value):
            return None
        return conform.as_written(value, spec.is_binary(name))

    values = {name: values_of(column) for name, column in keys.items()}
    lines = []
    for row, detail in enumerate(details):
        key = to_json({name: spelled(name, column[row]) for name, column in values.items()})
        lines.append(f'{{"key":{key},{json.dumps(detail, separators=(",", ":"))[1:]}\n')
    return "".join(lines).encode()
