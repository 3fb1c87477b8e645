"""Writes columns as JSON Lines, CSV, Parquet or TFRecord. A row that a format cannot hold fails."""

import io
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

from keyed_estimator.core import arrays
from keyed_estimator.core.convert import convert
from keyed_estimator.core.errors import UsageError, quoted
from keyed_estimator.core.example import encode_examples
from keyed_estimator.core.keys import is_binary_name
from keyed_estimator.core.rows import Columns, Failures, Rows, take
from keyed_estimator.core.values import JSON, to_json, unwrap_b64, values_of
from keyed_estimator.formats import conform
from keyed_estimator.formats.layout import Warn
from keyed_estimator.formats.tfrecord_frames import framed


@dataclass(frozen=True)
class PartSpec:
    """What every part of one job holds.

    Attributes:
        types: Each column's declared type, in the order of writing.
        carried: The columns that come from the input, of which `keys` identify the row.
        binary: The columns that hold bytes and not text, beside those named `*_bytes`.
    """

    format: str
    types: Mapping[str, pa.DataType]
    keys: tuple[str, ...] = ()
    carried: tuple[str, ...] = ()
    binary: tuple[str, ...] = ()
    spreadsheet_safe: bool = False

    def __post_init__(self) -> None:
        if self.format not in WRITERS:
            raise UsageError(f"--output-format is {self.format!r}; choose {quoted(WRITERS)}.")
        if unknown := [name for name in self.binary if name not in self.types]:
            raise UsageError(
                f"--binary names {quoted(unknown)}, but the output has {quoted(self.types)}."
            )
        if self.spreadsheet_safe and self.format != "csv":
            raise UsageError("--spreadsheet-safe is for --output-format csv. Drop one of them.")
        if self.format == "csv":
            names = [cell for name, type_ in self.types.items() for cell in _cells(name, type_)]
            if len(set(names)) < len(names):
                twice = sorted({name for name in names if names.count(name) > 1})
                raise UsageError(
                    f"CSV would have two columns named {quoted(twice)}. "
                    "Choose another --output-format, or leave one out with --select."
                )

    def is_binary(self, name: str) -> bool:
        """Whether the column's text is written as bytes."""
        return name in self.binary or is_binary_name(name)

    def writer(self, file: BinaryIO, warn: Warn) -> "Writer":
        """A writer of one part."""
        return WRITERS[self.format](file, self, warn)


class Writer:
    """Writes one part. A format says how to prepare a column, and how to write prepared ones."""

    def __init__(self, file: BinaryIO, spec: PartSpec, warn: Warn) -> None:
        self._file, self._spec, self._warn = file, spec, warn

    def write(self, columns: Columns) -> Failures:
        """Writes the rows that the format can hold, and returns why it cannot hold the others."""
        failures = Failures()
        prepared = {name: self._prepare(name, columns[name], failures) for name in self._spec.types}
        good = failures.others(len(next(iter(columns.values()))))
        if good.size:
            self._write(take(prepared, good))
        return failures

    def close(self) -> None:
        """Completes the part. The file stays open."""

    def _prepare(self, name: str, column: pa.Array, failures: Failures) -> pa.Array:
        raise NotImplementedError

    def _write(self, columns: Columns) -> None:
        raise NotImplementedError

    @staticmethod
    def _as_text(name: str, column: pa.Array, failures: Failures) -> pa.Array:
        text, refused = arrays.map_leaves(column, arrays.as_text)
        message = f"{name!r} holds bytes that are not UTF-8. Pass --binary {name} to keep them."
        failures.add(refused, "bad_value", message)
        return text


class _JsonLinesWriter(Writer):
    def _prepare(self, name: str, column: pa.Array, failures: Failures) -> pa.Array:
        binary = self._spec.is_binary(name)
        if column.type == JSON:
            return self._json_texts(name, column, binary, failures)
        if pa.types.is_decimal(column.type):
            return pa.ExtensionArray.from_storage(JSON, column.cast(pa.string()))
        if binary:
            column, _ = arrays.map_leaves(column, conform.as_b64_objects)
        column = self._as_text(name, column, failures)
        column, _ = arrays.map_leaves(column, conform.as_printable)
        if arrays.map_leaves(column, _not_finite)[1].size:
            self._warn_of_nan(name)
        return column

    def _json_texts(
        self, name: str, column: pa.Array, binary: bool, failures: Failures
    ) -> pa.Array:
        suspects = pc.match_substring_regex(column.storage, r'NaN|Infinity|"b64"')
        if not (binary or arrays.mask(suspects).any()):
            return column

        def tidied(value: object) -> object:
            if isinstance(value, list):
                return [tidied(item) for item in value]
            if isinstance(value, dict):
                return value if "b64" in value else {k: tidied(v) for k, v in value.items()}
            if isinstance(value, float):  # Any other fraction is a Decimal.
                self._warn_of_nan(name)
                return None
            return (
                value.encode(errors="surrogatepass") if binary and isinstance(value, str) else value
            )

        texts = [to_json(tidied(value)) for value in values_of(column)]
        return pa.ExtensionArray.from_storage(JSON, pa.array(texts, pa.string()))

    def _warn_of_nan(self, name: str) -> None:
        self._warn("nan", f"{name!r} holds NaN or infinity. JSON has neither, so they are null.")

    def _write(self, columns: Columns) -> None:
        if all(column.type != JSON for column in columns.values()):
            self._file.write(_ndjson(columns))
            return
        pieces: list[str | pa.Array] = []
        for name, column in columns.items():
            pieces += [("," if pieces else "{") + json.dumps(name) + ":", _json_of(column)]
        lines = pc.binary_join_element_wise(*pieces, "}\n", "")
        self._file.write("".join(lines.to_pylist()).encode())


class _CsvWriter(Writer):
    def __init__(self, file: BinaryIO, spec: PartSpec, warn: Warn) -> None:
        super().__init__(file, spec, warn)
        names = [cell for name, type_ in spec.types.items() for cell in _cells(name, type_)]
        file.write(pl.DataFrame(schema=names).write_csv().encode())

    def _prepare(self, name: str, column: pa.Array, failures: Failures) -> pa.Array:
        if column.type == JSON:
            values = [_unwrapped(value) for value in values_of(column)]
            if self._spec.is_binary(name):
                values = [_in_base64(value) for value in values]
            else:
                values = [arrays.text_or_bytes(v) if isinstance(v, bytes) else v for v in values]
            return conform.cell_texts(values)
        if self._spec.is_binary(name):
            column, _ = arrays.map_leaves(column, conform.as_base64)
        return arrays.map_leaves(self._as_text(name, column, failures), conform.as_printable)[0]

    def _write(self, columns: Columns) -> None:
        cells = {}
        for name, column in columns.items():
            type_ = self._spec.types[name]
            for cell, values in zip(_cells(name, type_), _spread(column, type_), strict=True):
                cells[cell] = self._guarded(cell, values)
        buffer = io.BytesIO()
        pl.DataFrame(cells).write_csv(buffer, include_header=False)
        self._file.write(buffer.getvalue())

    def _guarded(self, name: str, values: pa.Array) -> pa.Array:
        if pa.types.is_nested(values.type):
            return _json_of(values, null=None)
        if not arrays.is_text(values.type):
            return values
        risky = pc.match_substring_regex(values, r"^[=+\-@\t\r]")
        if arrays.mask(risky).any():
            risky = pc.and_not(risky, pc.match_substring_regex(values, r"^-[0-9]+(\.[0-9]+)?$"))
        if not arrays.mask(risky).any():
            return values
        if self._spec.spreadsheet_safe:
            return pc.if_else(risky, pc.binary_join_element_wise("'", values, ""), values)
        self._warn(
            "formula",
            f"{name!r} holds text that a spreadsheet would run as a formula. It is written "
            "exactly; --spreadsheet-safe puts an apostrophe before it.",
        )
        return values


class _TypedWriter(Writer):
    """A format in which a column has one type, the same in every part."""

    def _stored_type(self, name: str) -> pa.DataType:
        spec = self._spec
        return conform.stored_type(spec.types[name], spec.is_binary(name), name not in spec.carried)

    def _conformed(
        self, name: str, column: pa.Array, type_: pa.DataType, failures: Failures
    ) -> pa.Array:
        if name not in self._spec.carried:  # A signature may not declare an output's rank.
            type_ = conform.stored_type(column.type, arrays.leaf_type(type_) == pa.binary(), True)
        if arrays.leaf_type(type_) == pa.string():
            column = self._as_text(name, column, failures)
        column, refused = conform.conformed(column, type_, name in self._spec.keys)
        message = (
            f"{name!r} does not fit {type_}, the type of its column. "
            "JSON Lines output keeps values of any type."
        )
        failures.add(refused, "bad_value", message)
        return column


class _ParquetWriter(_TypedWriter):
    _GROUP_BYTES = 16 << 20

    def __init__(self, file: BinaryIO, spec: PartSpec, warn: Warn) -> None:
        super().__init__(file, spec, warn)
        self._pending: list[pa.RecordBatch] = []
        self._pending_bytes = 0
        self._writer: parquet.ParquetWriter | None = None

    def close(self) -> None:
        if not self._writer and not self._pending:
            nothing = {name: pa.array([], pa.null()) for name in self._spec.types}
            types = {name: self._stored_type(name) for name in nothing}
            types = {name: pa.string() if t == JSON else t for name, t in types.items()}
            self._pending.append(pa.record_batch(nothing).cast(pa.schema(types)))
        self._flush().close()

    def _prepare(self, name: str, column: pa.Array, failures: Failures) -> pa.Array:
        return self._conformed(name, column, self._stored_type(name), failures)

    def _write(self, columns: Columns) -> None:
        self._pending.append(pa.record_batch(columns))
        self._pending_bytes += self._pending[-1].nbytes
        if self._pending_bytes > self._GROUP_BYTES:
            self._flush()

    def _flush(self) -> parquet.ParquetWriter:
        if self._writer is None:
            schema = self._pending[0].schema
            self._writer = parquet.ParquetWriter(self._file, schema, write_page_checksum=True)
        if self._pending:
            self._writer.write_table(pa.Table.from_batches(self._pending))
        self._pending, self._pending_bytes = [], 0
        return self._writer


class _TfRecordWriter(_TypedWriter):
    def _prepare(self, name: str, column: pa.Array, failures: Failures) -> pa.Array:
        type_ = conform.stored_type(self._spec.types[name], binary=True, text=False)
        column = self._conformed(name, column, type_, failures)
        leaf = arrays.leaf_type(column.type)
        if pa.types.is_struct(leaf):
            return conform.cell_texts(column.to_pylist())
        if name in self._spec.keys and leaf == pa.float64():
            column, refused = arrays.map_leaves(
                column, lambda v: conform.conformed(v, pa.float32(), True)
            )
            failures.add(
                refused, "bad_value", f"A tf.Example's float would round the key {name!r}."
            )
        column, _ = arrays.map_leaves(column, conform.as_printable)
        convert(
            Rows(len(column), {name: column}, failures), name, _kind(column), rank=None, lists=False
        )
        return column

    def _write(self, columns: Columns) -> None:
        rows = Rows(len(next(iter(columns.values()))), columns)
        features = {
            name: convert(rows, name, _kind(column), rank=None, lists=False)
            for name, column in columns.items()
        }
        self._file.write(framed(encode_examples(features, rows.size).to_pylist()))


WRITERS: dict[str, type[Writer]] = {
    "jsonl": _JsonLinesWriter,
    "csv": _CsvWriter,
    "parquet": _ParquetWriter,
    "tfrecord": _TfRecordWriter,
}


def error_lines(spec: PartSpec, keys: Columns, details: Sequence[Mapping[str, Any]]) -> bytes:
    """Failed rows as JSON Lines. A key always gets through: if it is not text, then as base64."""

    def spelled(name: str, value: Any) -> Any:
        if isinstance(value, float) and not math.isfinite(value):
            return None
        if spec.is_binary(name):
            return value.encode(errors="surrogatepass") if isinstance(value, str) else value
        return arrays.text_or_bytes(value) if isinstance(value, bytes) else value

    values = {name: values_of(column) for name, column in keys.items()}
    lines = []
    for row, detail in enumerate(details):
        key = to_json({name: spelled(name, column[row]) for name, column in values.items()})
        lines.append(f'{{"key":{key},{json.dumps(detail, separators=(",", ":"))[1:]}\n')
    return "".join(lines).encode()


def _kind(column: pa.Array) -> str:
    leaf = arrays.leaf_type(column.type)
    if pa.types.is_floating(leaf):
        return "float32"
    return "int64" if pa.types.is_integer(leaf) or pa.types.is_boolean(leaf) else "string"


def _not_finite(values: pa.Array) -> conform.Converted:
    if not pa.types.is_floating(values.type):
        return values, arrays.NONE
    return values, np.flatnonzero(arrays.mask(pc.invert(pc.is_finite(values))))


def _ndjson(columns: Columns) -> bytes:
    buffer = io.BytesIO()
    pl.DataFrame(columns).write_ndjson(buffer)
    return buffer.getvalue()


def _json_of(column: pa.Array, null: str | None = "null") -> pa.Array:
    """Each value's JSON text."""
    if column.type == JSON:
        return column.storage.fill_null(null)
    lines = pa.array(_ndjson({"": column}).splitlines(), pa.string())
    texts = pc.utf8_slice_codeunits(lines, len('{"":'), -1)
    return pc.if_else(column.is_null(), pa.scalar(null, pa.string()), texts)


def _unwrapped(value: object) -> object:
    try:
        return unwrap_b64(value)
    except ValueError:
        return value


def _in_base64(value: object) -> object:
    if not isinstance(value, str | bytes):
        return value
    raw = value.encode(errors="surrogatepass") if isinstance(value, str) else value
    return json.loads(to_json(raw))["b64"]


def _cells(name: str, type_: pa.DataType) -> Iterator[str]:
    """The CSV columns of one column: a vector of fixed size has one for each of its values."""
    if not pa.types.is_fixed_size_list(type_):
        yield name
        return
    for index in range(type_.list_size):
        yield from _cells(f"{name}_{index}", type_.value_type)


def _spread(column: pa.Array, type_: pa.DataType) -> Iterator[pa.Array]:
    if not pa.types.is_fixed_size_list(type_):
        yield column
        return
    for index in range(type_.list_size):
        yield from _spread(pc.list_element(column, index), type_.value_type)
