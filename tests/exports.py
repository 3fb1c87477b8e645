"""Tiny real exports, made on either stack. Each output depends on its row."""

import tensorflow as tf

from keyed_estimator.core.keys import KEY_MARK

v1 = tf.compat.v1


def export_graph(path, build):
    """Writes a SavedModel whose `serving_default` has the (inputs, outputs) that `build` gives."""
    with tf.Graph().as_default(), v1.Session() as session:
        inputs, outputs = build()
        session.run(v1.global_variables_initializer())
        builder = v1.saved_model.Builder(str(path))
        signature = v1.saved_model.predict_signature_def(inputs, outputs)
        builder.add_meta_graph_and_variables(session, ["serve"], {"serving_default": signature})
        builder.save()
    return path


def export_function(path, function, **specs):
    """Writes a SavedModel of `function(**inputs) -> dict`. Each spec is a (dtype, shape)."""

    def build():
        inputs = {name: v1.placeholder(*spec) for name, spec in specs.items()}
        return inputs, function(**inputs)

    return export_graph(path, build)


def marked(key):
    """The tensor, marked as a key."""
    return tf.identity(key, name=KEY_MARK)


def times(x, factor=2.0):
    with tf.control_dependencies([tf.Assert(tf.reduce_all(tf.not_equal(x, 666.0)), ["x is 666"])]):
        return x * factor


def doubler(path):
    return export_function(path, lambda x: {"y": times(x)}, x=(tf.float32, [None]))


def keyed_doubler(path, key="id", dtype=tf.string, factor=2.0):
    return export_function(
        path,
        lambda x, **keys: {"y": times(x, factor), key: marked(keys[key])},
        x=(tf.float32, [None]),
        **{key: (dtype, [None])},
    )


def example_model(path, features, function):
    """Writes a SavedModel that parses tf.Examples and gives `function(parsed features)`."""
    return export_function(
        path,
        lambda examples: function(tf.io.parse_example(examples, features)),
        examples=(tf.string, [None]),
    )
