"""Settings for a process that is ours alone: the command, or a worker. Never for a library call."""

import atexit
import gc


def spare_the_collector() -> None:
    """Keeps the garbage collector from walking TensorFlow's and Beam's objects again and again.

    Importing them makes about a million, and they all live until the process ends.
    """
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
