"""Sends the package's log to stderr, as text or JSON, and hides other libraries' noise.

A record's `extra={"fields": {...}}` become members of its JSON object.
"""

import argparse
import contextlib
import json
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

_QUIET_ENVIRONMENT = {"TF_CPP_MIN_LOG_LEVEL": "3", "GRPC_VERBOSITY": "NONE"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that every command takes."""
    parser.add_argument(
        "--verbose",
        action="store_true",
        help="show tracebacks, and all of TensorFlow's and Beam's logs",
    )
    parser.add_argument(
        "--log-format",
        choices=["text", "json"],
        default="text",
        help="the format of log lines on stderr",
    )


@contextlib.contextmanager
def configured(*, verbose: bool, log_format: str) -> Iterator[None]:
    """Sets logging up for the length of one command."""
    with contextlib.ExitStack() as stack:
        if not verbose:
            stack.enter_context(_silence_libraries())
        handler = logging.StreamHandler(sys.stderr)
        handler.setFormatter(_JsonFormatter() if log_format == "json" else _TextFormatter())
        if not verbose:
            handler.addFilter(_is_worth_showing)
        root, ours = logging.getLogger(), logging.getLogger("keyed_estimator")
        for logger, level in (root, logging.INFO), (ours, logging.DEBUG):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(level if verbose else level + 10)
        root.addHandler(handler)
        stack.callback(root.removeHandler, handler)
        yield


def escaped(text: str) -> str:
    """Returns the text with line ends and control characters written as JSON writes them.

    A key or a file name can then neither forge a line nor send a command to the terminal.
    """
    return text if text.isprintable() else "".join(map(_escaped_character, text))


def _escaped_character(character: str) -> str:
    return character if character.isprintable() else json.dumps(character)[1:-1]


def _is_worth_showing(record: logging.LogRecord) -> bool:
    """Beam's errors are left out, since a job reports the one that stopped it."""
    package = record.name.partition(".")[0]
    is_beam_warning = package == "apache_beam" and record.levelno == logging.WARNING
    return package == "keyed_estimator" or (is_beam_warning and not record.exc_info)


@contextlib.contextmanager
def _silence_libraries() -> Iterator[None]:
    for name, value in _QUIET_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    with warnings.catch_warnings(), contextlib.ExitStack() as stack:
        warnings.simplefilter("ignore")
        for name in "tensorflow", "absl":  # These bring handlers of their own.
            logging.getLogger(name).addFilter(_never)
            stack.callback(logging.getLogger(name).removeFilter, _never)
        if sys.stderr is sys.__stderr__:
            stack.enter_context(_native_stderr_closed())
        yield


def _never(record: logging.LogRecord) -> bool:
    return False


@contextlib.contextmanager
def _native_stderr_closed() -> Iterator[None]:
    """Drops what C++ writes to stderr: TensorFlow logs there before it reads any setting."""
    with open(os.dup(2), "w", buffering=1, errors="backslashreplace") as real:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        try:
            with contextlib.redirect_stderr(real):
                yield
        finally:
            os.dup2(real.fileno(), 2)


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return escaped(record.message)

    def formatException(self, ei: Any) -> str:
        return "\n".join(map(escaped, super().formatException(ei).split("\n")))

    def format(self, record: logging.LogRecord) -> str:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        return prefix + super().format(record)


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry, default=str)
