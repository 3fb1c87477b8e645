"""Reads CSV and TSV. Arrow parses each block, once the records it would misread are mended."""

import codecs
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from keyed_estimator.core import arrays
from keyed_estimator.core.numbers import DecimalMark
from keyed_estimator.core.rows import Failures, Rows
from keyed_estimator.formats.csv.syntax import Dialect
from keyed_estimator.formats.layout import DamagedFileError, Extent, Warn
from keyed_estimator.formats.text import Block, Body

_TOTAL = re.compile(rb'(?i)\W*(grand )?(totals?|sum):?"?[,;|\t]')


@dataclass(frozen=True)
class CsvLayout:
    """A delimited text file. Every cell is read as text, exactly as it is written.

    Attributes:
        width: The cells in a row.
        named: How many of those the header names. Any others must be empty.
        positions: The cell that holds each wanted column.
        header: Its bytes, by which to know it if it comes again. Empty if it cannot be known.
    """

    body: Body
    dialect: Dialect
    width: int
    named: int
    positions: Mapping[str, int]
    decimal: DecimalMark
    columns: tuple[str, ...]
    header: bytes

    @property
    def types(self) -> dict[str, pa.DataType]:
        return dict.fromkeys(self.positions, pa.string())

    def split(self, file: BinaryIO, size: int, pieces: int) -> list[Extent]:
        return self.body.split(file, size, pieces, self.dialect.scan)

    def read(self, file: BinaryIO, extent: Extent, warn: Warn) -> Iterator[Rows]:
        last = None
        for block, line in self.body.blocks(file, extent, self.dialect.scan):
            if len(block):
                self._warn_of_swallowed_rows(block, line, warn)
                yield self._rows(block, line)
                last = block.record(len(block) - 1), line + block.lines[-1]
        if last and extent.stop is None and _TOTAL.match(last[0]):
            warn("total", f"the last row, at line {last[1]}, looks like a total. It is scored too.")

    def _rows(self, block: Block, line: int) -> Rows:
        failures = Failures()
        failures.add(self._headers_in(block), "bad_record", "The row repeats the header.")
        mended = {i: self._mended(block, i, line, failures) for i in block.odd}
        try:
            table = self._parse(block, mended)
        except pa.ArrowInvalid:
            for i in self._of_other_width(block):
                mended.setdefault(i, self._mended(block, i, line, failures))
            table = self._parse(block, mended)
        if table.num_rows != len(block):
            raise DamagedFileError(f"its records cannot be told apart after line {line}")
        for position in range(self.named, self.width):
            filled = pc.match_substring_regex(arrays.plain(table[str(position)]), r"\S")
            message = f"The row has {position + 1} cells, but the header has {self.named}."
            failures.add(np.flatnonzero(arrays.mask(filled)), "bad_record", message)
        columns, is_ascii = {}, block.data.isascii()
        for name, position in self.positions.items():
            cells = arrays.plain(table[str(position)])
            text, refused = (cells.view(pa.string()), ()) if is_ascii else arrays.as_text(cells)
            message = f"Column {name!r} is not {self.body.encoding}. Pass the file's --encoding."
            failures.add(refused, "bad_record", message)
            if self.dialect.padded and position:
                text = pc.if_else(pc.starts_with(text, " "), pc.utf8_slice_codeunits(text, 1), text)
            columns[name] = text
        return Rows(len(block), columns, failures, block.lines + line, True, self.decimal)

    def _mended(self, block: Block, position: int, line: int, failures: Failures) -> bytes:
        """A regular record to stand in for this one. If it is bad, its key can still be read."""
        cells, stray = self.dialect.split(block.record(position))
        problem = None
        if (opened := block.odd.get(position)) is not None:
            problem = f"The quote that opens on line {line + opened} never closes."
        elif len(cells) not in (self.width, self.named):
            problem = f"The row has {len(cells)} cells, but the header has {self.named}."
        elif self.dialect.delimiter != b"\t":  # TSV writers seldom quote, so there it is just text.
            for name in (name for name, cell in self.positions.items() if cell in stray):
                problem = f'Column {name!r} goes on after its closing quote. Write a quote as "".'
        if problem:
            failures.add([position], "bad_record", problem)
        return self.dialect.join((cells + [b""] * self.width)[: self.width])

    def _headers_in(self, block: Block) -> Iterator[int]:
        """Files that were joined end to end keep their headers, which a text model would score."""
        lengths = block.ends - block.starts - len(self.header)
        firsts = np.frombuffer(block.data, np.uint8)[block.starts]
        for lead in (b"", codecs.BOM_UTF8) if self.header else ():
            header = lead + self.header
            suspects = np.flatnonzero((firsts == header[0]) & (lengths <= len(lead) + 2))
            if suspects.size and header in block.data:
                yield from (i for i in suspects.tolist() if block.record(i) == header)

    def _of_other_width(self, block: Block) -> list[int]:
        delimiters = np.flatnonzero(
            np.frombuffer(block.data, np.uint8) == self.dialect.delimiter[0]
        )
        counts = np.searchsorted(delimiters, block.ends) - np.searchsorted(delimiters, block.starts)
        suspects = counts != self.width - 1
        if b'"' not in block.data:
            return np.flatnonzero(suspects).tolist()
        # Delimiters inside quotes spoil the count, so records with quotes are counted one by one.
        count = self.dialect.split
        return [i for i in range(len(block)) if len(count(block.record(i))[0]) != self.width]

    def _parse(self, block: Block, mended: Mapping[int, bytes]) -> pa.Table:
        data = _spliced(block, mended)
        if data.startswith(codecs.BOM_UTF8):  # Arrow would drop it, though it is part of a cell.
            data = b"\n" + data
        wanted = [str(i) for i in {*self.positions.values(), *range(self.named, self.width)} or [0]]
        return csv.read_csv(
            pa.BufferReader(data),
            csv.ReadOptions(
                column_names=[str(i) for i in range(self.width)],
                block_size=len(data) + 1,
                use_threads=False,
            ),
            csv.ParseOptions(delimiter=self.dialect.delimiter.decode(), newlines_in_values=True),
            csv.ConvertOptions(
                include_columns=wanted, column_types=dict.fromkeys(wanted, pa.binary())
            ),
        )

    def _warn_of_swallowed_rows(self, block: Block, line: int, warn: Warn) -> None:
        """No parser can tell such a cell from an unclosed quote that a later inch mark closes."""
        spans = np.diff(block.lines, append=block.line_count)
        for position in np.flatnonzero(spans > 1).tolist():
            lines = block.record(position).splitlines()
            counts = {text.count(self.dialect.delimiter) for text in lines}
            if len(lines) > 1 and counts == {self.width - 1}:
                warn(
                    "swallowed rows",
                    f"a quoted cell at line {line + block.lines[position]} spans {len(lines)} "
                    "lines that each look like a row. It is read as one cell: check its quotes.",
                )
                return


def _spliced(block: Block, mended: Mapping[int, bytes]) -> bytes:
    """The block's bytes, without blank records and with the mended ones in place."""
    previous_ends = np.append(0, block.ends)
    gaps = np.flatnonzero(np.append(block.starts, len(block.data)) != previous_ends)
    edits = [
        (previous_ends[i], (*block.starts[i : i + 1], len(block.data))[0], b"\n") for i in gaps
    ]
    edits += [(block.starts[i], block.ends[i], record) for i, record in mended.items()]
    pieces, offset = [], 0
    for start, stop, replacement in sorted(edits):
        pieces += [block.data[offset:start], replacement]
        offset = stop
    return b"".join([*pieces, block.data[offset:]]) if pieces else block.data
