"""What the text formats share: encodings, line ends, and reading in blocks of whole records."""

import codecs
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import BinaryIO

import numpy as np

from keyed_estimator.core.errors import UsageError
from keyed_estimator.formats import layout
from keyed_estimator.formats.layout import Extent, Warn, cut, too_long
from keyed_estimator.formats.streams import Read, read_extent, read_fully

LF, CR = 10, 13
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_ASCII_SEARCH_BLOCKS = 16


@dataclass(frozen=True)
class Block:
    """Whole records, as found in some bytes. Blank records are left out.

    Attributes:
        data: The bytes, up to the end of the last whole record.
        starts, ends: Each record's bounds, with its line end.
        lines: The line on which each starts, from 0.
        line_count: The lines in `data`.
        odd: Records that need a closer look, by position; the format says what the value means.
    """

    data: bytes
    starts: np.ndarray
    ends: np.ndarray
    lines: np.ndarray
    line_count: int
    odd: dict[int, int | None] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.starts)

    def record(self, position: int) -> bytes:
        """One record, without its line end."""
        return self.data[self.starts[position] : self.ends[position]].rstrip(b"\r\n")


# Finds the whole records in some bytes. The flag says that no more bytes follow.
Scan = Callable[[bytes, bool], Block]


@dataclass(frozen=True)
class Body:
    """Where the records of a text file are.

    Attributes:
        preamble: All that comes before the first record, in UTF-8.
    """

    encoding: str
    preamble: bytes

    def open(self, file: BinaryIO, extent: Extent) -> tuple[Read, int]:
        """A reader of the extent's records in UTF-8, and the number of its first line."""
        read = in_utf8(read_extent(file, extent), self.encoding)
        if extent.start:
            return read, extent.first_line
        read_fully(read, len(self.preamble))
        return read, self._first_line()

    def blocks(self, file: BinaryIO, extent: Extent, scan: Scan) -> Iterator[tuple[Block, int]]:
        """The extent's records, with the number of each block's first line."""
        return _blocks(*self.open(file, extent), scan)

    def split(self, file: BinaryIO, size: int, pieces: int, scan: Scan) -> list[Extent]:
        """Divides the file at record boundaries, unless its encoding hides them from `scan`."""
        if self.encoding != "utf-8" and not _extends_ascii(self.encoding):
            return [Extent()]

        def starts() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            text = self.preamble.decode(errors="surrogateescape")
            offset = file.seek(len(text.encode(self.encoding, "surrogateescape")))
            for block, line in _blocks(file.read, self._first_line(), scan):
                yield block.starts + offset, block.lines + line
                offset += len(block.data)

        return cut(starts(), size, pieces)

    def _first_line(self) -> int:
        return 1 + len(re.findall(rb"\r\n|\r|\n", self.preamble))


def _blocks(read: Read, line: int, scan: Scan) -> Iterator[tuple[Block, int]]:
    pending, final = b"", False
    while not final:
        more = read_fully(read, max(layout.BLOCK_BYTES, len(pending)))
        data, final = pending + more, not more
        block = scan(data, final)
        pending = data[len(block.data) :]
        if len(data) > layout.MAX_RECORD_BYTES:
            sizes = np.append(block.ends - block.starts, len(pending))
            if sizes.max() > layout.MAX_RECORD_BYTES:
                at = line + np.append(block.lines, block.line_count)[sizes.argmax()]
                raise too_long(f"the record at line {at}, which may hold an unclosed quote,")
        if block.data:
            yield block, line
        line += block.line_count


def line_ends(data: bytes, final: bool) -> np.ndarray:
    """The offset after each whole line. LF, CRLF and a lone CR each end one."""
    codes = np.frombuffer(data, np.uint8)
    ends = np.flatnonzero(codes == LF) + 1
    if b"\r" in data:
        returns = np.flatnonzero(codes[:-1] == CR) + 1
        if (lone := returns[codes[returns] != LF]).size:
            ends = np.sort(np.concatenate([ends, lone]))
    if final and data and data[-1] != LF:
        ends = np.append(ends, len(data))
    return ends


def block_of(
    data: bytes, lines: np.ndarray, ends: np.ndarray, blank: re.Pattern[bytes], leads: bytes
) -> Block:
    """The records that end at `ends`, but for those that match `blank`.

    Args:
        lines: The result of `line_ends`.
        leads: The bytes of which a blank record's first two are made.
    """
    data = data[: ends[-1] if ends.size else 0]
    starts = np.append(0, ends)[:-1]
    numbers = np.arange(len(ends)) if ends is lines else np.searchsorted(lines, starts, "right")
    line_count = int(np.searchsorted(lines, len(data), "right"))
    codes = np.frombuffer(data, np.uint8)
    is_lead = np.zeros(256, bool)
    is_lead[list(leads)] = True
    suspects = np.flatnonzero(is_lead[codes[starts]])
    suspects = suspects[is_lead[codes[np.minimum(starts[suspects] + 1, ends[suspects] - 1)]]]
    if blanks := [i for i in suspects.tolist() if blank.fullmatch(data, starts[i], ends[i])]:
        starts, ends, numbers = (np.delete(array, blanks) for array in (starts, ends, numbers))
    return Block(data, starts, ends, numbers, line_count)


def in_utf8(read: Read, encoding: str) -> Read:
    """Transcodes a reader. Bytes that mean nothing stay invalid, and fail only their own rows."""
    if encoding == "utf-8":
        return read
    decoder = codecs.getincrementaldecoder(encoding)("surrogateescape")
    pending = b""

    def read_text(size: int) -> bytes:
        nonlocal pending
        while not pending:
            data = read(size)
            pending = decoder.decode(data, not data).encode(errors="surrogateescape")
            if not data:
                break
        result, pending = pending[:size], pending[size:]
        return result

    return read_text


def find_encoding(head: bytes, read: Read, given: str | None, warn: Warn) -> str:
    """The encoding of a file that starts with `head` and goes on in `read`."""
    marked = next((name for mark, name in _MARKS.items() if head.startswith(mark)), None)
    if marked:
        return marked
    wide = None
    if head[:200].count(0) * 3 > len(head[:200]):
        wide = "utf-16-le" if head[1:200:2].count(0) > head[:200:2].count(0) else "utf-16-be"
    if given:
        name = codecs.lookup(given).name.removesuffix("-sig")
        return {"utf-16": wide or "utf-16-le", "utf-32": "utf-32-le"}.get(name, name)
    if wide:
        return wide
    for _ in range(_ASCII_SEARCH_BLOCKS):
        if not head.isascii() or not (head := read(1 << 20)):
            break
    text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(head)
    invalid = len(re.findall("[\udc80-\udcff]", text))
    if invalid <= len(re.findall("[^\x00-\x7f\udc80-\udcff]", text)):
        return "utf-8"
    # Western words have an accent here and there. Other scripts have little else.
    in_runs = sum(map(len, re.findall(rb"[\x80-\xff]{3,}", head)))
    if in_runs * 4 > invalid or re.search(rb"[\x81\x8d\x8f\x90\x9d]", head):
        raise UsageError(
            "the text is neither UTF-8 nor, by its looks, Windows-1252. "
            "Name its encoding with --encoding, such as cp1251 or shift_jis."
        )
    warn("encoding", "the text is not UTF-8, and is read as Windows-1252. If not, pass --encoding.")
    return "cp1252"


def _extends_ascii(encoding: str) -> bool:
    """Whether each byte is one character, and the first 128 are ASCII."""
    decoder = codecs.getincrementaldecoder(encoding)("replace")
    characters = [decoder.decode(bytes([byte])) for byte in range(256)]
    return all(characters) and characters[:128] == [*map(chr, range(128))]
