"""An input file: its compression and format, found from its content, and then its rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import BinaryIO

from keyed_estimator.core.rows import Rows
from keyed_estimator.formats.detect import detect_format
from keyed_estimator.formats.layout import (
    HEAD_BYTES,
    EmptyLayout,
    Extent,
    Layout,
    ReadOptions,
    Wanted,
    Warn,
)
from keyed_estimator.formats.parquet.reader import sniff_parquet
from keyed_estimator.formats.streams import compression_of, decompressed, naming, read_fully
from keyed_estimator.formats.table import FORMATS, load
from keyed_estimator.formats.tfrecord.frames import is_tfrecord

Opener = Callable[[str], BinaryIO]


@dataclass(frozen=True)
class Source:
    """One file of rows. Every error and warning that comes from it names it."""

    path: str
    compression: str | None
    layout: Layout

    @classmethod
    def sniff(
        cls, open_: Opener, path: str, options: ReadOptions, wanted: Wanted, warn: Warn
    ) -> "Source":
        """Looks at the start of the file.

        Raises:
            UsageError: It is of no known format, or can be read in two ways.
            JobError: It is damaged.
        """
        with naming(path):
            with open_(path) as file:
                magic = read_fully(file.read, 16)
            compression = None if is_tfrecord(magic) else compression_of(magic)
            with open_(path) as file:
                content = decompressed(file, compression)
                layout = _sniff(content, path, options, wanted, _naming(path, warn))
        return cls(path, compression, layout)

    def split(self, open_: Opener, size: int, pieces: int) -> list[Extent]:
        """Divides the file into at most `pieces` extents. A compressed file is always one."""
        if pieces <= 1 or self.compression:
            return [Extent()]
        with naming(self.path), open_(self.path) as file:
            return self.layout.split(file, size, pieces)

    def read(self, open_: Opener, extent: Extent, warn: Warn) -> Iterator[Rows]:
        """Gives every record of the extent once, in order."""
        with naming(self.path), open_(self.path) as file:
            content = decompressed(file, self.compression)
            yield from self.layout.read(content, extent, _naming(self.path, warn))


def _naming(path: str, warn: Warn) -> Warn:
    return lambda kind, message: warn(kind, f"In {path}, {message}")


def _sniff(file: BinaryIO, path: str, options: ReadOptions, wanted: Wanted, warn: Warn) -> Layout:
    head = read_fully(file.read, HEAD_BYTES)
    if not head:
        return EmptyLayout()
    wanted = replace(wanted, hints=tuple(n for n in wanted.hints if n not in wanted.carried))
    format_ = options.input_format or detect_format(head, path)
    if format_ == "parquet":
        return sniff_parquet(file, wanted)
    return load(FORMATS[format_].reader)(file, head, options, wanted, warn)
