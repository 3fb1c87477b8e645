"""The client, and the backend that calls a model on a server."""

from typing import TYPE_CHECKING

from keyed_estimator._public import lazy_exports

if TYPE_CHECKING:
    from keyed_estimator.serving.remote.model import RemoteModel, is_url

__all__ = ["RemoteModel", "is_url"]
__getattr__ = lazy_exports(__name__, {"RemoteModel": "model", "is_url": "model"})
