"""Scores files on a served model in this process, with no Beam job and no output folder."""

import contextlib
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

from keyed_estimator.batch import plan as planning
from keyed_estimator.batch.inputs import find_inputs, short_names
from keyed_estimator.batch.manifest import Warnings
from keyed_estimator.batch.sources import column_types, open_sources, with_keys
from keyed_estimator.batch.worker import failed_rows, write_scored
from keyed_estimator.core.keys import Names, as_names
from keyed_estimator.formats.layout import Extent, ReadOptions
from keyed_estimator.formats.part import PartSpec
from keyed_estimator.formats.writers import error_lines, open_writer
from keyed_estimator.scoring.spec import ScoringSpec
from keyed_estimator.serving.protocol.address import Address


def query(
    url: str,
    inputs: Sequence[str],
    predictions: BinaryIO,
    *,
    keys: Names = None,
    keep: Names = None,
    row_key: bool = False,
    select: Names = None,
    binary: Names = None,
    batch_size: int | None = None,
    **options: Any,
) -> Iterator[str]:
    """Writes predictions as JSON Lines, in the input's order, and yields each error's JSON.

    Args:
        inputs: Files, folders and globs; "-" is standard input.
        options: Those of `ReadOptions` and of `RemoteModel`.
    """
    reading = ReadOptions(**{name: options.pop(name, None) for name in ReadOptions.__annotations__})
    warnings = Warnings()
    with contextlib.ExitStack() as stack:
        files = find_inputs([_saved_stdin(stack) if name == "-" else name for name in inputs])
        spec = ScoringSpec.of(
            str(Address.parse(url)),
            keys=keys,
            keep=keep,
            select=select,
            batch_size=batch_size,
            **options,
        )
        spec = with_keys(spec, spec.read_signature(), row_key)
        scorer = stack.enter_context(contextlib.closing(spec.open(warn=warnings.add)))
        mapping = scorer.mapping
        sources = open_sources(files, mapping, row_key, reading, warnings.add)
        types = column_types(mapping, sources, row_key)
        part = PartSpec("jsonl", types, mapping.keys, mapping.carried, as_names(binary, "--binary"))
        writer = open_writer(part, predictions, warnings.add)
        for source, name in zip(sources, short_names([file.path for file in files]), strict=True):
            split = planning.Split(0, source, name, Extent(), 0)
            for record, rows in planning.read_split(split, row_key, warn=warnings.add):
                for scored in scorer.score(rows):
                    write_scored(scored, part, writer)
                    failed = failed_rows(scored.rows, part, name, record + scored.start)
                    yield from error_lines(part, *failed).decode().split("\n")[:-1]


def _saved_stdin(stack: contextlib.ExitStack) -> str:
    """A file is read more than once, and a pipe cannot be."""
    path = f"{stack.enter_context(tempfile.TemporaryDirectory())}/stdin"
    with open(path, "wb") as file:
        shutil.copyfileobj(sys.stdin.buffer, file)
    return path
