"""What a part holds, and the steps that every writer of one takes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import BinaryIO

import pyarrow as pa

from keyed_estimator.core import arrays
from keyed_estimator.core.errors import UsageError, quoted
from keyed_estimator.core.keys import is_binary_name
from keyed_estimator.core.rows import Columns, Failures, take
from keyed_estimator.formats.layout import Warn

FORMATS = ("jsonl", "csv", "parquet", "tfrecord")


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
        if self.format not in FORMATS:
            raise UsageError(f"--output-format is {self.format!r}; choose {quoted(FORMATS)}.")
        if unknown := [name for name in self.binary if name not in self.types]:
            raise UsageError(
                f"--binary names {quoted(unknown)}, but the output has {quoted(self.types)}."
            )
        if self.spreadsheet_safe and self.format != "csv":
            raise UsageError("--spreadsheet-safe is for --output-format csv. Drop one of them.")
        if self.format == "csv":
            names = [cell for name, type_ in self.types.items() for cell in csv_names(name, type_)]
            if len(set(names)) < len(names):
                twice = sorted({name for name in names if names.count(name) > 1})
                raise UsageError(
                    f"CSV would have two columns named {quoted(twice)}. "
                    "Choose another --output-format, or leave one out with --select."
                )

    def is_binary(self, name: str) -> bool:
        """Whether the column's text is written as bytes."""
        return name in self.binary or is_binary_name(name)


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


def csv_names(name: str, type_: pa.DataType) -> Iterator[str]:
    """The CSV columns of one column: a vector of fixed size has one for each of its values."""
    if not pa.types.is_fixed_size_list(type_):
        yield name
        return
    for index in range(type_.list_size):
        yield from csv_names(f"{name}_{index}", type_.value_type)
