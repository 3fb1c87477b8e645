import pytest
import tensorflow as tf
from numpy.testing import assert_array_equal

from keyed_estimator import UsageError, keyed_receiver_fn
from tests.estimator import models
from tests.estimator.models import IDS, X
from tests.savedmodel.models import examples, text, v1

pytestmark = pytest.mark.estimator


@pytest.fixture(autouse=True)
def session():
    with tf.Graph().as_default(), v1.Session() as session:
        yield session


def receiver_of(features, inputs, alternatives=None):
    return lambda: tf.estimator.export.ServingInputReceiver(features, inputs, alternatives)


@pytest.mark.parametrize("receiver", models.RECEIVERS)
def test_a_key_may_have_several_values_a_row(receiver, session):
    keys = {"docs": tf.TensorSpec([None, 2], tf.int64)}
    keyed = keyed_receiver_fn(models.RECEIVERS[receiver], keys)()
    docs = [[row, -row] for row in range(5)]
    feeds = {
        keyed.receiver_tensors[n]: v for n, v in models.feeds(receiver, x=X, docs=docs).items()
    }
    assert session.run(keyed.features["docs"], feeds).tolist() == docs


def test_one_text_input_that_is_not_parsed_is_raw():
    review = v1.placeholder(tf.string, [None])
    keyed = keyed_receiver_fn(receiver_of({"words": tf.strings.lower(review)}, review), "id")()
    assert set(keyed.receiver_tensors) == {"input", "id"}


def test_examples_that_are_parsed_inside_a_function_are_recognised(session):
    serialized = v1.placeholder(tf.string, [None])
    parse = tf.function(
        lambda s: tf.io.parse_example(s, {"x": tf.io.FixedLenFeature([1], "float")})
    )
    keyed = keyed_receiver_fn(receiver_of(parse(serialized), serialized), "id")()
    assert list(keyed.receiver_tensors) == ["input"]
    assert_array_equal(session.run(keyed.features["id"], {serialized: examples(x=X, id=IDS)}), IDS)


def test_a_feature_of_the_keys_name_is_reused_unless_its_dtype_differs():
    user = v1.placeholder(tf.int64, [None])
    receiver_fn = receiver_of({"user": user}, {"user": user})
    keyed = keyed_receiver_fn(receiver_fn, {"user": tf.int64})()
    assert keyed.features["user"] is user
    assert list(keyed.receiver_tensors) == ["user"]
    with pytest.raises(UsageError, match=r"'user' is declared as string, but .* has it as int64"):
        keyed_receiver_fn(receiver_fn, "user")()


def test_an_alternative_that_starts_after_the_parser_takes_the_key_as_an_input(session):
    inner = models.example_receiver_fn()
    alternatives = {"raw": dict(inner.features), "same": dict(inner.receiver_tensors)}
    keyed = keyed_receiver_fn(receiver_of(*inner[:2], alternatives), "id")()
    raw, same = keyed.receiver_tensors_alternatives.values()
    assert (set(raw), set(same)) == ({"x", "id"}, {"examples"})
    assert_array_equal(session.run(keyed.features["id"], {raw["id"]: text("a")}), [b"a"])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"id": tf.float32}, "cannot be of type 'float32'. Use one of string, int64, int32"),
        ({"id": tf.TensorSpec([None, None], tf.string)}, "then fixed sizes"),
        ({}, "keys is empty"),
    ],
)
def test_bad_keys_are_refused_at_once(keys, message):
    with pytest.raises(UsageError, match=message):
        keyed_receiver_fn(models.raw_receiver_fn, keys)


def test_a_receiver_of_the_wrong_kind_is_refused():
    with pytest.raises(UsageError, match="without calling it"):
        keyed_receiver_fn(models.raw_receiver_fn(), "id")
    x = v1.placeholder(tf.float32, [None])
    with pytest.raises(UsageError, match="TensorServingInputReceiver, which has no dict"):
        keyed_receiver_fn(lambda: tf.estimator.export.TensorServingInputReceiver(x, x), "id")()
