"""Decodes and resizes images with TensorFlow's own ops, as training pipelines usually do."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import tensorflow as tf

from keyed_estimator.graph.sessions import cpu_callable


def decode_image(
    content: bytes, height: int | None, width: int | None, channels: int
) -> np.ndarray:
    """Returns float32 pixels from 0 to 255, resized bilinearly. None keeps the image's own size.

    Raises:
        ValueError: The content is not a whole JPEG, PNG, GIF or BMP image.
    """
    try:
        return _decoder(height, width, channels)(np.array(content, object))[0]
    except tf.errors.OpError as error:
        raise ValueError(error.message.partition("\n")[0].rpartition("}} ")[2]) from error


@cache
def _decoder(height: int | None, width: int | None, channels: int) -> Callable[..., list[Any]]:
    with tf.Graph().as_default() as graph:
        content = tf.compat.v1.placeholder(tf.string, [])
        image = tf.io.decode_image(content, channels, expand_animations=False)
        if height or width:
            own = tf.shape(image)
            image = tf.image.resize(image, [height or own[0], width or own[1]])
        return cpu_callable(graph, [content.name], [tf.cast(image, tf.float32)])
