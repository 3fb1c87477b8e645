"""Recovers from the graph which features a signature parses from its tf.Examples."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

from keyed_estimator.core.signature import Feature, Layout
from keyed_estimator.graph.walk import Graph, Scope, canonical

PARSERS = ("ParseExample", "ParseExampleV2", "ParseSingleExample")
_RECORD_DECODERS = (
    "ParseSequenceExample",
    "ParseSequenceExampleV2",
    "ParseSingleSequenceExample",
    "DecodeProtoV2",
)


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
            for output in parser_outputs(parser, partial(_constant_input, scope, parser)):
                name, feature = output.name, output.feature()
                features[name] = max(features.get(name, feature), feature, key=_strictness)
    if not by_input:
        return None
    name = min(by_input)
    return name, dict(sorted(by_input[name].items()))


def _constant_input(scope: Scope, node: NodeDef, index: int) -> np.ndarray | None:
    return scope.constant(node.input[index])


def _strictness(feature: Feature) -> tuple[bool, bool]:
    """Where two ops parse one feature, an Example has to satisfy the stricter."""
    return feature.required, feature.shape is not None


class ParserOutput(NamedTuple):
    """One feature of a parser node.

    Attributes:
        ports: The node's outputs that hold it, in the order of `Sparse`'s or `Ragged`'s fields.
        shape: Of one row of a dense feature. It starts with -1 for a FixedLenSequenceFeature.
        default: A dense feature's default: empty if it is required, None if it is not a constant.
    """

    name: str
    dtype: str
    layout: Layout
    ports: tuple[int, ...]
    shape: tuple[int, ...] = ()
    default: np.ndarray | None = None
    splits_dtype: str = "int64"

    def feature(self) -> Feature:
        if self.layout != "dense" or -1 in self.shape:  # The default of a sequence is only padding.
            return Feature(self.dtype, None, required=False)
        return Feature(self.dtype, self.shape, self.default is not None and not self.default.size)


def parser_outputs(
    parser: NodeDef, constant: Callable[[int], np.ndarray | None]
) -> Iterator[ParserOutput]:
    """Yields a parser's features. `constant` gives the value of the node's input at an index."""
    attr = parser.attr

    def listed(name: str, field: str) -> list:
        # Reading an absent entry of a protobuf map would add it to the graph.
        return list(getattr(attr[name].list, field)) if name in attr else []

    def names(inputs: range) -> list[bytes]:
        arrays = map(constant, inputs)
        return [name for array in arrays if array is not None for name in array.flat]

    def dtypes(name: str) -> list[str]:
        return [tf.as_dtype(dtype).name for dtype in listed(name, "type")]

    sparse_types, dense_types = dtypes("sparse_types"), dtypes("Tdense")
    ragged_types, ragged = dtypes("ragged_value_types"), []
    if parser.op == "ParseExampleV2":
        sparse, dense, ragged = (names(range(index, index + 1)) for index in (2, 3, 4))
        first_default = 5
    elif parser.op == "ParseExample":
        first_dense = 2 + len(sparse_types)
        first_default = first_dense + len(dense_types)
        sparse, dense = names(range(2, first_dense)), names(range(first_dense, first_default))
    else:
        sparse, dense, first_default = listed("sparse_keys", "s"), listed("dense_keys", "s"), 1

    count = len(sparse_types)
    for i, (name, dtype) in enumerate(zip(sparse, sparse_types, strict=False)):
        yield ParserOutput(name.decode(), dtype, "sparse", (i, count + i, 2 * count + i))
    shapes = listed("dense_shapes", "shape")
    for i, (name, dtype, shape) in enumerate(zip(dense, dense_types, shapes, strict=False)):
        sizes, default = tuple(dim.size for dim in shape.dim), constant(first_default + i)
        yield ParserOutput(name.decode(), dtype, "dense", (3 * count + i,), sizes, default)
    first = 3 * count + len(dense_types)
    specs = zip(ragged, ragged_types, dtypes("ragged_split_types"), strict=False)
    for i, (name, dtype, splits_dtype) in enumerate(specs):
        ports = (first + i, first + len(ragged_types) + i)
        yield ParserOutput(name.decode(), dtype, "ragged", ports, splits_dtype=splits_dtype)


def record_input(graph: Graph, inputs: Mapping[str, str], fetches: Iterable[str]) -> str | None:
    """Returns the input that is decoded as SequenceExamples or other messages, such as ELWC."""
    input_of = {canonical(tensor): name for name, tensor in inputs.items()}
    top = Scope(graph, input_of)
    for scope, decoder in top.find(_RECORD_DECODERS, graph.needed_for(fetches, input_of)):
        if (serialized := scope.origin(decoder.input[0])).node is None:
            return input_of[serialized.tensor]
    return None
