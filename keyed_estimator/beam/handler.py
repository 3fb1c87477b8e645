"""`SavedModelHandler`: any named signature in Beam's own `RunInference`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from apache_beam.ml.inference.base import ModelHandler, PredictionResult

from keyed_estimator.batch.model import ModelSource
from keyed_estimator.core.errors import UsageError
from keyed_estimator.scoring.mapping import ColumnMapping, Names
from keyed_estimator.scoring.predictor import predict_all
from keyed_estimator.scoring.scorer import Scorer


class SavedModelHandler(ModelHandler[Any, PredictionResult, Scorer]):
    """Runs a signature for `RunInference`, alone or inside `KeyedModelHandler`.

    An example is a dict or a Beam row, or for a tf.Example signature also an Example, serialized
    or not. The `inference` of its result is a dict of the outputs. As with any handler, a bad row
    fails its whole batch; `PredictWithKeys` sets it aside instead.

    Args:
        model: A SavedModel, a folder of versions, a trainer's folder, or a served model's URL.
        select, signature, tags: As for `Predictor`.
        min_batch_size, max_batch_size, max_batch_duration_secs: For Beam's `BatchElements`.
        connection: For a served model, the options of `Client`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        select: Names = None,
        signature: str | None = None,
        tags: Names = None,
        min_batch_size: int | None = None,
        max_batch_size: int | None = None,
        max_batch_duration_secs: int | None = None,
        **connection: Any,
    ) -> None:
        super().__init__(
            min_batch_size=min_batch_size,
            max_batch_size=max_batch_size,
            max_batch_duration_secs=max_batch_duration_secs,
        )
        self._choice = {"signature": signature, "tags": tags, **connection}
        self._select = select
        self._source = ModelSource.find(model, **self._choice)
        ColumnMapping.of(
            self._source.read_signature(), select=select
        )  # Refuses a wrong name at once.

    def load_model(self) -> Scorer:
        backend = self._source.shared()
        # Beam pairs keys with results itself, so the signature's keys are outputs like any other.
        return Scorer(backend, ColumnMapping.of(backend.signature, select=self._select).unkeyed())

    def run_inference(
        self, batch: Sequence[Any], model: Scorer, inference_args: Mapping[str, Any] | None = None
    ) -> list[PredictionResult]:
        pairs = zip(batch, predict_all(model, batch), strict=True)
        return [PredictionResult(row, outputs, self._source.location) for row, outputs in pairs]

    def validate_inference_args(self, inference_args: Mapping[str, Any] | None) -> None:
        if inference_args:
            raise UsageError("A signature takes no inference_args. Put each input in the rows.")

    def update_model_path(self, model_path: str | None = None) -> None:
        if model_path:
            self._source = ModelSource.find(model_path, **self._choice)

    def get_metrics_namespace(self) -> str:
        return "keyed_estimator"
