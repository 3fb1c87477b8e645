"""Exports of the kinds found in the wild, and both of TensorFlow's own ways to run them."""

import numpy as np
import tensorflow as tf

v1 = tf.compat.v1


def text(*values):
    return np.array([v.encode() if isinstance(v, str) else v for v in values], object)


def examples(**columns):
    """One serialized tf.Example for each row of the columns."""
    rows = zip(*columns.values(), strict=True)
    return text(*(_example(dict(zip(columns, row, strict=True))) for row in rows))


def _example(row):
    example = tf.train.Example()
    for name, value in row.items():
        values = np.ravel(np.asarray(value, object if isinstance(value, bytes) else None))
        kind = {"f": "float_list", "i": "int64_list", "O": "bytes_list"}[values.dtype.kind]
        getattr(example.features.feature[name], kind).value.extend(values.tolist())
    return example.SerializeToString()
