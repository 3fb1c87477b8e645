"""Runs docs/recipes.md on small models and files of each kind, and checks what comes out."""

import re
import shlex

import numpy as np
import tensorflow as tf

from tests import exports, jobs, run_page
from tests.test_docs import ROOT


def make_digits(folder):
    pixels = tf.keras.Input((784,), name="pixels")
    first_ten = tf.keras.layers.Dense(10, "softmax", kernel_initializer="identity")
    tf.keras.Model(pixels, first_ten(pixels)).export(str(folder / "digits"))
    header = ",".join(["id", *(f"pixel{index}" for index in range(784))])
    rows = [",".join([f"d{digit}", *map(str, np.eye(784)[digit])]) for digit in (7, 2)]
    (folder / "digits.csv").write_text("\n".join([header, *rows]))


def make_photos(folder):
    def mean_colour(image):
        return {"scores": tf.reduce_mean(image, [1, 2])}

    exports.export_module(folder / "animals", mean_colour, tf.TensorSpec([None, 8, 8, 3]))
    (folder / "animals.txt").write_text("fox\nfrog\nwhale\n")
    (folder / "photos/sea").mkdir(parents=True)
    red, blue = (np.full((9, 12, 3), colour, np.uint8) for colour in ([255, 0, 0], [0, 0, 255]))
    (folder / "photos/a.jpg").write_bytes(tf.io.encode_jpeg(red).numpy())
    (folder / "photos/sea/b.png").write_bytes(tf.io.encode_png(blue).numpy())


def make_people(folder):
    for version in 1, 2:

        def outputs(examples, version=version):
            age = tf.io.parse_example(examples, {"age": tf.io.FixedLenFeature([], tf.float32)})[
                "age"
            ]
            return {"y": tf.minimum(age, 40.0 * version)}

        exports.export_module(
            folder / f"serving_model/{version}", outputs, tf.TensorSpec([None], tf.string)
        )
    (folder / "people.csv").write_text("id,age\na,30\nb,50\n")


def make_texts(folder):
    def encode(text):
        return tf.cast(tf.strings.length(text), tf.float32)[:, None] * [1.0, -1.0]

    exports.export_module(folder / "encoder", encode, tf.TensorSpec([None], tf.string))
    (folder / "texts.jsonl").write_text('{"id": 1, "title": "abc"}\n')


def test_recipes(tmp_path, cli, monkeypatch):
    for make in make_digits, make_photos, make_people, make_texts:
        make(tmp_path)
    monkeypatch.chdir(tmp_path)
    for block in run_page.examples(ROOT / "docs/recipes.md"):
        for line in re.findall(r"(?m)^\$ keyed-estimator (.*)", block["code"].replace("\\\n", "")):
            command, _, expects_difference = line.partition("||")
            code, _, stderr = cli(*shlex.split(command))
            assert code == bool(expects_difference), stderr
    assert jobs.by_key("digit-labels", value="label") == {"d7": "7", "d2": "2"}
    assert jobs.by_key("photo-labels", "path", "label") == {"a.jpg": "fox", "sea/b.png": "whale"}
    assert jobs.by_key("people-scores") == jobs.by_key("nightly") == {"a": 30, "b": 50}
    assert jobs.predictions("embeddings") == [{"id": 1, "title": "abc", "embedding": [3, -3]}]
    assert [row[0] for row in (tmp_path / "changed.csv").read_text().split()[1:]] == ["b"]
