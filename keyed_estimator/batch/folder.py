"""A job's output folder: the names in it, and who may write there."""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from keyed_estimator import storage
from keyed_estimator.batch.manifest import FORMAT_VERSION, Receipt, StoredFile
from keyed_estimator.batch.plan import Plan
from keyed_estimator.core.errors import UsageError, quoted
from keyed_estimator.storage.files import in_threads

MANIFEST, SUCCESS = "_manifest.json", "_SUCCESS"
ERRORS, STATE = "_errors", "_job"
PLAN, ATTEMPT = f"{STATE}/plan.json", f"{STATE}/attempt"
_RECEIPT, _COUNT = f"{STATE}/receipt-", f"{STATE}/count-"


def part_name(split: int, splits: int, output_format: str) -> str:
    """Returns the file of a split's predictions."""
    return f"predictions-{split:05}-of-{splits:05}.{output_format}"


def errors_name(split: int, splits: int) -> str:
    """Returns the file of a split's failed rows."""
    return f"{ERRORS}/errors-{split:05}-of-{splits:05}.jsonl"


def receipt_name(split: int) -> str:
    """Returns the file of a split's receipt."""
    return f"{_RECEIPT}{split:05}.json"


def count_name(attempt: str, task: int) -> str:
    """Returns the file in which a cluster's worker leaves the result of a `CountTask`."""
    return f"{_COUNT}{attempt}-{task:05}.json"


def names_in(plan: Plan) -> list[str]:
    """Returns every file that a job may have written, in a safe order for removing them."""
    count, output_format = len(plan.splits), plan.options.writing.output_format
    names = [SUCCESS, MANIFEST, *map(receipt_name, range(count))]
    names += [part_name(split, count, output_format) for split in range(count)]
    return [*names, *(errors_name(split, count) for split in range(count)), PLAN]


@dataclass(frozen=True)
class OutputFolder:
    """The folder at `root`, which need not exist."""

    root: str

    def path(self, name: str) -> str:
        """Returns the path of a file in the folder."""
        return storage.join(self.root, name)

    def sizes(self, subfolder: str = "") -> dict[str, int]:
        """Returns the size of each file that is there now, by its name in the folder."""
        files = storage.files_below(self.path(subfolder) if subfolder else self.root)
        return {storage.relative(file.path, self.root): file.size for file in files}

    def has(self, name: str) -> bool:
        return storage.file_info(self.path(name)) is not None

    def create(self, name: str) -> contextlib.AbstractContextManager[storage.Checksummed]:
        """Writes a file that appears whole or not at all."""
        return storage.replacing(self.path(name), self.path(STATE))

    def write(self, name: str, content: Any) -> None:
        """Stores JSON, or an empty file for None."""
        # Indenting is slow, and a list of many thousand inputs is not for reading by eye.
        text = json.dumps(content)
        text = json.dumps(content, indent=1) if len(text) < 1 << 20 else text
        with self.create(name) as file:
            file.write(b"" if content is None else f"{text}\n".encode())

    def read(self, name: str) -> Any:
        """Returns stored JSON, or None if the file is absent or holds none."""
        try:
            return json.loads(storage.read_bytes(self.path(name)))
        except UsageError:  # A missing bucket, which is a ValueError too.
            raise
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return None
        except OSError as error:
            raise storage.StorageError(f"Cannot read {self.path(name)}: {error}.") from error

    def remove(self, *names: str) -> None:
        """Deletes those of the files that exist, in order."""
        storage.delete(map(self.path, names))

    def read_manifest(self, name: str = MANIFEST) -> dict[str, Any] | None:
        """Returns the stored manifest, or the stored plan, which has the same version."""
        stored = self.read(name)
        if not isinstance(stored, dict) or not {"format_version", "splits", "options"} <= {*stored}:
            return None
        if stored["format_version"] > FORMAT_VERSION:
            raise UsageError(
                f"{self.path(name)} has format version {stored['format_version']}, and this "
                f"release reads up to {FORMAT_VERSION}. Upgrade keyed-estimator."
            )
        return stored

    def read_plan(self) -> Plan | None:
        """Returns the plan of the job that wrote here. A manifest holds the plan too."""
        stored = self.read_manifest(PLAN) or self.read_manifest()
        return Plan.from_json(stored) if stored else None

    def remove_job(self, plan: Plan | None) -> None:
        """Deletes the files that a job wrote, and no others."""
        if plan:
            present = self.sizes()
            self.remove(*(name for name in names_in(plan) if name in present))

    def check_names_free(self, plan: Plan, earlier: Plan | None) -> None:
        """Refuses a job that would replace a file which no job wrote."""
        ours = names_in(earlier) if earlier else ()
        if foreign := (self.sizes().keys() & names_in(plan)).difference(ours):
            raise UsageError(
                f"{self.root} holds {quoted(sorted(foreign), limit=3)}, which no job wrote and "
                "this one would replace. Move those files, or pass another --output."
            )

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

    def finished_splits(self) -> list[int]:
        """Returns the splits that have a receipt."""
        numbers = (name.removeprefix(_RECEIPT).removesuffix(".json") for name in self.sizes(STATE))
        return sorted(int(number) for number in numbers if number.isdecimal())

    def read_receipt(self, split: int) -> Receipt | None:
        stored = self.read(receipt_name(split))
        return Receipt.from_json(stored) if stored else None

    def receipts(self, splits: int) -> list[Receipt]:
        """Returns the stored receipts of a job with this many splits, in order."""
        finished = [split for split in self.finished_splits() if split < splits]
        return [*filter(None, in_threads(self.read_receipt, finished))]

    def damage(self, file: StoredFile) -> str | None:
        """Reads a file, and says how it differs from the one that was written, if it does."""
        try:
            found = storage.checksum(self.path(file.path))
        except FileNotFoundError:
            return "it is missing"
        if found.size != file.bytes:
            return f"it has {found.size} bytes, but had {file.bytes}"
        return None if found.crc32c == file.crc32c else "its checksum has changed"

    def remove_temporary_files(self) -> None:
        """Deletes what stopped workers have left, and the results of counting records."""
        temporary = f"{STATE}/{storage.TEMPORARY_PREFIX}", _COUNT, ATTEMPT
        self.remove(*(name for name in self.sizes(STATE) if name.startswith(temporary)))
