"""Reads bytes from open files: decompressed, within an extent, and with errors that name them."""

import bz2
import contextlib
import gzip
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import pyarrow as pa

from keyed_estimator.core.errors import JobError, UsageError
from keyed_estimator.formats.layout import DamagedFileError, Extent

# Gives up to that many bytes, and none only at the end.
Read = Callable[[int], bytes]

# Each of these raises on a truncated file, which Beam's own decompression does not.
_CODECS: dict[str, tuple[bytes, Callable[[Any], Any]]] = {
    "gzip": (rb"\x1f\x8b\x08", lambda file: gzip.GzipFile(fileobj=file, mode="rb")),
    "bzip2": (rb"BZh[1-9](1AY&SY|\x17rE8P)", bz2.BZ2File),
    "xz": (rb"\xfd7zXZ\x00", lzma.LZMAFile),
    "zstd": (rb"\x28\xb5\x2f\xfd", lambda file: pa.CompressedInputStream(file, "zstd")),
    "zlib": (rb"\x78[\x01\x9c\xda]", lambda file: pa.CompressedInputStream(file, "gzip")),
}
_DAMAGE = (DamagedFileError, OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError)


def compression_of(head: bytes) -> str | None:
    """The compression that a file's first bytes show, whatever its name says."""
    return next((name for name, (magic, _) in _CODECS.items() if re.match(magic, head)), None)


def decompressed(file: BinaryIO, compression: str | None) -> BinaryIO:
    """The file's content."""
    return _CODECS[compression][1](file) if compression else file


def read_extent(file: BinaryIO, extent: Extent) -> Read:
    """A reader of the extent's bytes, from a file that is at its start."""
    if extent.start:
        file.seek(extent.start)
    if extent.stop is None:
        return file.read
    left = extent.stop - extent.start

    def read(size: int) -> bytes:
        nonlocal left
        data = file.read(min(size, left))
        if left and not data:
            raise DamagedFileError("it has become shorter since the job was planned")
        left -= len(data)
        return data

    return read


def read_fully(read: Read, size: int) -> bytes:
    """Reads `size` bytes, or all that are left."""
    pieces = []
    while size > 0 and (piece := read(size)):
        pieces.append(piece)
        size -= len(piece)
    return b"".join(pieces)


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
    """Puts the file's name in the errors that come of reading it."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"In {path}, {error}") from error
    except (*_DAMAGE, pa.ArrowException) as error:
        reason = str(error).rstrip(".\n")
        raise JobError(f"Cannot read {path}: {reason}. Mend or replace the file.") from error
