"""Serve models over TensorFlow Serving's REST and gRPC protocols, with its flag names."""

import argparse
import contextlib
import dataclasses
import gc
import logging
import signal
import sys
import time
from collections.abc import Iterator
from typing import Any

from keyed_estimator.cli.arguments import add_names
from keyed_estimator.serving.server.settings import Settings

_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for setting in dataclasses.fields(Settings):
        flag, default = f"--{setting.name}", setting.default
        metavar, help = setting.metadata["metavar"], setting.metadata["help"]
        if isinstance(default, tuple):
            add_names(parser, flag, f"{help} (default: {','.join(default)})", metavar=metavar)
            continue
        options: dict[str, Any] = {"metavar": metavar, "default": default}
        if isinstance(default, bool):
            # TensorFlow Serving takes both `--flag` and `--flag=false`.
            options.update(type=_boolean, nargs="?", const=True, metavar="true|false")
        elif default is not None:
            options.update(type=_port if metavar == "PORT" else type(default))
        shown = "" if default is None else f" (default: {str(default).lower()})"
        parser.add_argument(flag, help=help + shown, **options)


def run(args: argparse.Namespace) -> int:
    settings = {
        setting.name: getattr(args, setting.name) for setting in dataclasses.fields(Settings)
    }
    settings["saved_model_tags"] = args.saved_model_tags or Settings.saved_model_tags
    Settings(**settings)  # Checks the flags before TensorFlow's slow import.

    from keyed_estimator.serving.server.embedded import Server

    with _caught_signals() as signals, Server(**settings) as server:
        _tune_for_latency()
        for name in server.model_names:
            if server.rest_api_port:
                print(server.rest_url(name))
            if server.port:
                print(server.grpc_url(name))
        sys.stdout.flush()
        _log.info("Ready. Stop with Ctrl-C or SIGTERM.")
        while not signals:
            time.sleep(0.1)  # Poll, as a signal sent to another thread would not end a wait.
        _log.info("Finishing the requests in progress. A second signal stops at once.")
    return 0


@contextlib.contextmanager
def _caught_signals() -> Iterator[list[int]]:
    """Records the first SIGTERM or SIGINT in the list. A second one ends the process."""
    caught: list[int] = []

    def handle(received: int, _: object) -> None:
        caught.append(received)
        for number in previous:
            signal.signal(number, signal.SIG_DFL)

    previous = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}
    for number in previous:
        signal.signal(number, handle)
    try:
        yield caught
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _tune_for_latency() -> None:
    """Tunes the whole interpreter, which a command may do but a library must not."""
    # Otherwise a large request triggers garbage collections that scan all of TensorFlow.
    gc.freeze()
    # A small request changes threads several times, and each time waits this long for a busy one.
    sys.setswitchinterval(0.0005)


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
    return text.lower() in ("true", "1")


def _port(text: str) -> int | None:
    """Converts from TensorFlow Serving's convention, where 0 is off, to that of sockets."""
    if text == "auto":
        return 0
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is neither a number nor 'auto'")
    return int(text) or None
