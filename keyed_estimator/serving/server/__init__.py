"""The embedded server."""

from typing import TYPE_CHECKING

from keyed_estimator._public import lazy_exports

if TYPE_CHECKING:
    from keyed_estimator.serving.server.embedded import Server

__all__ = ["Server"]
__getattr__ = lazy_exports(__name__, {"Server": "embedded"})
