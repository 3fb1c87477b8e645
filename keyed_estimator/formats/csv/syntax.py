"""Finds where CSV records end, and splits the few that Arrow's reader would misread.

A cell is quoted only if it starts with a quote, so `5" nail` is plain text. Counting quotes is
therefore not enough, though it is fast: it is used where every quote is in a regular place.
"""

import re
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from keyed_estimator.formats.text import CR, LF, Block, block_of, line_ends

_QUOTE = ord('"')
_INSIDE = rb'(?:[^"]++|"")*+'


@dataclass(frozen=True)
class Dialect:
    """How cells are separated.

    Attributes:
        padded: Whether a blank after a delimiter is part of it.
    """

    delimiter: bytes
    padded: bool = False

    def scan(self, data: bytes, final: bool) -> Block:
        """Finds the whole records in `data`, which starts at one.

        The block's `odd` records hold a quote that Arrow would misread. The value is None, or the
        line on which a quote opens that never closes. That line's end then ends the record.
        """
        lines = ends = line_ends(data, final)
        odd: dict[int, bool] = {}
        if b'"' in data and lines.size:
            quotes = self._regular_quotes(data, int(lines[-1]), final)
            if quotes is None:
                quotes, odd = self._walk_quotes(data, int(lines[-1]), final)
            ends = lines[np.searchsorted(quotes, lines) % 2 == 0]
        block = block_of(data, lines, ends, self._blank, self.delimiter + b' \t\r\n"\x1a')
        by_record: dict[int, int | None] = {}
        for offset, unclosed in odd.items():
            record = int(np.searchsorted(block.ends, offset, "right"))
            if record < len(block) and block.starts[record] <= offset:
                line = int(np.searchsorted(lines, offset, "right")) if unclosed else None
                if by_record.get(record) is None:
                    by_record[record] = line
        return replace(block, odd=by_record)

    def split(self, record: bytes) -> tuple[list[bytes], list[int]]:
        """One record's cells, and the positions of those that start with a stray quote."""
        cells: list[bytes] = []
        stray, offset = [], 0
        while True:
            match = self._cell.match(record, offset)
            assert match  # The pattern matches the empty text too.
            if match["quoted"] is None and match["plain"].startswith(b'"'):
                stray.append(len(cells))
            quoted = match["quoted"]
            cells.append(match["plain"] if quoted is None else quoted.replace(b'""', b'"'))
            if not match["more"]:
                return cells, stray
            offset = match.end()

    def join(self, cells: list[bytes]) -> bytes:
        """The cells as a record that Arrow reads back exactly, and that is padded if others are."""
        first, *rest = (cell.replace(b'"', b'""') for cell in cells)
        quoted = [b'"%s"' % first, *(b'"%s%s"' % (b" " * self.padded, cell) for cell in rest)]
        return self.delimiter.join(quoted) + b"\n"

    def _regular_quotes(self, data: bytes, stop: int, final: bool) -> np.ndarray | None:
        """The offsets of all quotes, if they simply open and close cells in turn."""
        codes = np.frombuffer(data, np.uint8, stop)
        quotes = np.flatnonzero(codes == _QUOTE)
        is_border = np.zeros(256, bool)
        is_border[[self.delimiter[0], LF, CR, _QUOTE]] = True
        before = codes[np.maximum(quotes[::2] - 1, 0)]
        after = codes[np.minimum(quotes[1::2] + 1, stop - 1)]
        regular = is_border[before].all() and is_border[after].all()
        return quotes if regular and not (final and len(quotes) % 2) else None

    def _walk_quotes(
        self, data: bytes, stop: int, final: bool
    ) -> tuple[np.ndarray, dict[int, bool]]:
        """The offsets at which quoted cells open and close; and the odd ones, True if unclosed."""
        quotes, odd, offset = [], {}, 0
        while match := self._quoted.search(data, offset, stop):
            opening = match.start("inside") - 1
            if match["close"] and match["border"] is not None:
                quotes += [opening, match.start("close")]
                if opening > match.start() or len(match["close"]) > 1:
                    odd[opening] = False
                offset = match.end()
            elif not match["close"] and not final:
                quotes.append(opening)
                break
            else:
                odd[opening] = not match["close"] or re.search(rb"[\r\n]", match[0]) is not None
                offset = opening + 1
        return np.array(quotes, np.int64), odd

    @cached_property
    def _blanks(self) -> bytes:
        return b"" if self.delimiter == b" " else b" *"

    @cached_property
    def _quoted(self) -> re.Pattern[bytes]:
        delimiter = re.escape(self.delimiter)
        pad = rb"(?:(?<=%s) )?" % delimiter if self.padded else b""
        return re.compile(
            rb'(?<![^%s\r\n])%s"(?P<inside>%s)(?P<close>"%s)?(?P<border>(?![^%s\r\n]))?'
            % (delimiter, pad, _INSIDE, self._blanks, delimiter)
        )

    @cached_property
    def _cell(self) -> re.Pattern[bytes]:
        delimiter = re.escape(self.delimiter)
        return re.compile(
            rb'(?:"(?P<quoted>%s)"%s(?![^%s])|(?P<plain>[^%s]*))(?P<more>%s%s)?'
            % (_INSIDE, self._blanks, delimiter, delimiter, delimiter, b" ?" * self.padded)
        )

    @cached_property
    def _blank(self) -> re.Pattern[bytes]:
        """An empty line, or a spreadsheet's empty row. A lone `""` is one empty value."""
        filler = rb'[%s \t\r\n\x1a]|""(?!")' % re.escape(self.delimiter)
        return re.compile(rb'(?!""[\r\n]*\Z)(?:%s)*+' % filler)
