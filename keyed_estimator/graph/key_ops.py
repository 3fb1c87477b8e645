"""The ops that read, check and mark a key, for the wrappers and for `add-key` alike.

All have been core ops since TensorFlow 1.0, and none needs control flow or a function, so a keyed
model runs wherever its source does.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from keyed_estimator.core.errors import UsageError
from keyed_estimator.core.keys import KEY_DTYPES, KEY_MARK
from keyed_estimator.core.signature import Shape

# How many tensors a key's length is compared with. Each costs a few nodes.
_MAX_REFERENCES = 4


class Spec(NamedTuple):
    """A tensor's dtype, and its shape with the batch dimension; None is an unknown rank."""

    dtype: tf.DType
    shape: Shape | None = (None,)


def key_dtype(name: str, dtype: Any) -> tf.DType:
    """Returns `dtype` as TensorFlow's, if a key may have it."""
    try:
        if tf.as_dtype(dtype).name in KEY_DTYPES:
            return tf.as_dtype(dtype)
    except TypeError:
        pass
    raise UsageError(
        f"The key {name!r} cannot be of type {getattr(dtype, 'name', dtype)!r}. "
        f"Use one of {', '.join(KEY_DTYPES)}."
    )


def parse_keys(serialized: tf.Tensor, specs: Mapping[str, Spec]) -> dict[str, tf.Tensor]:
    """Reads keys from tf.Examples, and refuses an Example that lacks one.

    The keys get their own parse op, so signatures that return no key do not require one.
    """
    stored = [tf.string if spec.dtype == tf.string else tf.int64 for spec in specs.values()]
    parsed = tf.raw_ops.ParseExample(
        serialized=tf.reshape(serialized, [-1]),
        names=tf.constant([], tf.string),
        sparse_keys=[],
        sparse_types=[],
        dense_keys=list(specs),
        dense_defaults=[tf.constant([], dtype) for dtype in stored],  # Empty means required.
        dense_shapes=[(spec.shape or ())[1:] for spec in specs.values()],
    )
    return {
        name: key if key.dtype == spec.dtype else _narrowed(name, key, spec.dtype)
        for (name, spec), key in zip(specs.items(), parsed.dense_values, strict=True)
    }


def marked_keys(
    keys: Mapping[str, tf.Tensor], references: Sequence[tf.Tensor]
) -> dict[str, tf.Tensor]:
    """Marks the keys, and adds a check that each has one entry for each row.

    Args:
        keys: The first dimension of each is the batch.
        references: Tensors whose first dimension may be the batch. A shape does not say which
            really is, so a key has to match one of them. With none, nothing is checked.
    """
    if not references:
        return {name: tf.identity(key, name=KEY_MARK) for name, key in keys.items()}
    rows = tf.concat([first_dimension(t) for t in references[:_MAX_REFERENCES]], axis=0)
    marked = {}
    for name, key in keys.items():
        count = first_dimension(key)
        check = tf.raw_ops.Assert(
            condition=tf.reduce_any(tf.equal(count, rows), [0]),
            data=[f"The key {name} needs one value for each row. Keys and rows:", count, rows],
        )
        with tf.control_dependencies([check]):
            marked[name] = tf.identity(key, name=KEY_MARK)
    return marked


def first_dimension(tensor: tf.Tensor) -> tf.Tensor:
    """Returns a vector that holds the tensor's number of rows. A scalar counts as one row."""
    # tf.shape would fold a declared shape into a constant, but a server does not enforce one.
    return tf.slice(tf.concat([tf.raw_ops.Shape(input=tensor), [1]], axis=0), [0], [1])


def may_be_batched(shape: Shape | None) -> bool:
    """Returns whether a tensor of this shape can have any number of rows."""
    return shape is None or shape[:1] == (None,)


def likeliest_batched(tensors: Mapping[Any, Spec]) -> list[Any]:
    """Returns the names of the tensors whose first dimension is most likely the batch.

    Numeric tensors are preferred, because text is costly to compute when it was not requested.
    """

    def evidence(name: Any) -> tuple[bool, ...]:
        dtype, shape = tensors[name]
        return bool(shape and shape[0] is None), shape is None, bool(shape), dtype != tf.string

    best = max(map(evidence, tensors), default=None)
    return [name for name in tensors if evidence(name) == best]


def _narrowed(name: str, key: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Casts a key from int64, with a range check. A plain cast would overflow silently."""
    narrow = tf.cast(key, dtype)
    fits = tf.reduce_all(tf.equal(tf.cast(narrow, key.dtype), key))
    check = tf.raw_ops.Assert(condition=fits, data=[f"The key {name} does not fit {dtype.name}."])
    with tf.control_dependencies([check]):
        return tf.identity(narrow)
