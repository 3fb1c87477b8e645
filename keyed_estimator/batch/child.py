"""A worker in a process of its own, driven over pipes, so that it needs no port and no lock."""

import contextlib
import os
import pickle
import queue
import subprocess
import sys
import threading
import traceback
from typing import IO, TYPE_CHECKING, Any

from keyed_estimator.core.errors import JobError, KeyedEstimatorError
from keyed_estimator.core.process import spare_the_collector

if TYPE_CHECKING:
    from keyed_estimator.batch.manifest import Receipt
    from keyed_estimator.batch.plan import Job, Split
    from keyed_estimator.batch.worker import Advance
    from keyed_estimator.scoring.spec import ScoringSpec

# Not multiprocessing, which would run the user's script again and cannot fork TensorFlow.
_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


class ChildWorker:
    """Starts at once to load the model, while the job is still being planned."""

    def __init__(self, model: "ScoringSpec", threads: int, beam_options: tuple[str, ...]) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-c", _START, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the parent, which then stops its children.
        )
        self._send(beam_options)
        self._send((model, threads))

    def assign(self, job: "Job") -> None:
        """Tells it the job, once."""
        self._send(job)

    def score(self, split: "Split", advance: "Advance") -> "Receipt":
        """Does what `Worker.score` does."""
        assert self._process.stdout
        self._send(split)
        while True:
            try:
                kind, content = pickle.load(self._process.stdout)
            except (EOFError, pickle.UnpicklingError):
                raise JobError(
                    f"A worker process ended with status {self._process.wait()} while it scored "
                    f"{split.name}. If memory ran out, pass fewer --workers or a smaller "
                    "--batch-size. --resume goes on from here."
                ) from None
            if kind == "error":
                raise content
            if kind == "receipt":
                return content
            advance(*content)

    def stop(self) -> None:
        """Ends the process, wherever it is. A part appears whole or not at all, so that is safe."""
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        """Stops it and closes the pipes. No call of `score` may be under way."""
        self.stop()
        with contextlib.suppress(OSError), self._process:
            pass

    def _send(self, message: object) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # The next read says what became of it.
            _write(self._process.stdin, message)


def serve() -> None:
    """The child's main function."""
    spare_the_collector()
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # A model may print.
    inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(inbox,), daemon=True).start()

    def receive() -> Any:
        return pickle.loads(inbox.get())

    try:
        from keyed_estimator.batch import storage
        from keyed_estimator.batch.worker import Worker

        storage.configure(receive())
        model, threads = receive()
        model.open(threads=threads)
        job = receive()
        worker = Worker(job, job.model.open(threads=threads), check=lambda: None)
        while True:
            receipt = worker.score(receive(), lambda *done: _reply(replies, "advance", done))
            _reply(replies, "receipt", receipt)
    except KeyedEstimatorError as error:
        _reply(replies, "error", error)
    except Exception:
        _reply(replies, "error", JobError(f"A worker failed:\n{traceback.format_exc()}"))
    threading.Event().wait()


def _listen(inbox: queue.SimpleQueue[bytes]) -> None:
    """Reads the parent's messages. When the parent is gone, even by SIGKILL, so is this process."""
    with open(0, "rb") as pipe, contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            inbox.put(pickle.load(pipe))
    os._exit(1)


def _write(pipe: IO[bytes], message: object) -> None:
    # Pickled twice, so that the listening thread imports nothing and is never held up.
    pipe.write(pickle.dumps(pickle.dumps(message)))
    pipe.flush()


def _reply(pipe: IO[bytes], kind: str, content: object) -> None:
    pickle.dump((kind, content), pipe)
    pipe.flush()
