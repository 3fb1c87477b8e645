"""Decides which signatures gain which keys, and refuses what cannot be done."""

import keyword
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from keyed_estimator.core.errors import UsageError, quoted
from keyed_estimator.core.keys import KEY_DTYPES, as_names
from keyed_estimator.core.signature import Signature, choose_signature
from keyed_estimator.graph.key_ops import Spec, key_dtype

DEFAULT = "serving_default"

# None is the dtype that the model already reads the key as, and otherwise string.
KeyDtypes = Mapping[str, tf.DType | None]


@dataclass(frozen=True)
class Edit:
    """A keyed copy of the signature `source`, to be stored as `name`, which may be its own."""

    source: Signature
    name: str
    keys: Mapping[str, Spec]

    @property
    def parsed_keys(self) -> dict[str, Spec]:
        """The keys that are read from the tf.Examples."""
        return self._unread_keys() if self.source.example_input else {}

    @property
    def new_inputs(self) -> dict[str, Spec]:
        """The keys that become inputs."""
        return {} if self.source.example_input else self._unread_keys()

    def _unread_keys(self) -> dict[str, Spec]:
        return {name: spec for name, spec in self.keys.items() if name not in self.source.inputs}


def key_dtypes(keys: Mapping[str, Any] | str | Iterable[str]) -> KeyDtypes:
    """Reads `{"id": "int64"}`, `"id:int64"`, `"id"` or a list of the last two."""
    pairs: list[tuple[str, Any]]
    if isinstance(keys, Mapping):
        pairs = list(keys.items())
    else:
        words = as_names(keys, "--key")
        pairs = [word.rpartition(":")[::2] if ":" in word else (word, None) for word in words]
    if not as_names([name for name, _ in pairs], "--key"):
        raise UsageError("No key was given. Name at least one, as in --key id.")
    return {name: None if dtype is None else key_dtype(name, dtype) for name, dtype in pairs}


def plan_in_place(signatures: Mapping[str, Signature], keys: KeyDtypes, model: str) -> list[Edit]:
    """Keys every Predict signature and `serving_default`, which is added if it is missing."""
    sources = {
        name: signature
        for name, signature in signatures.items()
        if name == DEFAULT or signature.method not in ("classify", "regress")
    }
    if DEFAULT not in signatures and ("predict" in signatures or len(signatures) == 1):
        sources[DEFAULT] = signatures[choose_signature(signatures, None, model)]
    edits = [_edit(source, name, keys) for name, source in sources.items() if has_rows(source)]
    if not edits:
        raise UsageError(
            f"{model} has no Predict or default signature that takes rows; it has "
            f"{quoted(signatures)}. Name the one to copy: --as NAME --signature SIGNATURE."
        )
    return edits


def plan_copy(
    signatures: Mapping[str, Signature], keys: KeyDtypes, model: str, source: str | None, name: str
) -> list[Edit]:
    """Adds one keyed copy of a signature, and touches no other."""
    if name in signatures:
        raise UsageError(
            f"{model} already has a signature {name!r}. Give --as a name other than "
            f"{quoted(signatures)}."
        )
    signature = signatures[choose_signature(signatures, source, model)]
    if not has_rows(signature):
        raise UsageError(
            f"The signature {signature.name!r} has no rows to key. Pass another as --signature: "
            f"{quoted(n for n, other in signatures.items() if has_rows(other))}."
        )
    return [_edit(signature, name, keys)]


def has_rows(signature: Signature) -> bool:
    """Whether it maps inputs to outputs, unlike a training step or a getter of a vocabulary."""
    return bool(signature.inputs and signature.outputs) and "supervised/" not in signature.method


def _edit(source: Signature, name: str, keys: KeyDtypes) -> Edit:
    for key in keys:
        if key in source.keys:
            raise UsageError(
                f"The signature {source.name!r} already has the key {key!r}. Use the model as it "
                "is, or give another name."
            )
        if key in source.outputs:
            raise UsageError(
                f"The key {key!r} has the name of an output of the signature {source.name!r}; "
                f"those are {quoted(source.outputs)}. Rename the key."
            )
    edit = Edit(source, name, {key: _spec(source, key, dtype) for key, dtype in keys.items()})
    if reserved := list(filter(keyword.iskeyword, edit.new_inputs)):
        raise UsageError(
            f"The key {quoted(reserved)} is a reserved word of Python, and tf.saved_model.load "
            "cannot open a model with an input of such a name. Rename the key."
        )
    return edit


def _spec(source: Signature, key: str, dtype: tf.DType | None) -> Spec:
    if tensor := source.inputs.get(key):
        if tensor.layout != "dense":
            raise UsageError(
                f"The input {key!r} of the signature {source.name!r} is {tensor.layout}, so it may "
                "not have one value for each row. Give the key a name of its own."
            )
        read = Spec(tf.as_dtype(tensor.dtype), tensor.shape)
    elif feature := (source.features or {}).get(key):
        read = Spec(tf.as_dtype(feature.dtype), (None, *(feature.shape or ())))
    else:
        return Spec(dtype or tf.string)
    if dtype not in (None, read.dtype) or read.dtype.name not in KEY_DTYPES:
        fix = (
            f"Pass --key {key}:{read.dtype.name}, or give"
            if read.dtype.name in KEY_DTYPES
            else "Give"
        )
        raise UsageError(
            f"The signature {source.name!r} already reads {key!r} as {read.dtype.name}, not as "
            f"{dtype.name if dtype else 'text or an integer'}. {fix} the key a name of its own."
        )
    return read
