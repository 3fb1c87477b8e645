"""One loaded version of a model, which stays in memory for as long as a request uses it."""

import os
import threading
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from keyed_estimator.core.errors import KeyedEstimatorError, ModelError
from keyed_estimator.savedmodel.runner import LoadedModel
from keyed_estimator.serving.protocol.common import Refusal
from keyed_estimator.serving.server import inference
from keyed_estimator.serving.server.inference import Work
from keyed_estimator.serving.server.settings import Settings

_WARMUP_FILE = "assets.extra/tf_serving_warmup_requests"


class Servable:
    """A model with a count of its holders. Its maker is the first, and the last one frees it.

    Args:
        on_freed: Called once the model has left memory.
    """

    def __init__(
        self, name: str, version: int, model: LoadedModel, on_freed: Callable[[], None]
    ) -> None:
        self.name = name
        self.version = version
        self.model = model
        self._on_freed = on_freed
        self._holders = 1
        self._lock = threading.Lock()

    def hold(self) -> None:
        """Keeps the model in memory until the matching `release`."""
        with self._lock:
            if not self._holders:
                raise Refusal(f"Version {self.version} of {self.name!r} was unloaded.", "NOT_FOUND")
            self._holders += 1

    def release(self) -> None:
        with self._lock:
            self._holders -= 1
            if self._holders:
                return
        self.model.close()
        self._on_freed()

    def run(self, work: Work) -> dict[str, np.ndarray]:
        """Has a hold of its own, since a caller that times out lets go while the graph runs."""
        self.hold()
        try:
            return self.model.run(work.signature.name, work.feeds, work.outputs)
        finally:
            self.release()


def load(export_dir: str, settings: Settings) -> LoadedModel:
    """Loads an export and replays its warm-up requests. One that fails fails the load."""
    threads = settings.tensorflow_session_parallelism or None
    model = LoadedModel(export_dir, tags=settings.saved_model_tags, threads=threads)
    path = os.path.join(export_dir, _WARMUP_FILE)
    try:
        if settings.enable_model_warmup and tf.io.gfile.exists(path):
            for record in tf.compat.v1.io.tf_record_iterator(path):
                for work in _logged_work(model, PredictionLog.FromString(record)):
                    model.run(work.signature.name, work.feeds, work.outputs)
    except (KeyedEstimatorError, DecodeError, tf.errors.OpError) as error:
        model.close()
        raise ModelError(f"A warm-up request in {path} failed: {error}") from error
    return model


def _logged_work(model: LoadedModel, log: PredictionLog) -> Iterator[Work]:
    kind = log.WhichOneof("log_type")
    if kind not in ("predict_log", "classify_log", "regress_log", "multi_inference_log"):
        raise Refusal(f"A record of the type {kind} cannot be replayed.")
    request = getattr(log, kind).request
    for task in request.tasks if kind == "multi_inference_log" else [request]:
        signature = inference.find_signature(model, task.model_spec.signature_name)
        if kind == "predict_log":
            yield inference.plan_predict(model, signature, request)
        else:
            regress = kind == "regress_log" or getattr(task, "method_name", "").endswith("regress")
            api = "regress" if regress else "classify"
            yield inference.plan_examples(api, signature, request.input)
