"""Matches the columns of input files to a signature, before any row is scored."""

from collections.abc import Callable, Iterable, Sequence
from multiprocessing.pool import ThreadPool
from typing import TypeVar

import pyarrow as pa

from keyed_estimator.batch import storage
from keyed_estimator.batch.storage import FileInfo
from keyed_estimator.core.errors import UsageError, quoted
from keyed_estimator.core.keys import as_names
from keyed_estimator.core.signature import Signature
from keyed_estimator.formats.csv.reader import CsvLayout
from keyed_estimator.formats.jsonl.reader import JsonLayout
from keyed_estimator.formats.layout import ReadOptions, Wanted, Warn
from keyed_estimator.formats.source import Source
from keyed_estimator.scoring.mapping import ColumnMapping, Names

ROW_KEY = "row_key"

_FILES_AT_ONCE = 8

_NO_COLUMN_HINTS: dict[type, str] = {
    CsvLayout: "If the header is absent or misread, pass --header-names or --delimiter.",
    JsonLayout: "If the rows are a list inside an object, take them out, as with jq -c '.NAME[]'.",
}

_In = TypeVar("_In")
_Out = TypeVar("_Out")


def wire(
    signature: Signature, keys: Names, row_key: bool, keep: Names, select: Names
) -> ColumnMapping:
    """How rows from files meet the signature. Files keep no order, so there must be a key."""
    keys = as_names(keys, "--key") or signature.keys
    keys += (ROW_KEY,) * (row_key and ROW_KEY not in keys)
    if not keys:
        raise UsageError(
            f"Signature {signature.name!r} has no key of its own. Name the column that identifies "
            "a row with --key, or pass --row-key to use each row's file and position."
        )
    return ColumnMapping.of(signature, keys=keys, keep=keep, select=select)


def wanted_columns(mapping: ColumnMapping, row_key: bool) -> Wanted:
    """What must be read from each file."""
    made = (ROW_KEY,) * row_key
    example_input = mapping.signature.example_input
    return Wanted(
        carried=tuple(name for name in mapping.carried if name not in made),
        dtypes={name: dtype for name, dtype in mapping.column_dtypes.items() if name not in made},
        examples=example_input is not None and len(mapping.signature.inputs) == 1,
        hints=(example_input,) if example_input else (),
    )


def open_sources(
    files: Sequence[FileInfo],
    mapping: ColumnMapping,
    row_key: bool,
    options: ReadOptions,
    warn: Warn,
) -> list[Source]:
    """Looks at the start of each file, and refuses one that cannot feed the model."""
    wanted = wanted_columns(mapping, row_key)
    sources = in_threads(
        lambda f: Source.sniff(storage.open_file, f.path, options, wanted, warn), files
    )
    for source in sources:
        if source.layout.columns is None:
            continue
        try:
            absent = mapping.check_columns(
                (*source.layout.columns, *[ROW_KEY] * row_key), source.path
            )
        except UsageError as error:
            hint = _NO_COLUMN_HINTS.get(type(source.layout))
            if hint and set(source.layout.columns).isdisjoint(wanted.names):
                raise UsageError(f"{error} {hint}") from None
            raise
        if absent:
            message = (
                f"{source.path} has no column {quoted(absent)}, so the model's default applies."
            )
            warn(f"absent {absent}", message)
    return sources


def column_types(
    mapping: ColumnMapping, sources: Sequence[Source], row_key: bool
) -> dict[str, pa.DataType]:
    """The output's columns. A carried one has the type that it first shows in the input."""
    types = {}
    for name in mapping.carried:
        shown = (source.layout.types.get(name, pa.null()) for source in sources)
        types[name] = next((type_ for type_ in shown if type_ != pa.null()), pa.null())
    types |= {ROW_KEY: pa.string()} if row_key else {}
    return types | {name: mapping.output_type(name) for name in mapping.outputs}


def in_threads(work: Callable[[_In], _Out], items: Iterable[_In]) -> list[_Out]:
    """Works on several files at once, since remote ones are mostly waited for."""
    with ThreadPool(_FILES_AT_ONCE) as pool:  # Unlike an executor's, its threads let Ctrl-C exit.
        return list(pool.imap(work, items))
