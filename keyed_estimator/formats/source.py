"""An input file: its compression and format, found from its content, and then its rows."""

import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import BinaryIO

from keyed_estimator.core.errors import UsageError
from keyed_estimator.core.rows import Rows
from keyed_estimator.formats.csv.sniffer import sniff_csv
from keyed_estimator.formats.jsonl.reader import sniff_json
from keyed_estimator.formats.layout import (
    MAX_RECORD_BYTES,
    EmptyLayout,
    Extent,
    Layout,
    ReadOptions,
    Wanted,
    Warn,
)
from keyed_estimator.formats.parquet.reader import sniff_parquet
from keyed_estimator.formats.streams import Read, compression_of, decompressed, naming, read_fully
from keyed_estimator.formats.text import find_encoding, in_utf8
from keyed_estimator.formats.tfrecord.frames import is_tfrecord

Opener = Callable[[str], BinaryIO]

_HEAD_BYTES = 1 << 20
_SUFFIXES = {
    "csv": "csv",
    "tsv|tab": "tsv",
    "jsonl?|ndjson|jsonlines": "jsonl",
    "parquet|pq": "parquet",
    "tfrecords?|tfrec|tfr": "tfrecord",
}
_NOT_READ = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"ARROW1": "an Arrow file",
    b"Obj\x01": "an Avro file",
    b"%PDF": "a PDF document",
    b"\x89PNG": "an image",
    b"\xff\xd8\xff": "an image",
}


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
    head = read_fully(file.read, _HEAD_BYTES)
    if not head:
        return EmptyLayout()
    format_ = options.input_format or _format_by_content(head) or _format_by_name(path)
    if format_ == "parquet":
        return sniff_parquet(file, wanted)
    if format_ == "tfrecord":
        # Imported here, so that the other formats need no TensorFlow.
        from keyed_estimator.formats.tfrecord.reader import sniff_tfrecord

        return sniff_tfrecord(_continued(head, file.read), wanted)

    whole = len(head) < _HEAD_BYTES
    # However long they are, the head holds a header and a row.
    while not whole and max(map(head.count, b"\r\n")) < 3 and len(head) <= MAX_RECORD_BYTES:
        more = read_fully(file.read, len(head))
        head, whole = head + more, len(more) < len(head)
    encoding = find_encoding(head, file.read, options.encoding, warn)
    text = head if encoding == "utf-8" else in_utf8(io.BytesIO(head).read, encoding)(4 * len(head))
    if options.input_format is None and re.match(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"', text):
        format_ = "jsonl"
    if format_ == "jsonl":
        return sniff_json(text, whole, encoding, options.skip_rows or 0, wanted)
    return sniff_csv(text, whole, encoding, options, wanted, warn)


def _continued(head: bytes, read: Read) -> Read:
    """A reader of a file whose head has been read already."""
    rest = io.BytesIO(head)
    return lambda size: rest.read(size) or read(size)


def _format_by_content(head: bytes) -> str | None:
    for magic, kind in _NOT_READ.items():
        if head.startswith(magic):
            raise UsageError(f"the content is {kind}. Save it as CSV, JSON Lines or Parquet.")
    return "tfrecord" if is_tfrecord(head) else "parquet" if head[:5] == b"PAR1\x15" else None


def _format_by_name(path: str) -> str | None:
    """Passes over a shard's number and a compression's suffix, as in `a.csv-00001-of-00009.gz`."""
    for suffixes, format_ in _SUFFIXES.items():
        if re.search(rf"(?i)\.({suffixes})(-\d+-of-\d+)?(\.(gz|bz2|xz|zst|z))?$", path):
            return format_
    return None
