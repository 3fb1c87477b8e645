"""What a client needs from a protocol, and which of a server's refusals are worth a retry."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np

from keyed_estimator.core.errors import GraphError, KeyedEstimatorError, ServerError, UsageError
from keyed_estimator.core.signature import Signature
from keyed_estimator.serving.protocol.address import Address
from keyed_estimator.serving.protocol.common import TooLarge
from keyed_estimator.serving.server.settings import PathLike

Arrays = Mapping[str, np.ndarray]

# A server that stops cancels the calls that it has not answered.
TRANSIENT = frozenset({"UNAVAILABLE", "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED", "CANCELLED"})

# INVALID_ARGUMENT also covers these faults of the call or the model, where no row is to blame.
_NOT_THE_ROWS = re.compile(
    r"^(Malformed request|Unrecognized servable version label|Serving signature |JSON Parse error"
    r"|Missing (ModelSpec|named input)|input size does not match|(in|out)put tensor alias not found"
    r"|output_filter |The request has the inputs|Cannot run )"
    r"|Could not find variable|uninitialized value|Table not initialized|No OpKernel"
)
_TOO_LARGE = re.compile(r"Task size \d+ is larger than maximum|message larger than max")


@dataclass(frozen=True)
class Credentials:
    """What a gateway may ask for. The files are PEM."""

    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    ca_file: PathLike | None = None
    cert_file: PathLike | None = None
    key_file: PathLike | None = None

    def check(self, address: Address) -> None:
        """Refuses what could not be sent to `address`, without quoting a header's value."""
        for name, value in self.headers.items():
            if not re.fullmatch(r"[\w.-]+", name, re.ASCII):
                raise UsageError("A header's name may hold only letters, digits, '-', '_' and '.'.")
            if not isinstance(value, str) or not re.fullmatch(r"([!-~]([ -~]*[!-~])?)?", value):
                raise UsageError(
                    f"The header {name!r} must be printable ASCII, with no outer blank."
                )
        if self.key_file and not self.cert_file:
            raise UsageError("key_file is the key of a client certificate. Give cert_file too.")
        for path in filter(None, (self.ca_file, self.cert_file, self.key_file)):
            if not address.is_secure:
                raise UsageError(
                    f"{path} is for TLS, which {address} is not. Use {address.scheme}s://."
                )
            if not Path(path).is_file():
                raise UsageError(f"The TLS file {str(path)!r} does not exist.")


class Transport(Protocol):
    """One attempt at each call. Safe to use from several threads. Raises what `failure` gives."""

    def metadata(self, address: Address, timeout: float) -> tuple[int, dict[str, Signature]]:
        """The version that answered, and its signatures."""
        ...

    def states(self, address: Address, timeout: float) -> dict[int, str]:
        """The state of each version that the server knows."""
        ...

    def predict(
        self,
        address: Address,
        signature: Signature,
        feeds: Arrays,
        outputs: Collection[str],
        timeout: float,
    ) -> dict[str, np.ndarray]: ...

    def close(self) -> None: ...


def failure(
    address: Address, status: str, message: str, *, sent_rows: bool = False
) -> KeyedEstimatorError:
    """The error for a failed call: `TooLarge`, `GraphError` or else `ServerError`.

    Args:
        sent_rows: Whether the call had rows, and a model server's own words refused it.
    """
    if sent_rows and _TOO_LARGE.search(message):
        return TooLarge(message)
    if (
        sent_rows
        and status in ("INVALID_ARGUMENT", "OUT_OF_RANGE")
        and not _NOT_THE_ROWS.search(message)
    ):
        return GraphError(message, status)
    return ServerError(f"{address}: {status}: {message}", status, str(address))


def no_answer(address: Address, timeout: float) -> KeyedEstimatorError:
    return failure(address, "DEADLINE_EXCEEDED", f"No answer in {timeout:.3g} s.")


def unreachable(address: Address, reason: object) -> KeyedEstimatorError:
    protocol = "gRPC" if address.is_grpc else "REST"
    advice = f"Check that the server is up, and that this is its {protocol} port."
    return failure(address, "UNAVAILABLE", f"The connection failed ({reason}). {advice}")


def untrusted(address: Address, reason: object) -> KeyedEstimatorError:
    advice = "Check that the port speaks TLS, and name a private authority with ca_file."
    return failure(address, "UNAUTHENTICATED", f"TLS failed ({reason}). {advice}")


def not_the_protocol(address: Address, reason: object) -> KeyedEstimatorError:
    return failure(address, "UNKNOWN", f"The reply is not TensorFlow Serving's ({reason}).")
