"""Checks a finished job by reading its inputs and its output again."""

import contextlib
import io
import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keyed_estimator.batch import storage
from keyed_estimator.batch.folder import ERRORS, MANIFEST, PLAN, OutputFolder
from keyed_estimator.batch.manifest import StoredFile
from keyed_estimator.batch.plan import Split, read_split, splits_of
from keyed_estimator.batch.sources import ROW_KEY
from keyed_estimator.core import arrays
from keyed_estimator.core.errors import KeyedEstimatorError, UsageError
from keyed_estimator.core.rows import Columns, take
from keyed_estimator.core.values import JSON, from_json, to_json, values_of
from keyed_estimator.formats.layout import Extent, ReadOptions, Wanted, ignore_warning
from keyed_estimator.formats.part import PartSpec
from keyed_estimator.formats.safe_polars import pl
from keyed_estimator.formats.source import Opener, Source
from keyed_estimator.formats.writers import open_writer

_ESCAPED = re.compile(rb'["\\\x00-\x1f]')
_MOST_NAMED = 20
_KEYS_A_PASS = 5_000_000


@dataclass
class Finding:
    """How often something was found, and the first keys that it was found for."""

    count: int = 0
    keys: list[dict[str, Any]] = field(default_factory=list)

    def __bool__(self) -> bool:
        return self.count > 0


@dataclass
class Report:
    """What `verify` found. The counts are of the rows that it read.

    Attributes:
        missing: Input rows with neither a prediction nor an error.
        extra: Predictions beyond those that the input accounts for.
        duplicates: Keys with more than one prediction. Where the input repeats them too, that is
            no fault; where it does not, they are also `extra`.
        damaged: Files that are absent, changed or out of place, each with what is wrong.
    """

    rows_in: int = 0
    rows_predicted: int = 0
    rows_failed: int = 0
    missing: Finding = field(default_factory=Finding)
    extra: Finding = field(default_factory=Finding)
    duplicates: Finding = field(default_factory=Finding)
    damaged: dict[str, str] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        """Whether every input row came out exactly once."""
        return not (self.missing or self.extra or self.damaged)


def verify(output: str | os.PathLike[str]) -> Report:
    """Compares the keys of a job's inputs with those of its output, a split at a time.

    It needs no model. Memory does not grow with the job: keys wait in temporary files.

    Raises:
        UsageError: No job has written to `output`.
    """
    folder = OutputFolder(storage.absolute(output))
    manifest = folder.read_plan(MANIFEST)
    if manifest is None:
        if folder.read_plan(PLAN) is None and not storage.exists(folder.path(MANIFEST)):
            raise UsageError(f"{folder.root} has no {MANIFEST}. Pass the --output of a job.")
        return Report(damaged={MANIFEST: "it is missing or unreadable; --resume finishes the job"})
    with tempfile.TemporaryDirectory() as scratch:
        return _Verifier(folder, manifest, scratch).run()


class _Verifier:
    def __init__(self, folder: OutputFolder, manifest: dict[str, Any], scratch: str) -> None:
        self._folder, self._manifest, self._scratch = folder, manifest, scratch
        self._options = manifest["options"]
        self._keys = tuple(self._options["keys"])
        self._report = Report()

    def run(self) -> Report:
        report, manifest = self._report, self._manifest
        self._check_files()
        sources = [self._source(file) for file in manifest["inputs"]]
        errors = {part["split"]: part["path"] for part in manifest["error_parts"]}
        for split in splits_of(manifest, sources):  # type: ignore[arg-type]
            failed = self._failed_records(errors.get(split.index))
            found = self._part_keys(manifest["parts"][split.index]["path"])
            report.rows_predicted += len(found)
            report.rows_failed += len(failed)
            pl.DataFrame({"key": found}).write_ipc(f"{self._scratch}/{split.index}.arrow")
            if split.source is not None:
                with self._noting(split.source.path):
                    self._compare(self._expected_keys(split, failed), found)
        self._find_duplicates()
        for name in "rows_in", "rows_predicted", "rows_failed":
            if report.ok and getattr(report, name) != manifest[name]:
                report.damaged[MANIFEST] = f"its {name} is not the {getattr(report, name)} found"
        return report

    def _check_files(self) -> None:
        listed = [*self._manifest["parts"], *self._manifest["error_parts"]]
        for part in listed:
            stored = StoredFile(part["path"], part["rows"], part["bytes"], part["crc32c"])
            if damage := self._folder.damage(stored):
                self._report.damaged[stored.path] = damage
        inputs = {file["path"] for file in self._manifest["inputs"]}
        for name in sorted(self._folder.names() - {part["path"] for part in listed}):
            if name.startswith(("predictions-", ERRORS)) and self._folder.path(name) not in inputs:
                self._report.damaged[name] = "the manifest does not list it"

    def _source(self, file: dict[str, Any]) -> Source | None:
        path, now = file["path"], storage.match(file["path"])
        if [info.size for info in now] != [file["size"]]:
            self._report.damaged[path] = "this input has changed" if now else "this input is gone"
            return None
        options = ReadOptions(**{name: self._options[name] for name in ReadOptions.__annotations__})
        made = (ROW_KEY,) * self._options["row_key"]
        # The model's columns are named too, since the header is the row that has most of them.
        keys = tuple(key for key in self._keys if key not in made)
        wanted = Wanted(keys, hints=tuple(self._manifest["columns"]))
        with self._noting(path):
            return Source.sniff(storage.open_file, path, options, wanted, ignore_warning)
        return None

    def _failed_records(self, name: str | None) -> np.ndarray:
        records: list[int] = []
        if name:
            with self._noting(name):
                for columns in self._read(
                    storage.open_file, self._folder.path(name), "jsonl", ["record"]
                ):
                    records += [r for r in values_of(columns["record"]) if isinstance(r, int)]
        return np.array(records, np.int64)

    def _part_keys(self, name: str) -> pa.Array:
        keys: list[pa.Array] = []
        with self._noting(name):
            keys.extend(self._read_keys(storage.open_file, self._folder.path(name)))
        return _joined(keys)

    def _expected_keys(self, split: Split, failed: np.ndarray) -> pa.Array:
        """The keys that the part should have, spelled as the part would: written and read back."""
        options, types = self._options, split.source.layout.types
        spec = PartSpec(
            options["output_format"],
            {key: types.get(key, pa.string()) for key in self._keys},
            self._keys,
            self._keys,
            tuple(name for name in options["binary"] if name in self._keys),
            options["spreadsheet_safe"],
        )
        written = io.BytesIO()
        with contextlib.closing(open_writer(spec, written, ignore_warning)) as writer:
            for record, rows in read_split(split, options["row_key"]):
                self._report.rows_in += rows.size
                good = np.flatnonzero(~np.isin(np.arange(record, record + rows.size), failed))
                writer.write(take({key: rows.column(key) for key in self._keys}, good))
        return _joined(list(self._read_keys(lambda _: io.BytesIO(written.getvalue()), "")))

    def _read_keys(self, open_: Opener, path: str) -> Iterator[pa.Array]:
        """Each row's key as one JSON text."""
        for columns in self._read(open_, path, self._options["output_format"], self._keys):
            yield pc.binary_join_element_wise(*map(_key_texts, columns.values()), ",")

    def _read(
        self, open_: Opener, path: str, format_: str, names: Sequence[str]
    ) -> Iterator[Columns]:
        options = ReadOptions(format_, delimiter=",", encoding="utf-8", skip_rows=0)
        source = Source.sniff(open_, path, options, Wanted(tuple(names)), ignore_warning)
        for rows in source.read(open_, Extent(), ignore_warning):
            yield take({name: rows.column(name) for name in names}, rows.failures.others(rows.size))

    def _compare(self, expected: pa.Array, found: pa.Array) -> None:
        if expected != found:
            wanted, got = Counter(expected.to_pylist()), Counter(found.to_pylist())
            self._note(self._report.missing, list(wanted - got), (wanted - got).total())
            self._note(self._report.extra, list(got - wanted), (got - wanted).total())

    def _find_duplicates(self) -> None:
        keys = pl.scan_ipc([os.path.join(self._scratch, n) for n in os.listdir(self._scratch)])
        passes = self._report.rows_predicted // _KEYS_A_PASS + 1
        for share in range(passes):
            some = keys.filter(pl.col("key").hash() % passes == share).collect(engine="streaming")
            repeated = some.filter(pl.col("key").is_duplicated())["key"].unique().sort()
            self._note(self._report.duplicates, repeated[:_MOST_NAMED].to_list(), len(repeated))

    def _note(self, finding: Finding, keys: list[str], count: int) -> None:
        finding.count += count
        for key in keys[: _MOST_NAMED - len(finding.keys)]:
            finding.keys.append(dict(zip(self._keys, from_json(f"[{key}]"), strict=True)))

    @contextlib.contextmanager
    def _noting(self, name: str) -> Iterator[None]:
        try:
            yield
        except KeyedEstimatorError as error:
            self._report.damaged.setdefault(name, str(error))


def _key_texts(column: pa.Array) -> pa.Array:
    if column.type == JSON:
        return column.storage.fill_null("null")
    if pa.types.is_integer(column.type):
        return column.cast(pa.string()).fill_null("null")
    text, not_text = arrays.as_text(column)
    if (
        text.type == pa.string()
        and not not_text.size
        and not _ESCAPED.search(arrays.text_bytes(text))
    ):
        return pc.binary_join_element_wise('"', text, '"', "").fill_null("null")
    values = (arrays.text_or_bytes(v) if isinstance(v, bytes) else v for v in column.to_pylist())
    return pa.array(map(to_json, values), pa.string())


def _joined(keys: list[pa.Array]) -> pa.Array:
    return pa.concat_arrays([pa.array([], pa.string()), *keys])
