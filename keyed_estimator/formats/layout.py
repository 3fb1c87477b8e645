"""The interface that every input format gives: what a file holds, how it splits, and its rows."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import BinaryIO, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from keyed_estimator.core.errors import UsageError, quoted
from keyed_estimator.core.rows import Rows

FORMATS = ("csv", "tsv", "jsonl", "parquet", "tfrecord")
BLOCK_BYTES = 2 << 20
MAX_RECORD_BYTES = 64 << 20

# Takes a kind and a message. A job reports one warning of each kind.
Warn = Callable[[str, str], None]


def ignore_warning(kind: str, message: str) -> None:
    """A `Warn` for reading that is done a second time."""


class DamagedFileError(Exception):
    """A file cannot be read on from here. `streams.naming` adds the file's name."""


def too_long(what: str) -> DamagedFileError:
    """The error for a record beyond the limit."""
    return DamagedFileError(f"{what} is longer than the limit of {MAX_RECORD_BYTES >> 20} MiB")


@dataclass(frozen=True)
class ReadOptions:
    """What the user says of the files. None leaves a matter to be found out from each file."""

    input_format: str | None = None
    header_names: Sequence[str] | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    skip_rows: int | None = None

    def __post_init__(self) -> None:
        if self.input_format not in (None, *FORMATS):
            raise UsageError(f"--input-format is {self.input_format!r}; choose {quoted(FORMATS)}.")
        if self.decimal not in (None, ".", ","):
            raise UsageError(f"--decimal is {self.decimal!r}; choose '.' or ','.")
        if (self.skip_rows or 0) < 0:
            raise UsageError(f"--skip-rows is {self.skip_rows}, but cannot be negative.")
        if isinstance(self.header_names, str):
            names = [name.strip() for name in self.header_names.split(",")]
            object.__setattr__(self, "header_names", names)
        if self.delimiter in ("\\t", "tab"):
            object.__setattr__(self, "delimiter", "\t")
        if self.delimiter is not None and not re.fullmatch(
            r'[^"\r\n\x80-\U0010ffff] ?', self.delimiter
        ):
            raise UsageError(
                f"--delimiter is {self.delimiter!r}. Give one ASCII character, with a blank after "
                "it if the file has one, or 'tab'."
            )
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise UsageError(
                f"--encoding {self.encoding!r} is unknown. Give a name such as utf-8 or cp1252."
            ) from None


@dataclass(frozen=True)
class Wanted:
    """The columns to read.

    Attributes:
        carried: Those whose values must survive exactly.
        dtypes: Those that will be converted, with TensorFlow's name for the type.
        examples: Whether whole tf.Examples will do in place of the columns in `dtypes`.
        hints: More names to read if the file's header has them.
    """

    carried: tuple[str, ...]
    dtypes: Mapping[str, str] = field(default_factory=dict)
    examples: bool = False
    hints: tuple[str, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        """Every name, once."""
        return tuple(dict.fromkeys((*self.carried, *self.dtypes, *self.hints)))


class Extent(NamedTuple):
    """A run of whole records.

    Attributes:
        start, stop: In bytes, or in rows of a Parquet file. None is the file's end.
        records: How many there are, if they were counted.
    """

    start: int = 0
    stop: int | None = None
    first_record: int = 1
    first_line: int = 1
    records: int | None = None


class Layout(Protocol):
    """What was found out about one file. It is small, and travels to the workers."""

    @property
    def columns(self) -> Sequence[str] | None:
        """The file's columns, wanted ones under the wanted name. None if it shows no row."""

    @property
    def types(self) -> Mapping[str, pa.DataType]:
        """The type that each carried column has, or that most of its first values have."""

    def split(self, file: BinaryIO, size: int, pieces: int) -> list[Extent]:
        """Divides an uncompressed file into at most `pieces` extents of like size."""

    def read(self, file: BinaryIO, extent: Extent, warn: Warn) -> Iterator[Rows]:
        """Gives every record of the extent once, in order."""


@dataclass(frozen=True)
class EmptyLayout:
    """A file with nothing in it."""

    columns: None = None
    types: Mapping[str, pa.DataType] = field(default_factory=dict)

    def split(self, file: BinaryIO, size: int, pieces: int) -> list[Extent]:
        return [Extent()]

    def read(self, file: BinaryIO, extent: Extent, warn: Warn) -> Iterator[Rows]:
        return iter(())


def loosely(name: str) -> str:
    """A name without the differences that people do not mean: case, blanks and punctuation."""
    return re.sub(r"[\s_.\-\ufeff]+", "", name.casefold()) or name


def match_names(found: Sequence[str], wanted: Sequence[str]) -> dict[str, int]:
    """The position of each wanted name among those found: exact if it can be, else loose."""
    exact: dict[str, list[int]] = {}
    loose: dict[str, list[int]] = {}
    wanted_names = set(wanted)
    for position, name in enumerate(found):
        exact.setdefault(name, []).append(position)
        if name not in wanted_names:
            loose.setdefault(loosely(name), []).append(position)
    matches = {}
    for name in wanted:
        if positions := exact.get(name) or loose.get(loosely(name)):
            if len(positions) > 1:
                raise UsageError(
                    f"the columns {quoted(found[i] for i in positions)} could each be {name!r}. "
                    "Rename one, or name them all with --header-names and --skip-rows 1."
                )
            matches[name] = positions[0]
    return matches


def renamed(found: Sequence[str], matches: Mapping[str, int]) -> tuple[str, ...]:
    """The names found, with each matched one in its wanted spelling."""
    matched = set(matches.values())
    return (*matches, *(name for position, name in enumerate(found) if position not in matched))


def cut(blocks: Iterable[tuple[np.ndarray, np.ndarray]], size: int, pieces: int) -> list[Extent]:
    """Divides a file, given the offset and the line at which each of its records starts."""
    extents, records = [Extent()], 0
    targets = np.arange(1, pieces) * size // pieces
    for starts, lines in blocks:
        chosen = np.searchsorted(starts, targets)
        for index in np.unique(chosen[chosen < len(starts)]).tolist():
            if records + index:
                start, first, last = int(starts[index]), records + index + 1, extents.pop()
                extents.append(last._replace(stop=start, records=first - last.first_record))
                extents.append(Extent(start, None, first, int(lines[index])))
        targets = targets[chosen == len(starts)]
        records += len(starts)
        if not targets.size:
            break
    return extents
