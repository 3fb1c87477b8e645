"""Adds a keyed signature as `tf.saved_model.load` sees it.

For a TF2 export that loader ignores the SignatureDefs, and follows the object graph from the root
to `signatures` to a function. So the keyed signature needs a function of its own, which calls the
source's and adds the keys. Its arguments are the inputs in order of name and then the captured
variables; its results are the outputs in order of name.
"""

import itertools
import logging
from collections.abc import Container, MutableMapping, Sequence
from typing import NamedTuple

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef, SignatureDef
from tensorflow.core.protobuf.saved_object_graph_pb2 import (
    SavedConcreteFunction,
    SavedObject,
    SavedObjectGraph,
)
from tensorflow.core.protobuf.struct_pb2 import StructuredValue

from keyed_estimator import _tf_compat
from keyed_estimator.core.errors import UsageError
from keyed_estimator.core.signature import Signature
from keyed_estimator.graph.key_ops import Spec
from keyed_estimator.savedmodel.keying.fragment import Fragment, Port
from keyed_estimator.savedmodel.keying.plan import Edit
from keyed_estimator.savedmodel.signatures import tensor_names

_log = logging.getLogger(__name__)

_Specs = MutableMapping[str, StructuredValue]


class _Argument(NamedTuple):
    """An input of the keyed function. `position` is its place in the source function, if any."""

    name: str
    keyword: str
    position: int | None


def keyed_function(meta_graph: MetaGraphDef, edit: Edit, fragment: Fragment) -> int | None:
    """Adds the keyed function and returns its node, or None if the source has no function."""
    objects, library = meta_graph.object_graph_def, meta_graph.graph_def.library
    functions = {function.signature.name: function for function in library.function}
    source_node = _function_node(objects, edit.source, functions)
    if source_node is None:
        return None
    source = functions[source_node.bare_concrete_function.concrete_function_name]
    name = next(n for i in itertools.count() if (n := f"__inference_keyed_{i}") not in functions)
    arguments = _describe_function(objects, source_node, name, edit)

    function = library.function.add()
    function.signature.name = name
    function.signature.is_stateful = True
    ports, passed_on = _declare_arguments(function, source, edit, arguments, fragment)
    results = _call(function, source, passed_on, meta_graph.signature_def[edit.source.name])
    results = {output: results[output] for output in edit.outputs}
    ports |= {("output", output): tensors[0][0] for output, tensors in results.items()}
    key_nodes, keys = fragment.splice("keys", ports, in_function=True)
    function.node_def.extend(key_nodes)
    results |= {key: [(keys[key], spec.dtype.as_datatype_enum)] for key, spec in edit.keys.items()}
    for index, (tensor, dtype) in enumerate(t for n in sorted(results) for t in results[n]):
        result = function.signature.output_arg.add(name=f"keyed_output_{index}", type=dtype)
        function.ret[result.name] = tensor
    return len(objects.nodes) - 1


def set_signature(objects: SavedObjectGraph, name: str, node_id: int) -> None:
    """Makes `signatures[name]` the given function."""
    signatures = _signature_map(objects)
    assert signatures is not None
    existing = [child for child in signatures.children if child.local_name == name]
    (existing[0] if existing else signatures.children.add(local_name=name)).node_id = node_id


def _signature_map(objects: SavedObjectGraph) -> SavedObject | None:
    node_id = _child(objects.nodes[0], "signatures") if objects.nodes else None
    return None if node_id is None else objects.nodes[node_id]


def _child(node: SavedObject, name: str) -> int | None:
    return next((child.node_id for child in node.children if child.local_name == name), None)


def _function_node(
    objects: SavedObjectGraph, signature: Signature, functions: Container[str]
) -> SavedObject | None:
    """Returns the node of a signature's function, if it agrees with the SignatureDef."""
    signatures = _signature_map(objects)
    node_id = _child(signatures, signature.name) if signatures else None
    if node_id is None:
        return None
    bare = objects.nodes[node_id].bare_concrete_function
    if bare.concrete_function_name in functions:
        inputs, outputs = _specs(objects.concrete_functions[bare.concrete_function_name])
        names = set(_input_names(signature, inputs, bare.argument_keywords))
        if names == set(signature.inputs) and set(outputs) == set(signature.outputs):
            return objects.nodes[node_id]
    _log.warning(
        "The signature %r was edited after its export and no longer matches its function. It will "
        "return keys in a session or a server, but not through tf.saved_model.load.",
        signature.name,
    )
    return None


def _describe_function(
    objects: SavedObjectGraph, source_node: SavedObject, name: str, edit: Edit
) -> list[_Argument]:
    """Appends a node for the function `name`, with the source's node as a template."""
    node = objects.nodes.add()
    node.CopyFrom(source_node)
    bare = node.bare_concrete_function
    objects.concrete_functions[name].CopyFrom(
        objects.concrete_functions[bare.concrete_function_name]
    )
    inputs, outputs = _specs(objects.concrete_functions[name])
    names = _input_names(edit.source, inputs, bare.argument_keywords)
    arguments = _arguments(edit, names, bare.argument_keywords)
    if edit.replaced_input:
        del inputs[sorted(inputs)[names.index(edit.replaced_input)]]
    for output in edit.source.outputs.keys() - edit.outputs.keys():
        del outputs[output]
    for key, spec in edit.new_inputs.items():
        inputs[_tf_compat.parameter_name(key)].CopyFrom(_structured(key, spec))
    for key, spec in edit.keys.items():
        outputs[key].CopyFrom(_structured(key, spec))
    bare.concrete_function_name = name
    bare.argument_keywords[:] = [argument.keyword for argument in arguments]
    bare.allowed_positional_arguments = int(len(arguments) == 1)
    bare.ClearField("function_spec")  # It would refuse the key. The loader can do without it.
    return arguments


def _specs(function: SavedConcreteFunction) -> tuple[_Specs, _Specs]:
    """Returns a signature function's inputs, which are keyword arguments, and its outputs."""
    _, keyword_arguments = function.canonicalized_input_signature.tuple_value.values
    return keyword_arguments.dict_value.fields, function.output_signature.dict_value.fields


def _input_names(signature: Signature, specs: _Specs, keywords: Sequence[str]) -> list[str]:
    """Returns each argument's name in the SignatureDef, which is its spec's name or its keyword."""
    pairs = zip(sorted(specs), keywords, strict=False)
    return [name if name in signature.inputs else keyword for name, keyword in pairs]


def _arguments(edit: Edit, names: Sequence[str], keywords: Sequence[str]) -> list[_Argument]:
    """Returns the source's inputs and the new ones, in the order that the loader expects."""
    arguments = [
        _Argument(name, keywords[position], position)
        for position, name in enumerate(names)
        if name != edit.replaced_input
    ]
    for key in edit.new_inputs:
        parameters = [_tf_compat.parameter_name(argument.name) for argument in arguments]
        parameter = _tf_compat.parameter_name(key)
        if parameter in parameters:
            raise UsageError(
                f"In Python, TensorFlow cannot tell the key {key!r} from the input "
                f"{arguments[parameters.index(parameter)].name!r}. Rename the key."
            )
        arguments.insert(sum(p < parameter for p in parameters), _Argument(key, key, None))
    return arguments


def _declare_arguments(
    function: FunctionDef,
    source: FunctionDef,
    edit: Edit,
    arguments: Sequence[_Argument],
    fragment: Fragment,
) -> tuple[dict[Port, str], list[str]]:
    """Returns the argument behind each input, and the arguments for the source's function."""
    declared, new_inputs = function.signature.input_arg, edit.new_inputs
    ports: dict[Port, str] = {}
    for index, (name, keyword, position) in enumerate(arguments):
        if position is None:
            dtype, shape = new_inputs[name].dtype.as_datatype_enum, new_inputs[name].shape
        else:
            dtype, shape = source.signature.input_arg[position].type, edit.source.inputs[name].shape
        ports["input", name] = declared.add(name=f"input_{index}", type=dtype).name
        attr = function.arg_attr[index].attr
        attr["_output_shapes"].list.shape.append(tf.TensorShape(shape).as_proto())
        attr["_user_specified_name"].s = keyword.encode()
    by_position = {a.position: ports["input", a.name] for a in arguments}
    passed_on = [
        by_position.get(position) or fragment.examples_tensor("keys", in_function=True)
        for position in range(len(edit.source.inputs))
    ]
    # A model may capture thousands of variables, so these get short names and no attributes.
    for index, captured in enumerate(source.signature.input_arg[len(passed_on) :]):
        passed_on.append(declared.add(name=f"c{index}", type=captured.type).name)
    return ports, passed_on


def _call(
    function: FunctionDef, source: FunctionDef, inputs: Sequence[str], signature_def: SignatureDef
) -> dict[str, list[tuple[str, int]]]:
    """Calls the source's function, and returns the tensors and dtypes behind each output."""
    dtypes = [result.type for result in source.signature.output_arg]
    call = function.node_def.add(name="keys/source", op="StatefulPartitionedCall", input=inputs)
    call.attr["f"].func.name = source.signature.name
    call.attr["Tin"].list.type.extend(argument.type for argument in source.signature.input_arg)
    call.attr["Tout"].list.type.extend(dtypes)
    for name in source.attr:
        if name.startswith("_Xla"):  # The call decides whether a function is compiled.
            call.attr[name].CopyFrom(source.attr[name])

    tensors = ((f"{call.name}:output:{index}", dtype) for index, dtype in enumerate(dtypes))
    results = {}
    for name, info in sorted(signature_def.outputs.items()):
        results[name] = [next(tensors) for _ in tensor_names(info)]
        # Shapes are not inferred through a call.
        shape = info.tensor_shape if info.name else tf.TensorShape(None).as_proto()
        call.attr["_output_shapes"].list.shape.extend([shape] * len(results[name]))
    return results


def _structured(name: str, spec: Spec) -> StructuredValue:
    value = StructuredValue()
    value.tensor_spec_value.name = name
    value.tensor_spec_value.dtype = spec.dtype.as_datatype_enum
    value.tensor_spec_value.shape.CopyFrom(tf.TensorShape(spec.shape).as_proto())
    return value
