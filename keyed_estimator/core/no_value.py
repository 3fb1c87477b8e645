"""How a signature made by `add-key --columns` shows which of its inputs may have no value.

TensorFlow Serving refuses a JSON null and lists of unequal length, so such an input takes a filler
value instead. A remote client sees only the SignatureDef, so the marks are components of the
input tensor's name. They are a stored format.
"""

from typing import Any

# A row with no value is sent with the filler in every place.
NULLABLE_MARK = "keyed_estimator_nullable"
# The shape is [None, WIDTH]. A shorter list, or no value, is padded to WIDTH with the filler.
PADDED_MARK = "keyed_estimator_padded"

# The value that means "no value", for each dtype that a tf.Example can hold.
FILLERS: dict[str, Any] = {"string": b"", "float32": float("nan"), "int64": -(2**63)}


def is_padded(tensor_name: str) -> bool:
    """Returns whether the input takes a list that is padded to a fixed width with the filler."""
    return PADDED_MARK in tensor_name.split("/")


def is_nullable(tensor_name: str) -> bool:
    """Returns whether a row may have no value for the input. A padded input is always nullable.

    >>> is_nullable("keys_0/keyed_estimator_nullable/input_2:0"), is_nullable("x:0")
    (True, False)
    """
    return is_padded(tensor_name) or NULLABLE_MARK in tensor_name.split("/")
