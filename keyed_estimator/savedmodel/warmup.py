"""Reads an export's warm-up requests, and knows TensorFlow Serving's limits on them."""

import os
from collections.abc import Mapping
from typing import Any

import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from keyed_estimator import _tf_compat
from keyed_estimator.core.errors import ModelError
from keyed_estimator.core.signature import Signature
from keyed_estimator.graph.key_ops import may_be_batched

WARMUP_FILE = "assets.extra/tf_serving_warmup_requests"

# TensorFlow Serving fails to load a version whose file has more records than this.
MAX_RECORDS = 1000
# With batching on, it also fails if a request has more rows than `max_batch_size`.
DEFAULT_MAX_BATCH_SIZE = 1000


def read_warmup(export_dir: str) -> list[PredictionLog]:
    """Returns the records of a local export's warm-up file, or none if it has no such file.

    Raises:
        ModelError: The file is damaged.
    """
    path = os.path.join(export_dir, WARMUP_FILE)
    if not os.path.exists(path):
        return []
    try:
        with _tf_compat.no_deprecation_warnings():  # tf.data would need eager execution.
            return list(map(PredictionLog.FromString, tf.compat.v1.io.tf_record_iterator(path)))
    except (tf.errors.OpError, DecodeError) as error:
        raise ModelError(
            f"{WARMUP_FILE} is not a TFRecord file of PredictionLogs, so a server would fail to "
            "load the model. Write it again, or delete it."
        ) from error


def request_of(log: PredictionLog) -> Any:
    """Returns the request in a record of any type, or None if the record is empty."""
    kind = log.WhichOneof("log_type")
    return getattr(getattr(log, kind), "request", None) if kind else None


def examples_of(request: Any) -> Any:
    """Returns the list of tf.Examples in a Classify, Regress or MultiInference request."""
    given = request.input
    return given.example_list.examples or given.example_list_with_context.examples


def exceeds_batch_size(log: PredictionLog, signatures: Mapping[str, Signature]) -> bool:
    """Returns whether a request has more rows than the default `max_batch_size`.

    A request to a signature that cannot be batched does not count, as it needs batching off.
    """
    request = request_of(log)
    if hasattr(request, "input"):
        return len(examples_of(request)) > DEFAULT_MAX_BATCH_SIZE
    if not log.HasField("predict_log"):
        return False
    signature = signatures.get(request.model_spec.signature_name or "serving_default")
    tensors = [*signature.inputs.values(), *signature.outputs.values()] if signature else []
    shapes = [tensor.tensor_shape.dim for tensor in request.inputs.values()]
    lengths = {shape[0].size if shape else 0 for shape in shapes}
    is_batch = len(lengths) == 1 and all(may_be_batched(tensor.shape) for tensor in tensors)
    return is_batch and lengths.pop() > DEFAULT_MAX_BATCH_SIZE
