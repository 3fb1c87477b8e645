"""JSON objects as rows, the slow and exact way: Python's parser, one record at a time."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from keyed_estimator.core import arrays
from keyed_estimator.core.rows import Failures, Rows
from keyed_estimator.core.values import JSON, MAX_DEPTH, TOO_DEEP, column_of, json_column
from keyed_estimator.formats import layout
from keyed_estimator.formats.layout import DamagedFileError, too_long
from keyed_estimator.formats.streams import Read

_STRING = rb'"(?:[^"\\]++|\\.)*+"'
_SCALAR_TYPES = {str: pa.string(), bool: pa.bool_(), float: pa.float64(), Decimal: pa.float64()}


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        twice = Counter(name for name, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"it has the field {twice!r} twice")
    return members


_DECODER = json.JSONDecoder(parse_float=Decimal, object_pairs_hook=_unique)


def is_too_deep(record: bytes) -> bool:
    """Whether the record is nested beyond the limit. Parsers recurse, so this is asked first."""
    if record.count(b"[") + record.count(b"{") <= MAX_DEPTH:
        return False
    codes = np.frombuffer(re.sub(_STRING, b"", record), np.uint8) | 32  # Makes [] into {}.
    steps = codes[(codes == ord("{")) | (codes == ord("}"))]
    return bool(np.cumsum(np.where(steps == ord("{"), 1, -1)).max(initial=0) > MAX_DEPTH)


def parse_record(record: bytes) -> dict[str, Any] | str:
    """The record's object, or the reason why it is none."""
    if is_too_deep(record):
        return f"The record {TOO_DEEP}."
    try:
        value = _DECODER.decode(record.decode().removeprefix("\ufeff"))
    except UnicodeDecodeError:
        return "The record is not UTF-8. Pass the file's --encoding."
    except json.JSONDecodeError as error:
        return f"The record is not JSON: {error.msg.removesuffix(' at')} at column {error.colno}."
    except (ValueError, ArithmeticError) as error:
        return f"The record cannot be read: {error}."
    return value if isinstance(value, dict) else "The record is JSON, but not an object."


def rows_of(
    records: Sequence[bytes], lines: np.ndarray, fields: Mapping[str, str], exact: frozenset[str]
) -> Rows:
    """Parses the records, and gives each name in `fields` the values of the field it maps to."""
    failures, objects = Failures(), []
    for position, parsed in enumerate(map(parse_record, records)):
        if isinstance(parsed, str):
            failures.add([position], "bad_record", parsed)
        objects.append({} if isinstance(parsed, str) else parsed)
    columns = {
        name: _column([members.get(field) for members in objects], name in exact)
        for name, field in fields.items()
    }
    return Rows(len(records), columns, failures, lines)


def _column(values: list[Any], exact: bool) -> pa.Array:
    if not exact:
        values = [_with_floats(value) for value in values]
    column = column_of(values)
    leaf = arrays.leaf_type(column.type)
    is_faithful = leaf in (pa.string(), pa.int64(), pa.bool_(), pa.null(), JSON)
    return column if is_faithful or (leaf == pa.float64() and not exact) else json_column(values)


def _with_floats(value: Any) -> Any:
    if type(value) is list:
        return [_with_floats(item) for item in value]
    return float(value) if type(value) is Decimal else value


def usual_type(values: Sequence[Any]) -> pa.DataType:
    """The type of most of the values. Integers beside wider numbers count as those."""
    counts = Counter(map(_shape_and_type, values))
    known = Counter({kind: n for kind, n in counts.items() if kind[1] != pa.null()}) or counts
    depth, leaf = known.most_common(1)[0][0] if known else (0, pa.null())
    if leaf in _NUMBERS:
        leaf = next(wider for wider in _NUMBERS if (depth, wider) in counts)
    for _ in range(depth if leaf != JSON else 0):
        leaf = pa.list_(leaf)
    return leaf


_NUMBERS = (pa.float64(), pa.decimal128(38), pa.int64())


def _shape_and_type(value: Any) -> tuple[int, pa.DataType]:
    if isinstance(value, list):
        kinds = {_shape_and_type(item) for item in value[:100]} or {(0, pa.null())}
        depth, leaf = max(kinds, key=lambda k: (k[0], k[1] != pa.null(), k[1] == pa.float64()))
        return depth + 1, leaf
    if type(value) is int:
        return 0, pa.int64() if -(2**63) <= value < 2**63 else pa.decimal128(38)
    if isinstance(value, dict):
        return 0, pa.binary() if list(value) == ["b64"] else JSON
    return 0, _SCALAR_TYPES.get(type(value), pa.null())


_TOKEN = re.compile(rb'%s|"|[\[\]{},]' % _STRING, re.DOTALL)
_FLAT_OBJECT = re.compile(rb'\{(?:[^"\[\]{}]++|%s)*+\}' % _STRING, re.DOTALL)
_BLANKS = re.compile(rb"[ \t\r\n]*")


def document_records(read: Read, line: int) -> Iterator[tuple[bytes, int]]:
    """The items of a JSON array, or objects that follow each other, each with its first line.

    Only the bounds of each are found here. Its content is judged when it is parsed.
    """
    data, offset, final, in_array = b"", 0, False, False
    while True:
        start = _BLANKS.match(data, offset).end()  # type: ignore[union-attr]
        lead = data[start : start + 1]
        is_punctuation = lead == b"," or lead == (b"]" if in_array else b"[")
        end = start + 1 if is_punctuation else _value_end(data, start)
        if (end or len(data)) - start > layout.MAX_RECORD_BYTES:
            raise too_long(f"the record after line {line}")
        if end is not None:
            line += data.count(b"\n", offset, start)
            if not is_punctuation:
                yield data[start:end], line
            in_array ^= is_punctuation and lead != b","
            line, offset = line + data.count(b"\n", start, end), end
        elif not final:
            more = read(max(layout.BLOCK_BYTES, len(data) - offset))
            data, offset, final = data[offset:] + more, 0, not more
        elif lead or in_array:
            raise DamagedFileError(f"its JSON is cut short, or unbalanced, after line {line}")
        else:
            return


def _value_end(data: bytes, start: int) -> int | None:
    """Where the value at `start` ends, or None if that is not in `data`."""
    if flat := _FLAT_OBJECT.match(data, start):
        return flat.end()
    depth = 0
    for token in _TOKEN.finditer(data, start):
        text = token[0]
        if text == b'"':
            break
        if not depth and text in (b",", b"]", b"}"):
            return max(token.start(), start + 1)
        depth += (text in (b"[", b"{")) - (text in (b"]", b"}"))
        if not depth:
            return token.end()
    return None
