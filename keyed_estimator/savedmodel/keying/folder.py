"""Writes the copy of a model: whole or not at all, and never into its source."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Collection, Iterator
from pathlib import Path

import tensorflow as tf

from keyed_estimator.core.errors import ModelError, UsageError
from keyed_estimator.savedmodel import files


def destination(model: str, export_dir: str, out: str) -> Path:
    """Where the copy goes: `out`, or `out/VERSION` if the source was found among versions."""
    if files.is_url(out):
        raise UsageError(f"{out} is not local. Write the copy to a local folder, then upload it.")
    target = Path(out)
    version = os.path.basename(export_dir)
    found_below = files.is_folder(model) and Path(model) != Path(export_dir)
    if found_below and version.isdigit():
        target /= version
    for source in model, export_dir:
        if target.resolve().is_relative_to(Path(source).resolve()):
            raise UsageError(f"{target} is within the source, {source}. Write the copy elsewhere.")
    if os.path.lexists(target) and (not target.is_dir() or any(target.iterdir())):
        raise UsageError(f"{target} already exists. Delete it, or write the copy elsewhere.")
    return target


@contextlib.contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Gives a folder that becomes `target` in one step, or leaves no trace if the block fails.

    Its name is no number, so a server that watches the parent does not try to load it.
    """
    target = target.resolve()
    staging = target.with_name(f"temp-{uuid.uuid4().hex[:12]}")
    made = [parent for parent in target.parents if not parent.exists()]
    try:
        _make_folder(staging, target)
        yield staging
        staging.rename(target)
    except BaseException as error:
        shutil.rmtree(staging, ignore_errors=True)
        with contextlib.suppress(OSError):
            for parent in made:
                parent.rmdir()
        if isinstance(error, OSError | tf.errors.OpError):
            raise ModelError(f"Cannot copy the model to {target}: {error}") from error
        raise


def _make_folder(staging: Path, target: Path) -> None:
    try:
        staging.mkdir(parents=True)
    except OSError as error:
        raise UsageError(
            f"Cannot make {target}: {error.strerror}. Choose another place."
        ) from error


def copy_contents(source: str, target: Path, *, skip: Collection[str] = ()) -> None:
    """Copies a folder's contents to stand alone: links are followed, and modes are not kept."""

    def copy(path: str, to: Path, ancestors: frozenset[str]) -> None:
        if not files.is_folder(path):
            (tf.io.gfile.copy if files.is_url(path) else shutil.copyfile)(path, str(to))
        elif (real := os.path.realpath(path)) not in ancestors:  # A link may lead back up.
            to.mkdir(exist_ok=True)
            for name in tf.io.gfile.listdir(path):
                if ancestors or name not in skip:
                    copy(os.path.join(path, name), to / name, ancestors | {real})

    copy(source, target, frozenset())
