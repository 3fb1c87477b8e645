import json

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as st_numpy
from tensorflow.core.framework.tensor_pb2 import TensorProto

from keyed_estimator.serving.protocol import json_messages, json_parser, json_tensors, json_writer
from keyed_estimator.serving.protocol.common import JSON_DTYPES, Refusal
from keyed_estimator.serving.protocol.proto_messages import read_tensor, write_tensor

SHAPES = st_numpy.array_shapes(min_dims=0, max_dims=3, max_side=3)
NUMBERS = st_numpy.arrays(st.sampled_from(sorted(JSON_DTYPES - {"string"})), SHAPES)
TEXT = st_numpy.arrays(object, SHAPES, elements=st.binary() | st.text().map(str.encode))
repeatably = settings(deadline=None, derandomize=True, database=None)


@repeatably
@given(NUMBERS | TEXT, st.sampled_from(["v", "v_bytes"]), st.booleans())
def test_any_array_survives_json(array, name, valid_json):
    text = json_writer.write(array, name, valid_json=valid_json)
    body = json_parser.to_bytes(json_writer.write_object([name], [text]))
    if valid_json:
        json.loads(body.decode())
    dtype = "string" if array.dtype == object else array.dtype.name
    back = json_tensors.to_array(json_parser.parse(body)[name], dtype, name)
    np.testing.assert_array_equal(back, array, strict=True)


@repeatably
@given(NUMBERS | TEXT, st.booleans())
def test_any_array_survives_a_tensor_proto_and_tensorflow_agrees(array, packed):
    tensor = TensorProto()
    write_tensor(tensor, array, packed=packed)
    np.testing.assert_array_equal(read_tensor(tensor, "v"), array, strict=True)
    np.testing.assert_array_equal(tf.make_ndarray(tensor), array, strict=True)


def test_text_that_tensorflow_packed_is_read():
    values = [[b"", b"\xff" * 300], [b"a\0", b"bc"]]
    tensor = TensorProto.FromString(tf.io.serialize_tensor(values).numpy())
    packed = TensorProto(dtype=tensor.dtype, tensor_shape=tensor.tensor_shape)
    packed.tensor_content = b"\x00\xac\x02\x02\x02" + b"".join(tensor.string_val)
    assert tf.io.parse_tensor(packed.SerializeToString(), tf.string).numpy().tolist() == values
    assert read_tensor(packed, "v").tolist() == values
    packed.tensor_content += b"!"
    with pytest.raises(Refusal, match="does not match its shape"):
        read_tensor(packed, "v")


def test_rows_may_be_empty_and_names_may_hold_any_character():
    outputs = {'"%s"': np.zeros((2, 0)), "n": np.arange(2)}
    rows = json.loads(json_messages.write_predictions(outputs))["predictions"]
    assert rows == [{'"%s"': [], "n": 0}, {'"%s"': [], "n": 1}]
