"""How keys are named, and how a signature shows which of its outputs are keys."""

import re
from collections.abc import Iterable

from keyed_estimator.core.errors import UsageError

Names = str | Iterable[str] | None

KEY_DTYPES = ("string", "int64", "int32")

# A stored format: an output is a key if a component of its tensor's name is this one. A name is
# the only mark that reaches a remote client, which sees nothing but the SignatureDef.
KEY_MARK = "keyed_estimator_key"
_MARKED = re.compile(rf"(^|/){KEY_MARK}(_\d+)?(/|:|$)")


def is_key_tensor(tensor_name: str) -> bool:
    """Whether a signature's output tensor carries the mark, with TensorFlow's `_N` or without."""
    return _MARKED.search(tensor_name) is not None


def as_names(names: Names, argument: str) -> tuple[str, ...]:
    """Turns one name, several or None into a tuple, and refuses empty and repeated names."""
    if names is None:
        return ()
    listed = (
        tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else (names,)
    )
    for name in listed:
        if not isinstance(name, str) or not name:
            raise UsageError(f"{argument} takes a name or a list of names, but got {name!r}.")
        if listed.count(name) > 1:
            raise UsageError(f"{argument} names {name!r} twice. Give each name once.")
    return listed


def is_binary_name(name: str) -> bool:
    """Whether a column holds bytes and not text, by TensorFlow Serving's rule for names."""
    return name.endswith("_bytes")
