"""Reads JSON Lines, and the JSON arrays and indented objects that people give in its place.

Arrow parses a block only where it cannot change a value or miscount rows. Any other block goes
to `json_rows`.
"""

import codecs
import contextlib
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
import pyarrow as pa
from pyarrow import json as arrow_json

from keyed_estimator.core import arrays
from keyed_estimator.core.rows import Rows
from keyed_estimator.core.values import MAX_DEPTH
from keyed_estimator.formats import layout
from keyed_estimator.formats.jsonl.records import (
    document_records,
    is_too_deep,
    parse_record,
    rows_of,
    usual_type,
)
from keyed_estimator.formats.layout import (
    DamagedFileError,
    Extent,
    Wanted,
    Warn,
    match_names,
    renamed,
)
from keyed_estimator.formats.text import CR, LF, Block, Body, block_of, line_ends

_BLANK = re.compile(rb"[ \t\r\n\x1a]*")
_SAMPLE_RECORDS = 1000


def scan_lines(data: bytes, final: bool) -> Block:
    """Finds the whole lines in `data`."""
    lines = line_ends(data, final)
    return block_of(data, lines, lines, _BLANK, b" \t\r\n\x1a")


@dataclass(frozen=True)
class JsonLayout:
    """A file of JSON objects.

    Attributes:
        by_line: Whether each line is a record. If not, the file cannot be split.
        fields: The field that holds each wanted column.
        exact: The columns whose numbers must not pass through a float.
        schema: What Arrow's reader may read the fields as, or None if it would lose something.
    """

    body: Body
    by_line: bool
    fields: Mapping[str, str]
    exact: frozenset[str]
    schema: pa.Schema | None
    columns: tuple[str, ...] | None
    types: Mapping[str, pa.DataType]

    def split(self, file: BinaryIO, size: int, pieces: int) -> list[Extent]:
        return self.body.split(file, size, pieces, scan_lines) if self.by_line else [Extent()]

    def read(self, file: BinaryIO, extent: Extent, warn: Warn) -> Iterator[Rows]:
        if not self.by_line:
            for records, lines in _batched(document_records(*self.body.open(file, extent))):
                yield rows_of(records, np.array(lines), self.fields, self.exact)
            return
        for block, line in self.body.blocks(file, extent, scan_lines):
            if len(block):
                yield self._rows(block, block.lines + line)

    def _rows(self, block: Block, lines: np.ndarray) -> Rows:
        if self.schema and _is_safe_for_arrow(block):
            with contextlib.suppress(pa.ArrowException):
                table = arrow_json.read_json(
                    pa.BufferReader(block.data),
                    arrow_json.ReadOptions(use_threads=False, block_size=len(block.data) + 1),
                    arrow_json.ParseOptions(self.schema, unexpected_field_behavior="ignore"),
                )
                if table.num_rows == len(block):
                    columns = {name: arrays.plain(table[f]) for name, f in self.fields.items()}
                    return Rows(len(block), columns, lines=lines)
        records = [block.record(position) for position in range(len(block))]
        return rows_of(records, lines, self.fields, self.exact)


def sniff_json(head: bytes, whole: bool, encoding: str, skip: int, wanted: Wanted) -> JsonLayout:
    """Describes the file that starts with `head`, in UTF-8. `whole` says that it ends there too."""
    start = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
    start = int([start, *line_ends(head, whole)[:skip]][-1])
    text = head[start:]
    block = scan_lines(text, whole)
    step = max(1, len(block) // _SAMPLE_RECORDS)
    # A rare field is found too: the first line that spells each wanted name joins the sample.
    spelled = [text.find(f'"{name}"'.encode()) for name in wanted.names]
    rare = np.searchsorted(block.ends, [at for at in spelled if at >= 0], "right").tolist()
    positions = sorted({*range(0, len(block), step), *rare} - {len(block)})
    records = [block.record(position) for position in positions]
    by_line = not _is_document(text, block)
    if not by_line:
        records = list(_first_document_records(text))
    objects = [parsed for parsed in map(parse_record, records) if isinstance(parsed, dict)]

    found = list({name: None for members in objects for name in members})
    matches = match_names(found, wanted.names)
    fields = {name: name for name in wanted.names if name not in wanted.hints}
    fields |= {name: found[position] for name, position in matches.items()}
    types = {name: usual_type([o.get(field) for o in objects]) for name, field in fields.items()}
    exact = frozenset(
        n for n in fields if n in wanted.carried or "float" not in wanted.dtypes.get(n, "float")
    )
    arrow_types = {fields[name]: _arrow_type(types[name], name in exact) for name in fields}
    return JsonLayout(
        Body(encoding, head[:start]),
        by_line,
        fields,
        exact,
        pa.schema(arrow_types) if None not in arrow_types.values() else None,
        renamed(found, matches) if objects else None,
        types,
    )


def _is_document(text: bytes, lines: Block) -> bool:
    """Whether records run across lines, as opposed to some early lines being bad records."""
    if re.match(rb"\s*\[\s*\]\s*\Z", text):
        return True
    if not re.match(rb"\s*(\[\s*)?\{", text):
        return False
    first = lines.record(0).strip() if len(lines) else b""
    if text.lstrip().startswith(b"["):
        second_is_a_row = len(lines) > 1 and isinstance(parse_record(lines.record(1)), dict)
        return not (first.endswith(b"]") and second_is_a_row)
    record = next(_first_document_records(text), b"")
    if not isinstance(parse_record(record), dict):
        return False
    shares_its_line = text.lstrip()[len(record) :].lstrip(b" ").startswith(b"{")
    return b"\n" in record or (shares_its_line and len(lines) <= 1)


def _first_document_records(text: bytes) -> Iterator[bytes]:
    with contextlib.suppress(DamagedFileError):  # The head of a file ends anywhere.
        records = document_records(io.BytesIO(text).read, 1)
        yield from (record for record, _ in itertools.islice(records, _SAMPLE_RECORDS))


def _arrow_type(usual: pa.DataType, exact: bool) -> pa.DataType | None:
    if arrays.is_list(usual):
        inner = _arrow_type(usual.value_type, exact)
        return None if inner is None else pa.list_(inner)
    if not exact and usual in (pa.int64(), pa.float64(), pa.null()):
        return pa.float64()
    if usual == pa.null():
        return pa.string()
    return usual if usual in (pa.string(), pa.int64(), pa.bool_()) else None


def _is_safe_for_arrow(block: Block) -> bool:
    """Whether each line is one shallow object in UTF-8. Arrow crashes on some that are not."""
    codes = np.frombuffer(block.data, np.uint8)
    lasts = block.ends - 1
    for line_end in LF, CR:
        lasts = lasts - (codes[lasts] == line_end)
    if (codes[block.starts] != ord("{")).any() or (codes[lasts] != ord("}")).any():
        return False
    openings = np.flatnonzero(codes | 32 == ord("{"))  # Also finds "[".
    counts = np.diff(np.searchsorted(openings, block.starts), append=len(openings))
    if any(is_too_deep(block.record(position)) for position in np.flatnonzero(counts > MAX_DEPTH)):
        return False
    return block.data.isascii() or isinstance(arrays.text_or_bytes(block.data), str)


def _batched(records: Iterable[tuple[bytes, int]]) -> Iterator[tuple[list[bytes], list[int]]]:
    batch, lines, size = [], [], 0
    for record, line in records:
        batch.append(record)
        lines.append(line)
        if (size := size + len(record)) >= layout.BLOCK_BYTES:
            yield batch, lines
            batch, lines, size = [], [], 0
    if batch:
        yield batch, lines
