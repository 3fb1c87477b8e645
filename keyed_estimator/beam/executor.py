"""The job's Beam pipeline: one straight chain, which every runner can run."""

import contextlib
import logging
import re
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from keyed_estimator.batch import pool, storage
from keyed_estimator.batch.folder import ATTEMPT
from keyed_estimator.batch.manifest import Receipt
from keyed_estimator.batch.plan import Job, Split
from keyed_estimator.batch.runners import DASK, runner_of
from keyed_estimator.batch.worker import Worker
from keyed_estimator.core.errors import JobError, KeyedEstimatorError, UsageError, quoted

COUNTERS = "keyed_estimator"

_CHECK_SECONDS = 2.0


class ScoreSplits(beam.PTransform):
    """Scores each `Split` into its part, and gives its `Receipt`."""

    def __init__(self, job: Job, *, local: bool) -> None:
        super().__init__()
        self._fn = _HandToCrew(job.attempt) if local else _ScoreOnCluster(job)

    def expand(self, splits: Any) -> Any:
        return splits | "Score" >> beam.ParDo(self._fn) | "Count" >> beam.Map(_counted)


class _HandToCrew(beam.DoFn):
    def __init__(self, attempt: str) -> None:
        self._attempt = attempt

    def process(self, split: Split) -> Iterator[Receipt]:
        workers = pool.RUNNING.get(self._attempt)
        if workers and (receipt := workers.score(split)):
            yield receipt


class _ScoreOnCluster(beam.DoFn):
    def __init__(self, job: Job) -> None:
        self._job = job
        self._worker: Worker | None = None
        self._checked = 0.0

    def process(self, split: Split) -> Iterator[Receipt]:
        job = self._job
        if self._worker is None:
            storage.configure(job.beam_options)
            self._worker = Worker(job, job.model.open(check=self._check), self._check)
        self._checked = 0.0
        self._check()
        yield self._worker.score(split)

    def _check(self) -> None:
        """Not every runner cancels its other tasks when one fails or the launcher stops."""
        if time.monotonic() - self._checked > _CHECK_SECONDS:
            self._checked = time.monotonic()
            if self._job.folder.read(ATTEMPT) != self._job.attempt:
                raise JobError(
                    f"The job was called off, or this worker cannot see {self._job.folder.root}. "
                    "Every worker needs the model, the inputs and the output at the same paths."
                )


def _counted(receipt: Receipt) -> Receipt:
    counts = {"splits": 1, "rows_in": receipt.rows_in, "rows_predicted": receipt.predictions.rows}
    counts |= {"rows_failed": sum(receipt.failures.values()), **receipt.failures}
    for name, count in counts.items():
        beam.metrics.Metrics.counter(COUNTERS, name).inc(count)
    return receipt


def make_pipeline(flags: Sequence[str], workers: int) -> Any:
    """An empty pipeline on the runner that the flags name. It refuses flags that mean nothing."""
    runner: Any = runner_of(flags)
    flags = list(flags)
    if runner is None:
        runner = FnApiRunner()  # Only in this mode does it open no port.
        flags += [f"--direct_num_workers={workers}", "--direct_running_mode=in_memory"]
    elif runner == DASK:
        runner = _dask_runner()
        if not any(
            flag.startswith(("--dask_npartitions", "--dask_partition_size")) for flag in flags
        ):
            flags.append("--dask_partition_size=1")  # Or 128 splits would go to one worker.
    try:
        options = PipelineOptions(flags)
        if (
            not isinstance(runner, str) and flags
        ):  # A job server may know options that Beam does not.
            known = options.get_all_options(drop_default=True)
            given = options.get_all_options(drop_default=True, retain_unknown_options=True)
            if unknown := [f"--{name}" for name in given if name not in known]:
                raise UsageError(f"Beam has no option {quoted(unknown)}. Check its spelling.")
        return beam.Pipeline(runner, options)
    except (ValueError, ImportError, SystemExit) as error:
        raise UsageError(f"Cannot use the Beam options after `--`: {error}") from error


def run_pipeline(pipeline: Any, job: Job, splits: Sequence[Split], *, local: bool) -> None:
    """Scores the splits. Their receipts are read from the folder, as not every runner gives any."""
    _ = pipeline | "Splits" >> beam.Create(splits) | "ScoreSplits" >> ScoreSplits(job, local=local)
    with contextlib.ExitStack() as stack:
        stack.enter_context(_without_false_warning())
        try:
            result = pipeline.run()
            if client := getattr(result, "client", None):  # DaskRunner leaves its client open.
                stack.callback(client.close)
            stack.push(_cancelling(result))
            result.wait_until_finish()
        except KeyedEstimatorError:
            raise
        except Exception as error:
            reason = re.sub(r"(?s).*\n(?=\S)", "", str(error).strip())  # A traceback's last line.
            raise JobError(
                f"The pipeline failed: {reason}. --verbose shows more, and --resume goes on."
            ) from error


def _dask_runner() -> Any:
    try:
        import distributed  # noqa: F401
    except ImportError as error:
        raise UsageError('DaskRunner needs Dask. Install it: pip install ".[dask]".') from error
    from apache_beam.runners.dask.dask_runner import DaskRunner

    return DaskRunner()


def _cancelling(result: Any) -> Callable[..., None]:
    def on_exit(kind: type[BaseException] | None, *_: object) -> None:
        if kind:
            with contextlib.suppress(Exception):  # Not every runner can, and the job may be over.
                result.cancel()

    return on_exit


@contextlib.contextmanager
def _without_false_warning() -> Iterator[None]:
    """Beam warns that `in_memory` runs one bundle at a time. It does not, and a test shows that."""
    logger = logging.getLogger(FnApiRunner.__module__)

    def is_true(record: logging.LogRecord) -> bool:
        return "parallelism" not in str(record.msg)

    logger.addFilter(is_true)
    try:
        yield
    finally:
        logger.removeFilter(is_true)
