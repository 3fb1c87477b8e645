"""Reads a job's input as batches of rows, each row with the file and record that it came from."""

import contextlib
import io
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keyed_estimator import storage
from keyed_estimator.batch.inputs import InputFile
from keyed_estimator.batch.options import RowOptions
from keyed_estimator.core import arrays
from keyed_estimator.core.columns import Wanted, loose_name, renamed
from keyed_estimator.core.errors import UsageError
from keyed_estimator.core.rows import SERIALIZED, Rows
from keyed_estimator.core.warnings import Warn, ignore_warning
from keyed_estimator.formats import layout, small_files
from keyed_estimator.formats.files import reader as files_format
from keyed_estimator.formats.layout import Extent
from keyed_estimator.formats.options import ReadOptions
from keyed_estimator.formats.source import Source
from keyed_estimator.formats.streams import HeadCachingFile, naming
from keyed_estimator.formats.table import FORMATS
from keyed_estimator.scoring.mapping import ColumnMapping
from keyed_estimator.storage.files import in_threads

ROW_KEY = "row_key"

_FILES_FETCHED_TOGETHER = 64
_MIN_BATCH_ROWS = 8192


class Sniffed(NamedTuple):
    """What is known of one file's columns.

    Attributes:
        source: None with `--input-format files`, where no file is looked into.
        columns: All of them, with wanted ones in their wanted spelling. None if it has no row.
        partition_names: The partition's name for each wanted column that the partition gives.
    """

    source: Source | None
    columns: tuple[str, ...] | None
    types: Mapping[str, pa.DataType]
    partition_names: Mapping[str, str]


@dataclass(frozen=True)
class Split:
    """One unit of work: an extent of one file, or several whole files.

    Attributes:
        size: About how many bytes of input it has.
        sniffed: Its first file, if the launcher has sniffed that already.
    """

    index: int
    files: Sequence[InputFile]
    extent: Extent
    size: int
    sniffed: Sniffed | None = None

    @property
    def name(self) -> str:
        more = f" and {len(self.files) - 1:,} more files" if len(self.files) > 1 else ""
        return f"split {self.index} ({self.files[0].name}{more})"


class Batch(NamedTuple):
    """Consecutive rows of one or more files.

    Attributes:
        file_of: For each row, its file's position in `files`.
        records: Each row's number in its file, from 1.
        bytes_read: About how many of the split's bytes have been read, for a progress bar.
    """

    rows: Rows
    files: Sequence[InputFile]
    file_of: np.ndarray
    records: np.ndarray
    bytes_read: int = 0


@dataclass(frozen=True)
class InputReader:
    """Reads the wanted columns of any of a job's files.

    Attributes:
        mapping: If it is given, a file that cannot feed the model is refused.
        has_many_files: Whether a warning must name its file.
    """

    wanted: Wanted
    options: ReadOptions
    rows: RowOptions
    mapping: ColumnMapping | None = None
    has_many_files: bool = False

    def sniff(self, file: InputFile, content: Any, warn: Warn) -> Sniffed:
        """Finds a file's columns. `content` is the result of `open_input`."""
        if self.options.input_format == "files":
            source, columns, types = None, files_format.COLUMNS, files_format.TYPES
        else:
            source = Source.sniff(content, file.path, self.options, self._wanted_in(file), warn)
            columns, types = source.layout.columns, source.layout.types  # type: ignore[assignment]
        if columns is None:
            return Sniffed(source, None, types, {})
        partition_names = self._match_partition(file, columns)
        added = (name for name, held in partition_names.items() if file.partition[held] is not None)
        types = {**types, **dict.fromkeys(added, pa.string())}
        sniffed = Sniffed(source, (*columns, *partition_names), types, partition_names)
        if self.mapping:
            self._check_columns(self.mapping, file, sniffed, warn)
        return sniffed

    def present_columns(self, sniffed: Sniffed) -> tuple[str, ...]:
        """Returns the columns that the file's rows will have."""
        return (*(sniffed.columns or ()), *[ROW_KEY] * self.rows.row_key)

    def read(self, split: Split, warn: Warn = ignore_warning) -> Iterator[Batch]:
        """Yields the split's rows, in order."""
        left, extent = self.rows.limit, split.extent  # With a limit, a job has only one split.
        with contextlib.ExitStack() as stack:
            content, bytes_read = None, 0
            if self.options.input_format == "files":
                batches = self._read_files_as_rows(split.files)
            elif len(split.files) > 1:
                batches = _merge_small_batches(self._read_many_files(split.files, warn))
            else:
                content = stack.enter_context(open_input(split.files[0]))
                batches = self._read_file(split.files[0], content, split.sniffed, warn, extent)
            for rows, files, file_of, records, _ in batches:
                if left is not None and rows.size > left:
                    rows, file_of, records = rows.slice(0, left), file_of[:left], records[:left]
                if self.rows.row_key:
                    rows.columns[ROW_KEY] = _row_keys(files, file_of, records)
                if extent.records:
                    bytes_read += split.size * rows.size // extent.records
                elif content:
                    bytes_read = content.tell() - extent.start
                else:
                    bytes_read += sum(files[i].size for i in file_of[records == 1].tolist())
                yield Batch(rows, files, file_of, records, bytes_read)
                if left is not None and (left := left - rows.size) == 0:
                    return

    def _read_file(
        self,
        file: InputFile,
        content: Any,
        sniffed: Sniffed | None,
        warn: Warn,
        extent: Extent = Extent(),  # noqa: B008
    ) -> Iterator[Batch]:
        sniffed = sniffed or self.sniff(file, content, warn)
        assert sniffed.source
        record = extent.first_record
        for rows in replace(sniffed.source, path=file.path).read(content, extent, warn):
            records = np.arange(record, record + rows.size)
            yield _with_partition(Batch(rows, [file], np.zeros_like(records), records), sniffed)
            record += rows.size

    def _read_many_files(self, files: Sequence[InputFile], warn: Warn) -> Iterator[Batch]:
        """Reads runs of small files that are alike as one, and sniffs only the first of each."""
        template: Sniffed | None = None
        joined: small_files.JoinedFiles | None = None
        partition_names: Iterable[str] = ()
        waiting: list[tuple[InputFile, bytes]] = []

        def flush() -> Iterator[Batch]:
            nonlocal joined
            if not (joined and template and waiting):
                return
            if rows := joined.read():
                counts = np.array(joined.counts)
                file_of = np.repeat(np.arange(len(counts)), counts)
                records = np.arange(1, rows.size + 1) - arrays.offsets_of(counts)[file_of]
                batch = Batch(rows, [file for file, _ in waiting], file_of, records)
                yield from [_with_partition(batch, template)] if rows.size else []
            else:
                for file, data in waiting:
                    yield from self._read_file(file, io.BytesIO(data), None, warn)
            waiting.clear()
            joined = small_files.JoinedFiles(joined.template)

        for file, data in _fetch_small_files(files):
            if data and joined and file.partition.keys() == partition_names and joined.add(data):
                waiting.append((file, data))
                if joined.size >= layout.BLOCK_BYTES * 3 // 4:
                    yield from flush()
                continue
            yield from flush()
            with open_input(file) if data is None else io.BytesIO(data) as content:
                template = self.sniff(file, content, warn)
                yield from self._read_file(file, content, template, warn)
            has_rows = template.source and template.columns is not None
            joined = small_files.JoinedFiles(template.source) if has_rows else None  # type: ignore[arg-type]
            partition_names = file.partition.keys()
        yield from flush()

    def _read_files_as_rows(self, files: Sequence[InputFile]) -> Iterator[Batch]:
        for _, alike in itertools.groupby(files, lambda file: tuple(file.partition)):
            group, start = list(alike)[: self.rows.limit], 0
            sniffed = self.sniff(group[0], None, ignore_warning)
            named = ((file.path, file.name) for file in group)
            with naming(group[0].path.removesuffix(group[0].name)):
                for rows in files_format.read_files(_opener_in_order(group), named, self.wanted):
                    file_of = np.arange(rows.size)
                    batch = Batch(rows, group[start : start + rows.size], file_of, file_of * 0 + 1)
                    yield _with_partition(batch, sniffed)
                    start += rows.size

    def _wanted_in(self, file: InputFile) -> Wanted:
        """Whole tf.Examples lack the features that a partition gives, so those are built anew."""
        if self.wanted.examples and file.partition:
            features = set(map(loose_name, self.wanted.dtypes))
            if not features.isdisjoint(map(loose_name, file.partition)):
                return replace(self.wanted, examples=False)
        return self.wanted

    def _match_partition(self, file: InputFile, columns: Sequence[str]) -> dict[str, str]:
        if not file.partition:
            return {}
        names = list(file.partition)
        with naming(file.path):
            matches = self.wanted.for_columns(names).match(names)
        wanted_names = renamed(names, matches)
        return {wanted_names[at]: names[at] for name, at in matches.items() if name not in columns}

    def _check_columns(
        self, mapping: ColumnMapping, file: InputFile, sniffed: Sniffed, warn: Warn
    ) -> None:
        present = self.present_columns(sniffed)
        try:
            mapping.check_columns(present, file.path)
        except UsageError as error:
            hint = FORMATS[
                sniffed.source.format or "" if sniffed.source else "files"
            ].no_column_hint
            if hint and {*(sniffed.columns or ())}.isdisjoint((*self.wanted.names, SERIALIZED)):
                raise UsageError(f"{error} {hint}") from None
            raise
        mapping.warn_of_absent(present, warn, file.path if self.has_many_files else "The input")


@contextlib.contextmanager
def open_input(file: InputFile) -> Iterator[HeadCachingFile]:
    """Opens an input file for `InputReader.sniff`."""
    with naming(file.path):
        content = storage.open_file(file.path)
    with content:
        yield HeadCachingFile(content)


def _fetch_small_files(files: Sequence[InputFile]) -> Iterator[tuple[InputFile, bytes | None]]:
    """Yields each file with its content, or with None if it is too large to hold."""

    def fetch(file: InputFile) -> bytes | None:
        if file.size > small_files.MAX_FILE_BYTES:
            return None
        with naming(file.path):
            return storage.read_bytes(file.path)

    for start in range(0, len(files), _FILES_FETCHED_TOGETHER):
        some = files[start : start + _FILES_FETCHED_TOGETHER]
        contents = map(fetch, some) if storage.is_local(some[0].path) else in_threads(fetch, some)
        yield from zip(some, contents, strict=True)


def _opener_in_order(files: Sequence[InputFile]) -> Callable[[str], BinaryIO]:
    """Returns a function to open each of the files in turn, which fetches remote ones ahead."""
    fetched = _fetch_small_files(files)

    def open_next(path: str) -> BinaryIO:
        file, data = next(fetched)
        assert file.path == path
        return storage.open_file(path) if data is None else io.BytesIO(data)

    return storage.open_file if storage.is_local(files[0].path) else open_next


def _row_keys(files: Sequence[InputFile], file_of: np.ndarray, records: np.ndarray) -> pa.Array:
    names = pa.array([file.name.encode(errors="backslashreplace") for file in files], pa.string())
    return pc.binary_join_element_wise(
        names.take(file_of), pa.array(records).cast(pa.string()), ":"
    )


def _with_partition(batch: Batch, sniffed: Sniffed) -> Batch:
    for name, held in sniffed.partition_names.items():
        values = pa.array([file.partition[held] for file in batch.files])
        batch.rows.columns[name] = values.take(batch.file_of)
    return batch


def _merge_small_batches(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Joins consecutive small batches, since each call of the model has a fixed cost."""
    waiting: list[Batch] = []
    count = size = 0
    for batch in batches:
        if waiting and not small_files.can_concatenate(waiting[0].rows, batch.rows):
            yield _concatenate(waiting)
            waiting, count, size = [], 0, 0
        waiting.append(batch)
        count += batch.rows.size
        size += sum(column.get_total_buffer_size() for column in batch.rows.columns.values())
        is_encoded = any(pa.types.is_dictionary(c.type) for c in batch.rows.columns.values())
        if count >= _MIN_BATCH_ROWS or size >= layout.BLOCK_BYTES or is_encoded:
            yield _concatenate(waiting)
            waiting, count, size = [], 0, 0
    if waiting:
        yield _concatenate(waiting)


def _concatenate(batches: Sequence[Batch]) -> Batch:
    files_before = itertools.accumulate((len(batch.files) for batch in batches), initial=0)
    return Batch(
        small_files.concatenate([batch.rows for batch in batches]),
        [file for batch in batches for file in batch.files],
        np.concatenate([b.file_of + n for b, n in zip(batches, files_before, strict=False)]),
        np.concatenate([batch.records for batch in batches]),
    )
