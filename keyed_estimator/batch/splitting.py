"""Divides a job's input into splits: large files into extents, and many small ones into groups.

To divide a text file, its records and lines must be counted. The workers do that, each in a range
of bytes, and the launcher only joins their counts.
"""

import io
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from keyed_estimator.batch.inputs import InputFile
from keyed_estimator.batch.plan import PlannedSplit
from keyed_estimator.batch.reader import InputReader, Sniffed, Split, open_input
from keyed_estimator.core.warnings import Warn
from keyed_estimator.formats.layout import Extent, Framing
from keyed_estimator.formats.parquet.reader import ParquetLayout
from keyed_estimator.formats.ranges import Boundary, find_boundaries
from keyed_estimator.formats.streams import naming
from keyed_estimator.storage.files import in_threads

# A split makes one part, and is the most work that a crash can lose.
MAX_SPLIT_BYTES = 32 << 20
_MIN_SPLIT_BYTES = 4 << 10
# Up to this many files are each sniffed by the launcher, and each get splits of their own.
_MAX_SEPARATE_FILES = 64
# Opening a file costs about as much time as reading this many bytes.
_FILE_COST_BYTES = 2 << 10
_MIN_COUNT_BYTES, _MAX_COUNT_BYTES = 4 << 20, 256 << 20
_WARM_UP_BYTES = 64 << 10


class CountTask(NamedTuple):
    """Asks for the record boundaries before some offsets of a file. See `find_boundaries`."""

    file: InputFile
    sniffed: Sniffed
    start: Boundary
    edges: list[int]
    guess: bool

    @property
    def name(self) -> str:
        return f"bytes {self.start.offset:,} to {self.edges[-1]:,} of {self.file.name}"

    def run(self) -> list[Boundary]:
        framing = self.sniffed.source and self.sniffed.source.framing()
        assert framing
        with open_input(self.file) as content, naming(self.file.path):
            return find_boundaries(content, framing, self.start, self.edges, guess=self.guess)  # type: ignore[arg-type]


@dataclass(frozen=True)
class _Head:
    """The start of a file that is to be divided.

    Attributes:
        cuts: The offsets, all over the file, at or before which its splits should start.
        size: The bytes that sniffing has read.
        boundaries: The record boundary for `size`, and for each cut before it.
    """

    framing: Framing
    cuts: list[int]
    size: int
    boundaries: dict[int, Boundary]


class Splitter:
    """Sniffs the files that a job's launcher needs to see, and then plans the splits.

    Those are the files to divide, and a sample of the others. Workers sniff the rest.

    Args:
        sample_only: Whether to sniff only the sample. Then `estimate` works, but `plan` does not.

    Attributes:
        sniffed: The sniffed files, by their position among the inputs.
    """

    def __init__(
        self,
        reader: InputReader,
        files: Sequence[InputFile],
        workers: int,
        split_size: int | None,
        warn: Warn,
        *,
        sample_only: bool = False,
    ) -> None:
        self._reader, self._files, self._workers = reader, files, workers
        self._is_by_file = reader.options.input_format == "files"
        self._is_grouped = self._is_by_file or len(files) > _MAX_SEPARATE_FILES
        self._split_size = split_size or self._even_split_size()
        self._heads: dict[int, _Head] = {}
        chosen = {*sample_positions(len(files))}
        if not sample_only:
            chosen.update(i for i in range(len(files)) if self._pieces(i) > 1)
        warnings: dict[int, list[tuple[str, str]]] = {position: [] for position in sorted(chosen)}
        results = in_threads(lambda i: self._sniff(i, warnings[i]), warnings)
        self.sniffed = dict(zip(warnings, results, strict=True))
        for kind, message in (warning for listed in warnings.values() for warning in listed):
            warn(kind, message)

    def estimate(self) -> int:
        """Returns about how many splits there will be, without reading anything more."""
        total = 0
        for first, count in self._groups():
            if first in self._heads or first not in self.sniffed:
                total += self._pieces(first)
            else:
                total += len(self._extents_unread(first)) if count == 1 else 1
        return total

    def plan(
        self, run_tasks: Callable[[Sequence[CountTask]], Sequence[list[Boundary]]]
    ) -> list[PlannedSplit]:
        """Returns the splits. `run_tasks` has the workers count records."""
        uncounted = sum(max(head.cuts[-1] - head.size, 0) for head in self._heads.values())
        task_size = min(max(uncounted // self._workers + 1, _MIN_COUNT_BYTES), _MAX_COUNT_BYTES)
        tasks = {position: self._count_tasks(position, task_size) for position in self._heads}
        every_task = [task for listed in tasks.values() for task in listed]
        is_small = uncounted <= _MIN_COUNT_BYTES
        results = iter([task.run() for task in every_task] if is_small else run_tasks(every_task))
        splits = []
        for first, count in self._groups():
            if first in tasks:
                extents = self._join_counts(first, [(t, next(results)) for t in tasks[first]])
            else:
                extents = self._extents_unread(first) if count == 1 else [Extent()]
            splits += [PlannedSplit(first, extent, count) for extent in extents]
        return splits

    def _cost(self, file: InputFile) -> int:
        return file.size + _FILE_COST_BYTES * self._is_grouped

    def _even_split_size(self) -> int:
        """Returns a size that gives each worker the same number of splits."""
        total = sum(map(self._cost, self._files))
        rounds = max(1, math.ceil(total / self._workers / MAX_SPLIT_BYTES))
        return max(math.ceil(total / self._workers / rounds), _MIN_SPLIT_BYTES)

    def _pieces(self, position: int) -> int:
        if self._is_by_file or self._reader.rows.limit:
            return 1
        return math.ceil(self._files[position].size / self._split_size)

    def _groups(self) -> Iterator[tuple[int, int]]:
        """Yields the first position and the length of each run of files that share a split."""
        if self._reader.rows.limit:
            yield 0, len(self._files)
            return
        first, size = 0, 0
        for position, file in enumerate(self._files):
            is_alone = not self._is_grouped or self._pieces(position) > 1
            if position > first and (is_alone or size >= self._split_size):
                yield first, position - first
                first, size = position, 0
            size += self._split_size if is_alone else self._cost(file)
        yield first, len(self._files) - first

    def _sniff(self, position: int, warnings: list[tuple[str, str]]) -> Sniffed:
        file = self._files[position]
        if self._is_by_file:
            return self._reader.sniff(file, None, lambda *warning: warnings.append(warning))
        with open_input(file) as content:
            sniffed = self._reader.sniff(file, content, lambda *warning: warnings.append(warning))
        if self._pieces(position) > 1 and (framing := sniffed.source and sniffed.source.framing()):
            # The head has been fetched anyway, so it is counted here and not fetched a third time.
            size = max(len(content.head), framing.start)
            pieces, length = self._pieces(position), file.size - framing.start
            cuts = [framing.start + piece * length // pieces for piece in range(1, pieces)]
            edges = [*(cut for cut in cuts if cut < size), size]
            start = Boundary(framing.start, 0, 0)
            found = find_boundaries(io.BytesIO(content.head), framing, start, edges)
            if len(found) == len(edges):
                boundaries = dict(zip(edges, found, strict=True))
                self._heads[position] = _Head(framing, cuts, size, boundaries)
        return sniffed

    def _extents_unread(self, position: int) -> list[Extent]:
        source = self.sniffed[position].source if self._pieces(position) > 1 else None
        if source and not source.compression and isinstance(source.layout, ParquetLayout):
            return source.layout.divide(self._pieces(position))
        return [Extent()]

    def _count_tasks(self, position: int, task_size: int) -> list[CountTask]:
        """Covers the file from its head to its last cut. The last split needs no count."""
        head = self._heads[position]
        cuts = np.array(head.cuts)
        length = cuts[-1] - head.size
        bounds = np.linspace(
            head.size, cuts[-1], max(math.ceil(length / task_size), 0) + 1, dtype=int
        )
        end_of_head = head.boundaries[head.size]
        record_size = head.size // max(end_of_head.records, 1)
        warm_up = min(max(_WARM_UP_BYTES, 4 * record_size), task_size // 2)
        tasks = []
        for start, stop in pairwise(bounds.tolist()):
            edges = [start, *cuts[(cuts > start) & (cuts < stop)].tolist(), stop]
            guess = start != head.size
            first = Boundary(start - warm_up, 0, 0) if guess else end_of_head
            tasks.append(
                CountTask(self._files[position], self.sniffed[position], first, edges, guess)
            )
        return tasks

    def _join_counts(
        self, position: int, results: list[tuple[CountTask, list[Boundary]]]
    ) -> list[Extent]:
        head = self._heads[position]
        found = dict(head.boundaries)
        for task, boundaries in results:
            if (previous := found.get(task.edges[0])) is None:  # The file is damaged before here.
                break
            if not boundaries or boundaries[0].offset != previous.offset:  # The guess was wrong.
                boundaries = [
                    previous,
                    *task._replace(start=previous, edges=task.edges[1:], guess=False).run(),
                ]
            records, lines = (previous[i] - boundaries[0][i] for i in (1, 2))
            for edge, boundary in zip(task.edges, boundaries, strict=False):
                found[edge] = Boundary(
                    boundary.offset, boundary.records + records, boundary.lines + lines
                )
        extents = [Extent()]
        for offset, records, lines in filter(None, map(found.get, head.cuts)):
            if count := records + 1 - extents[-1].first_record:
                extents[-1] = extents[-1]._replace(stop=offset, records=count)
                extents.append(Extent(offset, None, records + 1, head.framing.first_line + lines))
        return extents


def sample_positions(files: int) -> list[int]:
    """Returns the positions of the files that stand for the whole input: all, if they are few."""
    return np.unique(np.linspace(0, files - 1, _MAX_SEPARATE_FILES, dtype=int)).tolist()


def make_splits(
    planned: Sequence[PlannedSplit], files: Sequence[InputFile], sniffed: Mapping[int, Sniffed]
) -> list[Split]:
    """Returns a plan's splits, ready to be read."""
    pieces = np.bincount([split.input for split in planned]).tolist()
    splits = []
    for index, (first, extent, count) in enumerate(planned):
        own = files[first : first + count]
        size = sum(file.size for file in own) // pieces[first]
        splits.append(Split(index, own, extent, size, sniffed.get(first)))
    return splits
