"""Runs requests on a few threads: small ones together, and large ones a slice at a time."""

import contextlib
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field

import numpy as np

from keyed_estimator.core.errors import GraphError
from keyed_estimator.serving.protocol.common import Refusal
from keyed_estimator.serving.server.config import Batching
from keyed_estimator.serving.server.inference import Arrays, Work
from keyed_estimator.serving.server.servable import Servable

_log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Task:
    """A request in the queue.

    Attributes:
        rows: None if it must run alone and whole.
        size: The room that it takes in a batch, in rows.
        ready_at: When it stops waiting for company.
        slices: The outputs so far, if it is larger than a batch.
    """

    servable: Servable
    work: Work
    rows: int | None = None
    size: int = 0
    ready_at: float = 0.0
    slices: list[Arrays] = field(default_factory=list)
    future: Future[Arrays] = field(default_factory=Future)


class Scheduler:
    """Queues requests in lines, and serves the lines in turn.

    Requests that can share a batch stand in one line. Any other has a line of its own, and a large
    one goes to the back after each slice. So it never takes more than one thread, and a small
    request waits for at most one slice of it.

    Args:
        batching: None runs each request alone and whole.
        on_batch: Is told of each call of a model that batching shaped, and of its rows.
    """

    def __init__(
        self, batching: Batching | None, on_batch: Callable[[Servable, int], None]
    ) -> None:
        self._batching = batching
        self._batch_size = batching.batch_size if batching else 0
        self._on_batch = on_batch
        self._lines: dict[Hashable, deque[_Task]] = {}
        self._queued_rows = 0
        self._warned = self._closed = False
        self._changed = threading.Condition()
        count = (batching and batching.threads) or max(2, os.cpu_count() or 1)
        self._threads = [
            threading.Thread(target=self._work, name=f"scheduler-{n}", daemon=True)
            for n in range(count)
        ]
        for thread in self._threads:
            thread.start()

    @property
    def queued(self) -> int:
        """How many requests wait for a thread."""
        with self._changed:
            return sum(map(len, self._lines.values()))

    def submit(self, servable: Servable, work: Work) -> Future[Arrays]:
        """Queues a call. Cancelling the future drops whatever has not started."""
        task = _Task(servable, work)
        line: Hashable = task
        if self._batching and (rows := _count_rows(work)):
            task.rows, task.size = rows, min(rows, self._batch_size)
            if rows < self._batch_size:
                task.ready_at = time.monotonic() + self._batching.timeout_seconds
                shapes = tuple(feed.shape[1:] for feed in work.feeds.values())
                line = servable, work.signature.name, work.outputs, shapes
            self._warn_if_refused_elsewhere(rows, self._batching)
        with self._changed:
            room = self._batch_size * self._batching.enqueued_batches if self._batching else 0
            if task.size and self._queued_rows + task.size > room:
                raise Refusal(
                    f"The batch scheduling queue is full: it holds {room:,} rows. "
                    "Try again, or raise max_enqueued_batches.",
                    "UNAVAILABLE",
                )
            self._enqueue(line, task)
        return task.future

    def close(self) -> None:
        """Refuses what is queued. A call inside the graph is left to end by itself."""
        with self._changed:
            self._closed = True
            for line in self._lines.values():
                _fail(line, _stopping())
            self._lines.clear()
            self._changed.notify_all()

    def _warn_if_refused_elsewhere(self, rows: int, batching: Batching) -> None:
        if rows > batching.accepted_rows and not self._warned:
            self._warned = True
            _log.warning(
                "A request of %d rows is scored in slices. TensorFlow Serving would refuse it, "
                "since max_batch_size is %d: raise that, and set enable_large_batch_splitting.",
                rows,
                batching.accepted_rows,
            )

    def _enqueue(self, line: Hashable, task: _Task) -> None:
        with self._changed:
            if self._closed:
                raise _stopping()
            self._lines.setdefault(line, deque()).append(task)
            self._queued_rows += task.size
            self._changed.notify()

    def _work(self) -> None:
        while batch := self._take():
            try:
                self._run([task for task in batch if not task.future.cancelled()])
            except Exception as error:
                _fail(batch, error)
            del batch  # An idle thread must not keep a large request in memory.

    def _take(self) -> list[_Task]:
        """Waits for a line that is full or has waited enough. Empty means closed."""
        with self._changed:
            while not self._closed:
                now = time.monotonic()
                for key, line in self._lines.items():
                    if line[0].ready_at <= now or sum(t.size for t in line) >= self._batch_size:
                        return self._take_from(key)
                waits = [line[0].ready_at - now for line in self._lines.values()]
                self._changed.wait(min(waits, default=None))
            return []

    def _take_from(self, key: Hashable) -> list[_Task]:
        line = self._lines.pop(key)
        batch = [line.popleft()]
        rows = batch[0].size
        while line and rows + line[0].size <= self._batch_size:
            rows += line[0].size
            batch.append(line.popleft())
        self._queued_rows -= rows
        if line:
            self._lines[key] = line
        if self._lines:
            self._changed.notify()
        return batch

    def _run(self, batch: Sequence[_Task]) -> None:
        if len(batch) > 1:
            self._run_together(batch)
        elif batch and (batch[0].rows or 0) > self._batch_size:
            self._run_slice(batch[0])
        elif batch:
            self._run_alone(batch[0])

    def _run_alone(self, task: _Task) -> None:
        try:
            _finish(task, self._call(task, task.work.feeds, task.rows))
        except GraphError as error:
            _fail([task], error)

    def _run_together(self, batch: Sequence[_Task]) -> None:
        """Halves a batch that fails, or whose outputs are not row for row, until none is shared."""
        first, rows = batch[0], sum(task.size for task in batch)
        feeds = {n: np.concatenate([t.work.feeds[n] for t in batch]) for n in first.work.feeds}
        try:
            outputs = self._call(first, feeds, rows)
        except GraphError:
            outputs = None
        if outputs is None or not _is_row_for_row(first.work, feeds, outputs, rows):
            self._run(batch[: len(batch) // 2])
            self._run(batch[len(batch) // 2 :])
            return
        start = 0
        for task in batch:
            _finish(task, _slice(outputs, start, task.size))
            start += task.size

    def _run_slice(self, task: _Task) -> None:
        assert task.rows is not None
        start = len(task.slices) * task.size
        rows = min(task.size, task.rows - start)
        feeds = _slice(task.work.feeds, start, rows)
        outputs = self._call(task, feeds, rows)
        task.slices.append(outputs)
        if not _is_row_for_row(task.work, feeds, outputs, rows) or any(
            array.shape[1:] != task.slices[0][name].shape[1:] for name, array in outputs.items()
        ):
            self._run_alone(task)  # The slices would not add up to the whole.
        elif start + rows < task.rows:
            self._enqueue(task, task)
        else:
            _finish(task, {n: np.concatenate([part[n] for part in task.slices]) for n in outputs})

    def _call(self, task: _Task, feeds: Arrays, rows: int | None) -> Arrays:
        if rows:
            self._on_batch(task.servable, rows)
        return task.servable.run(task.work._replace(feeds=feeds))


def _count_rows(work: Work) -> int | None:
    """The length that all inputs share, if the signature lets it and every output's vary."""
    signature = work.signature
    for tensor in *signature.inputs.values(), *(signature.outputs[n] for n in work.outputs):
        if tensor.shape is not None and tensor.shape[:1] != (None,):
            return None
    lengths = {len(feed) if feed.ndim else None for feed in work.feeds.values()}
    return lengths.pop() if len(lengths) == 1 else None


def _is_row_for_row(work: Work, feeds: Arrays, outputs: Arrays, rows: int) -> bool:
    """Whether each output has one element for each row, and the keys kept their order."""
    echoed = [key for key in work.signature.keys if key in feeds and key in outputs]
    return all(array.shape[:1] == (rows,) for array in outputs.values()) and all(
        np.array_equal(feeds[key].ravel(), outputs[key].ravel()) for key in echoed
    )


def _slice(arrays: Mapping[str, np.ndarray], start: int, rows: int) -> Arrays:
    return {name: array[start : start + rows] for name, array in arrays.items()}


def _stopping() -> Refusal:
    return Refusal("The server is stopping.", "UNAVAILABLE")


def _finish(task: _Task, outputs: Arrays) -> None:
    with contextlib.suppress(InvalidStateError):  # Its caller gave up.
        task.future.set_result(outputs)


def _fail(tasks: Sequence[_Task], error: Exception) -> None:
    for task in tasks:
        with contextlib.suppress(InvalidStateError):  # It has its answer, or its caller gave up.
            task.future.set_exception(error)
