"""Writes JSON Lines and CSV through polars, which is given only what it prints faithfully."""

import io
import json
from base64 import b64encode
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keyed_estimator.core import arrays
from keyed_estimator.core.rows import Columns, Failures
from keyed_estimator.core.values import JSON, to_json, values_of
from keyed_estimator.formats import conform
from keyed_estimator.formats.layout import Warn
from keyed_estimator.formats.part import PartSpec, Writer, csv_names
from keyed_estimator.formats.safe_polars import pl


class JsonLinesWriter(Writer):
    def _prepare(self, name: str, column: pa.Array, failures: Failures) -> pa.Array:
        binary = self._spec.is_binary(name)
        if column.type == JSON:
            return self._json_texts(name, column, binary)
        if pa.types.is_decimal(column.type):
            return pa.ExtensionArray.from_storage(JSON, column.cast(pa.string()))
        if binary:
            column, _ = arrays.map_leaves(column, conform.as_b64_objects)
        column = self._as_text(name, column, failures)
        column, _ = arrays.map_leaves(column, conform.as_printable)
        if arrays.map_leaves(column, _not_finite)[1].size:
            self._warn_of_nan(name)
        return column

    def _json_texts(self, name: str, column: pa.Array, binary: bool) -> pa.Array:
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
            return conform.as_written(value, binary) if binary else value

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
        self._file.write(arrays.text_bytes(lines))


class CsvWriter(Writer):
    def __init__(self, file: BinaryIO, spec: PartSpec, warn: Warn) -> None:
        super().__init__(file, spec, warn)
        names = [cell for name, type_ in spec.types.items() for cell in csv_names(name, type_)]
        file.write(pl.DataFrame(schema=names).write_csv().encode())

    def _prepare(self, name: str, column: pa.Array, failures: Failures) -> pa.Array:
        if column.type == JSON:
            binary = self._spec.is_binary(name)
            values = [conform.as_written(value, binary) for value in values_of(column)]
            encoded = (b64encode(v).decode() if binary and type(v) is bytes else v for v in values)
            return conform.cell_texts(list(encoded))
        if self._spec.is_binary(name):
            column, _ = arrays.map_leaves(column, conform.as_base64)
        return arrays.map_leaves(self._as_text(name, column, failures), conform.as_printable)[0]

    def _write(self, columns: Columns) -> None:
        cells = {}
        for name, column in columns.items():
            type_ = self._spec.types[name]
            for cell, values in zip(csv_names(name, type_), _spread(column, type_), strict=True):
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


def _spread(column: pa.Array, type_: pa.DataType) -> Iterator[pa.Array]:
    if not pa.types.is_fixed_size_list(type_):
        yield column
        return
    for index in range(type_.list_size):
        yield from _spread(pc.list_element(column, index), type_.value_type)
