"""Lets AdaNet run on TensorFlow 2.15, and makes it export its best candidate's outputs."""

import re
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from keyed_estimator import _tf_compat
from keyed_estimator.core.errors import ModelError
from keyed_estimator.core.keys import is_key_tensor

_SUBNETWORK_SCOPE = re.compile(r"(^|/)adanet/iteration_\d+/subnetwork_")


def enable_adanet() -> None:
    """Lets AdaNet 0.9 train on TensorFlow 2.15, with keys or without. Call it before `train()`.

    AdaNet imports one module from a path that TensorFlow no longer has. This restores that path for
    the whole process, and changes nothing else.
    """
    _tf_compat.require_estimator("AdaNet")
    _tf_compat.restore_tracking_module()


def building_subnetwork() -> bool:
    """Returns whether AdaNet is building an ensemble member, of which it keeps only the logits.

    It builds frozen members in PREDICT mode even while it trains, on data that has no key.
    """
    return _SUBNETWORK_SCOPE.search(tf.compat.v1.get_variable_scope().name) is not None


def follow_best_candidate(spec: Any, key: str) -> Any:
    """Returns a keyed spec whose Predict signatures survive AdaNet's choice among candidates.

    AdaNet picks the best candidate's Classify and Regress outputs. For a Predict signature it
    copies the *first* candidate's outputs and calls `update` with the best one's predictions.
    `scores` is not a prediction's name, so the first candidate's would be served with no error.
    """
    signatures = dict(spec.export_outputs)
    for name, output in spec.export_outputs.items():
        if isinstance(output, tf.estimator.export.PredictOutput):
            signatures[name] = _CandidateSignature(_CandidateOutputs(output.outputs, name, key))
    # `update` uses this to find a candidate's signatures from its key tensor.
    spec.predictions[key].candidate_signatures = signatures
    return spec._replace(export_outputs=signatures)


class _CandidateOutputs(dict[str, tf.Tensor]):
    """One signature's outputs: a dict whose `update` recognizes AdaNet's call."""

    def __init__(self, outputs: Mapping[str, tf.Tensor], signature: str, key: str) -> None:
        super().__init__(outputs)
        self._signature = signature
        self._key = key

    def update(self, other: Any = (), /, **more: tf.Tensor) -> None:  # type: ignore[override]
        """Given AdaNet's best predictions, makes the same choice for each of these outputs."""
        best_key = other.get(self._key) if isinstance(other, Mapping) else None
        if not (isinstance(best_key, tf.Tensor) and "best_predictions" in best_key.name):
            super().update(other, **more)
            return
        candidates, index = _choice_behind(best_key)
        for name, tensor in list(self.items()):
            if not is_key_tensor(tensor.name):  # Keys are the same for every candidate.
                outputs = [signatures[self._signature].outputs[name] for signatures in candidates]
                self[name] = tf.stack(outputs)[index]


class _CandidateSignature(_tf_compat.estimator_class("export.PredictOutput")):  # type: ignore[misc]
    """Keeps the outputs that it is given, where `PredictOutput` copies them to a plain dict."""

    def __init__(self, outputs: _CandidateOutputs) -> None:
        super().__init__(outputs)
        self._candidate_outputs = outputs

    @property
    def outputs(self) -> _CandidateOutputs:
        return self._candidate_outputs


def _choice_behind(best_key: tf.Tensor) -> tuple[list[Mapping[str, Any]], tf.Tensor]:
    """Undoes `tf.stack(each candidate's key)[index]`, giving their signatures and the index."""
    try:
        stacked, begin, _, _ = best_key.op.inputs
        return [key.candidate_signatures for key in stacked.op.inputs], begin[0]
    except (AttributeError, ValueError) as error:
        raise ModelError(
            "This AdaNet picks its best candidate in a way that KeyedHead cannot follow. "
            "Use AdaNet 0.9, or an unkeyed head with forward_features."
        ) from error
