"""TensorFlow Serving's gRPC API. Every test here should hold on the real server too."""

import grpc
import numpy as np
import pytest
import tensorflow as tf
from tensorflow_serving.apis.classification_pb2 import ClassificationRequest
from tensorflow_serving.apis.get_model_metadata_pb2 import GetModelMetadataRequest, SignatureDefMap
from tensorflow_serving.apis.get_model_status_pb2 import GetModelStatusRequest, ModelVersionStatus
from tensorflow_serving.apis.model_service_pb2_grpc import ModelServiceStub
from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub
from tensorflow_serving.apis.regression_pb2 import RegressionRequest

from tests.serving.models import REST_DTYPES
from tests.serving.support import predict_request


@pytest.fixture
def stub(served):
    return PredictionServiceStub(served.channel)


def code_of(method, request):
    with pytest.raises(grpc.RpcError) as raised:
        method(request)
    return raised.value.code().name


def example(x):
    made = tf.train.Example()
    made.features.feature["x"].float_list.value.append(x)
    return made


def parser_request(kind, signature, *xs):
    examples = {"example_list": {"examples": [example(x) for x in xs]}}
    return kind(model_spec={"name": "parser", "signature_name": signature}, input=examples)


def test_a_reply_has_typed_fields_and_says_what_ran(stub):
    reply = stub.Predict(predict_request("m", id=[b"b", b"\xfb\xff"], x=[5.0, 1.0]))
    assert reply.outputs["id"].string_val == [b"b", b"\xfb\xff"]
    assert reply.outputs["y"].float_val == [10.0, 2.0]
    spec = reply.model_spec
    assert (spec.name, spec.version.value, spec.signature_name) == ("m", 1, "serving_default")


def test_an_int64_key_keeps_every_digit(stub):
    reply = stub.Predict(predict_request("int_key", id=np.int64([9007199254740993]), x=[1.0]))
    assert reply.outputs["id"].int64_val == [9007199254740993]


@pytest.mark.parametrize("dtype", sorted({*REST_DTYPES, "float16", "complex64"} - {"string"}))
@pytest.mark.parametrize("value", [[[1, 0, 3], [4, 5, 127]], 7], ids=["packed", "typed"])
def test_each_dtype_comes_back(stub, dtype, value):
    sent = np.array(value, dtype)
    reply = stub.Predict(predict_request("echo", dtype, v=sent))
    np.testing.assert_array_equal(tf.make_ndarray(reply.outputs["out"]), sent, strict=True)


def test_one_value_fills_its_shape(stub):
    request = predict_request("unkeyed")
    request.inputs["x"].CopyFrom(tf.make_tensor_proto(1.5, shape=[3]))
    assert stub.Predict(request).outputs["y"].float_val == [3.0, 3.0, 3.0]


def test_a_default_stands_in_for_a_missing_input(stub):
    assert stub.Predict(predict_request("unusual", x=[4.0])).outputs["y"].float_val == [8.0]
    reply = stub.Predict(predict_request("unusual", x=[4.0], factor=3.0))
    assert reply.outputs["y"].float_val == [12.0]


def test_output_filter(stub):
    request = predict_request("m", id=["a"], x=[1.0])
    request.output_filter.append("y")
    assert list(stub.Predict(request).outputs) == ["y"]
    for names in ["y", "y"], ["z"]:
        request.output_filter[:] = names
        assert code_of(stub.Predict, request) == "INVALID_ARGUMENT"


@pytest.mark.parametrize(
    ("model", "signature", "inputs", "code"),
    [
        ("", "", {"x": [1.0]}, "INVALID_ARGUMENT"),
        ("other", "", {"x": [1.0]}, "NOT_FOUND"),
        ("unkeyed", "predict", {"x": [1.0]}, "FAILED_PRECONDITION"),
        ("unkeyed", "", {}, "INVALID_ARGUMENT"),
        ("unkeyed", "", {"x": [1.0], "z": [1.0]}, "INVALID_ARGUMENT"),
        ("unkeyed", "", {"x": [1]}, "INVALID_ARGUMENT"),
        ("unkeyed", "", {"x": [666.0]}, "INVALID_ARGUMENT"),
    ],
)
def test_refused_predictions(stub, model, signature, inputs, code):
    assert code_of(stub.Predict, predict_request(model, signature, **inputs)) == code


def test_a_tensor_whose_content_is_cut_short(stub):
    request = predict_request("unkeyed", x=[1.0, 2.0])
    request.inputs["x"].tensor_content = request.inputs["x"].tensor_content[:-1]
    assert code_of(stub.Predict, request) == "INVALID_ARGUMENT"


def test_version_zero_is_a_version(stub):
    request = predict_request("unkeyed", x=[1.0])
    request.model_spec.version.value = 0
    assert code_of(stub.Predict, request) == "NOT_FOUND"


def test_predict_runs_a_regress_signature(stub):
    serialized = example(4.0).SerializeToString()
    reply = stub.Predict(predict_request("parser", "regression", inputs=[serialized]))
    assert reply.outputs["outputs"].float_val == [8.0]


def test_classify(stub):
    reply = stub.Classify(parser_request(ClassificationRequest, "classification", 1.0, 3.0))
    got = [[(c.label, c.score) for c in row.classes] for row in reply.result.classifications]
    assert got == [[("up", 2.0), ("down", -2.0)], [("up", 6.0), ("down", -6.0)]]


def test_regress(stub):
    reply = stub.Regress(parser_request(RegressionRequest, "regression", 1.0, 3.0))
    assert [regression.value for regression in reply.result.regressions] == [2.0, 6.0]
    assert reply.model_spec.signature_name == "regression"


@pytest.mark.parametrize(
    ("signature", "xs"), [("classification", []), ("nothing", [1.0]), ("regression", [1.0])]
)
def test_refused_classifications(stub, signature, xs):
    request = parser_request(ClassificationRequest, signature, *xs)
    assert code_of(stub.Classify, request) == "INVALID_ARGUMENT"


def test_metadata(stub):
    request = GetModelMetadataRequest(model_spec={"name": "m"})
    assert code_of(stub.GetModelMetadata, request) == "INVALID_ARGUMENT"
    request.metadata_field.append("signature_def")
    reply, signatures = stub.GetModelMetadata(request), SignatureDefMap()
    assert reply.metadata["signature_def"].Unpack(signatures)
    assert sorted(signatures.signature_def["serving_default"].outputs) == ["id", "y"]
    assert reply.model_spec.version.value == 1


def test_status(served):
    status = ModelServiceStub(served.channel).GetModelStatus
    [entry] = status(GetModelStatusRequest(model_spec={"name": "m"})).model_version_status
    assert (entry.version, entry.state) == (1, ModelVersionStatus.AVAILABLE)
    assert code_of(status, GetModelStatusRequest(model_spec={"name": "other"})) == "NOT_FOUND"
