"""An object store on `pyarrow.fs`, with retries and with errors that name their cause."""

import errno
import io
import os
import re
import time
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, TypeVar

import tenacity
from pyarrow import fs

from keyed_estimator.core.errors import UsageError
from keyed_estimator.storage.readers import SeekableReader
from keyed_estimator.storage.store import FileInfo, StorageError

_Result = TypeVar("_Result")

# A request is retried for this long. With the request's own timeout, that makes under 30 s.
RETRY_SECONDS = 15.0

_UPLOAD_BLOCK_BYTES = 8 << 20
_NOT_FOUND = re.compile(
    r"AWS Error (NO_SUCH_(KEY|BUCKET)|RESOURCE_NOT_FOUND)|Status\(NOT_FOUND|Path does not exist"
    r"|Not a (regular file|directory)|Cannot use file .* as a directory"
)
_REFUSED = re.compile(
    r"AWS Error (ACCESS_DENIED|INVALID_ACCESS_KEY|SIGNATURE_DOES_NOT_MATCH)|HTTP status 40[013]"
    r"|Status\((PERMISSION_DENIED|UNAUTHENTICATED)|ExpiredToken|InvalidToken|OAuth2 access token"
)


class ObjectStore:
    """A `Store` of buckets. A subclass says how to connect, and where its credentials come from."""

    credentials_hint: str
    endpoint_hint: str

    def __init__(self) -> None:
        self._systems: dict[tuple[Any, ...], Any] = {}
        self._buckets_seen: set[tuple[Any, ...]] = set()
        self._gave_up_at = -float("inf")

    def connection_settings(self) -> tuple[Any, ...]:
        """Returns the endpoint and credentials that apply now."""
        raise NotImplementedError

    def connect(self, bucket: str) -> Any:
        """Returns an Arrow file system that can reach the bucket."""
        raise NotImplementedError

    def file_info(self, path: str) -> FileInfo | None:
        info = self._look_up(path)
        return _file_info(path, info) if info.is_file else None

    def is_folder(self, path: str) -> bool:
        return self._look_up(path).type == fs.FileType.Directory

    def list_folder(self, folder: str) -> tuple[list[FileInfo], list[str]]:
        entries = self._list(folder, recursive=False)
        files = [_file_info(path, info) for path, info in entries if info.is_file]
        return files, [path for path, info in entries if not info.is_file and path != folder]

    def files_below(self, folder: str) -> Iterator[FileInfo]:
        entries = self._list(folder, recursive=True)
        return (_file_info(path, info) for path, info in entries if info.is_file)

    def open(self, path: str) -> BinaryIO:
        file = self.request("read", path, lambda system, key: system.open_input_file(key))
        return _RemoteFile(self, path, file)  # type: ignore[return-value]

    def write(self, path: str, content: BinaryIO) -> None:
        def upload(system: Any, key: str) -> None:
            content.seek(0)
            with system.open_output_stream(key, compression=None) as stream:
                while block := content.read(_UPLOAD_BLOCK_BYTES):
                    stream.write(block)

        self.request("write", path, upload)

    def move(self, source: str, target: str) -> None:
        # A store has no rename. As two steps, each can be retried, and the source goes last.
        self.request("write", target, lambda system, key: system.copy_file(_key(source), key))
        self.delete(source)

    def delete(self, path: str) -> None:
        try:
            self.request("delete", path, lambda system, key: system.delete_file(key))
        except FileNotFoundError:
            return

    def etag(self, path: str) -> str | None:
        def read_metadata(system: Any, key: str) -> dict[str, bytes]:
            with system.open_input_file(key) as file:
                return file.metadata()

        metadata = self.request("read", path, read_metadata)
        mark = metadata.get("ETag") or metadata.get("crc32c") or metadata.get("etag")
        return mark.decode().strip('"') if mark else None

    def request(self, verb: str, path: str, call: Callable[[Any, str], _Result]) -> _Result:
        """Returns `call(file system, key)`, and retries it through a brief outage.

        Raises:
            FileNotFoundError: The bucket has no such file.
            UsageError: There is no such bucket.
            StorageError: The store refused the request, or could not be reached.
        """
        # After one request has given up, the clean-up that follows must not wait all over again.
        is_down = time.monotonic() - self._gave_up_at < RETRY_SECONDS
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_transient),
            stop=tenacity.stop_after_delay(0 if is_down else RETRY_SECONDS),
            wait=tenacity.wait_random_exponential(0.1, max=2),
            reraise=True,
        )
        try:
            result = retrying(lambda: call(self._system(path), _key(path)))
        except ValueError as error:  # Arrow refuses some keys, such as one with `//`.
            raise UsageError(f"Cannot {verb} {path}: {error}") from error
        except OSError as error:
            raise self._translate(error, verb, path) from error
        self._gave_up_at = -float("inf")
        return result

    def _translate(self, error: OSError, verb: str, path: str) -> Exception:
        reason = " ".join(str(error).split()).rstrip(".")
        if _is_transient(error):
            self._gave_up_at = time.monotonic()
            return StorageError(
                f"Cannot {verb} {path}, because the store cannot be reached or keeps failing. "
                f"{self.endpoint_hint} The last error was: {reason}."
            )
        if _REFUSED.search(reason):
            return StorageError(
                f"Cannot {verb} {path}, because the store refused access. "
                f"{self.credentials_hint} The store said: {reason}."
            )
        self._check_bucket(path)
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)

    def _system(self, path: str) -> Any:
        if (identity := self._bucket_identity(path)) not in self._systems:
            self._systems[identity] = self.connect(identity[0])
        return self._systems[identity]

    def _bucket_identity(self, path: str) -> tuple[Any, ...]:
        # A connection must not be shared with a forked process.
        return _key(path).partition("/")[0], os.getpid(), *self.connection_settings()

    def _look_up(self, path: str) -> Any:
        info = self.request("read", path, lambda system, key: system.get_file_info(key))
        if info.type == fs.FileType.NotFound:
            self._check_bucket(path)
        return info

    def _list(self, folder: str, *, recursive: bool) -> list[tuple[str, Any]]:
        def list_keys(system: Any, key: str) -> list[Any]:
            return system.get_file_info(fs.FileSelector(key, True, recursive))

        try:
            infos = self.request("list", folder, list_keys)
        except FileNotFoundError:
            return []
        if not infos:
            self._check_bucket(folder)
        scheme = folder.partition("://")[0]
        return [(f"{scheme}://{info.path.rstrip('/')}", info) for info in infos]

    def _check_bucket(self, path: str) -> None:
        """Tells a missing bucket from a missing file, since Arrow reports both alike."""
        if (identity := self._bucket_identity(path)) in self._buckets_seen:
            return
        try:
            is_missing = self._system(path).get_file_info(identity[0]).type == fs.FileType.NotFound
        except OSError:  # A role may have access to a bucket's objects, but not to the bucket.
            is_missing = False
        if is_missing:
            raise UsageError(
                f"The bucket {identity[0]!r} of {path} does not exist. Check its name, or create "
                f"it. {self.endpoint_hint}"
            )
        self._buckets_seen.add(identity)


class _RemoteFile(SeekableReader):
    """Fetches exactly the bytes that are asked for, with one request for each read."""

    def __init__(self, store: ObjectStore, path: str, file: Any) -> None:
        self._store, self._path, self._file = store, path, file
        self._size: int = file.size()
        self._position = 0

    def read(self, size: int = -1) -> bytes:
        left = self._size - self._position
        size = left if size < 0 else min(size, left)
        if size <= 0:
            return b""

        def fetch(*_: object) -> bytes:
            if len(data := self._file.read_at(size, self._position)) < size:
                raise OSError(f"the reply had {len(data)} of {size} bytes")
            return data

        data = self._store.request("read", self._path, fetch)
        self._position += size
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def close(self) -> None:
        self._file.close()
        super().close()


def _key(path: str) -> str:
    return path.partition("://")[2]


def _file_info(path: str, info: Any) -> FileInfo:
    return FileInfo(path, info.size, (info.mtime_ns or 0) / 1e9)


def _is_transient(error: BaseException) -> bool:
    is_absent = isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError)
    if is_absent or not isinstance(error, OSError):
        return False
    return not (_NOT_FOUND.search(str(error)) or _REFUSED.search(str(error)))
