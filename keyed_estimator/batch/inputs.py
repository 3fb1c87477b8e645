"""Turns paths, globs and folders into the list of files to score."""

import itertools
import logging
import os
import re
from collections.abc import Collection, Iterable

from keyed_estimator.batch import storage
from keyed_estimator.batch.storage import FileInfo
from keyed_estimator.core.errors import UsageError, quoted

_log = logging.getLogger(__name__)

Patterns = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_NOT_DATA = re.compile(
    r"(?i)^((readme|licen[cs]e)(\.txt)?|thumbs\.db|desktop\.ini)$|\.(md|pdf|html?|png|jpe?g|py|crc)$"
)


def find_inputs(patterns: Patterns, *, but: Collection[str] = ()) -> list[FileInfo]:
    """The files that the patterns name, each once however often it is named.

    Args:
        but: Files that an earlier job wrote. A folder or a glob passes over them.
    """
    listed = [patterns] if isinstance(patterns, str | os.PathLike) else list(patterns)
    if not listed:
        raise UsageError("There is no input. Pass a file, a folder or a glob as --input.")
    taken = {_identity(path) for path in but}
    files: dict[str, FileInfo] = {}
    for pattern in listed:
        matched = _expand(storage.absolute(pattern))
        usable = [file for file in matched if _identity(file.path) not in taken]
        if matched and not usable:
            raise UsageError(
                f"The input {os.fspath(pattern)!r} is output that this job would replace. "
                "Choose another --output."
            )
        if not matched:
            raise UsageError(
                f"The input {os.fspath(pattern)!r} matches no file. It must name files that can "
                "be read more than once, so save a pipe's content first."
            )
        for file in usable:
            files.setdefault(_identity(file.path), file)
    return sorted(files.values())


def short_names(paths: list[str]) -> list[str]:
    """Each path below the folder that they all share."""
    levels = zip(*(path.split("/")[:-1] for path in paths), strict=False)
    shared = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
    return ["/".join(path.split("/")[shared:]) for path in paths]


def _expand(pattern: str) -> list[FileInfo]:
    files = storage.match(pattern)
    if [file.path for file in files] == [pattern]:
        return files
    # Markers and side files, as Hadoop, Spark and this job write them.
    if not os.path.basename(pattern).startswith(("_", ".")):
        files = [file for file in files if not os.path.basename(file.path).startswith(("_", "."))]
    for folder in storage.folders(pattern):
        for file in storage.files_below(folder):
            if not re.search(r"/[_.]", file.path.removeprefix(folder)):
                files.append(file)
    if others := [file for file in files if _NOT_DATA.search(os.path.basename(file.path))]:
        names = quoted((os.path.basename(file.path) for file in others), limit=5)
        _log.warning("%s in %s are not taken for data. To score one, name it.", names, pattern)
    return [file for file in files if file not in others]


def _identity(path: str) -> str:
    return os.path.realpath(path) if storage.is_local(path) else path
