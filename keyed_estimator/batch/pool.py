"""The workers of a local job: this process, and a child process for each further worker.

Beam's threads only hand splits to them, since threads that share one interpreter scale badly.
Beam does not stop those threads after a failure or an interrupt, so the crew does.
"""

import contextlib
import os
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from keyed_estimator.batch.child import ChildWorker
from keyed_estimator.batch.manifest import Receipt
from keyed_estimator.batch.plan import Job, Split
from keyed_estimator.batch.storage import FileInfo, files_below
from keyed_estimator.batch.worker import Advance, Worker
from keyed_estimator.core.errors import JobError
from keyed_estimator.scoring.spec import ScoringSpec

# A further worker must import TensorFlow and load the model, which a small input does not repay.
_BYTES_A_WORKER = 32 << 20
_PROCESS_BYTES = 1 << 30
_MOST_WORKERS = 8

# How a DoFn, which Beam copies by pickling, finds the crew of its job.
RUNNING: dict[str, "WorkerPool"] = {}


def usable_cores() -> int:
    """The cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_size(model: ScoringSpec, files: Sequence[FileInfo]) -> int:
    """As many workers as the input repays, the cores allow and half the memory holds."""
    if os.path.exists("/dev/nvidiactl"):  # The first process takes all of a GPU's memory.
        return 1
    most = min(usable_cores(), _MOST_WORKERS, sum(file.size for file in files) // _BYTES_A_WORKER)
    if most > 1 and hasattr(os, "sysconf"):
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        weights = 0 if model.is_served else sum(f.size for f in files_below(model.model))
        most = min(most, memory // 2 // (_PROCESS_BYTES + weights))
    return max(1, most)


class WorkerPool:
    """Loads the model in every worker, and frees it at the end of a `with` block."""

    def __init__(self, model: ScoringSpec, size: int, beam_options: tuple[str, ...]) -> None:
        self.size = size
        self._error: BaseException | None = None
        self._stopped = False
        self._lock = threading.Lock()
        self._idle: queue.SimpleQueue[Worker | ChildWorker] = queue.SimpleQueue()
        threads = max(1, usable_cores() // size)
        with contextlib.ExitStack() as stack:
            self._children = [
                stack.enter_context(contextlib.closing(ChildWorker(model, threads, beam_options)))
                for _ in range(size - 1)
            ]
            self.signature, self._threads = model.read_signature(), threads
            self._resources = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._resources.close()

    def run(self, job: Job, advance: Advance, pipeline: Callable[[], None]) -> None:
        """Runs a pipeline that calls `score`. However that ends, nothing goes on writing."""
        self._advance = advance
        self._idle.put(
            Worker(
                job,
                self._resources.enter_context(
                    contextlib.closing(job.model.open(threads=self._threads, check=self._check))
                ),
                self._check,
            )
        )
        for child in self._children:
            child.assign(job)
            self._idle.put(child)
        RUNNING[job.attempt] = self
        try:
            # Beam lets Ctrl-C through only once its threads are done, so it gets its own thread.
            with ThreadPoolExecutor(1, "beam") as pool:
                try:
                    pool.submit(pipeline).result()
                finally:
                    self._stop(None)
        finally:
            del RUNNING[job.attempt]
        if self._error:
            raise self._error

    def score(self, split: Split) -> Receipt | None:
        """Has an idle worker score the split. The first failure stops all, and `run` raises it."""
        worker = self._idle.get()
        try:
            return None if self._stopped else worker.score(split, self._advance)
        except BaseException as error:  # Beam would wait for the other threads' whole share.
            self._stop(error)
            return None
        finally:
            self._idle.put(worker)

    def _stop(self, error: BaseException | None) -> None:
        with self._lock:
            if self._stopped:
                return
            self._stopped, self._error = True, error
        for child in self._children:
            child.stop()

    def _check(self) -> None:
        if self._stopped:
            raise JobError("The job was stopped.")
