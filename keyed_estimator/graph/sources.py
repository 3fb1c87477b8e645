"""Finds the tensors through which each input and each tf.Example feature enters a graph."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from keyed_estimator.core.signature import Layout, Signature
from keyed_estimator.graph.features import parser_outputs
from keyed_estimator.graph.inline import InlinedGraph, Node, Value
from keyed_estimator.graph.walk import canonical

_RESHAPING = ("Identity", "Reshape", "Squeeze", "EnsureShape", "PlaceholderWithDefault")


@dataclass(frozen=True, eq=False)
class Source:
    """One input, or one feature as one parser gives it.

    Attributes:
        parts: Its tensors, in the order of `Sparse`'s or `Ragged`'s fields.
        parser: None for an input.
        shape: Of one row of a dense feature. It starts with -1 if the parser pads it.
        default: For a dense feature, what an absent one is given; None if that is not a constant.
        splits_dtype: The type of a ragged feature's row splits.
    """

    name: str
    layout: Layout
    parts: tuple[Value, ...]
    parser: Node | None = None
    shape: tuple[int, ...] = ()
    default: np.ndarray | None = None
    splits_dtype: str = "int64"

    @property
    def values(self) -> Value:
        return self.parts[self.layout == "sparse"]


def find_sources(graph: InlinedGraph, signature: Signature) -> Iterator[Source]:
    """Yields the dense inputs, and the features that are parsed straight from the Example input."""
    fed = {
        name: graph.fed[canonical(tensor.tensor_name)]
        for name, tensor in signature.inputs.items()
        if tensor.layout == "dense"
    }
    yield from (Source(name, "dense", (value,)) for name, value in fed.items())
    for parser, serialized in _parsers(graph):
        if serialized == fed.get(signature.example_input or ""):
            yield from _features_of(parser)


def find_encoded_features(graph: InlinedGraph) -> Iterator[Source]:
    """Yields the features of Examples that the graph builds itself, after `add-key --columns`."""
    for parser, serialized in _parsers(graph):
        if serialized.node.op == "EncodeProto":
            yield from _features_of(parser)


def _parsers(graph: InlinedGraph) -> Iterator[tuple[Node, Value]]:
    """Yields each parser, with the tensor from which its Examples come unchanged."""
    for node in graph.nodes:
        if node.op in ("ParseExample", "ParseExampleV2"):
            serialized = node.inputs[0]
            while serialized.node.op in _RESHAPING:
                serialized = serialized.node.inputs[0]
            yield node, serialized


def _features_of(parser: Node) -> Iterator[Source]:
    for output in parser_outputs(parser.definition, partial(_constant_input, parser)):
        parts = tuple(Value(parser, port) for port in output.ports)
        yield Source(
            output.name,
            output.layout,
            parts,
            parser,
            output.shape,
            output.default,
            output.splits_dtype,
        )


def _constant_input(node: Node, index: int) -> np.ndarray | None:
    return node.inputs[index].constant()
