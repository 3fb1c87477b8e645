"""Walks a GraphDef, into the functions that it calls and out of them, without importing it."""

from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from keyed_estimator import _tf_compat

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_BRANCHES = ("If", "StatelessIf", "Case", "StatelessCase")

# Ops that pass on some or all of an input's values unchanged, with the index of that input.
# The lists and arrays are how tf.map_fn hands rows to its body.
_PASS_THROUGH = {
    "EnsureShape": 0,
    "Enter": 0,
    "ExpandDims": 0,
    "GatherV2": 0,
    "Identity": 0,
    "Pack": 0,
    "PlaceholderWithDefault": 0,
    "Reshape": 0,
    "Snapshot": 0,
    "Squeeze": 0,
    "StopGradient": 0,
    "StridedSlice": 0,
    "Switch": 0,
    "TensorArrayReadV3": 2,
    "TensorArrayScatterV3": 2,
    "TensorListFromTensor": 0,
    "TensorListGetItem": 0,
    "Unpack": 0,
}


def node_name(tensor: str) -> str:
    """Returns the node in `node`, `node:0`, `^node` or, inside a function, `node:output:0`."""
    return tensor.lstrip("^").partition(":")[0]


def canonical(tensor: str) -> str:
    """Spells `node` as `node:0`, so that names from the top-level graph can be compared."""
    return tensor if ":" in tensor else f"{tensor}:0"


class Graph:
    """An index of a GraphDef's nodes and functions. It does not see later edits."""

    def __init__(self, graph_def: GraphDef) -> None:
        self.nodes = {node.name: node for node in graph_def.node}
        self.functions = {f.signature.name: f for f in graph_def.library.function}
        self._ops_of_function: dict[str, frozenset[str]] = {}

    def needed_for(self, fetches: Iterable[str], feeds: Iterable[str]) -> list[NodeDef]:
        """Returns the top-level nodes that run when these tensors are fetched and those are fed."""
        fed = {canonical(tensor) for tensor in feeds}
        needed: dict[str, NodeDef] = {}
        pending = list(fetches)
        while pending:
            tensor = pending.pop()
            name = node_name(tensor)
            if name in self.nodes and name not in needed and canonical(tensor) not in fed:
                needed[name] = self.nodes[name]
                pending.extend(needed[name].input)
        return list(needed.values())

    def callees(self, node: NodeDef) -> list[str]:
        """Returns the functions that a node may call."""
        if not _tf_compat.may_call_functions(node.op):
            return []
        names = [node.op]
        for attr in node.attr.values():
            if attr.HasField("func"):
                names.append(attr.func.name)
            names.extend(function.name for function in attr.list.func)
        return [name for name in names if name in self.functions]

    def ops(self, nodes: Iterable[NodeDef]) -> frozenset[str]:
        """Returns the types of op among these nodes and in all that they call."""
        ops: set[str] = set()
        for node in nodes:
            if node.op not in self.functions:
                ops.add(node.op)
            ops.update(*map(self.ops_of_function, self.callees(node)))
        return frozenset(ops)

    def ops_of_function(self, name: str) -> frozenset[str]:
        """Returns the types of op in a function and in all that it calls."""
        if name not in self._ops_of_function:
            self._ops_of_function[name] = frozenset()  # Ends a recursive function's descent.
            self._ops_of_function[name] = self.ops(self.functions[name].node_def)
        return self._ops_of_function[name]


class Origin(NamedTuple):
    """Where a tensor's values come from. `node` is None for a tensor that is fed."""

    scope: "Scope"
    tensor: str
    node: NodeDef | None


class Scope:
    """The top-level graph with some tensors fed, or one call of a function below it."""

    def __init__(
        self,
        graph: Graph,
        feeds: Collection[str] = (),
        call: tuple["Scope", NodeDef, FunctionDef] | None = None,
    ) -> None:
        self._graph = graph
        self._feeds = {canonical(tensor) for tensor in feeds}
        self._call = call

    def find(
        self, ops: Collection[str], among: Iterable[NodeDef]
    ) -> Iterator[tuple["Scope", NodeDef]]:
        """Yields each node of these types, among the given nodes and in all that they call."""
        for node in among:
            if node.op in ops:
                yield self, node
            for name in self._graph.callees(node):
                if not self._graph.ops_of_function(name).isdisjoint(ops):
                    yield from self._enter(node, name).find(
                        ops, self._graph.functions[name].node_def
                    )

    def origin(self, tensor: str) -> Origin:
        """Follows a tensor back through calls, and through ops that only pass values on."""
        if self._call is None and canonical(tensor) in self._feeds:
            return Origin(self, canonical(tensor), None)
        if tensor in self._arguments and self._call:
            return self._call[0].origin(self._arguments[tensor])
        node = self._nodes.get(node_name(tensor))
        if node is None:
            return Origin(self, tensor, NodeDef())
        index = int(tensor.rpartition(":")[2]) if ":" in tensor else 0
        if node.op in _PASS_THROUGH:
            return self.origin(node.input[_PASS_THROUGH[node.op]])
        if node.op == "IdentityN":
            return self.origin(node.input[index])
        if node.op in CALLS and (callees := self._graph.callees(node)):
            function = self._graph.functions[callees[0]]
            result = function.ret[function.signature.output_arg[index].name]
            return self._enter(node, callees[0]).origin(result)
        return Origin(self, tensor, node)

    def constant(self, tensor: str) -> np.ndarray | None:
        """Returns the values of the constant that a tensor comes from, in any shape; else None."""
        node = self.origin(tensor).node
        if node is None or node.op != "Const":
            return None
        return tf.make_ndarray(node.attr["value"].tensor)

    def _enter(self, node: NodeDef, function: str) -> "Scope":
        return Scope(self._graph, call=(self, node, self._graph.functions[function]))

    @cached_property
    def _nodes(self) -> dict[str, NodeDef]:
        if self._call is None:
            return self._graph.nodes
        return {node.name: node for node in self._call[2].node_def}

    @cached_property
    def _arguments(self) -> dict[str, str]:
        """For each of the function's arguments, the caller's tensor."""
        if self._call is None:
            return {}
        _, node, function = self._call
        tensors = node.input[1:] if node.op in _BRANCHES else node.input
        return {a.name: t for a, t in zip(function.signature.input_arg, tensors, strict=False)}
