"""Writes Estimator exports on TensorFlow 2.15, for the tests that use them on a later one.

    python -m tests.make_estimator_exports DIR
    KEYED_ESTIMATOR_EXPORTS=DIR pytest tests/savedmodel/test_two_stacks.py

DIR gets `{plain,keyed}-{raw,example}/VERSION`, and in `expected.json` what `predict()` gave.
"""

import json
import sys
import tempfile
from pathlib import Path

import tensorflow as tf

from keyed_estimator import KeyedHead, keyed_receiver_fn
from tests.estimator import models

ROWS = {
    "id": ["a", "b", "00123", "d"],
    "x": [-1.0, 0.5, 2.0, 3.0],
    "word": ["pear", "kiwi", "apple", "pear"],
}


def raw_receiver_fn():
    placeholder = tf.compat.v1.placeholder
    inputs = {"x": placeholder(tf.float32, [None]), "word": placeholder(tf.string, [None])}
    return tf.estimator.export.ServingInputReceiver(inputs, inputs)


def write_exports(out, scratch):
    vocabulary = scratch / "vocabulary.txt"
    vocabulary.write_text("apple\npear\n")
    words = tf.feature_column.categorical_column_with_vocabulary_file("word", str(vocabulary))
    columns = [tf.feature_column.numeric_column("x"), tf.feature_column.indicator_column(words)]
    spec = tf.feature_column.make_parse_example_spec(columns)
    receivers = {
        "raw": raw_receiver_fn,
        "example": tf.estimator.export.build_parsing_serving_input_receiver_fn(spec),
    }
    head, config = tf.estimator.MultiClassHead(3), models.config(scratch / "model")
    plain = tf.estimator.DNNEstimator(head, [8], columns, config=config)
    keyed = tf.estimator.DNNEstimator(KeyedHead(head, "id"), [8], columns, config=config)
    plain.train(models.input_fn(ROWS, [0, 1, 2, 2]), steps=20)

    for name, receiver_fn in receivers.items():
        plain.export_saved_model(str(out / f"plain-{name}"), receiver_fn)
        keyed.export_saved_model(str(out / f"keyed-{name}"), keyed_receiver_fn(receiver_fn, "id"))
    rows = [dict(zip(ROWS, values, strict=True)) for values in zip(*ROWS.values(), strict=True)]
    scores = models.predict(plain, ROWS)["probabilities"].tolist()
    (out / "expected.json").write_text(json.dumps({"rows": rows, "scores": scores}))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:  # Gone before anything loads the exports.
        write_exports(Path(sys.argv[1]), Path(scratch))
