"""A base class for seekable, read-only files."""

import io
from typing import Any


class SeekableReader(io.RawIOBase):
    """Completes the file interface for a subclass that defines `read` and `seek`."""

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer)) or b""
        buffer[: len(data)] = data
        return len(data)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
