"""Finds the SavedModel that a path stands for, on any store."""

import hashlib
import logging
import os
from collections.abc import Iterator

from keyed_estimator import storage
from keyed_estimator.core.errors import UsageError, quoted

_log = logging.getLogger(__name__)

PROTO_FILES = ("saved_model.pb", "saved_model.pbtxt")

# A trainer's export is at most at serving/export/NAME/TIMESTAMP. The bound also ends link cycles.
_SEARCH_DEPTH = 4

# What people pass in place of a SavedModel: how its files' names end, and what to do about it.
_LOOK_ALIKES = (
    ((".keras", ".h5", ".hdf5"), "a Keras file", "Load it and call model.export(DIR)."),
    (
        ("checkpoint", ".index", ".ckpt", ".meta"),
        "a checkpoint",
        "Export it with estimator.export_saved_model() or tf.saved_model.save().",
    ),
    (("tfhub_module.pb",), "a TF1 Hub module", "Load it with hub.load() and save it again."),
    ((".pb", ".pbtxt"), "a bare graph", "Export it with tf.compat.v1.saved_model.simple_save()."),
    ((".zip", ".tar", ".tar.gz", ".tgz"), "an archive", "Unpack it first."),
    ((".tflite", ".onnx"), "a converted model", "Pass the SavedModel that it was made from."),
)


def find_model(model: str | os.PathLike[str]) -> str:
    """Returns the folder of the one SavedModel that `model` stands for.

    Args:
        model: A SavedModel, a folder of numbered versions (the highest wins), or a trainer's
            folder with exactly one of those below it.

    Raises:
        UsageError: There is none, or more than one. The message says what is there.
    """
    path = os.fspath(model).removeprefix("file://")
    path = path if storage.is_local(path) else path.rstrip("/")
    if not storage.exists(path):
        raise UsageError(f"The model {path!r} does not exist. Pass the folder of a SavedModel.")
    if os.path.basename(path) in PROTO_FILES:
        return os.path.dirname(path) or os.curdir
    found = list(_search(path.rstrip("/") or path, _SEARCH_DEPTH))
    if len(found) > 1:
        raise UsageError(f"{path} holds several models: {quoted(found)}. Pass one of these.")
    if not found:
        raise UsageError(_explain_absence(path))
    return found[0]


def list_versions(base: str) -> dict[int, str]:
    """Maps each version to its path, lowest first. A folder that does not exist has none.

    As in TensorFlow Serving, a version is any child whose name is an integer; `007` is 7.
    """
    names = [name for name in storage.children(base) if name.isascii() and name.isdigit()]
    return {int(name): os.path.join(base, name) for name in sorted(names, key=int)}


def is_saved_model(path: str) -> bool:
    """Whether the folder itself holds a SavedModel."""
    return any(storage.exists(os.path.join(path, name)) for name in PROTO_FILES)


def fingerprint(export: str) -> str:
    """Returns a hash of the graph, the assets and the index that holds the weights' checksums."""
    digest = hashlib.sha256()
    for file in storage.files_below(export):
        name = storage.relative(file.path, export)
        if name in (*PROTO_FILES, "variables/variables.index") or name.startswith("assets/"):
            digest.update(f"{name} {file.size} {storage.checksum(file.path).crc32c}\n".encode())
    return digest.hexdigest()


def _search(path: str, depth: int) -> Iterator[str]:
    if is_saved_model(path):
        yield path
        return
    versions = list(list_versions(path).values())
    newest = next(filter(is_saved_model, reversed(versions)), None)
    if newest:
        if newest != versions[-1]:
            _log.warning("%s holds no SavedModel, so %s is used.", versions[-1], newest)
        yield newest
    elif depth:
        for name in storage.children(path):
            # An Estimator writes to temp-TIMESTAMP, and renames it once the export is whole.
            if not name.startswith((".", "temp-")):
                yield from _search(os.path.join(path, name), depth - 1)


def _explain_absence(path: str) -> str:
    names = storage.children(path) if storage.is_folder(path) else [os.path.basename(path)]
    for endings, kind, advice in _LOOK_ALIKES:
        for name in names:
            if name.endswith(endings):
                return f"{path} is not a SavedModel: {name!r} is {kind}. {advice}"
    found = f"it holds {quoted(names, limit=8)}" if names else "it is empty or cannot be read"
    return (
        f"{path} is not a SavedModel: {found if storage.is_folder(path) else 'it is a file'}. "
        "Pass a folder that holds saved_model.pb, or numbered versions that do."
    )
