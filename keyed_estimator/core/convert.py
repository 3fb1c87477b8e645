"""Converts a column to the type that a model takes. A value that does not fit fails its row."""

from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keyed_estimator.core import arrays
from keyed_estimator.core.nested import Nested, row_offsets
from keyed_estimator.core.numbers import DecimalMark, is_ambiguous, parse_numbers
from keyed_estimator.core.rows import Rows
from keyed_estimator.core.values import (
    JSON,
    MAX_DEPTH,
    TOO_DEEP,
    from_json,
    shown,
    to_json,
    unwrap_b64,
    values_of,
)

_B64_CELL = r'^\{\s*"b64"\s*:'
_LIST_CELL = r"^\s*\["


def convert(rows: Rows, name: str, dtype: str, *, rank: int | None, lists: bool) -> Nested:
    """Converts one column, and adds the rows that cannot be converted to `rows.failures`.

    Args:
        dtype: TensorFlow's name for the type.
        rank: The levels of lists in one row's value, or None if any number will do.
        lists: Whether a row may hold several values. If not, `["a"]` in a text cell is just text.
    """
    column = rows.column(name)
    if isinstance(column, pa.FixedShapeTensorArray):
        column = column.storage
    spelled = _spelled_in_json(column, dtype, lists, rows.cells)
    if spelled is not None or column.type == JSON or pa.types.is_struct(column.type):
        column = _normalize_mixed_values(rows, name, dtype, rank, spelled)
    null_rows = arrays.null_mask(column)
    offsets: tuple[np.ndarray, ...] = ()
    while arrays.is_list(column.type):
        offsets += (arrays.list_offsets(column),)
        column = column.flatten()
    column = arrays.plain(column)

    converted, refused = _bytes(column) if dtype == "string" else _numbers(column, dtype, rows)
    absent = arrays.null_mask(converted)
    if (refused := refused | absent if offsets else refused).any():
        bad = np.flatnonzero(refused)
        bad_rows = arrays.owners(row_offsets(rows.size, offsets), bad)
        culprits = dict(zip(bad_rows.tolist(), column.take(bad).to_pylist(), strict=True))
        rows.failures.add(culprits, "bad_value", lambda row: _refusal(name, culprits[row], dtype))
    if dtype == "string":
        values = converted.fill_null(b"") if converted.null_count else converted
    else:
        values, overflowed = _narrowed(converted, dtype)
        rows.failures.add(
            arrays.owners(row_offsets(rows.size, offsets), overflowed) if overflowed.size else (),
            "bad_value",
            lambda row: f"Column {name!r} holds {_cell(rows, name, row)}, which {dtype} cannot.",
        )
    return Nested(values, offsets, null_rows if offsets else absent)


def _cell(rows: Rows, name: str, row: int) -> str:
    return shown(values_of(rows.column(name)[row : row + 1])[0])


def _refusal(name: str, value: Any, dtype: str) -> str:
    message = f"Column {name!r} holds {shown(value)}, which cannot be read as {dtype}."
    if isinstance(value, str) and is_ambiguous(value):
        message += " Its mark may be for decimals or for thousands: pass --decimal."
    return message


def _bytes(values: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Text as bytes. Integers and dates have one spelling, so they count as text too."""
    type_ = values.type
    if pa.types.is_struct(type_) and type_.names == ["b64"]:
        decoded = pa.array([_b64_or_none(value) for value in values.to_pylist()], pa.binary())
        return decoded, arrays.mask(pc.and_(decoded.is_null(), values.is_valid()))
    if pa.types.is_integer(type_) or pa.types.is_temporal(type_) or pa.types.is_null(type_):
        values = values.cast(pa.string())
    elif not (arrays.is_text(type_) or arrays.is_bytes(type_)):
        return pa.nulls(len(values), pa.binary()), arrays.mask(values.is_valid())
    as_bytes = values.view if values.type == pa.string() else values.cast
    return as_bytes(pa.binary()), np.zeros(len(values), bool)


def _b64_or_none(value: Any) -> bytes | None:
    try:
        decoded = unwrap_b64(value)
    except ValueError:
        return None
    return decoded if isinstance(decoded, bytes) else None


def _numbers(values: pa.Array, dtype: str, rows: Rows) -> tuple[pa.Array, np.ndarray]:
    """Numbers of some Arrow type, still to be narrowed, and a mask of the values refused."""
    type_, types = values.type, pa.types
    if types.is_integer(type_) or types.is_floating(type_):
        return values, np.zeros(len(values), bool)
    if types.is_boolean(type_) or types.is_null(type_):
        return values.cast(pa.int8()), np.zeros(len(values), bool)
    integers = "float" not in dtype
    if types.is_decimal(type_):
        return parse_numbers(values.cast(pa.string()), integers, DecimalMark.POINT)
    text, not_text = arrays.as_text(values)
    if not arrays.is_text(text.type):
        return pa.nulls(len(values), pa.int8()), arrays.mask(values.is_valid())
    numbers, refused = parse_numbers(text, integers, rows.decimal)
    refused[not_text] = True
    return numbers, refused


def _narrowed(numbers: pa.Array, dtype: str) -> tuple[np.ndarray, np.ndarray]:
    """The numbers in `dtype`, and the positions of those that it cannot hold."""
    if pa.types.is_decimal(numbers.type):
        wide = np.array([int(number or 0) for number in numbers.to_pylist()], object)
    else:
        wide = (numbers.fill_null(0) if numbers.null_count else numbers).to_numpy()
    target = np.dtype(dtype)
    if wide.dtype == target:
        return wide, arrays.NONE
    with np.errstate(over="ignore", invalid="ignore"):
        if "float" in dtype:
            narrow = wide.astype(target)
            infinite = np.isinf(narrow).nonzero()[0]
            return narrow, infinite[np.isfinite(wide[infinite])]
        low, high = (0, 1) if dtype == "bool" else (np.iinfo(target).min, np.iinfo(target).max)
        if wide.dtype.kind == "f":
            fits = (wide == np.trunc(wide)) & (wide >= float(low)) & (wide < float(high + 1))
        else:
            fits = ((wide >= low) & (wide <= high)).astype(bool)
        return np.where(fits, wide, 0).astype(target), np.flatnonzero(~fits)


def _spelled_in_json(column: pa.Array, dtype: str, lists: bool, cells: bool) -> np.ndarray | None:
    """A mask of the text cells that spell a list or bytes in JSON, or None if there are none."""
    if column.type != pa.string() or not (cells or dtype != "string"):
        return None
    text = arrays.text_bytes(column)
    patterns = []
    if dtype == "string" and b"{" in text:
        patterns.append(_B64_CELL)
    if (lists or dtype != "string") and b"[" in text:
        patterns.append(_LIST_CELL)
    if not patterns:
        return None
    spelled = arrays.mask(pc.match_substring_regex(column, "|".join(patterns)))
    return spelled if spelled.any() else None


def _normalize_mixed_values(
    rows: Rows, name: str, dtype: str, rank: int | None, spelled: np.ndarray | None
) -> pa.Array:
    """The slow way: brings values of mixed kinds to one depth, with text or bytes as leaves."""
    values = values_of(rows.column(name))
    for row in () if spelled is None else np.flatnonzero(spelled):
        values[row] = _read_cell(values[row], dtype)
    depths = [_depth(value) for value in values if value is not None]
    depth = max(set(depths), key=depths.count, default=0)
    if rank is not None:
        depth = min(max(depths, default=0), max(rank, 1))
    evened: list[Any] = []
    for row, value in enumerate(values):
        try:
            evened.append(None if value is None else _even_row(value, depth, dtype))
        except ValueError as error:
            rows.failures.add([row], "bad_value", f"Column {name!r} {error}.")
            evened.append(None)
    type_ = pa.binary() if dtype == "string" else pa.string()
    for _ in range(min(depth, MAX_DEPTH)):
        type_ = pa.list_(type_)
    return pa.array(evened, type_)


def _read_cell(cell: str, dtype: str) -> Any:
    """What a cell spells in JSON. If it spells nothing that the input takes, it stays text."""
    try:
        value = from_json(cell)
    except (ValueError, RecursionError):
        return cell
    if dtype == "string" and isinstance(value, list) and any(type(v) is Decimal for v in value):
        return cell
    return value


def _depth(value: Any) -> int:
    depth = 0
    while isinstance(value, list) and depth <= MAX_DEPTH:
        depth, value = depth + 1, next((item for item in value if item != []), None)
    return depth


def _even_row(value: Any, depth: int, dtype: str) -> Any:
    if isinstance(value, str) and dtype != "string" and not value.strip():
        return None
    own = _depth(value)
    if own > MAX_DEPTH:
        raise ValueError(TOO_DEEP)
    for _ in range(own - depth):
        value = value[0] if isinstance(value, list) and len(value) == 1 else value
    for _ in range(depth - own if value != [] else 0):
        value = [value]
    return _even(value, depth, dtype)


def _even(value: Any, depth: int, dtype: str) -> Any:
    if isinstance(value, list) != (depth > 0):
        raise ValueError("holds lists that are nested unevenly, or deeper than the model takes")
    if depth:
        return [_even(item, depth - 1, dtype) for item in value]
    if dtype != "string":
        # With an exponent, a number reads the same whatever the file's decimal mark is.
        return f"{value:e}" if isinstance(value, Decimal) else _text(value)
    if isinstance(value, str) or type(value) is int:
        return str(value).encode()
    if (decoded := _b64_or_none(value)) is None:
        raise ValueError(f'holds {shown(value)}, which is neither text nor valid {{"b64": ...}}')
    return decoded


def _text(value: Any) -> str:
    return value.encode(errors="replace").decode() if isinstance(value, str) else to_json(value)
