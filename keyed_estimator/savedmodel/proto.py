"""Reads a SavedModel's protocol buffer, and picks one of its meta graphs."""

import os
from collections.abc import Sequence

from google.protobuf import message, text_format
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef, SignatureDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from keyed_estimator import storage
from keyed_estimator.core.errors import ModelError, UsageError, quoted
from keyed_estimator.savedmodel.locate import PROTO_FILES

# Listed among the signatures, but meant for the loader.
_LOADER_ENTRIES = ("__saved_model_init_op", "__saved_model_train_op")


def read_saved_model(export_dir: str) -> SavedModel:
    """Parses `saved_model.pb`, or else `saved_model.pbtxt`."""
    export_dir = os.fspath(export_dir)
    paths = (storage.join(export_dir, name) for name in PROTO_FILES)
    path = next(filter(storage.exists, paths), None)
    if path is None:
        raise UsageError(f"{export_dir} holds no saved_model.pb. Pass the folder of a SavedModel.")
    try:
        content = storage.read_bytes(path)
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror or error}.") from error
    if content.startswith(b"version https://git-lfs"):
        raise ModelError(f"{path} is a Git LFS pointer, not the model. Run `git lfs pull`.")
    damaged = f"{path} is damaged or cut short. Copy or export the model again."
    saved_model = SavedModel()
    try:
        if path.endswith(".pbtxt"):
            text_format.Parse(content, saved_model, allow_unknown_field=True)
        else:
            saved_model.ParseFromString(content)
    except (message.DecodeError, text_format.ParseError, UnicodeDecodeError) as error:
        raise ModelError(damaged) from error
    if not saved_model.meta_graphs:
        raise ModelError(damaged)
    return saved_model


def choose_meta_graph(
    saved_model: SavedModel, tags: Sequence[str] | None, export_dir: str
) -> MetaGraphDef:
    """Returns the meta graph with exactly these tags.

    None means the one tagged `serve`, else the only one that has that tag, else the only one.
    """
    graphs = list(saved_model.meta_graphs)
    wanted = {"serve"} if tags is None else {tags} if isinstance(tags, str) else set(tags)
    for graph in graphs:
        if set(tags_of(graph)) == wanted:
            return graph
    if tags is None:
        candidates = [graph for graph in graphs if "serve" in tags_of(graph)] or graphs
        if len(candidates) == 1:
            return candidates[0]
    raise UsageError(
        f"{export_dir} has no graph tagged {','.join(sorted(wanted))!r}; it has "
        f"{quoted(','.join(tags_of(graph)) for graph in graphs)}. Pass one of these as --tags."
    )


def tags_of(meta_graph: MetaGraphDef) -> tuple[str, ...]:
    """Returns the MetaGraph's tags, sorted."""
    return tuple(sorted(meta_graph.meta_info_def.tags))


def signature_defs(meta_graph: MetaGraphDef) -> dict[str, SignatureDef]:
    """Returns the signatures that a client can call, sorted by name."""
    entries = meta_graph.signature_def
    return {name: entries[name] for name in sorted(entries) if name not in _LOADER_ENTRIES}
