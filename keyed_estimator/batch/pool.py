"""The workers of a local job.

The executor's threads only hand splits to worker processes, since threads that share one
interpreter scale badly, and since a model that crashes or hangs must not take the launcher along.
"""

import os
import queue
import sys
import threading
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from keyed_estimator import storage
from keyed_estimator.batch import child, processes
from keyed_estimator.batch.executor import open_executor
from keyed_estimator.batch.folder import OutputFolder
from keyed_estimator.batch.inputs import InputFile
from keyed_estimator.batch.manifest import Receipt
from keyed_estimator.batch.reader import Split
from keyed_estimator.batch.splitting import CountTask
from keyed_estimator.batch.worker import Job, ReportProgress, Worker
from keyed_estimator.core.errors import JobError
from keyed_estimator.core.signature import Signature
from keyed_estimator.formats.ranges import Boundary
from keyed_estimator.scoring.spec import ScoringSpec

_BYTES_PER_WORKER = 32 << 20
_PACKING_RATIO, _FILE_COST_BYTES = 4, 4 << 10
_PROCESS_BYTES = 1 << 30
_MAX_DEFAULT_WORKERS = 8
# How long a stopped job waits for a call of the model that runs in the launcher's own process.
_STOP_SECONDS = 5.0

# The executor copies its function by pickling, so the function finds its work here by name.
_running: dict[str, Callable[[int], Receipt | None]] = {}


def usable_cores() -> int:
    """Returns the number of cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_worker_count(spec: ScoringSpec, files: Sequence[InputFile]) -> int:
    """Returns one worker per 32 MiB of input, limited by the CPU count and by memory."""
    if os.path.exists("/dev/nvidiactl"):  # The first process takes all of a GPU's memory.
        return 1
    size = sum(map(_work_bytes, files))
    count = min(usable_cores(), _MAX_DEFAULT_WORKERS, size // _BYTES_PER_WORKER)
    if count > 1 and hasattr(os, "sysconf"):
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        weights = 0 if spec.is_served else sum(f.size for f in storage.files_below(spec.model))
        count = min(count, memory // 2 // (_PROCESS_BYTES + weights))
    return max(1, count)


def _work_bytes(file: InputFile) -> int:
    """Returns about how many bytes of plain text would take as long to score as this file."""
    is_packed = file.path.endswith((".parquet", ".gz", ".zst", ".bz2", ".xz"))
    return file.size * (_PACKING_RATIO if is_packed else 1) + _FILE_COST_BYTES


class LocalWorkers:
    """Starts the workers at once, so that they load while the job is planned.

    A single worker runs in the launcher's own process if that has imported TensorFlow already. It
    then starts at once, and has any custom ops that the caller has registered.
    """

    def __init__(self, spec: ScoringSpec, size: int, beam_options: tuple[str, ...]) -> None:
        self.size = size if hasattr(os, "fork") else 1
        self._spec, self._beam_options = spec, beam_options
        self._error: BaseException | None = None
        self._stopping = threading.Lock()
        self._group: processes.ProcessGroup | None = None
        self._workers: Sequence[processes.WorkerProcess | _InProcessWorker]
        can_stay = spec.is_served or "tensorflow" in sys.modules
        if not hasattr(os, "fork") or (size == 1 and can_stay):
            self._workers = [_InProcessWorker(self._check_not_stopped)]
        else:
            preload = () if spec.is_served else ("keyed_estimator.savedmodel.runner",)
            self._group = processes.ProcessGroup(size, f"{__name__}:_Service", preload)
            self._workers = self._group.workers
        try:
            # Beam is imported while the workers import TensorFlow.
            self._executor = open_executor(beam_options, self.size)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Ends the workers, and frees their models."""
        (self._group or self._workers[0]).close()

    def read_signature(self) -> Signature:
        """Describes the signature. A worker does that, so that the launcher needs no TensorFlow."""
        arguments = self._spec, self._beam_options
        return self._workers[0].call("read the model", "read_signature", *arguments)

    def load(self, spec: ScoringSpec) -> None:
        """Loads the model in every worker."""
        threads = max(1, usable_cores() // self.size)
        self._on_each("loaded the model", "load", spec, threads, self._beam_options)

    def count(self, folder: OutputFolder, tasks: Sequence[CountTask]) -> list[list[Boundary]]:
        """Runs the tasks, and returns their results."""
        results: list[Any] = [None] * len(tasks)
        positions = iter(range(len(tasks)))

        def count_some(worker: Any) -> None:
            for position in positions:
                task = tasks[position]
                results[position] = worker.call(
                    f"counted the records in {task.name}", "count", task
                )

        self._supervise([partial(count_some, worker) for worker in self._workers])
        return results

    def score(self, job: Job, splits: Sequence[Split], progress: ReportProgress | None) -> None:
        """Scores the splits. However that ends, no worker goes on writing."""
        self._on_each("started", "assign", job)
        idle: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for worker in self._workers:
            idle.put(worker)

        def score_on_idle_worker(position: int) -> Receipt | None:
            worker, split = idle.get(), splits[position]
            try:
                self._check_not_stopped()
                return worker.call(f"scored {split.name}", "score", split, on_event=progress)
            except BaseException as error:  # Beam would first wait for the other threads' splits.
                self._stop(error)
                return None
            finally:
                idle.put(worker)

        _running[name := uuid.uuid4().hex] = score_on_idle_worker
        try:
            work = partial(_run_by_name, name)
            self._supervise([partial(self._executor.run, work, range(len(splits)))])
        finally:
            del _running[name]

    def _on_each(self, doing: str, method: str, *args: Any) -> None:
        self._supervise([partial(worker.call, doing, method, *args) for worker in self._workers])

    def _supervise(self, actions: Sequence[Callable[[], None]]) -> None:
        """Runs each action in a thread, so that Ctrl-C gets through. The first error stops all."""
        finished = [threading.Event() for _ in actions]

        def run(action: Callable[[], None], is_finished: threading.Event) -> None:
            try:
                action()
            except BaseException as error:
                self._stop(error)
            is_finished.set()

        try:
            for pair in zip(actions, finished, strict=True):
                threading.Thread(target=run, args=pair, daemon=True).start()
            for event in finished:
                while not event.wait(0.2):  # A signal may be delivered to another thread.
                    pass
        except BaseException as error:
            self._stop(error)
            for event in finished:
                event.wait(_STOP_SECONDS)
            raise
        if self._error:
            raise self._error

    def _stop(self, error: BaseException) -> None:
        with self._stopping:
            self._error = self._error or error
        if self._group:
            self._group.kill()

    def _check_not_stopped(self) -> None:
        if self._error:
            raise JobError("The job was stopped.")


def _run_by_name(name: str, position: int) -> Receipt | None:
    return _running[name](position) if name in _running else None


class _Service:
    """The calls that a local worker answers, and what it keeps between them."""

    def __init__(
        self,
        check: Callable[[], None] = lambda: None,
        progress: ReportProgress = child.send_event,
    ) -> None:
        self.progress = progress
        self._check = check

    def read_signature(self, spec: ScoringSpec, beam_options: tuple[str, ...]) -> Signature:
        storage.configure(beam_options)
        return spec.read_signature()

    def load(self, spec: ScoringSpec, threads: int, beam_options: tuple[str, ...]) -> None:
        storage.configure(beam_options)
        self.worker = Worker(spec, threads, self._check)

    def count(self, task: CountTask) -> list[Boundary]:
        return task.run()

    def assign(self, job: Job) -> None:
        self._job = job

    def score(self, split: Split) -> Receipt:
        return self.worker.score(self._job, split, self.progress)


class _InProcessWorker:
    """Answers calls as a `WorkerProcess` does, but in the calling thread."""

    def __init__(self, check: Callable[[], None]) -> None:
        self._service, self._is_busy = _Service(check), False

    def call(self, doing: str, method: str, *args: Any, on_event: Any = None) -> Any:
        self._service.progress = on_event or (lambda rows, size: None)
        self._is_busy = True
        try:
            return getattr(self._service, method)(*args)
        finally:
            self._is_busy = False

    def close(self) -> None:
        # Closing would wait for a call of the model that never returns.
        if hasattr(self._service, "worker") and not self._is_busy:
            self._service.worker.close()
