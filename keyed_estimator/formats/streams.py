"""Reads bytes from open files: decompressed, within an extent, with errors that name the file."""

import bz2
import contextlib
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import pyarrow as pa

from keyed_estimator.core.errors import JobError, UsageError
from keyed_estimator.formats.layout import DamagedFileError, Extent
from keyed_estimator.storage.readers import SeekableReader

# Returns at most the given number of bytes, and no bytes only at the end.
Read = Callable[[int], bytes]

# Each of these raises on a truncated file, which Beam's own decompression does not.
_CODECS: dict[str, tuple[bytes, Callable[[Any], Any]]] = {
    "gzip": (rb"\x1f\x8b\x08", lambda file: gzip.GzipFile(fileobj=file, mode="rb")),
    "bzip2": (rb"BZh[1-9](1AY&SY|\x17rE8P)", bz2.BZ2File),
    "xz": (rb"\xfd7zXZ\x00", lzma.LZMAFile),
    "zstd": (rb"\x28\xb5\x2f\xfd", lambda file: pa.CompressedInputStream(file, "zstd")),
    "zlib": (rb"\x78[\x01\x9c\xda]", lambda file: pa.CompressedInputStream(file, "gzip")),
}
_COMPRESSED_READ_BYTES = 1 << 20
_MAX_CACHED_BYTES = 4 << 20
_DAMAGE = (DamagedFileError, OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError)


class HeadCachingFile(SeekableReader):
    """A seekable file that remembers its first bytes, so that they are fetched only once.

    Attributes:
        head: The bytes that have been read so far from the start of the file.
    """

    def __init__(self, file: BinaryIO) -> None:
        self.head = b""
        self._file, self._position = file, 0

    def read(self, size: int = -1) -> bytes:
        start = self._position
        data = self.head[start : None if size < 0 else start + size]
        if len(data) != size:
            self._file.seek(start + len(data))
            more = self._file.read(-1 if size < 0 else size - len(data))
            if (
                start + len(data) == len(self.head)
                and len(self.head) + len(more) <= _MAX_CACHED_BYTES
            ):
                self.head += more
            data += more
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            self._file.seek(0, io.SEEK_END)
        base = (0, self._position)[whence] if whence != io.SEEK_END else self._file.tell()
        self._position = base + offset
        return self._position

    def close(self) -> None:
        """Does nothing. A decompressor closes its input, and the file may be read again."""


def compression_of(head: bytes) -> str | None:
    """Returns the compression that a file's first bytes show, whatever its name says."""
    return next((name for name, (magic, _) in _CODECS.items() if re.match(magic, head)), None)


def decompressed(file: BinaryIO, compression: str | None) -> BinaryIO:
    """Returns the content of a file that is at its beginning. The file is never closed."""
    if not compression:
        return file
    raw = file if isinstance(file, HeadCachingFile) else HeadCachingFile(file)
    # The codecs read a few kilobytes at a time, and each read of a remote file is a request.
    return _CODECS[compression][1](io.BufferedReader(raw, _COMPRESSED_READ_BYTES))


def read_extent(file: BinaryIO, extent: Extent) -> Read:
    """Returns a reader of the extent's bytes. The file must be at its beginning."""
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
    """Adds the file's name to any error that is raised while reading it."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"In {path}, {error}") from error
    except (*_DAMAGE, pa.ArrowException) as error:
        reason = str(error).rstrip(".\n")
        raise JobError(f"Cannot read {path}: {reason}. Repair or replace the file.") from error
