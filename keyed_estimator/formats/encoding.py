"""Finds a text file's encoding, and converts its text to UTF-8."""

import codecs
import re
from functools import partial

from keyed_estimator.core.errors import UsageError
from keyed_estimator.core.warnings import Warn
from keyed_estimator.formats import layout
from keyed_estimator.formats.streams import Read

_WIDE = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]


def find_encoding(data: bytes, given: str | None, warn: Warn) -> str | None:
    """Returns the encoding of text that starts with `data`, or None if that is all ASCII.

    Only UTF-8, UTF-16, UTF-32 and Windows-1252 are detected. Other encodings cannot be told apart
    from a few names in a table, and a wrong guess would change keys.

    Raises:
        UsageError: The text has none of those encodings, and no other is `given`.
    """
    if data.startswith(codecs.BOM_UTF8):
        return "utf-8"
    given = given and codecs.lookup(given).name.removesuffix("-sig")
    start = data[:200]
    if start.startswith((codecs.BOM_LE, codecs.BOM_BE)) or start.count(0) * 4 > len(start):
        # The sample ends after an ASCII character, so that no surrogate pair is cut in two.
        sample, candidates = re.sub(rb"(?s)(\A(?:....)*..(?:\0.|.\0)).*", rb"\1", start), _WIDE
    elif given or data.isascii():
        return given
    elif _is_mostly_utf8(data):
        return "utf-8"
    else:
        sample, candidates = data, ["cp1252"]
    from charset_normalizer import from_bytes

    # A table's digits and symbols count as noise, so no limit is set on that measure.
    matches = from_bytes(sample, cp_isolation=candidates, threshold=float("inf"))
    # Delimiters and digits are ASCII, which the wrong byte order would turn into Chinese.
    match = max(matches, key=lambda m: len(str(m).encode("ascii", "ignore")), default=None)
    if match is None or (match.encoding == "cp1252" and not _looks_western(data)):
        if given:
            return given
        raise UsageError(
            "the text is not UTF-8, and does not look like Windows-1252. "
            "Name its encoding with --encoding, such as cp1251 or shift_jis."
        )
    if match.encoding == "cp1252":
        message = "the text is not UTF-8, so it is read as Windows-1252. If that is wrong, pass "
        warn("encoding", message + "--encoding.")
    return codecs.lookup(match.encoding).name


def _is_mostly_utf8(data: bytes) -> bool:
    """A few damaged bytes must fail their own rows, and not change how every other row is read."""
    text, size = codecs.utf_8_decode(data, "ignore", False)  # `data` may end inside a character.
    return size - len(text.encode()) <= len(text) - len(text.encode("ascii", "ignore"))


def _looks_western(data: bytes) -> bool:
    """Western words have an accent here and there, while words in other scripts have no ASCII."""
    runs = [len(run) for run in re.findall(rb"[\x80-\xff]+", data)]
    return 4 * sum(length for length in runs if length >= 3) <= sum(runs)


def to_utf8(data: bytes, encoding: str | None) -> bytes:
    """Converts text. Invalid bytes stay invalid, so that only their own rows fail."""
    if encoding in (None, "utf-8"):
        return data
    text = codecs.getincrementaldecoder(str(encoding))("surrogateescape").decode(data)
    return text.encode(errors="surrogateescape")


def read_as_utf8(read: Read, encoding: str | None) -> Read:
    """Converts a stream as `to_utf8` does. A read may return more than was asked for."""
    if encoding in (None, "utf-8"):
        return read
    blocks = iter(partial(read, layout.BLOCK_BYTES), b"")
    texts = codecs.iterdecode(blocks, str(encoding), "surrogateescape")
    return lambda size: next(texts, "").encode(errors="surrogateescape")


def extends_ascii(encoding: str | None) -> bool:
    """Returns whether every ASCII byte is that character wherever it stands."""
    if encoding in (None, "utf-8"):
        return True
    decoder = codecs.getincrementaldecoder(str(encoding))("replace")
    try:
        characters = [decoder.decode(bytes([byte])) for byte in range(256)]
    except UnicodeError:  # UTF-16 and UTF-32 insist on a byte-order mark.
        return False
    return all(characters) and characters[:128] == [*map(chr, range(128))]
