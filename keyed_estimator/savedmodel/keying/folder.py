"""Writes the copy of a model: completely or not at all, and never into its source."""

import contextlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Collection, Iterator
from pathlib import Path

import tensorflow as tf

from keyed_estimator import storage
from keyed_estimator.core.errors import ModelError, UsageError
from keyed_estimator.savedmodel.locate import PROTO_FILES


def destination(model: str, export_dir: str, out: str) -> str:
    """Returns where the copy goes: `out`, or `out/VERSION` if `model` is a folder of versions."""
    model, out = (path.removeprefix("file://") for path in (model, out))
    target, version = out, os.path.basename(export_dir)
    if version.isdigit() and storage.is_folder(model) and _real(model) != _real(export_dir):
        target = storage.join(out, version)
    for source in model, export_dir:
        if f"{_real(target)}/".startswith(f"{_real(source)}/"):
            raise UsageError(f"{target} is within the source, {source}. Write the copy elsewhere.")
    exists = os.path.lexists(target) if storage.is_local(target) else storage.exists(target)
    if exists and (not storage.is_folder(target) or storage.children(target)):
        raise UsageError(f"{target} already exists. Delete it, or write the copy elsewhere.")
    return target


def staged(target: str) -> contextlib.AbstractContextManager[Path]:
    """Yields a local folder that becomes `target`, or leaves no trace if the block fails."""
    return (
        _staged_locally(Path(target).resolve()) if storage.is_local(target) else _uploaded(target)
    )


def copy_contents(source: str, target: Path, *, skip: Collection[str] = ()) -> None:
    """Copies a folder's contents. Links are followed, and file modes are not kept."""

    def copy(path: str, to: Path, ancestors: frozenset[str]) -> None:
        if not os.path.isdir(path):
            shutil.copyfile(path, to)
        elif (real := os.path.realpath(path)) not in ancestors:  # A link may lead back up.
            to.mkdir(exist_ok=True)
            for name in os.listdir(path):
                if ancestors or name not in skip:
                    copy(os.path.join(path, name), to / name, ancestors | {real})

    copy(storage.local_copy(source), target, frozenset())


def _real(path: str) -> str:
    return (os.path.realpath(path) if storage.is_local(path) else path).rstrip("/")


@contextlib.contextmanager
def _staged_locally(target: Path) -> Iterator[Path]:
    # The name is not a number, so a server that watches the parent does not try to load it.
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


@contextlib.contextmanager
def _uploaded(target: str) -> Iterator[Path]:
    """An object store cannot rename a folder, so `saved_model.pb` is written last instead."""
    with tempfile.TemporaryDirectory() as scratch:
        with _staged_locally(copy := Path(scratch, "model")) as staging:
            yield staging
        try:
            storage.publish_folder(copy, target, last=PROTO_FILES)
        except BaseException:
            with contextlib.suppress(storage.StorageError):
                storage.delete([file.path for file in storage.files_below(target)])
            raise


def _make_folder(staging: Path, target: Path) -> None:
    try:
        staging.mkdir(parents=True)
    except OSError as error:
        raise UsageError(
            f"Cannot make {target}: {error.strerror}. Choose another place."
        ) from error
