"""Parses serialized tf.Examples into columns, accepting exactly what the model's parser does."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from keyed_estimator.core.nested import Nested
from keyed_estimator.core.signature import Feature, Text
from keyed_estimator.graph.sessions import cpu_callable
from keyed_estimator.graph.text_feed import TextFeed, text_feed_values

# The defaults given to optional features, by which an absent one is recognised afterwards.
_ABSENT: dict[str, Any] = {
    "string": b"\xff\x00keyed_estimator_absent",
    "int64": np.int64(-0x7A5C3E1F9B8D6042),
    "float32": np.float32(-3.1415927e-37),
}


def parse_examples(records: pa.Array, features: Mapping[str, Feature]) -> dict[str, Nested] | None:
    """Returns each feature's values, with text as dictionaries; or None if a record is refused."""
    try:
        results = iter(
            _parser(tuple(features.items()))(*text_feed_values(Text(records, (len(records),))))
        )
    except (tf.errors.InvalidArgumentError, UnicodeDecodeError):
        return None  # TensorFlow quotes the record in its message, and may fail to decode that.
    return {name: _column(feature, results, len(records)) for name, feature in features.items()}


def _column(feature: Feature, results: Iterator[np.ndarray], rows: int) -> Nested:
    values = next(results)
    if feature.dtype == "string":
        dictionary, indices = pa.array(values, pa.binary()), next(results)
        is_absent = (values == _ABSENT["string"])[indices] if not feature.required else None
        values = pa.DictionaryArray.from_arrays(indices, dictionary, safe=False)
    else:
        is_absent = values == _ABSENT[feature.dtype] if not feature.required else None
    if feature.shape is None:
        splits = next(results)
        return Nested(values, (splits,), np.diff(splits) == 0)
    size = math.prod(feature.shape)
    missing = np.zeros(rows, bool) if is_absent is None or not size else is_absent[::size]
    return Nested(values, () if size == 1 else (np.arange(rows + 1) * size,), missing)


@lru_cache(maxsize=16)
def _parser(features: tuple[tuple[str, Feature], ...]) -> Callable[..., list[Any]]:
    with tf.Graph().as_default() as graph:
        feed = TextFeed()
        records = tf.reshape(graph.get_tensor_by_name(feed.output), [-1])
        parsed = tf.io.parse_example(records, {name: _spec(feature) for name, feature in features})
        fetches = []
        for name, feature in features:
            tensor = parsed[name]
            values = tensor.values if feature.shape is None else tf.reshape(tensor, [-1])
            fetches += tf.unique(values) if feature.dtype == "string" else [values]
            fetches += [tensor.row_splits] if feature.shape is None else []
        return cpu_callable(graph, feed.feeds, fetches)


def _spec(feature: Feature) -> Any:
    dtype = tf.as_dtype(feature.dtype)
    if feature.shape is None:
        return tf.io.RaggedFeature(dtype, row_splits_dtype=tf.int64)
    default = None if feature.required else tf.fill(feature.shape, _ABSENT[feature.dtype])
    return tf.io.FixedLenFeature(feature.shape, dtype, default)
