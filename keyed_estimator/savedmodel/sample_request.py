"""Makes up a REST request for a signature, from its shapes and from the ops that read its text."""

import base64
import json
import math
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from keyed_estimator.core.signature import Signature, Tensor
from keyed_estimator.graph.walk import Graph, Scope, canonical
from keyed_estimator.savedmodel.keying.columns import values_per_step
from keyed_estimator.savedmodel.signatures import fixed_batch_size

_JSON_DTYPES = {
    *("bool", "string", "float32", "float64"),
    *("int8", "int16", "int32", "int64", "uint8", "uint32", "uint64"),
}
_IMAGE_DECODERS = {"DecodeAndCropJpeg", "DecodeImage", "DecodeJpeg", "DecodePng"}
_MESSAGE_DECODERS = {
    *("DecodeProtoV2", "ParseSequenceExample"),
    *("ParseSequenceExampleV2", "ParseSingleSequenceExample"),
}

# This text works both for a vocabulary look-up and for a conversion to a number.
_WORD = "1"

# For a dimension that the model leaves open: enough to survive its convolutions and pooling.
_IMAGE_SIDE = 224
_SEQUENCE_LENGTH = 8

# Beyond this many values a body is unreadable, and soon too long for a command line.
_MAX_LITERAL_VALUES = 256


@dataclass(frozen=True)
class _Filled:
    """A tensor that repeats one JSON value along these dimensions."""

    value: Any
    shape: tuple[int, ...]


def fits_json(tensor: Tensor) -> bool:
    """Returns whether TensorFlow Serving's REST protocol can carry the tensor."""
    return tensor.layout == "dense" and tensor.dtype in _JSON_DTYPES


def curl_command(signature: Signature, graph: Graph, url: str, *, by_row: bool) -> str | None:
    """Returns a shell command that calls the signature, or None if REST cannot.

    Args:
        signature: What to call.
        graph: The signature's graph.
        url: The model's address, without `:predict`.
        by_row: Whether every output has a batch dimension, which the row format needs.
    """
    tensors = (*signature.inputs.values(), *signature.outputs.values())
    if not signature.inputs or not all(map(fits_json, tensors)):
        return None
    samples = _Samples(signature, graph)
    columns = {name: samples.input(name) for name in signature.inputs}
    body: dict[str, Any] = {}
    if signature.name != "serving_default":
        body["signature_name"] = signature.name
    if by_row and all(column.shape[:1] == (1,) for column in columns.values()):
        body["instances"] = [{n: _Filled(c.value, c.shape[1:]) for n, c in columns.items()}]
    else:
        body["inputs"] = columns
    target = shlex.quote(f"{url}:predict")
    if sum(math.prod(column.shape) for column in columns.values()) <= _MAX_LITERAL_VALUES:
        return f"curl -d {shlex.quote(json.dumps(body, default=_nested))} {target}"
    program = f"import json; print(json.dumps({_python(body)}))"
    return f"python3 -c {shlex.quote(program)} | curl -d @- {target}"


class _Samples:
    """Values that a signature is likely to accept."""

    def __init__(self, signature: Signature, graph: Graph) -> None:
        self._signature = signature
        self._graph = graph
        self._rows = fixed_batch_size(signature) or 1
        feeds = [tensor.tensor_name for tensor in signature.inputs.values()]
        self._scope = Scope(graph, feeds)
        self._nodes = graph.needed_for((t.tensor_name for t in signature.outputs.values()), feeds)
        self._ops = graph.ops(self._nodes)

    def input(self, name: str) -> _Filled:
        tensor = self._signature.inputs[name]
        value: Any
        if structure := self._structure(name):
            return _Filled(structure, ())
        if name == self._signature.example_input:
            value = _json_bytes(self._example())
        elif tensor.dtype == "string":
            value = self._csv_line(tensor) or self._text(name)
            value = value if isinstance(value, str) else _json_bytes(value)
        else:
            value = {"bool": False, "float32": 1.0, "float64": 1.0}.get(tensor.dtype, 0)
        return _Filled(value, self._shape(tensor))

    def _structure(self, name: str) -> list[int] | None:
        """Returns the value for a sparse input's shape or a ragged input's row splits.

        A TF2 signature takes such an input `x` in parts, as `x`, `x_1` and so on.
        """
        if "EncodeProto" in self._ops:  # The inputs of `add-key --columns` are all separate.
            return None
        inputs, (whole, _, part) = self._signature.inputs, name.rpartition("_")
        shape = inputs[name].shape or ()
        if not (
            whole in inputs and part.isdigit() and len(shape) == 1 and "int" in inputs[name].dtype
        ):
            return None
        if part == "2" and shape[0] and inputs[whole].shape == (None, shape[0]):
            return [1] * shape[0]
        ragged = any("Ragged" in op or "Segment" in op for op in self._ops)
        return [0, 1] if ragged and len(inputs[whole].shape or ()) == 1 else None

    def _shape(self, tensor: Tensor) -> tuple[int, ...]:
        if not tensor.shape:
            return (self._rows,) if tensor.shape is None else ()
        rows, *rest = tensor.shape
        usual = (
            _IMAGE_SIDE if len(rest) == 3 else 1 if tensor.dtype == "string" else _SEQUENCE_LENGTH
        )
        return (rows or self._rows, *(usual if size is None else size for size in rest))

    def _text(self, name: str) -> str | bytes:
        if name in self._signature.keys:
            return _WORD
        if self._ops.isdisjoint(_IMAGE_DECODERS):
            # The empty text is a valid message of every type.
            return _WORD if self._ops.isdisjoint(_MESSAGE_DECODERS) else ""
        # Each decoder takes either format, but only a JPEG has a header to crop by.
        jpeg_only = not self._ops.isdisjoint({"DecodeAndCropJpeg", "ExtractJpegShape"})
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            encode = tf.io.encode_jpeg if jpeg_only else tf.io.encode_png
            image = session.run(encode(tf.zeros([16, 16, 3], tf.uint8)))
        return base64.urlsafe_b64encode(image).decode() if "DecodeBase64" in self._ops else image

    def _csv_line(self, tensor: Tensor) -> str | None:
        for scope, node in self._scope.find({"DecodeCSV"}, self._nodes):
            origin = scope.origin(node.input[0])
            if origin.node is None and origin.tensor == canonical(tensor.tensor_name):
                delimiter = node.attr["field_delim"].s if "field_delim" in node.attr else b","
                selected = node.attr["select_cols"].list.i if "select_cols" in node.attr else ()
                width = max(selected) + 1 if selected else len(node.input) - 1
                return delimiter.decode().join("0" * width)
        return None

    def _example(self) -> bytes:
        example, steps = tf.train.Example(), values_per_step(self._signature, self._graph)
        for name, feature in (self._signature.features or {}).items():
            count = steps.get(name, 1) if feature.shape is None else math.prod(feature.shape)
            lists = example.features.feature[name]
            if feature.dtype == "string":
                lists.bytes_list.value.extend([tf.compat.as_bytes(self._text(name))] * count)
            elif feature.dtype == "int64":
                lists.int64_list.value.extend([0] * count)
            else:
                lists.float_list.value.extend([1.0] * count)
        return example.SerializeToString(deterministic=True)


def _json_bytes(value: bytes) -> dict[str, str]:
    return {"b64": base64.b64encode(value).decode()}


def _nested(filled: _Filled) -> Any:
    value = filled.value
    for size in reversed(filled.shape):
        value = [value] * size
    return value


def _python(value: Any) -> str:
    """Returns a Python expression for a body, which stays short even for large tensors."""
    if isinstance(value, _Filled):
        repeats = "".join(f"] * {size}" for size in reversed(value.shape))
        return "[" * len(value.shape) + _python(value.value) + repeats
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_python(k)}: {_python(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_python, value)) + "]"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)
