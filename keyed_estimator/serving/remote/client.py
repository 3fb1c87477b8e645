"""Scores rows on TensorFlow Serving or the embedded server, each under its key."""

import inspect
import threading
import time
from collections.abc import Iterator
from typing import Any, Self

from keyed_estimator.core.errors import ServerError, UsageError
from keyed_estimator.core.signature import Signature
from keyed_estimator.scoring.mapping import Names
from keyed_estimator.scoring.predictor import predict_rows
from keyed_estimator.serving.protocol.address import Address
from keyed_estimator.serving.remote.model import RemoteModel

# How long the client goes on with a version before it asks whether there is a newer one.
_FRESH_SECONDS = 1.0
# Behind a load balancer, replicas disagree on the version for as long as a rollout takes.
_MOST_VERSION_CHANGES = 8


class Client:
    """A served model. It connects on first use, and is safe to share between threads.

    All the rows of one `predict` are scored by one version. If `url` names none, the client
    follows the server from version to version, and reads each one's signature anew.

    Args:
        url: `http[s]://HOST:PORT/v1/models/NAME[/versions/N]` or `grpc[s]://HOST:PORT/NAME[/N]`.
        keys: The columns that identify a row. None means the keys that the signature has, if any.
        keep: More columns to copy to the result.
        select: The outputs to give. None means all.
        batch_size: Rows a request. None adapts it.
        connection: The options of `RemoteModel`: `signature`, `features_from`, `timeout` (30 s),
            `retry_for` (3 s), `headers`, `ca_file`, `cert_file` and `key_file`.
    """

    def __init__(
        self,
        url: str,
        *,
        keys: Names = None,
        keep: Names = None,
        select: Names = None,
        batch_size: int | None = None,
        **connection: Any,
    ) -> None:
        inspect.signature(RemoteModel).bind(url, **connection)  # A mistyped option fails here.
        self._address = Address.parse(url)
        self._connection = connection
        self._options: dict[str, Any] = {
            "keys": keys,
            "keep": keep,
            "select": select,
            "batch_size": batch_size,
        }
        self._model: RemoteModel | None = None
        self._fresh_until = 0.0
        self._closed = False
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def signature(self) -> Signature:
        """What the served signature takes and gives."""
        return self._current().signature

    @property
    def version(self) -> int:
        """The version that requests go to."""
        return self._current().version

    def predict(self, rows: Any) -> Any:
        """Returns each row's keys, kept columns and outputs, in the order of the rows.

        Args:
            rows: A dict, dicts, a pandas DataFrame, or an Arrow table or record batch. The result
                is of the same kind. Only the columns that the signature takes are sent.

        Raises:
            UsageError: A column that the model needs is in none of the rows.
            BadRowsError: Some rows failed. It carries their errors and the others' predictions.
            ServerError: The server is down, too slow, or refused for a reason other than the rows.
        """
        if isinstance(rows, Iterator):
            rows = list(rows)  # A change of version sends them again.
        model = self._current()
        for _ in range(_MOST_VERSION_CHANGES):
            try:
                return predict_rows(model, rows, **self._options)
            except ServerError as error:
                if error.status != "NOT_FOUND" or self._address.spec.version is not None:
                    raise
            model = self._current(stale=True)
        return predict_rows(model, rows, **self._options)

    def close(self) -> None:
        """Closes the connection."""
        with self._lock:
            self._closed, model, self._model = True, self._model, None
        if model is not None:
            model.close()

    def _current(self, *, stale: bool = False) -> RemoteModel:
        """No call is made under the lock, or each thread would wait out the others' timeouts."""
        with self._lock:
            if self._closed:
                raise UsageError(f"The client of {self._address} was closed. Make a new one.")
            known = self._model
            follows = self._address.spec.version is None
            if known and not stale and not (follows and time.monotonic() > self._fresh_until):
                return known
            self._fresh_until = time.monotonic() + _FRESH_SECONDS
        if known:
            model = known.pinned(refresh=True)
        else:
            model = RemoteModel(str(self._address), **self._connection).pinned()
        with self._lock:
            if not self._closed and (known or self._model is None):
                self._model = model
                return model
        model.close()  # Another thread connected first, or closed the client.
        return self._current()
