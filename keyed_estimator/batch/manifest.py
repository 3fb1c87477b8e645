"""What a job stores of its work: a receipt for each split, and at the end a manifest."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from keyed_estimator.core.errors import UsageError

_log = logging.getLogger(__name__)

FORMAT_VERSION = 1


class Warnings(dict[str, str]):
    """One message of each kind, logged when it is first given."""

    def add(self, kind: str, message: str) -> None:
        if kind not in self:
            self[kind] = message
            _log.warning("%s", message)


@dataclass(frozen=True)
class StoredFile:
    """A file that a job wrote, by its path in the output folder."""

    path: str
    rows: int
    bytes: int
    crc32c: str


@dataclass(frozen=True)
class Receipt:
    """Proof that one split is done. It is written after the split's files.

    Attributes:
        failures: The count of failed rows, by code.
        warnings: One message of each kind.
    """

    split: int
    predictions: StoredFile
    errors: StoredFile | None = None
    failures: dict[str, int] = field(default_factory=dict)
    warnings: dict[str, str] = field(default_factory=dict)
    first_error: dict[str, Any] | None = None

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Receipt":
        """Reads what `dataclasses.asdict` gave."""
        files: dict[str, Any] = {
            n: stored[n] and StoredFile(**stored[n]) for n in ("predictions", "errors")
        }
        return cls(**stored | files)

    @property
    def files(self) -> list[StoredFile]:
        return [self.predictions, *filter(None, [self.errors])]

    @property
    def rows_in(self) -> int:
        return sum(file.rows for file in self.files)


@dataclass(frozen=True)
class ErrorBudget:
    """How many rows may fail: a count, or a percentage of all rows."""

    amount: float
    percent: bool

    @classmethod
    def parse(cls, max_errors: int | str) -> "ErrorBudget":
        match = re.fullmatch(r"(\d+)|(\d*\.?\d+)%", str(max_errors).strip())
        if not match or float(match[2] or 0) > 100:
            raise UsageError(
                f"--max-errors is {max_errors!r}. Give a count or a percentage, such as 10 or 0.5%."
            )
        return cls(float(match[1] or match[2]), match[2] is not None)

    def allows(self, failed: int, total: int) -> bool:
        return failed * 100 <= self.amount * total if self.percent else failed <= self.amount


@dataclass(frozen=True)
class JobResult:
    """The outcome of a job that ran to its end. `rows_in == rows_predicted + rows_failed`.

    Attributes:
        status: "succeeded", or "too_many_bad_rows".
        failures: The count of failed rows, by code.
        parts, error_parts: The paths of the files written.
        rows_resumed: Those of `rows_in` that an earlier run had done.
        seconds: The length of this run.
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


def totals(receipts: Sequence[Receipt], budget: ErrorBudget) -> dict[str, Any]:
    """The members that a manifest and a `JobResult` share."""
    failures = sum((Counter(receipt.failures) for receipt in receipts), Counter())
    predicted, failed = sum(receipt.predictions.rows for receipt in receipts), failures.total()
    return {
        "status": "succeeded" if budget.allows(failed, predicted + failed) else "too_many_bad_rows",
        "rows_in": predicted + failed,
        "rows_predicted": predicted,
        "rows_failed": failed,
        "failures": dict(sorted(failures.items())),
    }
