"""Looks at local paths without importing TensorFlow, and at URLs such as gs:// through it."""

import os
from typing import Any


def is_url(path: str) -> bool:
    """Whether the path names a file system, as `gs://bucket/model` does."""
    return "://" in path


def exists(path: str) -> bool:
    """Whether there is a file or a folder at the path."""
    return _gfile().exists(path) if is_url(path) else os.path.exists(path)


def is_folder(path: str) -> bool:
    """Whether there is a folder at the path, or a link to one."""
    return _gfile().isdir(path) if is_url(path) else os.path.isdir(path)


def children(path: str) -> list[str]:
    """The sorted names in a folder. Anything but a readable folder has none."""
    if not is_folder(path):
        return []
    try:
        names = _gfile().listdir(path) if is_url(path) else os.listdir(path)
    except OSError:
        return []
    return sorted(name.rstrip("/") for name in names)  # Object stores end folders with a slash.


def _gfile() -> Any:
    import tensorflow as tf

    return tf.io.gfile
