"""Works on paths as text, without touching any file."""

import os


def is_local(path: str) -> bool:
    """Returns whether the path has no scheme."""
    return "://" not in path


def absolute(path: str | os.PathLike[str]) -> str:
    """Returns the path in a form that means the same in any process."""
    path = os.path.expanduser(os.fspath(path)).removeprefix("file://")
    return os.path.abspath(path) if is_local(path) else path.rstrip("/")


def join(folder: str, *names: str) -> str:
    """Returns the path of a file in a folder."""
    return "/".join([folder.rstrip("/"), *names])


def relative(path: str, folder: str) -> str:
    """Returns the part of a path that lies below one of its folders."""
    return path.removeprefix(folder).lstrip("/")


def parent(path: str) -> str | None:
    """Returns the folder that holds a path, or None for a bucket or the root folder."""
    folder = path.rpartition("/")[0]
    return None if not folder or folder.endswith(":/") else folder
