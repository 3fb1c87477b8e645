"""What a job records of its work: a receipt for each split, and a result at the end."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from keyed_estimator.core.errors import TooManyBadRowsError

FORMAT_VERSION = 2


class StrictModeError(TooManyBadRowsError):
    """A job with `strict=True` wrote every row, but warned about its data or results."""


@dataclass(frozen=True)
class StoredFile:
    """A file that a job wrote, by its path in the output folder."""

    path: str
    rows: int
    bytes: int
    crc32c: str

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "StoredFile":
        return cls(*(stored[field.name] for field in fields(cls)))


@dataclass(frozen=True)
class Receipt:
    """The record that one split is done. It is written after the split's files.

    Attributes:
        failures: The count of failed rows, by code.
        warnings: One message of each kind.
        findings: The split's `Findings`, as JSON.
    """

    split: int
    predictions: StoredFile
    errors: StoredFile | None = None
    failures: dict[str, int] = field(default_factory=dict)
    warnings: dict[str, str] = field(default_factory=dict)
    first_error: dict[str, Any] | None = None
    findings: dict[str, Any] | None = None

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Receipt":
        files: dict[str, Any] = {
            n: stored[n] and StoredFile.from_json(stored[n]) for n in ("predictions", "errors")
        }
        return cls(**stored | files)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def files(self) -> list[StoredFile]:
        return [self.predictions, *filter(None, [self.errors])]

    @property
    def rows_in(self) -> int:
        return sum(file.rows for file in self.files)


@dataclass(frozen=True)
class JobResult:
    """The outcome of a job that ran to its end. `rows_in == rows_predicted + rows_failed`.

    Attributes:
        output: The folder that holds the manifest and the parts.
        status: "succeeded", "too_many_bad_rows", or "warned" if `strict` refused the result.
        failures: The count of failed rows, by code.
        parts, error_parts: The paths of the files written.
        rows_resumed: How many of `rows_in` an earlier run had done.
        seconds: The duration of this run.
        health: For each feature, the rows with no value (`missing`). For one with a vocabulary,
            also the values outside it (`unknown`) and the commonest of those (`top_unknown`).
        row_check: What scoring rows together and alone showed about the model.
        optimizations: The ways in which the graph was run faster than as exported.
    """

    output: str
    status: str
    rows_in: int
    rows_predicted: int
    rows_failed: int
    failures: dict[str, int]
    parts: list[str]
    error_parts: list[str]
    warnings: list[str]
    rows_resumed: int
    seconds: float
    health: dict[str, dict[str, Any]] = field(default_factory=dict)
    row_check: dict[str, Any] = field(default_factory=dict)
    optimizations: list[str] = field(default_factory=list)
