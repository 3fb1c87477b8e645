"""Matches the columns of input files to a signature, before any row is scored."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from multiprocessing.pool import ThreadPool
from typing import TypeVar

import pyarrow as pa

from keyed_estimator.batch import storage
from keyed_estimator.batch.storage import FileInfo
from keyed_estimator.core.columns import Wanted
from keyed_estimator.core.errors import UsageError
from keyed_estimator.core.signature import Signature
from keyed_estimator.formats.csv.reader import CsvLayout
from keyed_estimator.formats.jsonl.reader import JsonLayout
from keyed_estimator.formats.layout import ReadOptions, Warn
from keyed_estimator.formats.source import Source
from keyed_estimator.scoring.mapping import ColumnMapping
from keyed_estimator.scoring.spec import ScoringSpec

ROW_KEY = "row_key"

_FILES_AT_ONCE = 8

_NO_COLUMN_HINTS: dict[type, str] = {
    CsvLayout: "If the header is absent or misread, pass --header-names or --delimiter.",
    JsonLayout: "If the rows are a list inside an object, take them out, as with jq -c '.NAME[]'.",
}

_In = TypeVar("_In")
_Out = TypeVar("_Out")


def with_keys(spec: ScoringSpec, signature: Signature, row_key: bool) -> ScoringSpec:
    """How rows from files meet the signature. Files keep no order, so there must be a key."""
    keys = spec.options.keys or signature.keys
    keys += (ROW_KEY,) * (row_key and ROW_KEY not in keys)
    if not keys:
        raise UsageError(
            f"Signature {signature.name!r} has no key of its own. Name the column that identifies "
            "a row with --key, or pass --row-key to use each row's file and position."
        )
    return spec.with_options(keys=keys)


def wanted_columns(mapping: ColumnMapping, row_key: bool) -> Wanted:
    """What must be read from each file."""
    made = (ROW_KEY,) * row_key
    wanted = mapping.wanted
    return replace(
        wanted,
        carried=tuple(n for n in wanted.carried if n not in made),
        dtypes={n: t for n, t in wanted.dtypes.items() if n not in made},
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
        present = (*source.layout.columns, *[ROW_KEY] * row_key)
        try:
            mapping.check_columns(present, source.path)
        except UsageError as error:
            hint = _NO_COLUMN_HINTS.get(type(source.layout))
            if hint and set(source.layout.columns).isdisjoint(wanted.names):
                raise UsageError(f"{error} {hint}") from None
            raise
        mapping.warn_of_absent(present, warn, source.path if len(sources) > 1 else "The input")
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
    return types | mapping.outputs.types()


def in_threads(work: Callable[[_In], _Out], items: Iterable[_In]) -> list[_Out]:
    """Works on several files at once, since remote ones are mostly waited for."""
    with ThreadPool(_FILES_AT_ONCE) as pool:  # Unlike an executor's, its threads let Ctrl-C exit.
        return list(pool.imap(work, items))
