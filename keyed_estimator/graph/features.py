"""Recovers from the graph which features a signature parses from its tf.Examples."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

from keyed_estimator.core.signature import Feature
from keyed_estimator.graph.walk import Graph, Scope, canonical

PARSERS = ("ParseExample", "ParseExampleV2", "ParseSingleExample")


def parsed_features(
    graph: Graph, inputs: Mapping[str, str], fetches: Iterable[str]
) -> tuple[str, dict[str, Feature]] | None:
    """Returns the input that is parsed as tf.Examples and its features, or None if there is none.

    Signatures share a graph, so only the parsers that this one's outputs need are counted, and
    only if they read one of its inputs.

    Args:
        graph: The signature's graph.
        inputs: The name of each input's tensor.
        fetches: The names of the output tensors.
    """
    top = Scope(graph, inputs.values())
    input_of = {canonical(tensor): name for name, tensor in sorted(inputs.items(), reverse=True)}
    by_input: dict[str, dict[str, Feature]] = {}
    for scope, parser in top.find(PARSERS, graph.needed_for(fetches, inputs.values())):
        serialized = scope.origin(parser.input[0])
        if serialized.node is None:
            features = by_input.setdefault(input_of[serialized.tensor], {})
            for name, feature in _features_of(scope, parser):
                features[name] = max(features.get(name, feature), feature, key=_strictness)
    if not by_input:
        return None
    name = min(by_input)
    return name, dict(sorted(by_input[name].items()))


def _strictness(feature: Feature) -> tuple[bool, bool]:
    """Where two ops parse one feature, an Example has to satisfy the stricter."""
    return feature.required, feature.shape is not None


def _features_of(scope: Scope, parser: NodeDef) -> Iterator[tuple[str, Feature]]:
    attr, inputs = parser.attr, list(parser.input)

    def listed(name: str, field: str) -> list:
        # Reading an absent entry of a protobuf map would add it to the graph.
        return list(getattr(attr[name].list, field)) if name in attr else []

    def constants(tensors: Sequence[str]) -> list[bytes]:
        arrays = map(scope.constant, tensors)
        return [name for array in arrays if array is not None for name in array.flat]

    ragged: list[bytes] = []
    if parser.op == "ParseExampleV2":
        sparse, dense, ragged = (constants([tensor]) for tensor in inputs[2:5])
        defaults = inputs[5:]
    elif parser.op == "ParseExample":
        first_dense = 2 + attr["Nsparse"].i
        first_default = first_dense + attr["Ndense"].i
        sparse = constants(inputs[2:first_dense])
        dense = constants(inputs[first_dense:first_default])
        defaults = inputs[first_default:]
    else:
        sparse, dense = listed("sparse_keys", "s"), listed("dense_keys", "s")
        defaults = inputs[1:]

    for names, types in (sparse, "sparse_types"), (ragged, "ragged_value_types"):
        for name, dtype in zip(names, listed(types, "type"), strict=False):
            yield name.decode(), Feature(tf.as_dtype(dtype).name, None, required=False)

    dense_specs = listed("Tdense", "type"), listed("dense_shapes", "shape"), defaults
    for name, dtype, shape, default in zip(dense, *dense_specs, strict=False):
        sizes = tuple(dim.size for dim in shape.dim)
        if -1 in sizes:  # A FixedLenSequenceFeature, whose default is only padding.
            yield name.decode(), Feature(tf.as_dtype(dtype).name, None, required=False)
        else:
            value = scope.constant(default)
            required = value is not None and value.size == 0
            yield name.decode(), Feature(tf.as_dtype(dtype).name, sizes, required)
