"""Adds keys to an estimator whose head cannot be replaced."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import tensorflow as tf

from keyed_estimator import _tf_compat
from keyed_estimator.core.errors import UsageError
from keyed_estimator.estimator.spec import Keys

EstimatorT = TypeVar("EstimatorT")


def forward_features(
    estimator: EstimatorT,
    keys: str | Iterable[str] | None = None,
    sparse_default_values: Mapping[str, Any] | None = None,
    *,
    hide_keys: bool = False,
) -> EstimatorT:
    """Returns a copy of an estimator whose predictions and exports carry features as keys.

    It replaces `tf.contrib.estimator.forward_features`. The copy has the same class,
    configuration, warm start and checkpoints, and trains and evaluates as before, with no key.
    Signatures change as they do with `KeyedHead`. A bare tensor of predictions is named `output`.

    Args:
        estimator: Any estimator, AdaNet's too. It is left as it was.
        keys: The name of a feature, or several. None means every feature.
        sparse_default_values: For each sparse or ragged key, what fills its gaps. Such a key comes
            out dense, and at least one value wide.
        hide_keys: Whether to remove the keys from the features that the `model_fn` gets, in every
            mode. Use it for a model that reads every feature it is given.

    Raises:
        UsageError: At once for a bad argument. On predicting or exporting, if a key is not among
            the features or has the name of a prediction.
    """
    _tf_compat.require_estimator("forward_features")
    if not isinstance(estimator, tf.compat.v1.estimator.Estimator):
        raise UsageError(
            f"forward_features takes a tf.estimator.Estimator, but got {estimator!r}. For a head, "
            "use KeyedHead; for any other model, export it and run `keyed-estimator add-key`."
        )
    forwarded = Keys(keys, sparse_default_values)
    if hide_keys and forwarded.names is None:
        raise UsageError("hide_keys=True needs keys=..., or the model would get no features.")
    hidden = forwarded.names if hide_keys else None

    def wrap(model_fn: _tf_compat.ModelFn) -> _tf_compat.ModelFn:
        def keyed_model_fn(features: Any, **kwargs: Any) -> Any:
            # A model_fn may pop or replace its features.
            as_given = dict(features) if isinstance(features, Mapping) else features
            if hidden and isinstance(features, Mapping):
                features = {name: value for name, value in features.items() if name not in hidden}
            spec = model_fn(features=features, **kwargs)
            predicting = getattr(spec, "mode", None) == tf.estimator.ModeKeys.PREDICT
            return forwarded.add_to(spec, as_given) if predicting else spec

        return keyed_model_fn

    return _tf_compat.with_model_fn(estimator, wrap)
