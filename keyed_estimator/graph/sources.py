"""Finds the tensors through which each input and each tf.Example feature enters a graph."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from keyed_estimator.core.signature import Layout, Signature
from keyed_estimator.graph.features import parser_outputs
from keyed_estimator.graph.inline import InlinedGraph, Node, Value
from keyed_estimator.graph.walk import canonical


@dataclass(frozen=True, eq=False)
class Source:
    """One input, or one feature as one parser gives it.

    Attributes:
        parts: Its tensors, in the order of `Sparse`'s or `Ragged`'s fields.
        parser: None for an input.
        shape: Of one row of a dense feature. It starts with -1 if the parser pads it.
        default: For a dense feature, what an absent one is given; None if that is not a constant.
    """

    name: str
    layout: Layout
    parts: tuple[Value, ...]
    parser: Node | None = None
    shape: tuple[int, ...] = ()
    default: np.ndarray | None = None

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
    for node in graph.nodes:
        if node.op not in ("ParseExample", "ParseExampleV2"):
            continue
        serialized = node.inputs[0]
        while serialized.node.op in ("Identity", "Reshape", "Squeeze", "EnsureShape"):
            serialized = serialized.node.inputs[0]
        if serialized == fed.get(signature.example_input or ""):
            for output in parser_outputs(node.definition, partial(_constant_input, node)):
                parts = tuple(Value(node, port) for port in output.ports)
                yield Source(output.name, output.layout, parts, node, output.shape, output.default)


def _constant_input(node: Node, index: int) -> np.ndarray | None:
    return node.inputs[index].constant()
