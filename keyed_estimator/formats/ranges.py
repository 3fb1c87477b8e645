"""Counts the records in a range of a file's bytes, without reading what comes before the range.

Many ranges of one file can so be counted at once. Each starts from a guess at a record boundary,
and the guess is right if the previous range ends at the same boundary.
"""

from collections.abc import Sequence
from typing import BinaryIO, NamedTuple

from keyed_estimator.formats import layout
from keyed_estimator.formats.layout import DamagedFileError, Framing


class Boundary(NamedTuple):
    """The offset at which a record starts, with the records and lines that come before it."""

    offset: int
    records: int
    lines: int


def find_boundaries(
    file: BinaryIO, framing: Framing, start: Boundary, edges: Sequence[int], *, guess: bool = False
) -> list[Boundary]:
    """Returns the last record boundary at or before each edge. Nothing past the last edge is read.

    The list is cut short where the file is damaged. The damage is reported when the rows are read.

    Args:
        edges: Rising offsets.
        guess: Whether `start` may be inside a record. A wrong guess usually corrects itself within
            a few records, so `start` should lie some way before the first edge.
    """
    offset, records, lines = start
    position, pending = offset, b""
    found: list[Boundary] = []
    file.seek(offset)
    for edge in edges:
        while position < edge:
            block = file.read(min(max(layout.BLOCK_BYTES, len(pending)), edge - position))
            if not block or len(pending) > layout.MAX_RECORD_BYTES:
                return found
            position, pending = position + len(block), pending + block
            if guess:
                skipped, guess = framing.align(pending), False
                offset, pending = offset + skipped, pending[skipped:]
            try:
                size, new_records, new_lines = framing.count(pending) if pending else (0, 0, 0)
            except DamagedFileError:
                return found
            offset, records, lines = offset + size, records + new_records, lines + new_lines
            pending = pending[size:]
        found.append(Boundary(offset, records, lines))
    return found
