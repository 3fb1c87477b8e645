"""Describes a SavedModel from its protocol buffer. It loads no weights and runs none of its ops."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from keyed_estimator.core.errors import UsageError
from keyed_estimator.core.signature import Signature, choose_signature
from keyed_estimator.graph.walk import Graph
from keyed_estimator.savedmodel import proto
from keyed_estimator.savedmodel.locate import find_model
from keyed_estimator.savedmodel.pitfalls import Pitfall, find_pitfalls
from keyed_estimator.savedmodel.sample_request import curl_command
from keyed_estimator.savedmodel.signatures import signatures_of

# Where `keyed-estimator serve` and TensorFlow Serving serve a model that was given no name.
_URL = "http://127.0.0.1:8501/v1/models/default"


@dataclass(frozen=True)
class ModelInfo:
    """What a SavedModel takes and gives, and what would keep it from serving keys.

    Attributes:
        export_dir: The SavedModel's own folder.
        tensorflow_version: The version that wrote it, or empty if the export does not say.
        tags: The tags of the meta graph that is described.
        other_tags: The tags of each other meta graph.
        signatures: Each signature, by name.
        default_signature: The signature that is used when none is named, if there is one.
        requests: For each signature that REST can call, a `curl` command with made-up values.
        warnings: What would break keyed serving.
    """

    export_dir: str
    tensorflow_version: str
    tags: tuple[str, ...]
    other_tags: tuple[tuple[str, ...], ...]
    signatures: Mapping[str, Signature]
    default_signature: str | None
    requests: Mapping[str, str]
    warnings: tuple[Pitfall, ...]

    def as_dict(self) -> dict[str, Any]:
        """Returns these fields for `json.dumps`, with each signature's `keys` added."""
        result = dataclasses.asdict(self)
        for name, signature in self.signatures.items():
            result["signatures"][name]["keys"] = signature.keys
        return result


def describe(model: str | os.PathLike[str], *, tags: Sequence[str] | None = None) -> ModelInfo:
    """Describes a model's signatures, keys and tf.Example features.

    Args:
        model: A SavedModel, a folder of versions, or a trainer's folder.
        tags: The tags of the meta graph to describe. None means `serve`, else the first.

    Raises:
        UsageError: There is no such model or meta graph.
        ModelError: The export is damaged.
    """
    export_dir = find_model(model)
    saved_model = proto.read_saved_model(export_dir)
    tag_sets = [proto.tags_of(graph) for graph in saved_model.meta_graphs]
    if tags is None:  # Users run this to learn the tags, so it must work without them.
        tags = min(tag_sets, key=lambda tags: (tags != ("serve",), "serve" not in tags))
    meta_graph = proto.choose_meta_graph(saved_model, tags, export_dir)
    signatures, graph = signatures_of(meta_graph), Graph(meta_graph.graph_def)
    warnings = find_pitfalls(export_dir, meta_graph, graph, signatures)
    unbatched = {warning.signature for warning in warnings if warning.code == "no_batch_dimension"}
    return ModelInfo(
        export_dir=export_dir,
        tensorflow_version=meta_graph.meta_info_def.tensorflow_version,
        tags=proto.tags_of(meta_graph),
        other_tags=tuple(other for other in tag_sets if other != proto.tags_of(meta_graph)),
        signatures=signatures,
        default_signature=_default(signatures),
        requests={
            name: command
            for name, signature in signatures.items()
            if (command := curl_command(signature, graph, _URL, by_row=name not in unbatched))
        },
        warnings=tuple(warnings),
    )


def _default(signatures: Mapping[str, Signature]) -> str | None:
    try:
        return choose_signature(signatures, None, "")
    except UsageError:
        return None
