"""What TensorFlow Serving refuses is served with one warning, and refused with `--strict`."""

import pytest
import tensorflow as tf

from keyed_estimator import ModelError, describe
from tests.exports import export_function, export_graph
from tests.savedmodel.models import keras_model
from tests.savedmodel.test_warmup import predict_log, with_warmup
from tests.serving.server.test_batching import when_full
from tests.serving.support import http, in_background, score

WARNING = "TensorFlow Serving would"


def post(server, body):
    return http.post(f"{server.rest_url()}:predict", content=body)


@pytest.fixture
def compare(serve, caplog):
    """Sends a body to both kinds of server. Returns the lenient reply and the strict refusal."""

    def send(model, body, **settings):
        lenient, strict = serve(model, **settings), serve(model, strict=True, **settings)
        replies, refusal = [post(lenient, body) for _ in range(2)], post(strict, body)
        assert [reply.status_code for reply in replies] == [200, 200]
        assert caplog.text.count(WARNING) == 1
        [value] = replies[0].json().values()
        return value, f"{refusal.status_code} {refusal.json()['error']}"

    return send


@pytest.mark.parametrize("padding", ["", " " * 5000], ids=["small", "large"])
@pytest.mark.parametrize(
    ("body", "key", "words"),
    [
        ('{"instances": [{"id": "a", "x": 1}]} secret', "a", "followed by more text"),
        ('{"instances": [{"id": {"b64": "aGk=="}, "x": 1}]}', "hi", "base64"),
        ('{"instances": [{"id": {"b64": "", "b64": "aGk="}, "x": 1}]}', "hi", "'b64' twice"),
        ('{"instances": [{"id": "a", "x": 1}], "more": 1e999}', "a", "too big"),
        ('{"instances": [{"id": "a", "x": 1, "x": 5}, {"id": "b", "x": 2}]}', "a", "wrong row"),
    ],
)
def test_json_that_tensorflow_serving_refuses(compare, caplog, padding, body, key, words):
    rows, refusal = compare("m", padding + body)
    assert rows[0] == {"id": key, "y": 2.0}
    assert refusal.startswith("400")
    assert words in refusal
    assert "secret" not in caplog.text


def test_a_tensor_that_is_fed_and_fetched(compare, tmp_path):
    model = export_function(tmp_path / "m", lambda x: {"same": x}, x=(tf.int32, [None]))
    expected = [7], "400 Placeholder:0 is both fed and fetched."
    assert compare(model, '{"instances": [7]}') == expected


def test_a_tensor_that_is_fed_twice(compare, tmp_path):
    def build():
        x = tf.compat.v1.placeholder(tf.int32, [None])
        return {"a": x, "b": x}, {"y": 2 * x}

    model = export_graph(tmp_path / "m", build)
    expected = [14], '400 Endpoint "Placeholder:0" fed more than once.'
    assert compare(model, '{"instances": [{"a": 7, "b": 7}]}') == expected
    assert [warning.code for warning in describe(model).warnings] == ["fed_twice"]


@pytest.mark.skipif(not hasattr(tf.keras, "ops"), reason="needs Keras 3")
def test_a_keras_3_model_that_a_session_cannot_run(compare, tmp_path):
    tf.saved_model.save(keras_model(), str(tmp_path / "m"))
    rows, refusal = compare(tmp_path / "m", '{"instances": [[1, 2]]}')
    assert len(rows[0]) == 2
    assert refusal.startswith("400 Cannot run")
    assert [warning.code for warning in describe(tmp_path / "m").warnings] == ["not_for_session"]
    keras_model().export(str(tmp_path / "exported"))
    assert describe(tmp_path / "exported").warnings == ()


THREE_ROWS = '{"id": ["a", "b", "c"], "x": [1, 2, 3]}'
SPLITTING = {"enable_large_batch_splitting": "true", "max_execution_batch_size": 1}


@pytest.mark.parametrize(
    ("model", "inputs", "batching", "words"),
    [
        ("m", THREE_ROWS, {"max_batch_size": 2}, "400 Task size 3 is larger than maximum input"),
        ("m", THREE_ROWS, SPLITTING | {"max_enqueued_batches": 2}, "scheduling capacity is only 2"),
        ("m", '{"id": "a", "x": [1]}', {}, "400 Batching Run() input tensors must have at least"),
        ("m", '{"id": ["a"], "x": [1, 2]}', {}, "400 Batching Run() input tensors must have equal"),
        ("total", THREE_ROWS, {}, "400 Batched output tensor 'total'"),
    ],
)
def test_a_request_that_cannot_be_batched_there(compare, model, inputs, batching, words):
    outputs, refusal = compare(model, f'{{"inputs": {inputs}}}', batching=batching)
    assert outputs["y"][0] == 2.0
    assert words in refusal


def test_one_bad_row_fails_the_whole_batch(serve, protocol):
    server = serve(batching=when_full(2), strict=True)
    good, bad = (in_background(score, server, protocol, a=x) for x in (1, 666))
    assert good.result() == bad.result() == {"rest": 400, "grpc": "INVALID_ARGUMENT"}[protocol]


def test_rows_of_different_shapes_fail_the_whole_batch(serve, caplog):
    server = serve("tokens", batching=when_full(2), strict=True)
    replies = [in_background(score, server, "grpc", a=x) for x in ([1], [1, 2])]
    assert [reply.result() for reply in replies] == ["FAILED_PRECONDITION"] * 2
    lenient = serve("tokens", batching={})
    assert [score(lenient, a=x) for x in ([1], [1, 3])] == [[("a", 1.0)], [("a", 2.0)]]
    assert caplog.text.count("rows of different shapes") == 1


@pytest.mark.parametrize(
    ("records", "rows", "words"), [(1001, 1, "1,001 records"), (1, 3, "Task size 3 is larger")]
)
def test_a_warm_up_file_beyond_the_limits(serve, zoo, tmp_path, caplog, records, rows, words):
    logs = [predict_log(id=["w"] * rows, x=[1.0] * rows)] * records
    model, batching = with_warmup(zoo / "m/1", tmp_path, logs), {"max_batch_size": 2}
    assert score(serve(model, batching=batching), a=1) == [("a", 2.0)]
    assert caplog.text.count(words) == 1
    with pytest.raises(ModelError, match=words):
        serve(model, batching=batching, strict=True)


def test_a_float64_key_gets_a_warning(serve, tmp_path, caplog):
    model = export_function(tmp_path / "m", lambda id: {"id": id + 0}, id=(tf.float64, [None]))
    assert post(serve(model, strict=True), '{"instances": [0.1]}').json() == {"predictions": [0.1]}
    assert "unsafe as a key" in caplog.text


def test_an_ordinary_request_gets_no_warning(serve, protocol, caplog):
    assert score(serve(batching={}), protocol, a=1, b=2) == [("a", 2.0), ("b", 4.0)]
    assert caplog.text == ""
