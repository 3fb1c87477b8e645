"""Runs small helper graphs in a session, which works whether or not eager execution is on."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from keyed_estimator import _tf_compat


def cpu_callable(
    graph: tf.Graph, feeds: Sequence[str], fetches: Sequence[tf.Tensor]
) -> Callable[..., list[Any]]:
    """Returns a function from arrays to arrays, which runs in the calling thread."""
    config = tf.compat.v1.ConfigProto(
        inter_op_parallelism_threads=-1, intra_op_parallelism_threads=1, device_count={"GPU": 0}
    )
    session = tf.compat.v1.Session(graph=graph, config=config)
    return _tf_compat.session_callable(session, feeds, [tensor.name for tensor in fetches])
