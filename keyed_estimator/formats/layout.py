"""The interface of an input format: what a file holds, how it is divided, and its rows."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import BinaryIO, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from keyed_estimator.core.columns import Wanted, renamed  # noqa: F401
from keyed_estimator.core.rows import Rows
from keyed_estimator.core.warnings import Warn, ignore_warning  # noqa: F401
from keyed_estimator.formats import options

# A file is sniffed from its head, and read a block at a time.
HEAD_BYTES = 1 << 20
BLOCK_BYTES = 2 << 20
MAX_RECORD_BYTES = 64 << 20


class ReadOptions(options.ReadOptions):
    """The reading options that every stored plan has. New code uses `formats.options`."""


ReadOptions.__annotations__ = {
    name: type_ for name, type_ in options.ReadOptions.__annotations__.items() if name != "quoting"
}


class DamagedFileError(Exception):
    """The rest of a file cannot be read. The caller adds the file's name to the message."""


def too_long(what: str) -> DamagedFileError:
    """Returns the error for a record that is larger than the limit."""
    return DamagedFileError(f"{what} is longer than the limit of {MAX_RECORD_BYTES >> 20} MiB")


class Extent(NamedTuple):
    """A run of whole records in a file.

    Attributes:
        start, stop: Byte offsets, or row numbers in a Parquet file. None is the file's end.
        records: The number of records, if they were counted.
    """

    start: int = 0
    stop: int | None = None
    first_record: int = 1
    first_line: int = 1
    records: int | None = None


class Framing(NamedTuple):
    """How to find the records in a file's bytes without parsing them.

    Attributes:
        start, first_line: The offset and the line number of the first record.
        count: Takes bytes that start at a record, with more to follow. Returns the size, the
            number of records and the number of lines of the whole records in them.
        align: Takes bytes from anywhere in the file, and guesses an offset where a record starts.
    """

    start: int
    first_line: int
    count: Callable[[bytes], tuple[int, int, int]]
    align: Callable[[bytes], int]


class Layout(Protocol):
    """What sniffing found out about one file. It is small and can be pickled."""

    @property
    def columns(self) -> Sequence[str] | None:
        """The file's columns, with wanted ones in their wanted spelling. None if it has no row."""

    @property
    def types(self) -> Mapping[str, pa.DataType]:
        """The type that each carried column has, or that most of its first values have."""

    def split(self, file: BinaryIO, size: int, pieces: int) -> list[Extent]:
        """Divides an uncompressed file into at most `pieces` extents of similar size."""

    def read(self, file: BinaryIO, extent: Extent, warn: Warn) -> Iterator[Rows]:
        """Yields every record of the extent once, in order."""


@dataclass(frozen=True)
class EmptyLayout:
    """A file with nothing in it."""

    columns: None = None
    types: Mapping[str, pa.DataType] = field(default_factory=dict)

    def framing(self) -> None:
        return None

    def split(self, file: BinaryIO, size: int, pieces: int) -> list[Extent]:
        return [Extent()]

    def read(self, file: BinaryIO, extent: Extent, warn: Warn) -> Iterator[Rows]:
        return iter(())


def match_names(found: Sequence[str], wanted: Sequence[str]) -> dict[str, int]:
    """Returns the position of each wanted name that is found."""
    return Wanted(tuple(wanted)).match(found)


def cut(blocks: Iterable[tuple[np.ndarray, np.ndarray]], size: int, pieces: int) -> list[Extent]:
    """Divides a file, given the offset and the line at which each of its records starts."""
    extents, records = [Extent()], 0
    targets = np.arange(1, pieces) * size // pieces
    for starts, lines in blocks:
        chosen = np.searchsorted(starts, targets)
        for index in np.unique(chosen[chosen < len(starts)]).tolist():
            if records + index:
                start, first, last = int(starts[index]), records + index + 1, extents.pop()
                extents.append(last._replace(stop=start, records=first - last.first_record))
                extents.append(Extent(start, None, first, int(lines[index])))
        targets = targets[chosen == len(starts)]
        records += len(starts)
        if not targets.size:
            break
    return extents
