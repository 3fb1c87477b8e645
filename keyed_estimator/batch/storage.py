"""Files, wherever they are. A path with a scheme goes through Beam's `FileSystems`.

Local paths do not: a worker process then starts without importing Beam, and a part is on the
disk before it takes its name.
"""

import contextlib
import glob
import io
import os
import stat
import uuid
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

import google_crc32c

from keyed_estimator.core.errors import JobError, UsageError

TEMPORARY_PREFIX = ".tmp-"


class FileInfo(NamedTuple):
    """A file, with what shows that it has changed."""

    path: str
    size: int
    modified: float


def is_local(path: str) -> bool:
    """Whether the path has no scheme."""
    return "://" not in path


def absolute(path: str | os.PathLike[str]) -> str:
    """The path in a form that means the same in any process."""
    path = os.path.expanduser(os.fspath(path)).removeprefix("file://")
    return os.path.abspath(path) if is_local(path) else path.rstrip("/")


def join(folder: str, *names: str) -> str:
    """The path of a file in a folder."""
    return "/".join([folder.rstrip("/"), *names])


def configure(beam_options: Iterable[str]) -> None:
    """Gives Beam's file systems the options, such as credentials, of the job."""
    if flags := list(beam_options):
        from apache_beam.io.filesystems import FileSystems
        from apache_beam.options.pipeline_options import PipelineOptions

        FileSystems.set_options(PipelineOptions(flags))


def match(pattern: str) -> list[FileInfo]:
    """The files that a path or a glob names. A folder gives none."""
    if not is_local(pattern):
        found = _system(pattern).match([pattern])[0].metadata_list
        infos = [FileInfo(f.path, f.size_in_bytes, f.last_updated_in_seconds) for f in found]
        return sorted(info for info in infos if not info.path.endswith("/"))
    paths = [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True)
    return sorted(info for path in paths if (info := _local_info(path)))


def folders(pattern: str) -> list[str]:
    """The folders that a path or a glob may name."""
    if not is_local(pattern):
        return [pattern]
    paths = [pattern] if os.path.exists(pattern) else glob.glob(pattern)
    return sorted(filter(os.path.isdir, paths))


def files_below(folder: str) -> list[FileInfo]:
    """Every file in a folder and its subfolders, hidden ones too."""
    if not is_local(folder):
        return match(join(folder, "**"))
    walk = os.walk(folder, followlinks=True)
    paths = (os.path.join(parent, name) for parent, _, names in walk for name in names)
    return sorted(info for path in paths if (info := _local_info(path)))


def exists(path: str) -> bool:
    """Whether there is a file at the path."""
    return os.path.exists(path) if is_local(path) else _system(path).exists(path)


def open_file(path: str) -> BinaryIO:
    """Opens a file to read its own bytes, not decompressed."""
    if is_local(path):
        return open(path, "rb")
    return _system(path).open(path, compression_type="uncompressed")


def read_bytes(path: str) -> bytes:
    """A small file's content."""
    with open_file(path) as file:
        return file.read()


def delete(paths: Iterable[str]) -> None:
    """Removes those of the files that exist, in order."""
    for path in paths:
        if is_local(path):
            with contextlib.suppress(FileNotFoundError):
                os.remove(path)
        elif exists(path):
            _system(path).delete([path])


class Checksummed(io.RawIOBase):
    """Passes bytes on to a file, and keeps their count and CRC-32C."""

    def __init__(self, file: BinaryIO | None = None) -> None:
        self._file = file
        self._crc = 0
        self.size = 0

    @property
    def crc32c(self) -> str:
        return f"{self._crc:08x}"

    def write(self, data: Any) -> int:
        data = bytes(data)
        if self._file is not None:
            self._file.write(data)
        self._crc = google_crc32c.extend(self._crc, data)
        self.size += len(data)
        return len(data)

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.size


def checksum(path: str) -> Checksummed:
    """Reads a whole file for its size and checksum."""
    sums = Checksummed()
    with open_file(path) as file:
        while data := file.read(1 << 22):
            sums.write(data)
    return sums


@contextlib.contextmanager
def replacing(path: str, temporary_folder: str) -> Iterator[Checksummed]:
    """Writes a file that takes its name, whole, only if the block ends well.

    Each attempt has a temporary name of its own, since a runner may start the same work twice.
    """
    temporary = join(temporary_folder, TEMPORARY_PREFIX + uuid.uuid4().hex)
    try:
        with _create(temporary) as file:
            yield Checksummed(file)
            if is_local(path):
                file.flush()
                os.fsync(file.fileno())
        _rename(temporary, path)
    except BaseException as error:
        with contextlib.suppress(OSError):
            delete([temporary])
        if isinstance(error, OSError):
            raise JobError(
                f"Cannot write {path}: {error.strerror or error}. "
                "Once that is mended, --resume goes on from here."
            ) from error
        raise


def _create(path: str) -> BinaryIO:
    if is_local(path):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return open(path, "wb")
    return _system(path).create(path, compression_type="uncompressed")


def _rename(source: str, target: str) -> None:
    if is_local(target):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.replace(source, target)
        return
    system = _system(target)
    with contextlib.suppress(OSError):  # HDFS refuses to make a folder that exists.
        system.mkdirs(system.split(target)[0])
    try:
        system.rename([source], [target])
    except OSError:  # Nor does it rename over a file.
        delete([target])
        system.rename([source], [target])


def _local_info(path: str) -> FileInfo | None:
    try:
        status = os.stat(path)
    except FileNotFoundError:  # A broken link, or a temporary file that has just been renamed.
        return None
    return FileInfo(path, status.st_size, status.st_mtime) if stat.S_ISREG(status.st_mode) else None


def _system(path: str) -> Any:
    from apache_beam.io.filesystems import FileSystems

    try:
        return FileSystems.get_filesystem(path)
    except ValueError as error:
        raise UsageError(
            f"Beam has no file system for {path}. Install its extra, such as apache-beam[gcp] "
            "for gs:// or apache-beam[aws] for s3://."
        ) from error
