"""Plans a job: its splits, and the description by which a later run knows it again."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keyed_estimator.batch import storage
from keyed_estimator.batch.folder import OutputFolder
from keyed_estimator.batch.inputs import short_names
from keyed_estimator.batch.manifest import FORMAT_VERSION
from keyed_estimator.batch.sources import ROW_KEY, in_threads, wanted_columns
from keyed_estimator.batch.storage import FileInfo
from keyed_estimator.core.errors import UsageError, quoted
from keyed_estimator.core.rows import Rows
from keyed_estimator.formats.layout import Extent, ReadOptions, Warn, ignore_warning
from keyed_estimator.formats.part import PartSpec
from keyed_estimator.formats.source import Opener, Source
from keyed_estimator.scoring.mapping import ColumnMapping
from keyed_estimator.scoring.spec import ScoringSpec

# A split is what a crash loses, and what makes one part.
_MOST_SPLIT_BYTES = 32 << 20
_LEAST_SPLIT_BYTES = 4 << 10


@dataclass(frozen=True)
class Split:
    """One unit of work.

    Attributes:
        name: Its file's path below the folder that the inputs share.
        weight: About how many of the file's bytes it has.
    """

    index: int
    source: Source
    name: str
    extent: Extent
    weight: int


@dataclass(frozen=True)
class Job:
    """What a worker needs to know, beside its split.

    Attributes:
        row_key: Whether the job makes the key `row_key`.
        probes: Splits from all over the input, to try before giving up on a job whose rows fail.
            With none, it never gives up.
        attempt: Names this run, so that a worker can see that it was called off.
    """

    model: ScoringSpec
    mapping: ColumnMapping
    part: PartSpec
    folder: OutputFolder
    row_key: bool = False
    batch_size: int | None = None
    beam_options: tuple[str, ...] = ()
    splits: int = 0
    probes: tuple[Split, ...] = ()
    attempt: str = ""


def read_split(
    split: Split, row_key: bool, open_: Opener = storage.open_file, warn: Warn = ignore_warning
) -> Iterator[tuple[int, Rows]]:
    """The split's rows, with the number of each batch's first record."""
    record = split.extent.first_record
    for rows in split.source.read(open_, split.extent, warn):
        if row_key:
            records = pa.array(np.arange(record, record + rows.size)).cast(pa.string())
            rows.columns[ROW_KEY] = pc.binary_join_element_wise(split.name, records, ":")
        yield record, rows
        record += rows.size


def count_pieces(files: Sequence[FileInfo], workers: int, split_size: int | None) -> list[int]:
    """The splits to aim for in each file: of like size, and a like number for each worker."""
    total = sum(file.size for file in files)
    if split_size is None:
        rounds = max(1, math.ceil(total / workers / _MOST_SPLIT_BYTES))
        split_size = max(math.ceil(total / workers / rounds), _LEAST_SPLIT_BYTES)
    return [math.ceil(file.size / split_size) for file in files]


def describe_job(job: Job, files: Sequence[FileInfo], options: ReadOptions) -> dict[str, Any]:
    """All that decides what the rows of the output are, as it is stored."""
    mapping, part = job.mapping, job.part
    description = {
        "format_version": FORMAT_VERSION,
        "model": {
            "path": job.model.model,
            "signature": mapping.signature.name,
            "tags": job.model.options.tags,
            "fingerprint": job.model.fingerprint,
        },
        "inputs": [file._asdict() for file in files],
        "columns": wanted_columns(mapping, job.row_key).names,
        "options": {
            "keys": mapping.keys,
            "keep": mapping.keep,
            "row_key": job.row_key,
            "select": mapping.options.select,
            "output_format": part.format,
            "binary": part.binary,
            "spreadsheet_safe": part.spreadsheet_safe,
            **asdict(options),
        },
    }
    return json.loads(json.dumps(description))


def plan_splits(
    files: Sequence[FileInfo], sources: Sequence[Source], pieces: Sequence[int]
) -> list[dict[str, Any]]:
    """Finds the splits, as they are stored. A file that is divided is read through for this."""
    extents = in_threads(
        lambda i: sources[i].split(storage.open_file, files[i].size, pieces[i]), range(len(files))
    )
    return [{"input": i, **extent._asdict()} for i, found in enumerate(extents) for extent in found]


def splits_of(plan: dict[str, Any], sources: Sequence[Source]) -> list[Split]:
    """The stored splits, ready to be read."""
    names = short_names([file["path"] for file in plan["inputs"]])
    counts = [0] * len(names)
    for stored in plan["splits"]:
        counts[stored["input"]] += 1
    return [
        Split(
            index,
            sources[(position := stored["input"])],
            names[position],
            Extent(**{name: stored[name] for name in Extent._fields}),
            plan["inputs"][position]["size"] // counts[position],
        )
        for index, stored in enumerate(plan["splits"])
    ]


def check_unchanged(earlier: dict[str, Any], now: dict[str, Any]) -> None:
    """Refuses to resume a job that would give other rows than it began with."""
    before, after = earlier["model"], now["model"]
    moved = bool(after["fingerprint"]) and before["fingerprint"] == after["fingerprint"]
    changes = []
    if before != (after | {"path": before["path"]} if moved else after):
        changes.append(
            f"the model, which was signature {before['signature']!r} of {before['path']}"
        )
    old, new = ({file["path"]: file for file in plan["inputs"]} for plan in (earlier, now))
    if paths := sorted(path for path in old | new if old.get(path) != new.get(path)):
        changes.append(f"the input {quoted(paths, limit=3)}")
    for name, value in earlier["options"].items():
        if now["options"][name] != value:
            flag = "--key" if name == "keys" else "--" + name.replace("_", "-")
            changes.append(f"the option {flag}, which was {json.dumps(value)}")
    if changes:
        raise UsageError(
            f"Cannot resume, because these have changed: {'; '.join(changes)}. "
            "Restore them, or pass --overwrite to start again."
        )


def with_splits(job: Job, splits: Sequence[Split], *, may_give_up: bool, attempt: str) -> Job:
    """The job, ready to run."""
    spread = {len(splits) - 1, *range(0, len(splits), math.ceil(len(splits) / 7))}
    probes = tuple(splits[index] for index in sorted(spread)) if may_give_up else ()
    return replace(job, splits=len(splits), probes=probes, attempt=attempt)
