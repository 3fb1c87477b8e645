"""Builds the ops for one signature's keys, ready to be spliced into a graph or a function."""

from collections.abc import Mapping
from typing import Literal

import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

from keyed_estimator.core.signature import Signature, Tensor
from keyed_estimator.graph import key_ops
from keyed_estimator.savedmodel.keying.plan import Edit
from keyed_estimator.savedmodel.signatures import fixed_batch_size

# An input or an output of the signature, by name.
Port = tuple[Literal["input", "output"], str]


class Fragment:
    """The ops that turn a signature's inputs and outputs into its checked and marked keys.

    TensorFlow builds them in a scratch graph, where a placeholder stands for each port.
    """

    def __init__(self, edit: Edit) -> None:
        source = edit.source
        self._ports: dict[str, Port] = {}
        with tf.Graph().as_default() as self._graph:
            keys: dict[str, tf.Tensor] = {}
            if source.example_input and edit.parsed_keys:
                serialized = self._port(("input", source.example_input), tf.string)
                keys = key_ops.parse_keys(serialized, edit.parsed_keys)
            for name, spec in edit.keys.items():
                if name not in keys:
                    keys[name] = self._port(("input", name), spec.dtype)
            witnesses = [self._port(port, dtype) for port, dtype in _witnesses(source).items()]
            self._keys = key_ops.marked_keys(keys, witnesses)

    def splice(
        self, scope: str, ports: Mapping[Port, str], *, in_function: bool
    ) -> tuple[list[NodeDef], dict[str, str]]:
        """Returns the nodes, named below `scope` and wired to `ports`, and each key's tensor."""

        def reference(tensor: tf.Tensor) -> str:
            if tensor.op.name in self._ports:
                return ports[self._ports[tensor.op.name]]
            # A function also names the op's output. Each op here fills only the last that it has.
            output = f"{tensor.op.op_def.output_arg[-1].name}:" if in_function else ""
            return f"{scope}/{tensor.op.name}:{output}{tensor.value_index}"

        nodes = []
        for op in self._graph.get_operations():
            if op.name not in self._ports:
                node = NodeDef(name=f"{scope}/{op.name}", op=op.type, attr=op.node_def.attr)
                node.input.extend(map(reference, op.inputs))
                node.input.extend(f"^{scope}/{control.name}" for control in op.control_inputs)
                # An older TensorFlow refuses an attribute that it does not know.
                for attr in op.op_def.attr:
                    if (
                        attr.HasField("default_value")
                        and node.attr[attr.name] == attr.default_value
                    ):
                        del node.attr[attr.name]
                nodes.append(node)
        return nodes, {name: reference(key) for name, key in self._keys.items()}

    def _port(self, port: Port, dtype: tf.DType) -> tf.Tensor:
        placeholder = tf.compat.v1.placeholder(dtype)
        self._ports[placeholder.op.name] = port
        return placeholder


def _witnesses(source: Signature) -> dict[Port, tf.DType]:
    """The tensors to count a call's rows by.

    Outputs are best, since keys go out beside them. But a model that takes one image may give any
    number of boxes, so where the batch is fixed the inputs count.
    """
    inputs, outputs = _specs(source.inputs), _specs(source.outputs)
    open_batch = fixed_batch_size(source) is None
    if open_batch and any(key_ops.may_be_batched(spec.shape) for spec in outputs.values()):
        return {("output", n): outputs[n].dtype for n in key_ops.likeliest_batched(outputs)}
    return {("input", n): inputs[n].dtype for n in key_ops.likeliest_batched(inputs)}


def _specs(tensors: Mapping[str, Tensor]) -> dict[str, key_ops.Spec]:
    return {
        name: key_ops.Spec(tf.as_dtype(tensor.dtype), tensor.shape)
        for name, tensor in tensors.items()
        if tensor.layout == "dense" and tensor.dtype != "invalid"
    }
