"""A job's progress bar."""

import contextlib
import sys
import threading
from collections.abc import Iterator, Sequence

from tqdm import tqdm

from keyed_estimator.batch import storage
from keyed_estimator.batch.folder import OutputFolder, receipt_name
from keyed_estimator.batch.manifest import Receipt
from keyed_estimator.batch.plan import Split
from keyed_estimator.batch.worker import Advance

_POLL_SECONDS = 2.0


@contextlib.contextmanager
def progress_bar(splits: Sequence[Split], shown: bool) -> Iterator[Advance]:
    """A bar on stderr that fills with the input's bytes and counts rows, from any thread."""
    if not shown:
        yield lambda rows, size: None
        return
    lock, done = threading.Lock(), 0
    with tqdm(
        total=sum(split.weight for split in splits),
        bar_format="{percentage:3.0f}% |{bar}| {desc}, {elapsed} gone, {remaining} left",
        desc="0 rows",
        file=sys.stderr,
        leave=False,
    ) as bar:

        def advance(rows: int, size: int) -> None:
            nonlocal done
            with lock:
                done += rows
                bar.set_description_str(f"{done:,} rows", refresh=False)
                bar.update(size)

        yield advance


@contextlib.contextmanager
def following(folder: OutputFolder, splits: Sequence[Split], advance: Advance) -> Iterator[None]:
    """Moves a bar as receipts appear, which is all that can be seen of a cluster from here."""
    waiting = {folder.path(receipt_name(split.index)): split for split in splits}
    over = threading.Event()

    def follow() -> None:
        while not over.wait(_POLL_SECONDS):
            for file in storage.match(folder.path(receipt_name(0).replace("00000", "*"))):
                if split := waiting.pop(file.path, None):
                    stored = folder.read(receipt_name(split.index))
                    advance(Receipt.from_json(stored).rows_in if stored else 0, split.weight)

    thread = threading.Thread(target=follow, daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()
