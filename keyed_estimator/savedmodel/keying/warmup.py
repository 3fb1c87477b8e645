"""Gives warm-up requests their keys. TensorFlow Serving refuses a model if one of them fails."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow_serving.apis.input_pb2 import Input
from tensorflow_serving.apis.model_pb2 import ModelSpec
from tensorflow_serving.apis.predict_pb2 import PredictRequest
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from keyed_estimator import _tf_compat
from keyed_estimator.core.errors import ModelError
from keyed_estimator.graph.key_ops import Spec, likeliest_batched
from keyed_estimator.savedmodel.keying.plan import DEFAULT, Edit

_log = logging.getLogger(__name__)

WARMUP_FILE = "assets.extra/tf_serving_warmup_requests"


def rewrite_warmup(path: str, edits: Sequence[Edit]) -> None:
    """Rewrites a local warm-up file in place. Requests to other signatures stay as they are."""
    by_name = {edit.name: edit for edit in edits}
    try:
        with _tf_compat.no_deprecation_warnings():  # tf.data would need eager execution.
            logs = map(PredictionLog.FromString, tf.compat.v1.io.tf_record_iterator(path))
        records = [keyed.SerializeToString() for log in logs for keyed in _keyed(log, by_name)]
    except (tf.errors.OpError, DecodeError) as error:
        raise ModelError(
            f"{WARMUP_FILE} is not a TFRecord file of sound PredictionLogs, so its requests cannot "
            "be given keys. Write it again, or delete it."
        ) from error
    with tf.io.TFRecordWriter(path) as writer:
        for record in records:
            writer.write(record)


def _keyed(log: PredictionLog, edits: Mapping[str, Edit]) -> Iterator[PredictionLog]:
    def edit_for(spec: ModelSpec) -> Edit | None:
        return edits.get(spec.signature_name or DEFAULT)

    kind = log.WhichOneof("log_type")
    request = getattr(log, kind).request if kind else PredictRequest()
    if kind == "predict_log" and (edit := edit_for(request.model_spec)):
        yield from _predict_log(request, edit)
    elif kind in ("classify_log", "regress_log") and (edit := edit_for(request.model_spec)):
        yield from _predict_log(_as_predict(request.model_spec, request.input, edit), edit)
    elif kind == "multi_inference_log":
        for task in list(request.tasks):
            if edit := edit_for(task.model_spec):
                yield from _predict_log(_as_predict(task.model_spec, request.input, edit), edit)
                request.tasks.remove(task)
        if request.tasks:
            yield log
    else:
        yield log


def _as_predict(model_spec: ModelSpec, given: Input, edit: Edit) -> PredictRequest:
    """The Predict request that stands in for Classify or Regress, which have no room for a key."""
    # Messages that are joined are merged, and an example's own features win over the context's.
    context = given.example_list_with_context.context.SerializeToString()
    examples = [*given.example_list.examples, *given.example_list_with_context.examples]
    serialized = tf.make_tensor_proto(
        [context + e.SerializeToString() for e in examples], tf.string
    )
    return PredictRequest(model_spec=model_spec, inputs={min(edit.source.inputs): serialized})


def _predict_log(request: PredictRequest, edit: Edit) -> Iterator[PredictionLog]:
    if edit.parsed_keys and edit.source.example_input in request.inputs:
        examples = request.inputs[edit.source.example_input].string_val
        examples[:] = [_keyed_example(example, edit.parsed_keys) for example in examples]
    if edit.new_inputs:
        rows = _rows(request, edit)
        if rows is None:
            _log.warning(
                "A warm-up request to %r is left out: its inputs differ in length, so the number "
                "of keys that it needs is unknown.",
                edit.name,
            )
            return
        for name, spec in edit.new_inputs.items():
            keys = np.full(rows, b"warmup", object) if spec.dtype == tf.string else np.arange(rows)
            request.inputs[name].CopyFrom(tf.make_tensor_proto(keys.tolist(), spec.dtype, [rows]))
    log = PredictionLog()
    log.predict_log.request.CopyFrom(request)
    yield log


def _keyed_example(serialized: bytes, keys: Mapping[str, Spec]) -> bytes:
    example = tf.train.Example.FromString(serialized)
    for name, spec in keys.items():
        feature = example.features.feature[name]
        text = spec.dtype == tf.string
        values = (feature.bytes_list if text else feature.int64_list).value
        count = math.prod(size or 1 for size in spec.shape or ())
        values[:] = [*values, *[b"warmup" if text else 0] * count][:count]
    return example.SerializeToString()


def _rows(request: PredictRequest, edit: Edit) -> int | None:
    sent = {
        n: Spec(tf.string, t.shape) for n, t in edit.source.inputs.items() if n in request.inputs
    }
    shapes = [request.inputs[name].tensor_shape.dim for name in likeliest_batched(sent)]
    lengths = {shape[0].size for shape in shapes if shape} or {1}
    return lengths.pop() if len(lengths) == 1 else None
