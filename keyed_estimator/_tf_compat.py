"""TensorFlow's private names, and what differs between its versions. Nothing else imports them."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf import config_pb2
from tensorflow.python.eager import context
from tensorflow.python.framework import op_def_registry


def session_callable(
    session: tf.compat.v1.Session, feeds: Sequence[str], fetches: Sequence[str]
) -> Callable[..., list[Any]]:
    """Returns a function from arrays to arrays that goes straight to the C++ session.

    The public `make_callable` falls back on `Session.run` as soon as there is a feed, which
    converts every value in Python and refuses shapes that TensorFlow Serving would accept.
    """
    options = config_pb2.CallableOptions(feed=feeds, fetch=fetches)
    return session._make_callable_from_options(options)


def eager_mode() -> AbstractContextManager[None]:
    """Runs ops eagerly, even in a program that has turned eager execution off."""
    return context.eager_mode()


def is_registered(op: str) -> bool:
    """Whether this process knows the type of op."""
    return op_def_registry.get(op) is not None
