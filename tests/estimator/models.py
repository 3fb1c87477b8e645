"""Small data and helpers for the tests that train real Estimators."""

import numpy as np
import tensorflow as tf

from keyed_estimator.savedmodel.runner import LoadedModel
from tests.savedmodel.models import examples, text

X = np.array([[-2.0], [-0.5], [0.25], [1.0], [3.0]], np.float32)
IDS = text("a", "b", "c", "d", "e")


def columns():
    return [tf.feature_column.numeric_column("x")]


def config(model_dir, **options):
    return tf.estimator.RunConfig(str(model_dir), tf_random_seed=1, **options)


def input_fn(features, labels=None, *, batch_size=2):
    """Rows in order: once without labels, and without end with them."""

    def make():
        if labels is None:
            return tf.data.Dataset.from_tensor_slices(features).batch(batch_size)
        return tf.data.Dataset.from_tensors((features, labels)).repeat()

    return make


def raw_receiver_fn():
    x = tf.compat.v1.placeholder(tf.float32, [None, 1])
    return tf.estimator.export.ServingInputReceiver({"x": x}, {"x": x})


def example_receiver_fn():
    spec = {"x": tf.io.FixedLenFeature([1], tf.float32)}
    return tf.estimator.export.build_parsing_serving_input_receiver_fn(spec)()


RECEIVERS = {"raw": raw_receiver_fn, "example": example_receiver_fn}


def feeds(receiver, **columns):
    return columns if receiver == "raw" else {"examples": examples(**columns)}


def export(estimator, receiver_fn, folder):
    """Exports an estimator, and loads the export."""
    return LoadedModel(estimator.export_saved_model(str(folder), receiver_fn).decode())


def predict(estimator, features, **options):
    """`Estimator.predict`, as columns."""
    rows = list(estimator.predict(input_fn(features, **options)))
    return {
        name: np.array([row[name] for row in rows], dtype=_dtype(rows[0][name])) for name in rows[0]
    }


def _dtype(value):
    return object if isinstance(value, bytes) else value.dtype


def doubling_model_fn(features, labels, mode):
    """y = 2x, through a variable that training leaves alone."""
    y = tf.compat.v1.get_variable("w", initializer=2.0) * features["x"]
    if mode == tf.estimator.ModeKeys.PREDICT:
        return tf.estimator.EstimatorSpec(mode, {"y": y})
    step = tf.compat.v1.train.get_global_step().assign_add(1)
    return tf.estimator.EstimatorSpec(mode, {"y": y}, tf.reduce_mean((y - labels) ** 2), step)
