"""What runs in the worker processes that `processes.ProcessGroup` starts, and in their parent."""

import contextlib
import gc
import logging
import os
import pickle
import queue
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait
from pkgutil import resolve_name
from typing import Any

from keyed_estimator.core.errors import JobError, KeyedEstimatorError
from keyed_estimator.core.process import reduce_garbage_collection, reuse_freed_memory

_replies: Connection | None = None
_replying = threading.Lock()


def send_event(*content: Any) -> None:
    """In a worker, calls the `on_event` of the current call."""
    _reply("event", content)


def main(service: str, preload: Sequence[str], descriptors: Sequence[int], scratch: str) -> None:
    """Forks the workers, reports how each one ends, and never returns.

    Args:
        descriptors: For each worker, the pipes for its requests, replies and exit status.
    """
    reduce_garbage_collection()
    reuse_freed_memory()
    os.dup2(2, 1)  # A model may print, and the launcher's stdout is for results.
    tempfile.tempdir = scratch
    # On other systems, it is not safe to fork once the system's own libraries are loaded.
    for name in (*preload, service) if sys.platform == "linux" else ():
        with contextlib.suppress(Exception):  # A worker meets the error again, and reports it.
            resolve_name(name)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    parent_gone, parent_alive = os.pipe()  # Nothing is written to it, and it closes with us.
    gc.freeze()  # The collector would otherwise write to, and so copy, the pages that they share.
    status_pipes: dict[int, int] = {}
    for first in range(0, len(descriptors), 3):
        requests, replies, exit_status = descriptors[first : first + 3]
        if (pid := os.fork()) == 0:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.close(parent_alive)
            for descriptor in (exit_status, *status_pipes.values(), *descriptors[first + 3 :]):
                os.close(descriptor)
            pipes = Connection(requests, writable=False), Connection(replies, readable=False)
            _serve(service, *pipes, parent_gone)
        os.close(requests)
        os.close(replies)
        status_pipes[pid] = exit_status
    while status_pipes:
        pid, status = os.wait()
        with contextlib.suppress(KeyError, BrokenPipeError):
            os.write(status_pipes.pop(pid), b"%d" % os.waitstatus_to_exitcode(status))
    os._exit(0)


def _serve(service: str, requests: Connection, replies: Connection, parent_gone: int) -> None:
    """Runs in a worker, and never returns."""
    global _replies
    _replies = replies
    inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests, parent_gone, inbox), daemon=True).start()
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


def _listen(requests: Connection, parent_gone: int, inbox: queue.SimpleQueue[bytes]) -> None:
    """Reads requests, and ends the worker once the launcher or its parent is gone."""
    with contextlib.suppress(EOFError, OSError):
        while parent_gone not in wait([requests, parent_gone]):
            inbox.put(requests.recv_bytes())
    os._exit(1)


def _reply(kind: str, content: object) -> None:
    assert _replies
    with _replying:
        _replies.send((kind, content))


class _LogForwarder(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _reply("log", (record.name, record.levelno, record.getMessage()))
