"""Worker processes that are driven over pipes, so that they need no port and no lock.

One parent process imports TensorFlow once, forks the workers, and reports how each one ends.
`concurrent.futures` and loky do not fit: their workers outlive a launcher that is killed, and go
on writing. Nor do they tell which task a dead worker had.
"""

import contextlib
import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

from keyed_estimator.batch import child
from keyed_estimator.core.errors import JobError

# Unlike multiprocessing, this does not run the user's script again.
_START = (
    "import json, sys; sys.path[:] = sys.argv[2:]; "
    f"from {child.__name__} import main; main(*json.loads(sys.argv[1]))"
)
_EXIT_SECONDS = 3.0
_THREADED_MODULES = {
    *("tensorflow", "apache_beam", "grpc", "polars", "deltalake"),
    "keyed_estimator.storage.clouds",
}


class WorkerProcess:
    """The launcher's end of one worker. Only one thread may use it at a time."""

    def __init__(
        self, requests: int, replies: int, exit_status: int, group: "ProcessGroup"
    ) -> None:
        self._requests = Connection(requests, readable=False)
        self._replies = Connection(replies, writable=False)
        self._exit_status, self._group = exit_status, group

    def call(self, doing: str, method: str, *args: Any, on_event: Any = None) -> Any:
        """Calls a method of the worker's service, and returns its result or raises its error.

        Args:
            doing: What the call does, for the message if the worker dies.
            on_event: Called with the arguments of each `child.send_event` during the call.
        """
        with contextlib.suppress(BrokenPipeError):  # The read below finds out why.
            self._requests.send((method, args))
        while True:
            try:
                kind, content = self._replies.recv()
            except (EOFError, OSError):
                raise JobError(self._describe_death(doing)) from None
            if kind == "result":
                return content
            if kind == "error":
                raise content
            if kind == "log":
                self._group.log_once(*content)
            elif on_event:
                on_event(*content)

    def close(self) -> None:
        self._requests.close()
        self._replies.close()
        os.close(self._exit_status)

    def _describe_death(self, doing: str) -> str:
        # With no status, it was the workers' parent that died, as when TensorFlow cannot load.
        code = int(os.read(self._exit_status, 16) or self._group.kill())
        how = f"exited with status {code}"
        if code < 0:
            name = next((each.name for each in signal.Signals if each == -code), "unknown")
            how = f"was killed by signal {-code} ({name})"
        advice = "--verbose shows what it printed."
        if code == -signal.SIGKILL:
            advice = "If memory ran out, pass fewer --workers or a smaller --batch-size."
        return f"A worker process {how} while it {doing}. {advice} --resume continues from here."


class ProcessGroup:
    """Starts worker processes, and ends them. They also end if the launcher dies.

    Args:
        service: The class, as `module:name`, whose methods each worker runs.
        preload: More modules to import once, before the workers are forked.
    """

    def __init__(self, size: int, service: str, preload: Sequence[str]) -> None:
        # A killed worker cannot remove its own temporary files, such as a downloaded model.
        self._scratch = tempfile.TemporaryDirectory(prefix="keyed-estimator-")
        self.workers, theirs = [], []
        self._logged: set[str] = set()
        for _ in range(size):
            requests, replies, exit_status = os.pipe(), os.pipe(), os.pipe()
            self.workers.append(WorkerProcess(requests[1], replies[0], exit_status[0], self))
            theirs += [requests[0], replies[1], exit_status[1]]
        arguments = service, preload, theirs, self._scratch.name
        # Each way starts a new session: Ctrl-C is for the launcher, which then ends the workers.
        self._spawned = None
        if _can_fork():  # That saves importing Arrow and this package a second time.
            self._pid = _fork(arguments, self.workers)
        else:
            command = [sys.executable, "-c", _START, json.dumps(arguments), *sys.path]
            self._spawned = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=theirs, start_new_session=True
            )
            self._pid = self._spawned.pid
        for descriptor in theirs:
            os.close(descriptor)
        self._killing = threading.Lock()
        self._exit_code: int | None = None

    def log_once(self, logger: str, level: int, message: str) -> None:
        """Logs a worker's message. They all load the same model, so they repeat each other."""
        if message not in self._logged:
            self._logged.add(message)
            logging.getLogger(logger).log(level, "%s", message)

    def kill(self) -> int:
        """Ends every worker at once, and returns their parent's exit code.

        That is safe, since a part appears whole or not at all.
        """
        # Their parent outlasts SIGTERM and waits for them, so `time` counts their CPU and memory.
        deadline = time.monotonic() + _EXIT_SECONDS
        with self._killing:
            while self._exit_code is None:
                blow = signal.SIGTERM if time.monotonic() < deadline else signal.SIGKILL
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._pid, blow)
                time.sleep(0.005)
                self._exit_code = self._poll()
            return self._exit_code

    def _poll(self) -> int | None:
        if self._spawned:
            return self._spawned.poll()
        pid, status = os.waitpid(self._pid, os.WNOHANG)
        return os.waitstatus_to_exitcode(status) if pid else None

    def close(self) -> None:
        """Ends the workers and closes the pipes. No call may be under way."""
        self.kill()
        for worker in self.workers:
            worker.close()
        with contextlib.suppress(OSError):
            self._scratch.cleanup()


def _can_fork() -> bool:
    """Returns whether this process is the command, and no library of it has started threads."""
    program = os.path.splitext(getattr(sys.modules["__main__"], "__file__", None) or "")[0]
    is_command = program.endswith(("keyed-estimator", "keyed_estimator/__main__"))
    is_quiet = threading.active_count() == 1 and _THREADED_MODULES.isdisjoint(sys.modules)
    return sys.platform == "linux" and is_command and is_quiet


def _fork(arguments: tuple[Any, ...], workers: Sequence[WorkerProcess]) -> int:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it is ignored, no child can be waited for.
    if pid := os.fork():
        return pid
    try:
        os.setsid()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for worker in workers:
            worker.close()
        child.main(*arguments)
    finally:
        os._exit(1)
