"""Arrays to and from JSON, by the rules of TensorFlow Serving's REST API.

That JSON is a dialect. NaN and Infinity are bare words, and strings hold bytes, which need not be
UTF-8. Here such bytes travel through `str` as surrogate escapes, and `to_bytes` restores them.
"""

import base64
import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from json.encoder import encode_basestring
from typing import Any

import numpy as np

from keyed_estimator.serving.protocol.common import Refusal

MAX_DEPTH = 64

# TensorFlow Serving checks the narrow types only as int32, and then lets them wrap.
_INTEGER_RANGES = {
    **dict.fromkeys(("int8", "uint8", "int16", "int32"), np.iinfo(np.int32)),
    **{name: np.iinfo(name) for name in ("uint32", "int64", "uint64")},
}
_KINDS: dict[str, set[type]] = {
    **{name: {int} for name in _INTEGER_RANGES},
    **{name: {int, float} for name in ("float32", "float64")},
    "bool": {bool},
    "string": {str, dict},
}
DTYPES = frozenset(_KINDS)

_NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}
_ESCAPE = re.compile(r"\\(?:ud[89ab]..\\ud[c-f]..|(ud[89a-f]..)|.)", re.IGNORECASE)
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_STEPS = np.zeros(256, np.int8)
_DEPTH_STEPS[list(b"[{")], _DEPTH_STEPS[list(b"]}")] = 1, -1

# C code keeps the interpreter's lock until it returns. So that one large message cannot stall
# the other threads, floats are written this many at a time, and parsing calls back into Python.
_CHUNK = 4096
_LONG_TEXT = 1 << 16
_FAST_DECODER = json.JSONDecoder()
_YIELDING_DECODER = json.JSONDecoder(
    parse_float=lambda text: float(text), parse_int=lambda text: int(text), object_hook=lambda o: o
)


def parse(body: bytes) -> dict[str, Any]:
    """Parses a JSON object. As in TensorFlow Serving, whatever follows it is ignored."""
    text = body.decode(errors="surrogateescape").removeprefix("\ufeff").lstrip(" \t\r\n")
    decoder = _YIELDING_DECODER if len(text) > _LONG_TEXT else _FAST_DECODER
    too_deep = f"JSON Parse error: the limit is {MAX_DEPTH} levels of nesting."
    try:
        document, end = decoder.raw_decode(text)
    except ValueError as error:
        raise Refusal(f"JSON Parse error: {error if text else 'The document is empty'}") from None
    except RecursionError:
        raise Refusal(too_deep) from None
    text = text[:end]
    if text.count("[") + text.count("{") > MAX_DEPTH and _depth(to_bytes(text)) > MAX_DEPTH:
        raise Refusal(too_deep)
    if ("\\ud" in text or "\\uD" in text) and any(m[1] for m in _ESCAPE.finditer(text)):
        raise Refusal("JSON Parse error: a string holds half of a surrogate pair.")
    if not isinstance(document, dict):
        raise Refusal(f"The body must be a JSON object, but is {show(document)}.")
    return document


def to_array(value: Any, dtype: str, name: str) -> np.ndarray:
    """Converts parsed JSON to an array of `dtype`, with the shape that its lists have."""
    if dtype not in DTYPES:
        raise Refusal(f"{name!r} is {dtype}, which REST cannot carry. Use gRPC.", "UNIMPLEMENTED")
    shape, leaves = [], [value]
    while list in (kinds := set(map(type, leaves))):
        if len(kinds) > 1 or len(set(map(len, leaves))) > 1:
            raise Refusal(f"{name!r} is ragged: its lists must all be equally long and deep.")
        shape.append(len(leaves[0]))
        leaves = list(chain.from_iterable(leaves))
    if not kinds <= _KINDS[dtype]:
        raise _wrong_type(next(v for v in leaves if type(v) not in _KINDS[dtype]), dtype, name)
    try:
        return _flat_array(leaves, dtype, name).reshape(shape)
    except (OverflowError, ValueError) as error:
        raise Refusal(f"{name!r} cannot be a tensor of {dtype}: {error}") from None


def is_base64(value: Any) -> bool:
    """Whether parsed JSON is exactly `{"b64": "..."}`."""
    return type(value) is dict and len(value) == 1 and type(value.get("b64")) is str


def to_string(value: Any, name: str) -> bytes:
    """The bytes of a JSON string or of a `b64` object."""
    if type(value) is str:
        return to_bytes(value)
    if not is_base64(value):
        raise _wrong_type(value, "string", name)
    text = "".join(value["b64"].split())
    try:
        return base64.b64decode(
            text if "=" in text else text + "=" * (-len(text) % 4), validate=True
        )
    except ValueError:
        raise Refusal(f"Unable to base64 decode {show(value)} in {name!r}.") from None


def to_bytes(text: str) -> bytes:
    """Encodes text that `parse` or a writer of this module made."""
    return text.encode(errors="surrogateescape")


def write(array: np.ndarray, name: str, *, valid_json: bool = False) -> str:
    """Writes a whole array.

    Args:
        name: If it ends in `_bytes`, every string is a `b64` object.
        valid_json: Whether a string that is not UTF-8 is one too. Servers send those raw.

    >>> write(np.float32([[0.1, 2], [np.nan, 1 / 3]]), "y")
    '[[0.1,2.0],[NaN,0.333333343]]'
    """
    return write_rows(array[np.newaxis], name, valid_json=valid_json)[0]


def write_rows(array: np.ndarray, name: str, *, valid_json: bool = False) -> list[str]:
    """Writes each element of an array's first dimension. The arguments are those of `write`."""
    texts = _write_values(array.ravel(), name, valid_json)
    for axis in range(array.ndim - 1, 0, -1):
        width, count = array.shape[axis], int(np.prod(array.shape[:axis]))
        texts = [f"[{','.join(texts[i * width : (i + 1) * width])}]" for i in range(count)]
    return texts


def write_object(names: Sequence[str], texts: Sequence[str]) -> str:
    """Joins members whose values are written already."""
    members = (f"{encode_basestring(n)}:{text}" for n, text in zip(names, texts, strict=True))
    return "{" + ",".join(members) + "}"


def show(value: Any) -> str:
    """Quotes parsed JSON in a message, briefly."""
    if isinstance(value, list | dict) and not is_base64(value):
        return "a list" if isinstance(value, list) else "an object"
    text = json.dumps(value)
    return text if len(text) <= 60 else text[:60] + "..."


def _depth(document: bytes) -> int:
    unescaped = document.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    in_string = np.logical_xor.accumulate(marks == ord('"'))
    return int(np.cumsum(_DEPTH_STEPS[marks[~in_string]], dtype=np.int16).max(initial=0))


def _flat_array(leaves: list[Any], dtype: str, name: str) -> np.ndarray:
    if dtype == "string":
        return np.array([to_string(leaf, name) for leaf in leaves], object)
    if dtype in _INTEGER_RANGES:
        limits = _INTEGER_RANGES[dtype]
        for extreme in min(leaves, default=0), max(leaves, default=0):
            if not limits.min <= extreme <= limits.max:
                raise _wrong_type(extreme, dtype, name)
        return np.array(leaves, limits.dtype).astype(dtype, copy=False)
    with np.errstate(over="ignore"):  # Too large for float32 is infinity.
        return np.array(leaves, dtype)


def _wrong_type(value: Any, dtype: str, name: str) -> Refusal:
    return Refusal(f"JSON Value: {show(value)} in {name!r} is not of expected type: {dtype}.")


def _write_values(flat: np.ndarray, name: str, valid_json: bool) -> list[str]:
    if flat.dtype == object:
        binary = name.endswith("_bytes")
        return [_write_base64(v) if binary else _write_string(v, valid_json) for v in flat.tolist()]
    if flat.dtype.name not in DTYPES:
        raise Refusal(f"{name!r} is {flat.dtype.name}, which REST cannot carry. Use gRPC.")
    if flat.dtype.kind == "f":
        chunks = (flat[start : start + _CHUNK] for start in range(0, len(flat), _CHUNK))
        return [text for chunk in chunks for text in _write_floats(chunk)]
    if flat.dtype.kind == "b":
        return ["true" if value else "false" for value in flat.tolist()]
    return [str(value) for value in flat.tolist()]


def _write_string(value: bytes, valid_json: bool) -> str:
    try:
        return encode_basestring(value.decode(errors="strict" if valid_json else "surrogateescape"))
    except UnicodeDecodeError:
        return _write_base64(value)


def _write_base64(value: bytes) -> str:
    return f'{{"b64":"{base64.b64encode(value).decode()}"}}'


def _write_floats(floats: np.ndarray) -> Iterator[str]:
    """Six digits where they read back as the same value, else all; never like an integer."""
    values = floats.tolist()
    short = ("%g " * len(values) % tuple(values)).split()
    exact = (np.array(list(map(float, short)), floats.dtype) == floats).tolist()
    all_digits = "%.9g" if floats.dtype == np.float32 else "%.17g"
    for value, short_text, is_exact in zip(values, short, exact, strict=True):
        text = short_text if is_exact else all_digits % value
        yield text if "." in text or "e" in text else _NOT_FINITE.get(text, text + ".0")
