"""Imports polars and undoes its effect on Ctrl-C. Always import polars from here.

Importing polars hooks SIGINT with SA_RESTART. A main thread that waits on a lock then sleeps
through Ctrl-C, and a job would run to its end.
"""

import signal

import polars as pl

__all__ = ["pl"]

if hasattr(signal, "siginterrupt"):
    signal.siginterrupt(signal.SIGINT, True)
