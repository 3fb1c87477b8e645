"""Writes Parquet and TFRecord."""

from functools import partial
from typing import BinaryIO

import pyarrow as pa
from pyarrow import parquet

from keyed_estimator.core import arrays
from keyed_estimator.core.convert import convert
from keyed_estimator.core.example import encode_examples
from keyed_estimator.core.nested import Nested
from keyed_estimator.core.rows import Columns, Failures, Rows
from keyed_estimator.core.values import JSON
from keyed_estimator.formats import conform
from keyed_estimator.formats.layout import Warn
from keyed_estimator.formats.part import PartSpec, Writer
from keyed_estimator.formats.tfrecord.frames import framed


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


class ParquetWriter(_TypedWriter):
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


class TfRecordWriter(_TypedWriter):
    def _prepare(self, name: str, column: pa.Array, failures: Failures) -> pa.Array:
        type_ = conform.stored_type(self._spec.types[name], binary=True, text=False)
        column = self._conformed(name, column, type_, failures)
        leaf = arrays.leaf_type(column.type)
        if pa.types.is_struct(leaf):
            return conform.cell_texts(column.to_pylist())
        if name in self._spec.keys and leaf == pa.float64():
            narrowed = partial(conform.conformed, type_=pa.float32(), is_key=True)
            column, rounded = arrays.map_leaves(column, narrowed)
            failures.add(rounded, "bad_value", f"A tf.Example would round the key {name!r}.")
        column, _ = arrays.map_leaves(column, conform.as_printable)
        _feature(Rows(len(column), {name: column}, failures), name)  # Fails what will not encode.
        return column

    def _write(self, columns: Columns) -> None:
        rows = Rows(len(next(iter(columns.values()))), columns)
        features = {name: _feature(rows, name) for name in columns}
        self._file.write(framed(encode_examples(features, rows.size).to_pylist()))


def _feature(rows: Rows, name: str) -> Nested:
    leaf = arrays.leaf_type(rows.column(name).type)
    is_whole = pa.types.is_integer(leaf) or pa.types.is_boolean(leaf)
    dtype = "float32" if pa.types.is_floating(leaf) else "int64" if is_whole else "string"
    return convert(rows, name, dtype, rank=None, lists=False)
