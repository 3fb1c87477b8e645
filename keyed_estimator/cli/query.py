"""Sends the rows of files to a served model, and prints each prediction with its key as JSON Lines.
Failed rows go to stderr, and make the exit code 3."""

import argparse
import logging
import sys

from keyed_estimator.batch.options import RowOptions
from keyed_estimator.cli import arguments
from keyed_estimator.formats.options import ReadOptions, WriteOptions
from keyed_estimator.scoring.options import ConnectionOptions, ScoringOptions

_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "url",
        metavar="URL",
        help="http[s]://HOST:8501/v1/models/NAME[/versions/N] or grpc[s]://HOST:8500/NAME[/N]",
    )
    arguments.add_input(parser, more="; - is standard input")
    group = parser.add_argument_group("scoring")
    arguments.add_options(group, ScoringOptions, without=("tags", "optimize"))
    arguments.add_options(group, RowOptions)
    arguments.add_options(group, WriteOptions, without=("output_format", "spreadsheet_safe"))
    arguments.add_options(parser.add_argument_group("input"), ReadOptions)
    arguments.add_options(parser.add_argument_group("the server"), ConnectionOptions)


def run(args: argparse.Namespace) -> int:
    from keyed_estimator.batch.query import query

    failed = 0
    for error in query(predictions=sys.stdout.buffer, **arguments.keywords(args)):
        _log.error("%s", error)
        failed += 1
    sys.stdout.buffer.flush()
    return 3 if failed else 0
