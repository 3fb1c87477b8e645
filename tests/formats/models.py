"""A model that shows what it was fed."""

import tensorflow as tf

from tests import exports


def city_model(path):
    """Takes tf.Examples, and returns `age` (default 0) and `city` (default "none")."""
    features = {
        "age": tf.io.FixedLenFeature([], tf.float32, 0.0),
        "city": tf.io.FixedLenFeature([], tf.string, "none"),
    }
    return exports.example_model(path, features, lambda f: {"years": f["age"], "place": f["city"]})
