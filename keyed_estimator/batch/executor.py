"""The interface of the engine that runs a job's tasks, and the table of engines."""

import argparse
from collections.abc import Callable, Sequence
from pkgutil import resolve_name
from typing import Any, Protocol

from keyed_estimator.batch.manifest import Receipt

# The classes are named as text, since each lives in a package above this one.
EXECUTORS = {"beam": "keyed_estimator.beam.executor:BeamExecutor"}
DASK = "DaskRunner"


class Executor(Protocol):
    """An engine. Its constructor takes the engine's flags and the number of local workers."""

    def run(self, work: Callable[[Any], Receipt | None], tasks: Sequence[Any]) -> None:
        """Calls `work` at least once for each task, in parallel, and waits for all the calls.

        Both can be pickled. `work` stores its own results, so the receipts serve only as metrics.

        Raises:
            KeyedEstimatorError: A call failed, or the engine did.
        """


def open_executor(flags: Sequence[str], workers: int, name: str = "beam") -> Executor:
    """Imports an engine, and checks its flags."""
    return resolve_name(EXECUTORS[name])(flags, workers)


def runner_of(flags: Sequence[str]) -> str | None:
    """Returns the runner that Beam's flags name, or None for a local job, without importing Beam.

    `DirectRunner` counts as local, because Beam would answer that name by downloading a binary.
    """
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--runner", nargs="?")
    runner = parser.parse_known_args(flags)[0].runner or "direct"
    short = runner.rpartition(".")[2].lower().removesuffix("runner")
    return None if short in ("direct", "fnapi") else DASK if short == "dask" else runner
