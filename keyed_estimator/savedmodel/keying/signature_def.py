"""Adds a keyed signature as a session sees it, which is how TensorFlow Serving runs a model."""

import itertools

import tensorflow as tf
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef, SignatureDef, TensorInfo

from keyed_estimator.core.errors import ModelError, quoted
from keyed_estimator.graph.key_ops import Spec
from keyed_estimator.graph.walk import node_name
from keyed_estimator.savedmodel.keying.fragment import Fragment, Port
from keyed_estimator.savedmodel.keying.plan import Edit
from keyed_estimator.savedmodel.signatures import all_tensor_names


def keyed_signature_def(meta_graph: MetaGraphDef, edit: Edit, fragment: Fragment) -> SignatureDef:
    """Appends the keys' ops to the graph, and returns the signature that uses them.

    No node that was there changes, so the other outputs stay the same to the last bit.
    """
    signature = SignatureDef()
    signature.CopyFrom(meta_graph.signature_def[edit.source.name])
    signature.method_name = tf.saved_model.PREDICT_METHOD_NAME

    graph = meta_graph.graph_def
    nodes = {node.name for node in graph.node}
    tensors = all_tensor_names(signature.inputs) + all_tensor_names(signature.outputs)
    if absent := [tensor for tensor in tensors if node_name(tensor) not in nodes]:
        raise ModelError(
            f"The signature {edit.source.name!r} names {quoted(absent)}, which its graph lacks. "
            "Export the model again, or key a sound signature with --as NAME --signature SIGNATURE."
        )
    scopes = {name.partition("/")[0] for name in nodes}
    scope = next(name for i in itertools.count() if (name := f"keys_{i}") not in scopes)

    for index, (name, spec) in enumerate(edit.new_inputs.items()):
        placeholder = graph.node.add(name=f"{scope}/input_{index}", op="Placeholder")
        info = _tensor_info(f"{placeholder.name}:0", spec)
        placeholder.attr["dtype"].type = info.dtype
        placeholder.attr["shape"].shape.CopyFrom(info.tensor_shape)
        signature.inputs[name].CopyFrom(info)

    ports: dict[Port, str] = {("input", n): info.name for n, info in signature.inputs.items()}
    ports |= {("output", n): info.name for n, info in signature.outputs.items()}
    key_nodes, keys = fragment.splice(scope, ports, in_function=False)
    graph.node.extend(key_nodes)
    for name, tensor in keys.items():
        signature.outputs[name].CopyFrom(_tensor_info(tensor, edit.keys[name]))
    return signature


def _tensor_info(tensor: str, spec: Spec) -> TensorInfo:
    shape = tf.TensorShape(spec.shape).as_proto()
    return TensorInfo(name=tensor, dtype=spec.dtype.as_datatype_enum, tensor_shape=shape)
