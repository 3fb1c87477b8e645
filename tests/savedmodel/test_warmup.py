import shutil

import pytest
import tensorflow as tf
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from keyed_estimator import ModelError, add_keys, describe
from keyed_estimator.savedmodel.runner import LoadedModel
from keyed_estimator.savedmodel.warmup import WARMUP_FILE
from tests.savedmodel.models import WORDS, X, examples


def with_warmup(source, tmp_path, logs):
    model = shutil.copytree(source, tmp_path / "in")
    (model / WARMUP_FILE).parent.mkdir()
    with tf.io.TFRecordWriter(str(model / WARMUP_FILE)) as writer:
        for log in logs:
            writer.write(log.SerializeToString())
    return model


def read(model):
    records = tf.data.TFRecordDataset(str(model / WARMUP_FILE)).as_numpy_iterator()
    return [PredictionLog.FromString(record) for record in records]


def predict_log(signature="", **inputs):
    tensors = {name: tf.make_tensor_proto(value) for name, value in inputs.items()}
    request = {"model_spec": {"signature_name": signature}, "inputs": tensors}
    return PredictionLog(predict_log={"request": request})


def replay(model, log):
    request = log.predict_log.request
    feeds = {name: tf.make_ndarray(tensor) for name, tensor in request.inputs.items()}
    return model.run(request.model_spec.signature_name or "serving_default", feeds)


def test_raw_requests_gain_one_key_for_each_row(source, tmp_path):
    logs = [predict_log(x=X[:rows], word=WORDS[:rows]) for rows in (1, 3)]
    original = with_warmup(source("v2_raw"), tmp_path, logs)
    copy = add_keys(original, tmp_path / "out", ["id", "day:int32"])
    replies = [replay(LoadedModel(copy), log) for log in read(copy)]
    assert [reply["day"].tolist() for reply in replies] == [[0], [0, 1, 2]]
    assert replies[1]["index"].tolist() == [1, -1, 0]
    assert read(add_keys(original, tmp_path / "as", "id", as_="keyed")) == logs


def test_example_requests_gain_the_key_and_classify_becomes_predict(source, tmp_path):
    rows = [tf.train.Example.FromString(example) for example in examples(x=X)]
    context = tf.train.Example.FromString(examples(word=WORDS)[0])
    given = {"example_list_with_context": {"examples": rows, "context": context}}
    classification = {"model_spec": {"signature_name": "classification"}}
    logs = [
        PredictionLog(classify_log={"request": {**classification, "input": given}}),
        predict_log("predict", examples=examples(x=X, word=WORDS, id=[5, 6, 7])),
        PredictionLog(classify_log={"request": {"input": given}}),
        PredictionLog(
            multi_inference_log={"request": {"tasks": [{}, classification], "input": given}}
        ),
    ]
    original = with_warmup(source("v1_classifier"), tmp_path, logs)
    copy = add_keys(original, tmp_path / "out", "id:int64")

    untouched, *keyed, rest = read(copy)
    model = LoadedModel(copy)
    assert untouched == logs[0]
    assert [replay(model, log)["id"].tolist() for log in keyed] == [[5, 6, 7], [0] * 3, [0] * 3]
    tasks = rest.multi_inference_log.request.tasks
    assert [task.model_spec.signature_name for task in tasks] == ["classification"]


def test_a_request_whose_rows_cannot_be_counted_is_left_out_with_a_warning(
    source, tmp_path, caplog
):
    original = with_warmup(source("v2_raw"), tmp_path, [predict_log(x=X, word=WORDS[:1])])
    assert read(add_keys(original, tmp_path / "out", "id")) == []
    assert "warm-up request to 'serving_default' is left out" in caplog.text


def test_a_damaged_file_is_refused_and_nothing_is_written(source, tmp_path):
    original = with_warmup(source("v2_raw"), tmp_path, [])
    (original / WARMUP_FILE).write_text("This is no TFRecord file.")
    assert codes(original) == ["warmup_damaged"]
    with pytest.raises(ModelError, match="Write it again, or delete it"):
        add_keys(original, tmp_path / "out", "id")
    assert list(tmp_path.iterdir()) == [original]


def codes(model):
    return [warning.code for warning in describe(model).warnings]


@pytest.mark.parametrize(("records", "as_"), [(1000, "keyed"), (1001, "keyed"), (1001, None)])
def test_the_copy_has_at_most_1000_records(source, tmp_path, records, as_):
    original = with_warmup(source("v2_raw"), tmp_path, [predict_log(x=X, word=WORDS)] * records)
    copy = add_keys(original, tmp_path / "out", "id", as_=as_)
    assert codes(original) == ["warmup_too_long"] * (records > 1000)
    assert (len(read(copy)), codes(copy)) == (1000, [])


def test_requests_that_are_split_do_not_exceed_the_limit(source, tmp_path):
    given = {
        "example_list": {"examples": [tf.train.Example.FromString(examples(x=X, word=WORDS)[0])]}
    }
    tasks = [{}, {"model_spec": {"signature_name": "classification"}}]
    logs = [PredictionLog(multi_inference_log={"request": {"tasks": tasks, "input": given}})] * 600
    copy = add_keys(with_warmup(source("v1_classifier"), tmp_path, logs), tmp_path / "out", "id")
    assert len(read(copy)) == 1000


def test_a_request_is_cut_to_the_default_max_batch_size(source, tmp_path):
    logs = [predict_log(x=X.repeat(400, axis=0), word=WORDS.repeat(400))]
    original = with_warmup(source("v2_raw"), tmp_path, logs)
    copy = add_keys(original, tmp_path / "out", "id")
    assert (codes(original), codes(copy)) == (["warmup_too_large"], [])
    [reply] = [replay(LoadedModel(copy), log) for log in read(copy)]
    assert reply["index"].tolist() == [1] * 400 + [-1] * 400 + [0] * 200


def test_examples_become_columns_when_the_default_signature_does(source, tmp_path, caplog):
    rows = [tf.train.Example.FromString(example) for example in examples(x=X, word=WORDS)]
    logs = [
        PredictionLog(classify_log={"request": {"input": {"example_list": {"examples": rows}}}}),
        predict_log(inputs=examples(x=X, word=WORDS)),
        predict_log(inputs=examples(x=X)),
    ]
    original = with_warmup(source("v1_classifier"), tmp_path, logs)
    options = {"as_": "serving_default", "signature": "predict", "columns": True}
    copy = add_keys(original, tmp_path / "out", "id", **options)
    replies = [replay(LoadedModel(copy), log) for log in read(copy)]
    assert [reply["index"].tolist() for reply in replies] == [[1, -1, 0]] * 2
    assert "does not fit --columns" in caplog.text
