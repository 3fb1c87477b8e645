"""The local disk.

It uses `os` rather than Arrow's `LocalFileSystem`, which cannot list a folder that holds a link
cycle or a name that is not UTF-8.
"""

import contextlib
import os
import shutil
import stat
from collections.abc import Iterator
from typing import BinaryIO

from keyed_estimator.storage.store import FileInfo, StoreSettings


class LocalStore:
    """The `Store` for paths with no scheme. It follows links."""

    def __init__(self, settings: StoreSettings) -> None:
        pass

    def file_info(self, path: str) -> FileInfo | None:
        try:
            status = os.stat(path)
        except PermissionError:
            raise
        except OSError:  # A broken link, or a temporary file that has just been renamed.
            return None
        is_file = stat.S_ISREG(status.st_mode)
        return FileInfo(path, status.st_size, status.st_mtime) if is_file else None

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path)

    def list_folder(self, folder: str) -> tuple[list[FileInfo], list[str]]:
        files, folders = [], []
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            for name in os.listdir(folder):
                if info := self.file_info(path := os.path.join(folder, name)):
                    files.append(info)
                elif os.path.isdir(path):
                    folders.append(path)
        return files, folders

    def files_below(
        self, folder: str, ancestors: frozenset[str] = frozenset()
    ) -> Iterator[FileInfo]:
        if (real := os.path.realpath(folder)) in ancestors:  # A link leads back up.
            return
        files, folders = self.list_folder(folder)
        yield from files
        for subfolder in folders:
            try:
                yield from self.files_below(subfolder, ancestors | {real})
            except PermissionError:
                if not os.path.basename(subfolder).startswith((".", "_", "lost+found")):
                    raise

    def open(self, path: str) -> BinaryIO:
        return open(path, "rb")

    def write(self, path: str, content: BinaryIO) -> None:
        os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
        with open(path, "wb") as file:
            shutil.copyfileobj(content, file)

    def move(self, source: str, target: str) -> None:
        os.makedirs(os.path.dirname(os.path.abspath(target)), exist_ok=True)
        os.replace(source, target)

    def delete(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.remove(path)

    def etag(self, path: str) -> None:
        return None
