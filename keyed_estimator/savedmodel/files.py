"""Adapts `tf.io.gfile` to `storage`, for `ram://`, which exists only inside TensorFlow."""

import io
from collections.abc import Iterator
from typing import Any, BinaryIO

from keyed_estimator.storage import FileInfo, join
from keyed_estimator.storage.store import StoreSettings


class TensorFlowStore:
    """A `Store` for files in TensorFlow's memory."""

    def __init__(self, settings: StoreSettings) -> None:
        import tensorflow as tf

        self._gfile: Any = tf.io.gfile

    def file_info(self, path: str) -> FileInfo | None:
        if not self._gfile.exists(path) or self.is_folder(path):
            return None
        status = self._gfile.stat(path)
        return FileInfo(path, status.length, status.mtime_nsec / 1e9)

    def is_folder(self, path: str) -> bool:
        return self._gfile.isdir(path)

    def list_folder(self, folder: str) -> tuple[list[FileInfo], list[str]]:
        names = self._gfile.listdir(folder) if self.is_folder(folder) else []
        paths = [join(folder, name.rstrip("/")) for name in names]
        return [*filter(None, map(self.file_info, paths))], [*filter(self.is_folder, paths)]

    def files_below(self, folder: str) -> Iterator[FileInfo]:
        files, folders = self.list_folder(folder)
        yield from files
        for subfolder in folders:
            yield from self.files_below(subfolder)

    def open(self, path: str) -> BinaryIO:
        if not self.file_info(path):
            raise FileNotFoundError(f"There is no file {path}")
        with self._gfile.GFile(path, "rb") as file:
            return io.BytesIO(file.read())

    def write(self, path: str, content: BinaryIO) -> None:
        self._gfile.makedirs(path.rpartition("/")[0])
        with self._gfile.GFile(path, "wb") as file:
            file.write(content.read())

    def move(self, source: str, target: str) -> None:
        self._gfile.rename(source, target, overwrite=True)

    def delete(self, path: str) -> None:
        if self._gfile.exists(path):
            self._gfile.remove(path)

    def etag(self, path: str) -> None:
        return None
