"""Turns SignatureDefs into plain descriptions, without loading the model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import tensorflow as tf
from tensorflow.core.framework.tensor_shape_pb2 import TensorShapeProto
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef, SignatureDef, TensorInfo
from tensorflow.core.protobuf.struct_pb2 import TypeSpecProto

from keyed_estimator.core.signature import Layout, Shape, Signature, Tensor
from keyed_estimator.graph.features import parsed_features, record_input
from keyed_estimator.graph.key_ops import may_be_batched
from keyed_estimator.graph.walk import Graph, Scope, node_name
from keyed_estimator.savedmodel import proto
from keyed_estimator.savedmodel.composites import find_composites

_METHODS = {f"tensorflow/serving/{name}": name for name in ("predict", "classify", "regress")}

# Up to this version of the graph format (TensorFlow 1.1), a placeholder's empty shape meant "any".
_LAST_WITHOUT_SCALAR_PLACEHOLDERS = 21


def read_signatures(export_dir: str, tags: Sequence[str] | None = None) -> dict[str, Signature]:
    """Describes each signature of a SavedModel, from its protocol buffer alone.

    Args:
        export_dir: The SavedModel's own folder, as `find_model` returns it.
        tags: Tags of the MetaGraph to read. None means `serve`, else the only one.
    """
    saved_model = proto.read_saved_model(export_dir)
    return signatures_of(proto.choose_meta_graph(saved_model, tags, export_dir))


def signatures_of(meta_graph: MetaGraphDef) -> dict[str, Signature]:
    """Describes each signature of a meta graph, with the features that it parses."""
    graph = Graph(meta_graph.graph_def)
    signatures = {}
    for name, signature_def in proto.signature_defs(meta_graph).items():
        signature = from_signature_def(name, signature_def)
        if 0 < meta_graph.graph_def.versions.producer <= _LAST_WITHOUT_SCALAR_PLACEHOLDERS:
            signature = _scalars_as_unknown(signature)
        signatures[name] = _with_graph_facts(signature, meta_graph, graph)
    return signatures


def from_signature_def(name: str, signature_def: SignatureDef) -> Signature:
    """Describes a signature without its graph, so `example_input` and `features` are None."""
    return Signature(
        name=name,
        method=_METHODS.get(signature_def.method_name, signature_def.method_name),
        inputs={
            n: replace(_tensor(signature_def.inputs[n]), has_default=n in signature_def.defaults)
            for n in sorted(signature_def.inputs)
        },
        outputs={n: _tensor(signature_def.outputs[n]) for n in sorted(signature_def.outputs)},
    )


def fixed_batch_size(signature: Signature) -> int | None:
    """Returns the one number of rows that a signature takes, or None if an input leaves that open.

    Keys do not count, since they take any number even where the model does not.
    """
    shapes = [t.shape for name, t in signature.inputs.items() if name not in signature.keys]
    if not shapes or any(map(may_be_batched, shapes)):
        return None
    return next((shape[0] for shape in shapes if shape), 1)


def tensor_names(info: TensorInfo) -> list[str]:
    """Returns the tensors of an input or output, ordered as `Sparse`'s or `Ragged`'s fields."""
    if info.HasField("coo_sparse"):
        parts = info.coo_sparse
        return [parts.indices_tensor_name, parts.values_tensor_name, parts.dense_shape_tensor_name]
    if info.HasField("composite_tensor"):
        return [component.name for component in info.composite_tensor.components]
    return [info.name]


def all_tensor_names(infos: Mapping[str, TensorInfo]) -> list[str]:
    """Returns the tensors behind all of a signature's inputs, or all of its outputs."""
    return [tensor for name in sorted(infos) for tensor in tensor_names(infos[name])]


def _with_graph_facts(signature: Signature, meta_graph: MetaGraphDef, graph: Graph) -> Signature:
    """Adds what only the graph shows: defaults, ragged and sparse arguments, and what is parsed."""
    fetches = all_tensor_names(meta_graph.signature_def[signature.name].outputs)
    inputs = {
        name: replace(tensor, has_default=True) if _has_constant_default(graph, tensor) else tensor
        for name, tensor in signature.inputs.items()
    }
    composites = find_composites(meta_graph, graph, inputs, fetches)
    signature = replace(signature, inputs=inputs, composites=composites)
    if not any(tensor.dtype == "string" for tensor in inputs.values()):
        return signature
    dense = {name: tensor.tensor_name for name, tensor in inputs.items() if tensor.tensor_name}
    if parsed := parsed_features(graph, dense, fetches):
        return replace(signature, example_input=parsed[0], features=parsed[1])
    return replace(signature, record_input=record_input(graph, dense, fetches))


def _has_constant_default(graph: Graph, tensor: Tensor) -> bool:
    """A default that is computed, such as by an input pipeline, is not meant for serving."""
    node = graph.nodes.get(node_name(tensor.tensor_name))
    is_optional = node is not None and node.op == "PlaceholderWithDefault"
    return is_optional and Scope(graph).constant(tensor.tensor_name) is not None


def _scalars_as_unknown(signature: Signature) -> Signature:
    inputs, outputs = (
        {name: replace(t, shape=t.shape or None) for name, t in tensors.items()}
        for tensors in (signature.inputs, signature.outputs)
    )
    return replace(signature, inputs=inputs, outputs=outputs)


def _tensor(info: TensorInfo) -> Tensor:
    if info.HasField("coo_sparse"):
        return Tensor(_dtype(info.dtype), _shape(info.tensor_shape), layout="sparse")
    if info.HasField("composite_tensor"):
        spec = info.composite_tensor.type_spec
        layout: Layout = (
            "sparse" if spec.type_spec_class == TypeSpecProto.SPARSE_TENSOR_SPEC else "ragged"
        )
        if spec.type_spec_class != TypeSpecProto.RAGGED_TENSOR_SPEC and layout == "ragged":
            return Tensor("variant", None, layout=layout)  # An extension type: opaque.
        shape, dtype, *ragged = spec.type_state.tuple_value.values
        if ragged and not shape.tensor_shape_value.unknown_rank:
            # Axes of a declared size after the last ragged one belong to the values.
            sizes = list(_shape(shape.tensor_shape_value) or ())
            sizes[ragged[0].int64_value] = None
            return Tensor(_dtype(dtype.tensor_dtype_value), tuple(sizes), layout=layout)
        return Tensor(
            _dtype(dtype.tensor_dtype_value), _shape(shape.tensor_shape_value), layout=layout
        )
    # Hand-built signatures often leave the shape out, which is not to say "scalar".
    declared = _shape(info.tensor_shape) if info.HasField("tensor_shape") else None
    return Tensor(_dtype(info.dtype), declared, info.name)


def _dtype(enum: int) -> str:
    try:
        return tf.as_dtype(enum).base_dtype.name
    except TypeError:
        return "invalid"


def _shape(shape: TensorShapeProto) -> Shape | None:
    if shape.unknown_rank:
        return None
    return tuple(None if dim.size < 0 else dim.size for dim in shape.dim)
