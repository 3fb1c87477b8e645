"""A job's output folder: the names in it, and who may write there."""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from keyed_estimator.batch import storage
from keyed_estimator.batch.manifest import FORMAT_VERSION, Receipt, StoredFile
from keyed_estimator.core.errors import UsageError, quoted

MANIFEST, SUCCESS = "_manifest.json", "_SUCCESS"
ERRORS, STATE = "_errors", "_job"
PLAN, ATTEMPT = f"{STATE}/plan.json", f"{STATE}/attempt"


def part_name(split: int, splits: int, output_format: str) -> str:
    """The file of a split's predictions."""
    return f"predictions-{split:05}-of-{splits:05}.{output_format}"


def errors_name(split: int, splits: int) -> str:
    """The file of a split's failed rows."""
    return f"{ERRORS}/errors-{split:05}-of-{splits:05}.jsonl"


def receipt_name(split: int) -> str:
    """The file of a split's receipt."""
    return f"{STATE}/receipt-{split:05}.json"


def names_in(plan: dict[str, Any]) -> list[str]:
    """Every file that a job may have written, in an order in which they can safely be removed."""
    splits, output_format = len(plan["splits"]), plan["options"]["output_format"]
    names = [SUCCESS, ATTEMPT, *map(receipt_name, range(splits))]
    names += [part_name(split, splits, output_format) for split in range(splits)]
    return [MANIFEST, *names, *(errors_name(split, splits) for split in range(splits)), PLAN]


@dataclass(frozen=True)
class OutputFolder:
    """The folder at `root`, which need not exist."""

    root: str

    def path(self, name: str) -> str:
        """The path of a file in the folder."""
        return storage.join(self.root, name)

    def names(self) -> set[str]:
        """The files that are there now, but for temporary ones."""
        paths = (file.path for file in storage.files_below(self.root))
        return {self._name(path) for path in paths if not self._is_temporary(path)}

    def create(self, name: str) -> contextlib.AbstractContextManager[storage.Checksummed]:
        """A file that appears whole or not at all."""
        return storage.replacing(self.path(name), self.path(STATE))

    def write(self, name: str, content: Any) -> None:
        """Stores JSON, or an empty file for None."""
        with self.create(name) as file:
            file.write(b"" if content is None else json.dumps(content, indent=1).encode() + b"\n")

    def read(self, name: str) -> Any:
        """Stored JSON, or None if the file is absent or holds none."""
        try:
            path = self.path(name)
            return json.loads(storage.read_bytes(path)) if storage.exists(path) else None
        except (FileNotFoundError, ValueError):
            return None

    def read_plan(self, *names: str) -> dict[str, Any] | None:
        """The plan of the job that wrote here. A manifest holds the plan too."""
        for name in names or (PLAN, MANIFEST):
            plan = self.read(name)
            if isinstance(plan, dict) and plan.get("format_version", 0) > FORMAT_VERSION:
                raise UsageError(
                    f"{self.path(name)} has format version {plan['format_version']}, and this "
                    f"release reads up to {FORMAT_VERSION}. Upgrade keyed-estimator."
                )
            if isinstance(plan, dict) and {"format_version", "splits", "options"} <= set(plan):
                return plan
        return None

    def check_free(self, *, resume: bool, overwrite: bool) -> dict[str, Any] | None:
        """Refuses a folder that is in use. Returns the plan of an earlier job there, if any."""
        if resume and overwrite:
            raise UsageError("--resume and --overwrite contradict each other. Choose one.")
        if storage.is_local(self.root) and os.path.isfile(self.root):
            raise UsageError(f"The output {self.root} is a file. Pass a folder as --output.")
        earlier = self.read_plan()
        if earlier and not (resume or overwrite):
            raise UsageError(
                f"{self.root} holds an earlier job. Pass --resume to go on with it, "
                "--overwrite to replace it, or another --output."
            )
        if not earlier and not overwrite and (names := self.names()):
            raise UsageError(
                f"{self.root} already holds {quoted(sorted(names), limit=3)}. Pass another "
                "--output, or --overwrite to write beside these files, which stay."
            )
        return earlier

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps a second job out of a local folder. The lock ends with the process."""
        if not storage.is_local(self.root) or os.name != "posix":
            yield
            return
        import fcntl

        try:
            os.makedirs(self.root, exist_ok=True)
            descriptor = os.open(self.root, os.O_RDONLY)
        except OSError as error:
            raise UsageError(f"Cannot make the output {self.root}: {error.strerror}.") from error
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UsageError(
                    f"Another job is writing to {self.root}. Wait, or pass another --output."
                ) from None
            except OSError:
                pass  # Some network file systems have no locks.
            yield
        finally:
            os.close(descriptor)

    def start(self, plan: dict[str, Any], earlier: dict[str, Any] | None) -> None:
        """Removes what an earlier job wrote, and nothing else, and stores the new plan."""
        present, old = self.names(), names_in(earlier) if earlier else []
        if foreign := present.intersection(names_in(plan)).difference(old):
            raise UsageError(
                f"{self.root} holds {quoted(sorted(foreign), limit=3)}, which no job wrote and "
                "this one would replace. Move those files, or pass another --output."
            )
        storage.delete(self.path(name) for name in old if name in present)
        self.write(PLAN, plan)

    def write_receipt(self, receipt: Receipt) -> None:
        """Marks a split as done."""
        self.write(receipt_name(receipt.split), asdict(receipt))

    def receipts(self, splits: int) -> dict[int, Receipt]:
        """The receipts that are stored, by split."""
        present = self.names()
        names = [name for split in range(splits) if (name := receipt_name(split)) in present]
        receipts = map(Receipt.from_json, filter(None, map(self.read, names)))
        return {receipt.split: receipt for receipt in receipts}

    def damage(self, file: StoredFile) -> str | None:
        """How a file differs from the one that was written, if it does."""
        if not storage.exists(self.path(file.path)):
            return "it is missing"
        found = storage.checksum(self.path(file.path))
        if found.size != file.bytes:
            return f"it has {found.size} bytes, but had {file.bytes}"
        return None if found.crc32c == file.crc32c else "its checksum has changed"

    def sweep(self) -> None:
        """Removes the temporary files of workers that were stopped."""
        paths = (file.path for file in storage.files_below(self.path(STATE)))
        storage.delete(filter(self._is_temporary, paths))

    def _name(self, path: str) -> str:
        return path.removeprefix(self.root).lstrip("/")

    def _is_temporary(self, path: str) -> bool:
        return self._name(path).startswith(f"{STATE}/{storage.TEMPORARY_PREFIX}")
