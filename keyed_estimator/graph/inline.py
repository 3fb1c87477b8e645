"""Inlines a graph's function calls, so that a tensor can be traced from node to node."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from keyed_estimator import _tf_compat
from keyed_estimator.graph.walk import CALLS, Graph, canonical

# The op of the nodes that stand for tensors that are fed.
FED = "Fed"


class Node:
    """One op, at the top level or in one call of a function.

    Attributes:
        name: The name of a top-level node, or of a fed tensor. None inside a function.
        controls: The nodes that must run before it.
    """

    __slots__ = ("controls", "definition", "inputs", "name", "op")

    def __init__(self, op: str, definition: NodeDef, name: str | None) -> None:
        self.op, self.definition, self.name = op, definition, name
        self.inputs: list[Value] = []
        self.controls: list[Node] = []


class Value(NamedTuple):
    """One output of a node."""

    node: Node
    port: int = 0

    def constant(self) -> np.ndarray | None:
        """Returns the values of the constant that this comes from, in any shape; else None."""
        node = self.node
        while node.op in ("Identity", "Reshape", "Cast", "PlaceholderWithDefault"):
            node = node.inputs[0].node
        return tf.make_ndarray(node.definition.attr["value"].tensor) if node.op == "Const" else None


class InlinedGraph:
    """The nodes that run for some fetches. Functions of `If` and `While` are not inlined.

    Attributes:
        nodes: Every node, each after those that it depends on, unless the graph has a TF1 loop.
        fed, fetched: The tensors by the names that were given. A fetched node has port 0.
    """

    def __init__(self, graph: Graph, fetches: Iterable[str], feeds: Iterable[str]) -> None:
        self._graph = graph
        self.fed = {t: Value(Node(FED, NodeDef(), t)) for t in map(canonical, feeds)}
        fetches = list(fetches)
        top = self._inline(graph.needed_for(fetches, self.fed), self.fed, is_top=True)
        self.fetched = {tensor: top.value(tensor) for tensor in fetches}
        self.nodes = ordered([value.node for value in self.fetched.values()])

    def _inline(
        self, body: Iterable[NodeDef], given: Mapping[str, Value], *, is_top: bool
    ) -> "_Scope":
        scope = _Scope(given, is_top)
        definitions = list(body)
        for definition in definitions:
            name = definition.name if is_top else None
            scope.nodes[definition.name] = Node(definition.op, definition, name)
        calls = {}
        for definition in definitions:
            if definition.op in CALLS or definition.op in self._graph.functions:
                function = self._graph.functions[self._graph.callees(definition)[0]]
                results = [Node("Identity", NodeDef(), None) for _ in function.signature.output_arg]
                scope.results[definition.name], calls[definition.name] = results, function
        for definition in definitions:
            node = scope.nodes[definition.name]
            node.inputs = [scope.value(t) for t in definition.input if t[0] != "^"]
            node.controls = [scope.node(t[1:]) for t in definition.input if t[0] == "^"]
            if definition.name in calls:
                self._inline_call(node, calls[definition.name], scope.results[definition.name])
        return scope

    def _inline_call(self, call: Node, function: FunctionDef, results: list[Node]) -> None:
        """Turns a call into a NoOp that waits for its effects, and wires up its results."""
        names = (argument.name for argument in function.signature.input_arg)
        body = self._inline(
            function.node_def, dict(zip(names, call.inputs, strict=True)), is_top=False
        )
        call.op, call.inputs, call.name = "NoOp", [], None
        call.controls += [body.nodes[name] for name in function.control_ret.values()]
        for result, output in zip(results, function.signature.output_arg, strict=True):
            result.inputs, result.controls = [body.value(function.ret[output.name])], [call]


class _Scope:
    """The nodes of the top-level graph, or of one call of a function."""

    def __init__(self, given: Mapping[str, Value], is_top: bool) -> None:
        self._given, self._is_top = given, is_top
        self.nodes: dict[str, Node] = {}
        self.results: dict[str, list[Node]] = {}

    def node(self, name: str) -> Node:
        return self.nodes.get(name) or self.value(name).node

    def value(self, tensor: str) -> Value:
        if given := self._given.get(canonical(tensor) if self._is_top else tensor):
            return given
        name, *rest = tensor.split(":")
        node, port = self.nodes[name], int(rest[-1]) if rest else 0
        if self.results.get(name):
            return Value(self.results[name][port])
        if len(rest) == 2:
            port += _first_port(node.definition, rest[0])
        return Value(node, port)


def ordered(roots: Iterable[Node]) -> list[Node]:
    """Returns the nodes that `roots` depend on, and those themselves, each after its inputs."""
    order: list[Node] = []
    seen: set[Node] = set()
    pending = [(node, False) for node in roots]
    while pending:
        node, is_ready = pending.pop()
        if is_ready:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            pending.append((node, True))
            pending += [(value.node, False) for value in node.inputs]
            pending += [(control, False) for control in node.controls]
    return order


def _first_port(definition: NodeDef, output: str) -> int:
    """Returns where a named output starts. Inside a function, tensors are `node:output:index`."""
    port, op_def = 0, _tf_compat.op_def(definition.op)
    for argument in op_def.output_arg if op_def else ():
        if argument.name == output:
            break
        if argument.number_attr:
            port += definition.attr[argument.number_attr].i
        elif argument.type_list_attr:
            port += len(definition.attr[argument.type_list_attr].list.type)
        else:
            port += 1
    return port
