"""Adds keys to an EstimatorSpec: the one step behind `KeyedHead` and `forward_features`."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow as tf

from keyed_estimator.core.errors import UsageError, quoted
from keyed_estimator.core.keys import as_names
from keyed_estimator.graph import key_ops

_log = logging.getLogger(__name__)


class Keys:
    """Which features to return as keys. `names` of None means all of them."""

    def __init__(
        self, names: str | Iterable[str] | None, sparse_default_values: Mapping[str, Any] | None
    ) -> None:
        self.names = None if names is None else as_names(names, "keys")
        if self.names == ():
            raise UsageError("keys is empty. Name at least one feature.")
        if not isinstance(sparse_default_values, Mapping | None):
            raise UsageError(
                "sparse_default_values takes a dict from key to value, such as {'id': ''}, "
                f"but got {sparse_default_values!r}."
            )
        self._defaults = dict(sparse_default_values or {})
        if self.names and (unknown := sorted(set(self._defaults) - set(self.names))):
            raise UsageError(
                f"sparse_default_values names {quoted(unknown)}, but the keys are "
                f"{quoted(self.names)}. Give defaults for keys only."
            )

    def add_to(self, spec: Any, features: Any) -> Any:
        """Returns a copy of a PREDICT spec, with the keys in its predictions and signatures."""
        keys = self._select(features)
        predictions = spec.predictions
        if not isinstance(predictions, Mapping):
            predictions = {"output": predictions}  # An export gives a bare tensor this name too.
        keyed = _with_keys(predictions, keys, predictions, "a prediction")
        if not all(isinstance(name, str) for name in predictions):
            keyed = {_Name(n) if n in keys else n: tensor for n, tensor in keyed.items()}
        export_outputs = dict(spec.export_outputs or {})
        for name, output in export_outputs.items():
            if outputs := _outputs_to_key(name, output):
                export_outputs[name] = tf.estimator.export.PredictOutput(
                    _with_keys(outputs, keys, predictions, f"an output of the signature {name!r}")
                )
        return spec._replace(predictions=keyed, export_outputs=export_outputs or None)

    def _select(self, features: Any) -> dict[str, tf.Tensor]:
        if not isinstance(features, Mapping):
            raise UsageError(
                f"Keys are looked up by name, but the features are a {type(features).__name__}. "
                "Make the input function return a dict."
            )
        if missing := [name for name in self.names or () if name not in features]:
            raise UsageError(
                f"The key {quoted(missing)} is not among the features, which are "
                f"{quoted(sorted(features, key=str))}. To predict, return it from the input "
                "function; to export, wrap the receiver in keyed_receiver_fn."
            )
        return {name: self._dense(name, features[name]) for name in self.names or features}

    def _dense(self, name: str, key: Any) -> tf.Tensor:
        if isinstance(key, tf.RaggedTensor):
            key = key.to_sparse()
        if isinstance(key, tf.SparseTensor):
            return self._densified(name, key)
        key = tf.convert_to_tensor(key)
        if key.shape.rank == 0:
            raise UsageError(f"The key {name!r} is a scalar. Give it one value for each row.")
        return key

    def _densified(self, name: str, key: tf.SparseTensor) -> tf.Tensor:
        if name not in self._defaults:
            example = "" if key.dtype == tf.string else -1
            raise UsageError(
                f"The key {name!r} is sparse, so a row may have no value for it. "
                f"Give a default: sparse_default_values={ {name: example} }."
            )
        try:
            default = tf.constant(self._defaults[name], key.dtype, shape=[])
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"The default of the key {name!r} is {self._defaults[name]!r}. "
                f"Give one {key.dtype.name} value."
            ) from error
        # A batch in which no row has a value would otherwise be zero wide.
        shape = tf.concat([key.dense_shape[:1], tf.maximum(key.dense_shape[1:], 1)], axis=0)
        widened = tf.sparse.reorder(tf.SparseTensor(key.indices, key.values, shape))
        return tf.ensure_shape(tf.sparse.to_dense(widened, default), _any_size(key.shape))


class _Name(str):
    """A name that sorts before the tuples which name `MultiHead`'s predictions.

    AdaNet and `tf.nest` sort a dict's names, and Python refuses to compare text with a tuple.
    """

    def __lt__(self, other: Any) -> bool:
        return isinstance(other, tuple) or super().__lt__(other)

    def __gt__(self, other: Any) -> bool:
        return not isinstance(other, tuple) and super().__gt__(other)


def _outputs_to_key(name: str, output: Any) -> Mapping[str, tf.Tensor] | None:
    """Returns a signature's outputs, or None if the signature should not change.

    Classify and Regress have no room for a key, so the default signature turns into Predict.
    """
    export = tf.estimator.export
    if isinstance(output, export.PredictOutput):
        return output.outputs
    if name != tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY:
        return None
    if isinstance(output, export.ClassificationOutput):
        outputs = {"classes": output.classes, "scores": output.scores}
        return {name: tensor for name, tensor in outputs.items() if tensor is not None}
    if isinstance(output, export.RegressionOutput):
        return {"outputs": output.value}
    _log.warning(
        "%r gains no key, as it is a %s. Use a PredictOutput.", name, type(output).__name__
    )
    return None


def _with_keys(
    outputs: Mapping[Any, Any],
    keys: Mapping[str, tf.Tensor],
    predictions: Mapping[Any, Any],
    kind: str,
) -> dict[Any, Any]:
    if clashes := [name for name in keys if name in outputs]:
        raise UsageError(
            f"The key {quoted(clashes)} has the name of {kind}; "
            f"those are {quoted(sorted(outputs, key=str))}. Rename the key."
        )
    batched = any(key_ops.may_be_batched(spec.shape) for spec in _specs(outputs).values())
    evidence = outputs if batched else predictions
    references = [evidence[name] for name in key_ops.likeliest_batched(_specs(evidence))]
    for name, key in keys.items():
        if references and not any(
            key.shape[:1].is_compatible_with(w.shape[:1]) for w in references
        ):
            raise UsageError(
                f"The key {name!r} has the shape {key.shape}, and the predictions have "
                f"{references[0].shape}. Give it one value for each row."
            )
    return {**outputs, **key_ops.marked_keys(keys, references)}


def _specs(tensors: Mapping[Any, Any]) -> dict[Any, key_ops.Spec]:
    return {
        name: key_ops.Spec(t.dtype, None if t.shape.rank is None else tuple(t.shape.as_list()))
        for name, t in tensors.items()
        if isinstance(t, tf.Tensor) and t.shape.rank != 0
    }


def _any_size(shape: tf.TensorShape) -> list[None] | None:
    return None if shape.rank is None else [None] * shape.rank
