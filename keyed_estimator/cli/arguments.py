"""Turns option classes into flags, and parsed flags into keyword arguments."""

import argparse
from collections.abc import Collection
from typing import Any

from keyed_estimator.core.options import Option, options_of


def add_options(
    parser: argparse._ActionsContainer, cls: type, *, without: Collection[str] = ()
) -> None:
    """Adds a flag for each field of an option class. A flag that is not given is None."""
    for option in options_of(cls):
        if option.name not in without:
            help_ = option.help.replace("%", "%%")
            parser.add_argument(option.flag, dest=option.name, help=help_, **_parsing(option))


def _parsing(option: Option) -> dict[str, Any]:
    if option.kind == "switch":
        return {"action": "store_const", "const": not option.default}
    by_kind: dict[str, dict[str, Any]] = {
        "text": {"choices": None if option.metavar else option.choices},
        "int": {"type": int},
        "float": {"type": float},
        "names": {"action": _ExtendNames, "nargs": "+"},
        "repeated": {"action": "append"},
    }
    return {"metavar": option.metavar} | by_kind[option.kind]


def add_names(
    parser: argparse._ActionsContainer,
    flag: str,
    help: str,
    *,
    dest: str | None = None,
    metavar: str = "NAME",
) -> None:
    """Adds a flag that takes names: repeated, separated by commas, or both. Absent, it is None."""
    parser.add_argument(
        flag, action=_ExtendNames, nargs="+", metavar=metavar, help=help, dest=dest or None
    )


class _ExtendNames(argparse.Action):
    def __call__(self, parser, namespace, values, option_string=None) -> None:  # type: ignore[no-untyped-def]
        names = [name.strip() for value in values for name in value.split(",")]
        setattr(namespace, self.dest, [*(getattr(namespace, self.dest) or []), *names])


def keywords(args: argparse.Namespace) -> dict[str, Any]:
    """The flags that were given, as the library's keyword arguments."""
    ours = ("command", "run", "verbose", "log_format", "beam_options")
    given = {n: value for n, value in vars(args).items() if n not in ours and value is not None}
    return given | ({"headers": dict(given["headers"])} if "headers" in given else {})


def add_input(parser: argparse.ArgumentParser, more: str = "") -> None:
    """Adds the flag that names the files to read."""
    parser.add_argument(
        "--input",
        dest="inputs",
        action="extend",
        nargs="+",
        required=True,
        metavar="PATTERN",
        help="files, folders or globs of CSV, TSV, JSON Lines, Parquet or TFRecord" + more,
    )


def add_columns(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that say which columns come out."""
    add_names(parser, "--key", "columns that identify a row (default: the model's)", dest="keys")
    parser.add_argument(
        "--row-key", action="store_true", help="add the key row_key, made of file and record"
    )
    add_names(parser, "--keep", "more columns to copy to the output")
    add_names(parser, "--select", "the model's outputs to give (default: all)", metavar="OUTPUT")
    parser.add_argument(
        "--signature",
        metavar="NAME",
        help="the one to run (default: serving_default, else predict, else the only one)",
    )


def add_binary(parser: argparse._ActionsContainer) -> None:
    """Adds the flag that marks columns as bytes."""
    add_names(parser, "--binary", "columns to write as base64, beside those named *_bytes")


def add_batch_size(parser: argparse._ActionsContainer) -> None:
    """Adds the flag that fixes the batch size."""
    parser.add_argument(
        "--batch-size", type=int, metavar="N", help="rows a call of the model (default: adapts)"
    )


def add_reading(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that settle how a file is read."""
    group = parser.add_argument_group("input, where a file does not settle it")
    group.add_argument(
        "--input-format",
        choices=["csv", "tsv", "jsonl", "parquet", "tfrecord"],
        help="the format of every file",
    )
    group.add_argument("--header-names", metavar="A,B", help="the columns of CSV with no header")
    group.add_argument("--delimiter", metavar="C", help="such as ';', 'tab', or ', ' with a blank")
    group.add_argument("--decimal", metavar="C", help="the decimal mark: '.' or ','")
    group.add_argument("--encoding", metavar="E", help="such as utf-8, cp1252 or shift_jis")
    group.add_argument("--skip-rows", type=int, metavar="N", help="lines to skip before the header")


def add_connection(parser: argparse.ArgumentParser, *, retry_for: int) -> None:
    """Adds the flags for a model on a server."""
    group = parser.add_argument_group("a served model")
    group.add_argument(
        "--features-from",
        metavar="EXPORT",
        help="a local copy of the model, from which to learn its tf.Example features",
    )
    group.add_argument("--timeout", type=float, metavar="S", help="for one request (default: 30)")
    group.add_argument(
        "--retry-for",
        type=float,
        metavar="S",
        help=f"how long to wait for a server that is down (default: {retry_for})",
    )
    group.add_argument(
        "--header",
        dest="headers",
        action="append",
        type=_header,
        metavar="NAME:VALUE",
        help="a header to send with each request",
    )
    group.add_argument("--ca-file", metavar="PEM", help="the certificates to trust")
    group.add_argument("--cert-file", metavar="PEM", help="a certificate to show the server")
    group.add_argument("--key-file", metavar="PEM", help="that certificate's private key")


def _header(text: str) -> tuple[str, str]:
    name, colon, value = text.partition(":")
    if not colon:
        raise argparse.ArgumentTypeError("write it as NAME:VALUE")
    return name.strip(), value.strip()
