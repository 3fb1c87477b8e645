"""Scores files with a Beam job. Every row comes out once, under its key: in a part of DIR, or with
its reason in DIR/_errors. Beam's own options go after `--`."""

import argparse
import logging
import signal
import sys
import threading
from dataclasses import asdict
from typing import TYPE_CHECKING

from keyed_estimator.cli import arguments
from keyed_estimator.cli.arguments import add_names
from keyed_estimator.core.errors import TooManyBadRowsError

if TYPE_CHECKING:
    from keyed_estimator.batch.manifest import JobResult

_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        required=True,
        help="a SavedModel, a folder of versions, a trainer's folder, or a served model's URL",
    )
    arguments.add_input(parser)
    parser.add_argument("--output", required=True, metavar="DIR", help="a new or empty folder")
    arguments.add_columns(parser)
    add_names(parser, "--tags", "those of the graph to load (default: serve)", metavar="TAG")

    group = parser.add_argument_group("output")
    group.add_argument(
        "--output-format",
        choices=["jsonl", "csv", "parquet", "tfrecord"],
        default="jsonl",
        help="the parts' format (default: jsonl)",
    )
    arguments.add_binary(group)
    group.add_argument(
        "--spreadsheet-safe",
        action="store_true",
        help="in CSV, put an apostrophe before text that a spreadsheet would run",
    )
    arguments.add_reading(parser)

    group = parser.add_argument_group("running")
    group.add_argument(
        "--workers",
        type=int,
        metavar="N",
        help="local processes (default: as many as the input repays and the machine holds)",
    )
    arguments.add_batch_size(group)
    group.add_argument(
        "--split-size",
        type=int,
        metavar="BYTES",
        help="the input that makes one part (default: an even share for each worker, up to 32 MiB)",
    )
    group.add_argument(
        "--max-errors",
        default="0",
        metavar="N|P%",
        help="the bad rows that still allow exit 0, as a count or a percentage (default: 0)",
    )
    again = group.add_mutually_exclusive_group()
    again.add_argument("--resume", action="store_true", help="go on with the job that DIR holds")
    again.add_argument(
        "--overwrite", action="store_true", help="replace the job that DIR holds; other files stay"
    )
    arguments.add_connection(parser, retry_for=300)


def run(args: argparse.Namespace) -> int:
    from keyed_estimator.batch.job import batch_predict

    if threading.current_thread() is threading.main_thread():
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # Stop as for Ctrl-C.
    try:
        result = batch_predict(
            progress=args.log_format == "text" and sys.stderr.isatty(),
            beam_options=args.beam_options,
            **arguments.keywords(args),
        )
    except TooManyBadRowsError as error:
        _summarize(error.result, args.log_format)
        raise
    except KeyboardInterrupt:
        _log.info("Finished parts are kept, and --resume goes on from them.")
        raise
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, previous)
    _summarize(result, args.log_format)
    return 0


def _summarize(result: "JobResult", log_format: str) -> None:
    rate = (result.rows_in - result.rows_resumed) / result.seconds
    reasons = ", ".join(f"{count:,} {code}" for code, count in result.failures.items())
    summary = (
        f"{result.rows_in:,} rows in: {result.rows_predicted:,} predicted, "
        f"{result.rows_failed:,} failed{f' ({reasons})' if reasons else ''}. "
        + (f"{result.rows_resumed:,} were done earlier. " if result.rows_resumed else "")
        + f"{result.seconds:.1f} s, {rate:,.0f} rows/s."
    )
    if log_format == "json":
        fields = {n: v for n, v in asdict(result).items() if n not in ("parts", "error_parts")}
        _log.info("%s", summary, extra={"fields": fields | {"rows_per_second": round(rate)}})
    parts = len(result.parts)
    print(f"{summary}\nOutput: {result.output} ({parts:,} part{'s' * (parts != 1)})")
