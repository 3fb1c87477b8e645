"""Exports of the kinds found in the wild, and both of TensorFlow's own ways to run them."""

import numpy as np
import tensorflow as tf

from keyed_estimator.savedmodel.proto import read_saved_model

v1 = tf.compat.v1


def text(*values):
    return np.array([v.encode() if isinstance(v, str) else v for v in values], object)


def examples(**columns):
    """One serialized tf.Example for each row of the columns."""
    rows = zip(*columns.values(), strict=True)
    return text(*(_example(dict(zip(columns, row, strict=True))) for row in rows))


def _example(row):
    example = tf.train.Example()
    for name, value in row.items():
        values = np.ravel(np.asarray(value, object if isinstance(value, bytes) else None))
        kind = {"f": "float_list", "i": "int64_list", "O": "bytes_list"}[values.dtype.kind]
        getattr(example.features.feature[name], kind).value.extend(values.tolist())
    return example.SerializeToString()


def run_in_session(export_dir, signature, feeds, tags=("serve",)):
    with tf.Graph().as_default(), v1.Session() as session:
        found = v1.saved_model.load(session, tags, str(export_dir)).signature_def[signature]
        fetches = {name: info.name for name, info in found.outputs.items()}
        return session.run(fetches, {found.inputs[name].name: v for name, v in feeds.items()})


def run_as_object(export_dir, signature, feeds, tags=("serve",)):
    model = tf.saved_model.load(str(export_dir), list(tags))
    results = model.signatures[signature](**{name: tf.constant(v) for name, v in feeds.items()})
    return {name: tensor.numpy() for name, tensor in results.items()}


LOADERS = (run_in_session, run_as_object)

X = np.array([[1.0, 2.0], [3.0, 5.0], [-4.0, 0.5]], np.float32)
WORDS = text("pear", "kiwi", "apple")
IDS = text("a", "b", "c")
FEATURES = {
    "x": tf.io.FixedLenFeature([2], tf.float32),
    "word": tf.io.FixedLenFeature([], tf.string),
}


def feeds_for(signature, **columns):
    """The columns as a signature takes them: by name, or as tf.Examples."""
    if signature.example_input:
        return {signature.example_input: examples(**columns)}
    return {name: columns[name] for name in signature.inputs}


def _vocabulary(path):
    """A table from a file, which an export has to carry as an asset."""
    path.parent.mkdir(parents=True, exist_ok=True)
    file = path.with_name("vocabulary.txt")
    file.write_text("apple\npear\n")
    index = tf.lookup.TextFileIndex
    initializer = tf.lookup.TextFileInitializer(
        str(file), tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER
    )
    return tf.lookup.StaticHashTable(initializer, -1)


def export_v1(path, build, *, tag_sets=(("serve",),), as_text=False):
    """Writes a TF1 SavedModel with the SignatureDefs that `build` returns."""
    with tf.Graph().as_default(), v1.Session() as session:
        signatures = build()
        session.run(v1.global_variables_initializer())
        builder = v1.saved_model.Builder(str(path))
        options = {
            "signature_def_map": signatures,
            "assets_collection": v1.get_collection(v1.GraphKeys.ASSET_FILEPATHS),
            "main_op": v1.tables_initializer(),
        }
        builder.add_meta_graph_and_variables(session, tag_sets[0], **options)
        for tags in tag_sets[1:]:
            builder.add_meta_graph(tags, signatures)
        builder.save(as_text)
    return path


def _v1_outputs(path, x, word):
    weights = v1.get_variable("w", initializer=[[0.3, -0.2], [0.1, 0.4]])
    return {"scores": tf.nn.softmax(x @ weights), "index": _vocabulary(path).lookup(word)}


def v1_raw(path, names=("serving_default",), **options):
    def build():
        x, word = v1.placeholder(tf.float32, [None, 2]), v1.placeholder(tf.string, [None])
        signature = v1.saved_model.predict_signature_def(
            {"x": x, "word": word}, _v1_outputs(path, x, word)
        )
        return dict.fromkeys(names, signature)

    return export_v1(path, build, **options)


def v1_classifier(path):
    """The signatures of a canned classifier that takes tf.Examples."""

    def build():
        serialized = v1.placeholder(tf.string, [None])
        outputs = _v1_outputs(path, **tf.io.parse_example(serialized, FEATURES))
        classes = tf.tile([["no", "yes"]], [tf.shape(serialized)[0], 1])
        saved_model = v1.saved_model
        classify = saved_model.classification_signature_def(serialized, classes, outputs["scores"])
        return {
            "serving_default": classify,
            "classification": classify,
            "regression": saved_model.regression_signature_def(serialized, outputs["scores"][:, 1]),
            "predict": saved_model.predict_signature_def({"examples": serialized}, outputs),
        }

    return export_v1(path, build)


def export_v2(path, function, module=None, **specs):
    """Writes a TF2 SavedModel of `function(**inputs) -> dict`."""
    named = {name: tf.TensorSpec(shape, dtype, name) for name, (dtype, shape) in specs.items()}
    signature = tf.function(function, autograph=False).get_concrete_function(**named)
    tf.saved_model.save(module or tf.Module(), str(path), signature)
    return path


class _Scorer(tf.Module):
    def __init__(self, path):
        self.weights = tf.Variable([[0.3, -0.2], [0.1, 0.4]])
        self.table = _vocabulary(path)

    def score(self, x, word):
        return {"scores": tf.nn.softmax(x @ self.weights), "index": self.table.lookup(word)}


def v2_raw(path):
    module = _Scorer(path)
    return export_v2(
        path, module.score, module, x=(tf.float32, [None, 2]), word=(tf.string, [None])
    )


def v2_example(path):
    module = _Scorer(path)
    parse = tf.function(lambda examples: tf.io.parse_example(examples, FEATURES), autograph=False)
    return export_v2(
        path, lambda examples: module.score(**parse(examples)), module, examples=(tf.string, [None])
    )


def keras_model():
    x = tf.keras.Input([2], name="x")
    hidden = tf.keras.layers.Dropout(0.5)(tf.keras.layers.BatchNormalization()(x))
    return tf.keras.Model(x, tf.keras.layers.Dense(2, name="scores")(hidden))


def keras(path):
    """Keras 2 on TensorFlow 2.15, and Keras 3 after it."""
    model = keras_model()
    model.export(str(path)) if hasattr(tf.keras, "ops") else model.save(str(path))
    return path


KINDS = {f.__name__: f for f in (v1_raw, v1_classifier, v2_raw, v2_example, keras)}


def with_op_renamed(path, old, new):
    """Edits an export so that it needs an op which TensorFlow lacks."""
    saved_model = read_saved_model(str(path))
    for node in saved_model.meta_graphs[0].graph_def.node:
        node.op = new if node.op == old else node.op
    (path / "saved_model.pb").write_bytes(saved_model.SerializeToString())
    return path
