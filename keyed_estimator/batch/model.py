"""A model as a job names it: pinned to one version, and small enough to send to workers."""

import hashlib
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from keyed_estimator.batch import storage
from keyed_estimator.core.errors import UsageError, quoted
from keyed_estimator.core.keys import as_names
from keyed_estimator.core.signature import Backend, Signature, choose_signature
from keyed_estimator.savedmodel.locate import PROTO_FILES, find_model
from keyed_estimator.scoring.mapping import Names
from keyed_estimator.serving.protocol.address import is_url

# Long enough for a server to restart and load a large model.
_RETRY_SECONDS = 300.0
_CONNECTION_OPTIONS = {
    "features_from",
    "timeout",
    "retry_for",
    "headers",
    "ca_file",
    "cert_file",
    "key_file",
}

_shared: dict[str, Backend] = {}
_sharing = threading.Lock()


class Opened(NamedTuple):
    """A model that is ready to run."""

    backend: Backend
    close: Callable[[], None]


@dataclass(frozen=True)
class ModelSource:
    """Where a model is, and which of its signatures to run.

    Attributes:
        location: One SavedModel, or the URL of one version of a served model.
        fingerprint: Differs between two exports. Empty for a served model.
        connection: Options of `RemoteModel`.
    """

    location: str
    signature_name: str | None
    tags: tuple[str, ...]
    fingerprint: str = ""
    connection: Mapping[str, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def find(
        cls,
        model: str | os.PathLike[str],
        *,
        signature: str | None = None,
        tags: Names = None,
        **connection: Any,
    ) -> "ModelSource":
        """Settles which version `model` stands for. Options that are None are left out."""
        if unknown := set(connection) - _CONNECTION_OPTIONS:
            raise TypeError(f"unexpected keyword argument {quoted(sorted(unknown))}")
        connection = {name: value for name, value in connection.items() if value is not None}
        source = cls(os.fspath(model), signature, as_names(tags, "--tags"))
        if source.is_served:
            if "features_from" in connection:
                connection["features_from"] = storage.absolute(connection["features_from"])
            # A server that is down before the job starts is most likely a wrong address.
            with replace(source, connection=connection | {"retry_for": None})._connect() as remote:
                connection.setdefault("retry_for", _RETRY_SECONDS)
                return replace(source, location=remote.pinned_url, connection=connection)
        if connection:
            flag = "--" + next(iter(connection)).replace("_", "-")
            raise UsageError(f"{flag} is for a served model, but {model} is a folder. Drop it.")
        location = _find_export(storage.absolute(model))
        return replace(source, location=location, fingerprint=_fingerprint(location))

    @property
    def is_served(self) -> bool:
        """Whether the model is on a server."""
        return is_url(self.location)

    def read_signature(self) -> Signature:
        """The signature, without loading any weights."""
        if self.is_served:
            with self._connect() as remote:
                return remote.signature
        from keyed_estimator.savedmodel.signatures import read_signatures

        signatures = read_signatures(self._local_copy(), self.tags or None)
        return signatures[choose_signature(signatures, self.signature_name, self.location)]

    def open(self, *, threads: int | None = None, stop: Callable[[], bool] | None = None) -> Opened:
        """Loads the model, or connects to it. `stop` ends the wait for a server that is down."""
        if self.is_served:
            remote = self._connect(stop)
            return Opened(remote, remote.close)
        from keyed_estimator.savedmodel.runner import LoadedModel

        model = LoadedModel(self._local_copy(), tags=self.tags or None, threads=threads)
        return Opened(model.backend(self.signature_name), model.close)

    def shared(self) -> Backend:
        """The model, opened once for this process. Runners set a `DoFn` up again and again."""
        with _sharing:
            if (identity := f"{self!r} {self.connection!r}") not in _shared:
                # A lasting worker keeps its newest models. An older one goes with its last user.
                for old in list(_shared)[:-3]:
                    del _shared[old]
                _shared[identity] = self.open().backend
            return _shared[identity]

    def _connect(self, stop: Callable[[], bool] | None = None) -> Any:
        from keyed_estimator.serving.remote.model import RemoteModel

        options = {"signature": self.signature_name, "stop": stop, **self.connection}
        return RemoteModel(self.location, **options)

    def _local_copy(self) -> str:
        if storage.is_local(self.location):
            return self.location
        return _downloaded(self.location, self.fingerprint).name


def _find_export(path: str) -> str:
    if storage.is_local(path):
        return find_model(path)
    # Which export a folder stands for depends only on where its graphs are.
    graphs = [f.path for f in storage.files_below(path) if os.path.basename(f.path) in PROTO_FILES]
    if not graphs:
        raise UsageError(f"{path} holds no SavedModel. Pass a folder with saved_model.pb below it.")
    with tempfile.TemporaryDirectory() as outline:
        for graph in graphs:
            _mirrored(graph, path, outline).touch()
        return path + find_model(outline).removeprefix(outline)


def _fingerprint(export: str) -> str:
    """Hashes all but the weights themselves, whose checksums are in their index."""
    digest = hashlib.sha256()
    for file in storage.files_below(export):
        name = file.path.removeprefix(export).lstrip("/")
        if name in (*PROTO_FILES, "variables/variables.index") or name.startswith("assets/"):
            digest.update(f"{name} {file.size} {storage.checksum(file.path).crc32c}\n".encode())
    return digest.hexdigest()


@cache
def _downloaded(export: str, fingerprint: str) -> tempfile.TemporaryDirectory[str]:
    """A local copy, since TensorFlow knows fewer file systems than Beam. It goes at exit."""
    folder = tempfile.TemporaryDirectory(prefix="keyed-estimator-")
    for file in storage.files_below(export):
        copy = _mirrored(file.path, export, folder.name)
        with storage.open_file(file.path) as source, copy.open("wb") as target:
            shutil.copyfileobj(source, target)
    return folder


def _mirrored(path: str, root: str, mirror: str) -> Path:
    copy = Path(mirror, path.removeprefix(root).lstrip("/"))
    copy.parent.mkdir(parents=True, exist_ok=True)
    return copy
