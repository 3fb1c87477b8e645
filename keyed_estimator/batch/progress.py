"""A job's progress bar."""

import contextlib
import sys
import threading
from collections.abc import Iterator, Sequence

from keyed_estimator.batch.folder import OutputFolder
from keyed_estimator.batch.reader import Split
from keyed_estimator.batch.worker import ReportProgress
from keyed_estimator.storage import StorageError

_POLL_SECONDS = 2.0


@contextlib.contextmanager
def progress_bar(splits: Sequence[Split]) -> Iterator[ReportProgress]:
    """Draws a bar on stderr that fills with the input's bytes. Any thread may report to it."""
    from tqdm import tqdm

    lock, rows_done = threading.Lock(), 0
    with tqdm(
        total=sum(split.size for split in splits),
        bar_format="{percentage:3.0f}% |{bar}| {desc}, {elapsed} gone, {remaining} left",
        desc="0 rows",
        file=sys.stderr,
        leave=False,
    ) as bar:

        def report(rows: int, size: int) -> None:
            nonlocal rows_done
            with lock:
                rows_done += rows
                bar.set_description_str(f"{rows_done:,} rows", refresh=False)
                bar.update(size)

        yield report


@contextlib.contextmanager
def following_receipts(
    folder: OutputFolder, splits: Sequence[Split], progress: ReportProgress | None
) -> Iterator[None]:
    """Reports progress as receipts appear, which is all that a launcher can see of a cluster."""
    waiting = {split.index: split for split in splits}
    is_over = threading.Event()

    def follow() -> None:
        while progress and not is_over.wait(_POLL_SECONDS):
            with contextlib.suppress(StorageError):  # The workers report it, if it lasts.
                for index in waiting.keys() & folder.finished_splits():
                    receipt = folder.read_receipt(index)
                    progress(receipt.rows_in if receipt else 0, waiting.pop(index).size)

    thread = threading.Thread(target=follow, daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()
