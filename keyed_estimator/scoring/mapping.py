"""Decides, before any row is read, which columns a signature needs and which come out."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from keyed_estimator.core.errors import UsageError, quoted
from keyed_estimator.core.keys import as_names
from keyed_estimator.core.rows import SERIALIZED
from keyed_estimator.core.signature import Signature, Tensor
from keyed_estimator.scoring.feeds import unknown_features

Names = str | Iterable[str] | None


@dataclass(frozen=True)
class ColumnMapping:
    """How rows meet a signature.

    Attributes:
        keys, keep: The input columns that are carried to the output as they are.
        outputs: The model's outputs that are given with them.
        echoes: The outputs that repeat a carried column. They are checked, not given.
    """

    signature: Signature
    keys: tuple[str, ...]
    keep: tuple[str, ...]
    outputs: tuple[str, ...]
    echoes: tuple[str, ...]

    @classmethod
    def of(
        cls, signature: Signature, *, keys: Names = None, keep: Names = None, select: Names = None
    ) -> "ColumnMapping":
        """Checks the names. No `keys` means the signature's own, and no `select` every output."""
        key_names = as_names(keys, "--key") or signature.keys
        kept = tuple(name for name in as_names(keep, "--keep") if name not in key_names)
        selected = as_names(select, "--select")
        carried = key_names + kept
        if unknown := [n for n in selected if n not in signature.outputs and n not in carried]:
            raise UsageError(
                f"--select names {quoted(unknown)}, but the outputs of signature "
                f"{signature.name!r} are {quoted(sorted(signature.outputs))}."
            )
        taken = {*signature.inputs, *(signature.features or ())}
        echoes = tuple(
            name
            for name in carried
            if name in signature.keys or (name in taken and name in key_names)
        )
        echoes = tuple(name for name in echoes if name in signature.outputs)
        outputs = tuple(
            name
            for name in selected or sorted(signature.outputs)
            if name in signature.outputs and name not in echoes
        )
        if clashes := [name for name in carried if name in outputs]:
            raise UsageError(
                f"{quoted(clashes)} would name both a column of the input and an output of the "
                "model. Rename the column, or leave the output out with --select."
            )
        mapping = cls(signature, key_names, kept, outputs, echoes)
        mapping._check_tensors()
        return mapping

    def unkeyed(self) -> "ColumnMapping":
        """The same, with the signature's keys as plain outputs, and no column carried."""
        return ColumnMapping(self.signature, (), (), self.echoes + self.outputs, ())

    @property
    def carried(self) -> tuple[str, ...]:
        """The keys, then the kept columns."""
        return self.keys + self.keep

    @property
    def column_dtypes(self) -> dict[str, str]:
        """The type in which the model takes each column that it reads."""
        signature = self.signature
        return {
            **{n: t.dtype for n, t in signature.inputs.items() if n != signature.example_input},
            **{name: feature.dtype for name, feature in (signature.features or {}).items()},
        }

    @cached_property
    def is_unbatched(self) -> bool:
        """Whether the model takes one row a call, as scalars."""
        inputs = {n: t for n, t in self.signature.inputs.items() if n not in self.signature.keys}
        scalars = bool(inputs) and all(tensor.shape == () for tensor in inputs.values())
        return scalars and self.signature.example_input is None

    @cached_property
    def fixed_batch_size(self) -> int | None:
        """The number of rows that every call must have, if there is one."""
        sizes = (t.shape[0] for t in self.signature.inputs.values() if t.shape)
        return 1 if self.is_unbatched else next(filter(None, sizes), None)

    def row_shape(self, output: str) -> tuple[int | None, ...] | None:
        """The declared shape of an output for one row."""
        shape = self.signature.outputs[output].shape
        if shape is None or (self.is_unbatched and shape[:1] not in ((1,), (None,))):
            return shape
        return shape[1:]

    def output_type(self, output: str) -> pa.DataType:
        """The Arrow type of an output, as far as the signature declares it."""
        type_ = arrow_type(self.signature.outputs[output].dtype)
        for size in reversed(self.row_shape(output) or ()):
            type_ = pa.list_(type_, size or -1)
        return type_

    def check_columns(self, present: Collection[str], source: str) -> list[str]:
        """Refuses columns that cannot feed the model. Returns the optional features they lack."""
        signature = self.signature
        features = signature.features or {}
        required = [*self.carried, *(n for n in signature.inputs if n != signature.example_input)]
        if signature.example_input in present and signature.example_input not in features:
            features = {}
        elif signature.example_input and signature.features is None and SERIALIZED not in present:
            raise UsageError(unknown_features(signature))
        required += [name for name, feature in features.items() if feature.required]
        found = quoted(name for name in present if name != SERIALIZED)
        if missing := [name for name in dict.fromkeys(required) if name not in present]:
            raise UsageError(
                f"{source} has no column {quoted(missing)}; the columns found are {found}. "
                "Columns meet keys and the model's inputs by name."
            )
        read = [name for name in features if name not in signature.keys]
        absent = [name for name in read if name not in present]
        if absent and absent == read:
            raise UsageError(
                f"{source} has none of the model's features, {quoted(read)}; the columns found "
                f"are {found}. Columns meet features by name."
            )
        return absent

    def _check_tensors(self) -> None:
        signature = self.signature
        if not signature.inputs:
            raise UsageError(
                f"Signature {signature.name!r} has no inputs. Choose another with --signature."
            )
        for name, tensor in signature.inputs.items():
            if not _is_supported(tensor.dtype):
                raise UsageError(
                    f"Input {name!r} is {tensor.dtype}, which no column can feed. "
                    "Choose another signature with --signature."
                )
        for name in self.outputs:
            if problem := self._output_problem(signature.outputs[name]):
                raise UsageError(
                    f"Output {name!r} {problem}, so it cannot be given for each row. Choose "
                    f"among {quoted(sorted(set(signature.outputs) - {name}))} with --select."
                )

    def _output_problem(self, tensor: Tensor) -> str | None:
        if tensor.layout != "dense":
            return f"is {tensor.layout}"
        if not _is_supported(tensor.dtype):
            return f"is {tensor.dtype}"
        if self.is_unbatched or tensor.shape is None:
            return None
        # The oldest exports declare no shapes at all, which reads as scalars.
        undeclared = all(t.shape == () for t in self.signature.inputs.values())
        if tensor.shape[:1] in ((None,), (self.fixed_batch_size,)) or undeclared:
            return None
        return f"has the shape {list(tensor.shape)}, with no batch dimension"


def arrow_type(dtype: str) -> pa.DataType:
    """The Arrow type that holds values of a TensorFlow type."""
    if dtype == "string":
        return pa.binary()
    return pa.float32() if dtype == "bfloat16" else pa.from_numpy_dtype(np.dtype(dtype))


def _is_supported(dtype: str) -> bool:
    return dtype.rstrip("0123456789") in ("string", "bool", "int", "uint", "float", "bfloat")
