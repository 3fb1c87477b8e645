import copy

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

from keyed_estimator import GraphError, KeyedHead, UsageError, keyed_receiver_fn
from tests.estimator import models
from tests.estimator.models import IDS, X

pytestmark = pytest.mark.estimator

CLASSES = np.array([[0], [1], [2], [1], [0]])
BINARY = (X > 0).astype(np.float32)


def own_head():
    class CubingHead(tf.estimator.RegressionHead):
        def create_estimator_spec(self, features, mode, logits, **kwargs):
            if mode == tf.estimator.ModeKeys.PREDICT:
                return tf.estimator.EstimatorSpec(mode, {"cube": logits**3})
            return super().create_estimator_spec(features, mode, logits, **kwargs)

    return CubingHead()


def multi_head():
    return tf.estimator.MultiHead(
        [tf.estimator.MultiClassHead(3, name="kind"), tf.estimator.RegressionHead(name="size")]
    )


def v1_head():
    from tensorflow_estimator.python.estimator.canned import head

    return head._multi_class_head_with_softmax_cross_entropy_loss(3)


# For each head: its labels, and which prediction each output of `serving_default` must equal.
SCORES = {"classes": None, "scores": "probabilities"}
VALUE = {"outputs": "predictions"}
HEADS = {
    "binary": (lambda: tf.estimator.BinaryClassHead(), BINARY, SCORES),
    "multi-class": (lambda: tf.estimator.MultiClassHead(3), CLASSES, SCORES),
    "multi-label": (lambda: tf.estimator.MultiLabelHead(2), np.c_[BINARY, 1 - BINARY], SCORES),
    "regression": (lambda: tf.estimator.RegressionHead(), 2 * X, VALUE),
    "poisson": (lambda: tf.estimator.PoissonRegressionHead(), abs(X), VALUE),
    "logistic": (lambda: tf.estimator.LogisticRegressionHead(), BINARY, VALUE),
    "multi-head": (
        multi_head,
        {"kind": CLASSES, "size": X},
        {"classes": None, "scores": ("kind", "probabilities")},
    ),
    "own": (own_head, X, {"cube": "cube"}),
    "v1": (v1_head, CLASSES, SCORES),
}


def linear(head, folder, v1=False):
    kind = tf.compat.v1.estimator.LinearEstimator if v1 else tf.estimator.LinearEstimator
    return kind(head, models.columns(), config=models.config(folder))


@pytest.mark.parametrize("name", HEADS)
def test_every_head_keeps_its_key_through_predict_export_and_reload(name, tmp_path):
    make_head, labels, default_outputs = HEADS[name]
    estimator = linear(KeyedHead(make_head(), "id"), tmp_path / "model", v1=name == "v1")
    estimator.train(models.input_fn({"x": X}, labels), steps=3)

    predicted = models.predict(estimator, {"x": X, "id": IDS})
    assert_array_equal(predicted["id"], IDS)

    for receiver, receiver_fn in models.RECEIVERS.items():
        model = models.export(estimator, keyed_receiver_fn(receiver_fn, "id"), tmp_path / receiver)
        feeds = models.feeds(receiver, x=X, id=IDS)
        served = model.run("serving_default", feeds)
        assert set(served) == {*default_outputs, "id"}
        for output, prediction in default_outputs.items():
            if prediction:
                assert len(np.unique(served[output], axis=0)) == len(X)
                assert_allclose(served[output], predicted[prediction], rtol=1e-5)
        for signature in model.signatures.values():
            assert signature.keys == (("id",) if signature.method == "predict" else ())
            if signature.keys:
                assert_array_equal(model.run(signature.name, feeds)["id"], IDS)


def test_training_and_evaluation_are_the_inner_heads(tmp_path):
    results = []
    for head in tf.estimator.MultiClassHead(3), KeyedHead(tf.estimator.MultiClassHead(3), "id"):
        config = models.config(tmp_path / type(head).__name__)
        estimator = tf.estimator.DNNEstimator(head, [4], models.columns(), config=config)
        data = models.input_fn({"x": X}, CLASSES)
        metrics = estimator.train(data, steps=5).evaluate(data, steps=1)
        weights = {n: estimator.get_variable_value(n) for n in estimator.get_variable_names()}
        results.append((metrics, weights))
    np.testing.assert_equal(*results)


KEYS = {
    "id": IDS,
    "big": np.array([9007199254740993, -1, 0, 1, 2], np.int64),
    "small": np.array([2**31 - 1, -(2**31), 0, 1, 2], np.int32),
}
DTYPES = {"id": "string", "big": "int64", "small": "int32"}


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    estimator = linear(
        KeyedHead(tf.estimator.MultiClassHead(3), list(KEYS)), tmp_path_factory.mktemp("model")
    )
    return estimator.train(models.input_fn({"x": X}, CLASSES), steps=3)


@pytest.fixture(scope="module")
def exported(classifier, tmp_path_factory):
    return {
        name: models.export(
            classifier, keyed_receiver_fn(fn, DTYPES), tmp_path_factory.mktemp(name)
        )
        for name, fn in models.RECEIVERS.items()
    }


def test_keys_keep_their_dtypes(classifier, exported):
    replies = [models.predict(classifier, {"x": X, **KEYS})]
    for receiver, model in exported.items():
        feeds = models.feeds(receiver, x=X, **KEYS)
        replies += [model.run(None, feeds), model.run("predict", feeds)]
    for reply in replies:
        for name, key in KEYS.items():
            assert_array_equal(reply[name], key, strict=True)


def test_one_key_for_several_rows_is_an_error(exported):
    with pytest.raises(GraphError, match=r"key id needs one value for each row.*\[1\] \[5"):
        exported["raw"].run(None, {"x": X, **KEYS, "id": IDS[:1]})


def test_an_example_without_a_key_is_refused_only_where_the_key_is_returned(exported):
    model, unkeyed = exported["example"], models.examples(x=X)
    with pytest.raises(GraphError, match="is required"):
        model.run(None, {"examples": unkeyed})
    assert model.run("classification", {"inputs": unkeyed})["scores"].shape == (5, 3)
    assert list(model.signatures["classification"].features) == ["x"]
    assert model.signatures["serving_default"].features["id"].required


def test_an_int32_key_that_does_not_fit_is_refused_and_not_wrapped_round(exported):
    with pytest.raises(GraphError, match="key small does not fit int32"):
        exported["example"].run(None, models.feeds("example", x=X, **KEYS | {"small": KEYS["big"]}))


def test_a_missing_key_is_an_error_that_lists_the_features(classifier, tmp_path):
    with pytest.raises(UsageError, match=r"'big', 'small' is not among .* 'id', 'x'"):
        models.predict(classifier, {"x": X, "id": IDS})
    with pytest.raises(UsageError, match="keyed_receiver_fn"):
        classifier.export_saved_model(str(tmp_path), models.raw_receiver_fn)


@pytest.mark.parametrize(
    ("key", "message"),
    [("logits", "a prediction.*'probabilities'"), ("scores", "'serving_default'.*'classes'")],
)
def test_a_key_named_like_an_output_is_an_error_that_lists_them(key, message):
    head = KeyedHead(tf.estimator.MultiClassHead(3), key)
    with tf.Graph().as_default(), pytest.raises(UsageError, match=message):
        head.create_estimator_spec({key: tf.constant(["a"])}, "infer", tf.zeros([1, 3]))


def test_a_key_of_the_wrong_static_length_is_refused_while_the_graph_is_built():
    head = KeyedHead(tf.estimator.RegressionHead(), "id")
    with tf.Graph().as_default(), pytest.raises(UsageError, match=r"\(1,\).*\(3, 1\)"):
        head.create_estimator_spec({"id": tf.constant(["a"])}, "infer", tf.zeros([3, 1]))


def test_a_keyed_head_inside_a_multi_head_is_an_error_that_says_to_wrap_the_outside(tmp_path):
    head = tf.estimator.MultiHead([KeyedHead(tf.estimator.RegressionHead(name="size"), "id")])
    with pytest.raises(UsageError, match=r"'size' is inside a MultiHead.*KeyedHead\(MultiHead"):
        linear(head, tmp_path).train(models.input_fn({"x": X}, {"size": X}), steps=1)


def test_the_rest_of_the_interface_is_the_inner_heads():
    inner = tf.estimator.MultiClassHead(3, name="kind")
    head = copy.deepcopy(KeyedHead(inner, "id"))
    logits = tf.constant(np.c_[X, -X, X * X])
    assert isinstance(head, tf.estimator.Head)
    assert (head.name, head.logits_dimension) == ("kind", 3)
    assert head.loss_reduction == inner.loss_reduction
    assert head.loss(CLASSES, logits, {}) == inner.loss(CLASSES, logits, {})
    assert head.predictions(logits).keys() == inner.predictions(logits).keys()
    updated = head.update_metrics(head.metrics(), {}, logits, CLASSES)
    assert updated["accuracy/kind"].result().numpy() == pytest.approx(0.2)
    assert KeyedHead(v1_head(), "id").create_loss.__name__ == "create_loss"


def test_a_sparse_key_takes_its_default():
    head = KeyedHead(tf.estimator.RegressionHead(), "id", sparse_default_values={"id": -1})
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        key = tf.SparseTensor([[2, 0], [0, 0]], [9, 7], [3, 1])
        spec = head.create_estimator_spec({"id": key}, "infer", tf.zeros([3, 1]))
        assert session.run(spec.predictions["id"]).tolist() == [[7], [-1], [9]]


def test_the_tpu_spec_is_keyed_too():
    head = KeyedHead(tf.estimator.RegressionHead(), "id")
    with tf.Graph().as_default():
        spec = head._create_tpu_estimator_spec({"id": tf.constant(IDS)}, "infer", tf.constant(X))
    assert set(spec.predictions) == {"predictions", "id"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"head": "id"}, "wraps a head"),
        ({"keys": []}, "keys is empty"),
        ({"keys": None}, "keys is empty"),
        ({"keys": ["id", "id"]}, "twice"),
        ({"keys": 7}, "takes a name"),
        ({"sparse_default_values": ""}, "takes a dict"),
        ({"sparse_default_values": {"di": ""}}, "names 'di', but the keys are 'id'"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, message):
    with pytest.raises(UsageError, match=message):
        KeyedHead(**{"head": tf.estimator.RegressionHead(), "keys": "id", **arguments})
