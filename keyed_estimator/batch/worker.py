"""Scores one split: read, predict, write its part, and leave a receipt."""

import contextlib
import io
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import numpy as np

from keyed_estimator.batch import folder, storage
from keyed_estimator.batch.manifest import Receipt, StoredFile
from keyed_estimator.batch.plan import Job, Split, read_split
from keyed_estimator.core.errors import JobError
from keyed_estimator.core.rows import Columns, Rows, take
from keyed_estimator.formats.layout import ignore_warning
from keyed_estimator.formats.part import PartSpec, Writer
from keyed_estimator.formats.writers import error_lines, open_writer
from keyed_estimator.scoring.scorer import Scored, Scorer

# Takes the rows and the input bytes that were done since it was last called.
Advance = Callable[[int, int], None]

_GIVE_UP_AFTER_ROWS = 1000
_PROBE_BLOCKS, _PROBE_ROWS = 8, 16


class Worker:
    """Scores the splits of one job, one after another.

    Args:
        check: Called before each call of the model. It raises if the job was called off.
    """

    def __init__(self, job: Job, scorer: Scorer, check: Callable[[], None]) -> None:
        self._job = job
        self._check = check
        self._scorer = scorer
        self._failed_in_a_row = 0
        self._has_hope = not job.probes

    def score(self, split: Split, advance: Advance = lambda rows, size: None) -> Receipt:
        """Writes the split's files. It is safe to do so again, even at the same time."""
        job = self._job
        warnings: dict[str, str] = {}

        def warn(kind: str, message: str) -> None:
            warnings.setdefault(kind, message)

        name = folder.part_name(split.index, job.splits, job.part.format)
        meter, predicted = _Meter(split, advance), 0
        with contextlib.ExitStack() as files:
            part: Any = files.enter_context(job.folder.create(name))
            writer = files.enter_context(contextlib.closing(open_writer(job.part, part, warn)))
            errors = _Errors(job, split, files)
            for record, rows in read_split(split, job.row_key, meter.open, warn):
                for scored in self._scorer.score(rows):
                    predicted += write_scored(scored, job.part, writer)
                    errors.write(scored.rows, record + scored.start)
                    self._give_up_if_hopeless(scored.rows, errors)
                    meter.add(scored.rows.size)
            meter.finish()
            self._check()
        receipt = Receipt(
            split.index,
            StoredFile(name, predicted, part.size, part.crc32c),
            errors.stored(),
            dict(errors.counts),
            warnings,
            errors.first,
        )
        if receipt.rows_in != meter.rows or split.extent.records not in (None, meter.rows):
            raise JobError(
                f"{split.source.path} no longer has the rows that were counted when the job was "
                "planned. If it is being written, wait, then start again with --overwrite."
            )
        if not receipt.errors:  # An earlier attempt may have had some.
            storage.delete([job.folder.path(errors.name)])
        job.folder.write_receipt(receipt)
        return receipt

    def _give_up_if_hopeless(self, rows: Rows, errors: "_Errors") -> None:
        self._failed_in_a_row += rows.size
        self._has_hope |= len(rows.failures) < rows.size
        if self._has_hope or self._failed_in_a_row <= _GIVE_UP_AFTER_ROWS:
            return
        part = self._job.part
        with contextlib.closing(open_writer(part, io.BytesIO(), ignore_warning)) as writer:
            self._has_hope = any(write_scored(scored, part, writer) for scored in self._probe())
        if self._has_hope:
            return
        assert errors.first
        raise JobError(
            f"The job was stopped, because {self._failed_in_a_row:,} rows failed with no success, "
            f"and so did rows from all over the input. {describe_error(errors.first)} "
            "Mend the cause, or pass --max-errors 100% to record every failure."
        )

    def _probe(self) -> Iterator[Scored]:
        for split in self._job.probes:
            blocks = read_split(split, self._job.row_key)
            for _, rows in itertools.islice(blocks, _PROBE_BLOCKS):
                for row in np.unique(np.linspace(0, rows.size - 1, _PROBE_ROWS, dtype=int)):
                    yield from self._scorer.score(rows.slice(int(row), int(row) + 1))


def describe_error(error: dict[str, Any]) -> str:
    """One sentence on a failed row."""
    place = f"line {error['line']}" if "line" in error else f"record {error['record']}"
    message = error["message"].rstrip(".")
    return f"The first, at {place} of {error['file']}, is a {error['code']}: {message}."


def write_scored(scored: Scored, part: PartSpec, writer: Writer) -> int:
    """Writes a batch's predictions and counts them. Rows that the format cannot hold fail."""
    if not scored.good.size:
        return 0
    carried = {name: scored.rows.column(name) for name in part.carried}
    refused = writer.write(take(carried, scored.good) | scored.outputs)
    scored.rows.failures.update({int(scored.good[i]): why for i, why in refused.items()})
    return len(scored.good) - len(refused)


def failed_rows(
    rows: Rows, part: PartSpec, file: str, first_record: int
) -> tuple[Columns, list[dict[str, Any]]]:
    """The keys of a batch's failed rows, and for each its place and its reason."""
    failed = sorted(rows.failures)
    details = [
        {"file": file, "record": first_record + row}
        | ({} if rows.lines is None else {"line": int(rows.lines[row])})
        | rows.failures[row]._asdict()
        for row in failed
    ]
    return {name: rows.column(name).take(np.array(failed, int)) for name in part.keys}, details


class _Errors:
    """A split's file of failed rows, which is made only if there is one."""

    def __init__(self, job: Job, split: Split, files: contextlib.ExitStack) -> None:
        self.name = folder.errors_name(split.index, job.splits)
        self.counts: Counter[str] = Counter()
        self.first: dict[str, Any] | None = None
        self._job, self._split, self._files = job, split, files
        self._file: storage.Checksummed | None = None

    def write(self, rows: Rows, first_record: int) -> None:
        if not rows.failures:
            return
        keys, details = failed_rows(rows, self._job.part, self._split.name, first_record)
        if self._file is None:
            self._file = self._files.enter_context(self._job.folder.create(self.name))
            self.first = details[0]
        self._file.write(error_lines(self._job.part, keys, details))
        self.counts.update(failure.code for failure in rows.failures.values())

    def stored(self) -> StoredFile | None:
        if self._file is None:
            return None
        return StoredFile(self.name, self.counts.total(), self._file.size, self._file.crc32c)


class _Meter:
    """Reports how far a split has come: by its rows if they were counted, else by its file."""

    def __init__(self, split: Split, advance: Advance) -> None:
        self.rows = 0
        self._split, self._advance, self._reported = split, advance, 0

    def open(self, path: str) -> BinaryIO:
        self._file = storage.open_file(path)
        return self._file

    def add(self, rows: int) -> None:
        self.rows += rows
        extent, weight = self._split.extent, self._split.weight
        if extent.records:
            done = weight * self.rows // extent.records
        else:
            done = weight if self._file.closed else self._file.tell() - extent.start
        done = min(max(done, self._reported), weight)
        self._advance(rows, done - self._reported)
        self._reported = done

    def finish(self) -> None:
        self._advance(0, self._split.weight - self._reported)
