"""Worker processes that are driven over pipes, so that they need no port and no lock.

One parent process imports TensorFlow once, forks the workers, and reports how each one ends.
`concurrent.futures` and loky do not fit: their workers outlive a launcher that is killed, and go
on writing. Nor do they tell which task a dead worker had.
"""

import contextlib
import json
import logging
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pkgutil import resolve_name
from typing import Any

from keyed_estimator.core.errors import JobError, KeyedEstimatorError
from keyed_estimator.core.process import spare_the_collector

# Unlike multiprocessing, this does not run the user's script again.
_START = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import main; main(sys.argv[1])"

_replies: Connection | None = None
_replying = threading.Lock()


class WorkerProcess:
    """The launcher's end of one worker. Only one thread may use it at a time."""

    def __init__(self, requests: int, replies: int, exit_status: int, logged: set[str]) -> None:
        self._requests = Connection(requests, readable=False)
        self._replies = Connection(replies, writable=False)
        self._exit_status, self._logged = exit_status, logged

    def call(self, doing: str, method: str, *args: Any, on_event: Any = None) -> Any:
        """Calls a method of the worker's service, and returns its result or raises its error.

        Args:
            doing: What the call does, for the message if the worker dies.
            on_event: Called with the arguments of each `send_event` during the call.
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
                self._log_once(*content)
            elif on_event:
                on_event(*content)

    def close(self) -> None:
        self._requests.close()
        self._replies.close()
        os.close(self._exit_status)

    def _log_once(self, logger: str, level: int, message: str) -> None:
        """Every worker loads the same model, so they all have the same things to say."""
        if message not in self._logged:
            self._logged.add(message)
            logging.getLogger(logger).log(level, "%s", message)

    def _describe_death(self, doing: str) -> str:
        code = int(os.read(self._exit_status, 16) or -signal.SIGKILL)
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
        self.workers, theirs, logged = [], [], set[str]()
        for _ in range(size):
            requests, replies, exit_status = os.pipe(), os.pipe(), os.pipe()
            self.workers.append(WorkerProcess(requests[1], replies[0], exit_status[0], logged))
            theirs += [requests[0], replies[1], exit_status[1]]
        settings = json.dumps([service, preload, theirs])
        self._parent = subprocess.Popen(
            [sys.executable, "-c", _START, settings, *sys.path],
            stdin=subprocess.DEVNULL,
            stdout=2,  # A model may print, and the launcher's stdout is for results.
            pass_fds=theirs,
            env=os.environ | {"TMPDIR": self._scratch.name},
            start_new_session=True,  # Ctrl-C is for the launcher, which then ends the workers.
        )
        for descriptor in theirs:
            os.close(descriptor)
        self._killing = threading.Lock()

    def kill(self) -> None:
        """Ends every worker at once. That is safe, since a part appears whole or not at all."""
        with self._killing:
            if self._parent.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self._parent.pid, signal.SIGKILL)
                self._parent.wait()

    def close(self) -> None:
        """Ends the workers and closes the pipes. No call may be under way."""
        self.kill()
        for worker in self.workers:
            worker.close()
        with contextlib.suppress(OSError):
            self._scratch.cleanup()


def send_event(*content: Any) -> None:
    """In a worker, calls the `on_event` of the current call."""
    _reply("event", content)


def main(settings: str) -> None:
    """Runs in the workers' parent process."""
    spare_the_collector()
    service, preload, descriptors = json.loads(settings)
    # On other systems, it is not safe to fork once the system's own libraries are loaded.
    for name in (*preload, service) if sys.platform == "linux" else ():
        with contextlib.suppress(Exception):  # A worker meets the error again, and reports it.
            resolve_name(name)
    status_pipes = {}
    for first in range(0, len(descriptors), 3):
        requests, replies, exit_status = descriptors[first : first + 3]
        if (pid := os.fork()) == 0:
            for descriptor in (exit_status, *status_pipes.values(), *descriptors[first + 3 :]):
                os.close(descriptor)
            _serve(
                service, Connection(requests, writable=False), Connection(replies, readable=False)
            )
        os.close(requests)
        os.close(replies)
        status_pipes[pid] = exit_status
    while status_pipes:
        pid, status = os.wait()
        with contextlib.suppress(KeyError, BrokenPipeError):
            os.write(status_pipes.pop(pid), b"%d" % os.waitstatus_to_exitcode(status))
    os._exit(0)


def _serve(service: str, requests: Connection, replies: Connection) -> None:
    """Runs in a worker, and never returns."""
    global _replies
    _replies = replies
    inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests, inbox), daemon=True).start()
    logger = logging.getLogger("keyed_estimator")
    logger.addHandler(_LogForwarder(logging.WARNING))
    logger.propagate = False
    try:
        instance = None
        while True:
            try:
                method, args = pickle.loads(inbox.get())
                instance = instance or resolve_name(service)()
                _reply("result", getattr(instance, method)(*args))
            except KeyedEstimatorError as error:
                _reply("error", error)
            except Exception as error:
                failure = JobError(f"A worker failed with {error!r}. --verbose shows where.")
                failure.add_note(traceback.format_exc())
                _reply("error", failure)
    finally:
        os._exit(1)


def _listen(requests: Connection, inbox: queue.SimpleQueue[bytes]) -> None:
    """Reads the launcher's requests, and ends the worker once the launcher is gone."""
    with contextlib.suppress(EOFError, OSError):
        while True:
            inbox.put(requests.recv_bytes())
    os._exit(1)


def _reply(kind: str, content: object) -> None:
    assert _replies
    with _replying:
        _replies.send((kind, content))


class _LogForwarder(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _reply("log", (record.name, record.levelno, record.getMessage()))
