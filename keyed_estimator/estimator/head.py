"""A head that returns each row's key beside its predictions."""

from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow as tf

from keyed_estimator import _tf_compat
from keyed_estimator.core.errors import UsageError
from keyed_estimator.core.keys import as_names
from keyed_estimator.estimator import adanet
from keyed_estimator.estimator.spec import Keys


class KeyedHead(_tf_compat.estimator_class("Head")):  # type: ignore[misc]
    """Wraps any head, so that predictions and exports carry each row's key.

    ```python
    head = KeyedHead(tf.estimator.MultiClassHead(10), keys="id")
    estimator = tf.estimator.DNNEstimator(head, [64], feature_columns)
    ```

    `predict()` and every Predict signature gain the keys, under their own names, dtypes and
    shapes. A `serving_default` that was Classify or Regress becomes Predict, with the same outputs
    and the keys; other Classify and Regress signatures stay as they were. Training and evaluation
    are the inner head's own, and need no key.

    Args:
        head: A `tf.estimator.Head`, or one of the older kind that `tf.compat.v1` estimators take.
            Wrap a `MultiHead` itself, not its children.
        keys: The name of a feature, or several.
        sparse_default_values: For each sparse or ragged key, what fills its gaps. Such a key comes
            out dense, and at least one value wide.

    Raises:
        UsageError: At once for a bad argument. On predicting or exporting, if a key is not among
            the features or has the name of a prediction.
    """

    def __init__(
        self,
        head: Any,
        keys: str | Iterable[str],
        sparse_default_values: Mapping[str, Any] | None = None,
    ) -> None:
        _tf_compat.require_estimator("KeyedHead")
        if isinstance(head, type) or not hasattr(head, "create_estimator_spec"):
            raise UsageError(
                f"KeyedHead wraps a head, such as tf.estimator.MultiClassHead(10), but got "
                f"{head!r}. For an estimator, use forward_features."
            )
        self._head = head
        names = as_names(keys, "keys")
        self._keys = Keys(names, sparse_default_values)
        self._first_key = names[0]

    def create_estimator_spec(self, features: Any, mode: str, *args: Any, **kwargs: Any) -> Any:
        """Returns the inner head's spec, with the keys added in PREDICT mode."""
        if _tf_compat.is_multi_head_train_op_fn(kwargs.get("train_op_fn")):
            raise UsageError(
                f"The KeyedHead {self.name!r} is inside a MultiHead, which drops its children's "
                "keys. Wrap the outside: KeyedHead(MultiHead([...]), keys)."
            )
        spec = self._head.create_estimator_spec(features, mode, *args, **kwargs)
        return self._keyed(spec, features, mode)

    def _create_tpu_estimator_spec(
        self, features: Any, mode: str, *args: Any, **kwargs: Any
    ) -> Any:
        spec = self._head._create_tpu_estimator_spec(features, mode, *args, **kwargs)
        return self._keyed(spec, features, mode)

    def _keyed(self, spec: Any, features: Any, mode: str) -> Any:
        if mode != tf.estimator.ModeKeys.PREDICT or adanet.building_subnetwork():
            return spec
        return adanet.follow_best_candidate(self._keys.add_to(spec, features), self._first_key)

    # The rest is delegated. `__getattr__` is not called for what `Head` defines, hence these.

    @property
    def name(self) -> str | None:
        return self._head.name

    @property
    def logits_dimension(self) -> int:
        return self._head.logits_dimension

    @property
    def loss_reduction(self) -> str:
        return self._head.loss_reduction

    def loss(self, *args: Any, **kwargs: Any) -> Any:
        return self._head.loss(*args, **kwargs)

    def predictions(self, *args: Any, **kwargs: Any) -> Any:
        """The inner head's predictions. They have no keys, since this call gets no features."""
        return self._head.predictions(*args, **kwargs)

    def metrics(self, *args: Any, **kwargs: Any) -> Any:
        return self._head.metrics(*args, **kwargs)

    def update_metrics(self, *args: Any, **kwargs: Any) -> Any:
        return self._head.update_metrics(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "_head" or name.startswith("__"):  # `copy` and `pickle` skip __init__.
            raise AttributeError(name)
        return getattr(self._head, name)
