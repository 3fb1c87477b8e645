"""Expands a path or a glob on any store."""

import fnmatch
import glob
import os
import re

from keyed_estimator.storage.files import file_info, files_below, is_folder
from keyed_estimator.storage.paths import is_local, join, relative
from keyed_estimator.storage.store import FileInfo

_WILDCARD = re.compile(r"[*?[]")


def expand(pattern: str) -> tuple[list[FileInfo], dict[str, list[FileInfo]]]:
    """Returns the files that a pattern matches, and each matching folder with all its files.

    A path that exists is never taken for a glob, so `a[1].csv` is that file. In a glob, `*` stays
    within one name and `**` stands for any number of folders.
    """
    if info := file_info(pattern):
        return [info], {}
    if is_folder(pattern):
        return [], {pattern: files_below(pattern)}
    if not _WILDCARD.search(pattern):
        return [], {}
    return _expand_local(pattern) if is_local(pattern) else _expand_remote(pattern)


def _expand_local(pattern: str) -> tuple[list[FileInfo], dict[str, list[FileInfo]]]:
    files = filter(None, map(file_info, glob.glob(pattern, recursive=True)))
    folders = sorted(filter(os.path.isdir, glob.glob(pattern)))
    return sorted(files), {folder: files_below(folder) for folder in folders}


def _expand_remote(pattern: str) -> tuple[list[FileInfo], dict[str, list[FileInfo]]]:
    """Lists the folder before the first wildcard once, and matches each name in it."""
    base = _WILDCARD.split(pattern)[0].rpartition("/")[0]
    if base.endswith(":/"):  # Buckets cannot be matched.
        return [], {}
    wanted = relative(pattern, base).split("/")
    files, folders = [], dict[str, list[FileInfo]]()
    for file in files_below(base):
        names = relative(file.path, base).split("/")
        if _matches(names, wanted):
            files.append(file)
        elif len(names) > len(wanted) and _matches(names[: len(wanted)], wanted):
            folders.setdefault(join(base, *names[: len(wanted)]), []).append(file)
    return files, folders


def _matches(names: list[str], wanted: list[str]) -> bool:
    if not names or not wanted:
        return not names and not wanted
    if wanted[0] == "**":
        return any(_matches(names[skipped:], wanted[1:] or ["*"]) for skipped in range(len(names)))
    return fnmatch.fnmatchcase(names[0], wanted[0]) and _matches(names[1:], wanted[1:])
