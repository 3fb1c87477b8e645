"""A lock that can be used after a fork."""

import os
import threading


class ForkSafeLock:
    """A lock for `with` blocks. Each process has its own.

    An ordinary lock that another thread holds at a fork is never released in the child.
    """

    def __init__(self) -> None:
        self._locks: dict[int, threading.Lock] = {}

    def __enter__(self) -> None:
        self._locks.setdefault(os.getpid(), threading.Lock()).acquire()

    def __exit__(self, *exception: object) -> None:
        self._locks[os.getpid()].release()
