"""Turns a batch of rows into the tensors that a signature takes."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from keyed_estimator.core.arrays import as_objects
from keyed_estimator.core.convert import convert
from keyed_estimator.core.errors import UsageError
from keyed_estimator.core.example import encode_examples
from keyed_estimator.core.nested import Nested
from keyed_estimator.core.rows import SERIALIZED, Rows
from keyed_estimator.core.signature import Feature, Ragged, Shape, Signature, Sparse, Tensor, Text

# The levels of lists that are accepted where a signature does not say how many it takes.
_MAX_RANK = 8


class Feeds:
    """A batch, converted for one signature. Rows that do not fit are added to `rows.failures`."""

    def __init__(self, signature: Signature, rows: Rows) -> None:
        self._signature = signature
        self._rows = rows
        self._inputs: dict[str, Nested] = {}
        self._features: dict[str, Nested] = {}
        # For dense inputs: the shapes that rows have, and the one that each row has.
        self._shapes: dict[str, tuple[list[tuple[int, ...]], np.ndarray]] = {}
        for name, tensor in signature.inputs.items():
            if name == signature.example_input:
                self._inputs[name] = self._examples(name)
            else:
                self._inputs[name] = self._raw(name, tensor)

    def groups(self) -> list[np.ndarray]:
        """The good rows, in groups that can share a call with no padding to change a result."""
        good = self._rows.failures.others(self._rows.size)
        traits = [which for shapes, which in self._shapes.values() if len(shapes) > 1]
        for name, tensor in self._signature.inputs.items():
            if tensor.shape == () and name in self._shapes:  # One value serves a whole call.
                traits.append(_first_value_codes(self._inputs[name]))
        if not traits or not good.size:
            return [good] if good.size else []
        _, group = np.unique(np.stack(traits, axis=1)[good], axis=0, return_inverse=True)
        order = np.argsort(group.ravel(), kind="stable")
        return np.split(good[order], np.flatnonzero(np.diff(group.ravel()[order])) + 1)

    def tensors(self, positions: np.ndarray) -> dict[str, Any]:
        """The signature's inputs for some rows of one group."""
        whole = len(positions) == self._rows.size and bool((np.diff(positions) > 0).all())
        feeds: dict[str, Any] = {}
        for name, tensor in self._signature.inputs.items():
            column = self._inputs[name] if whole else self._inputs[name].take(positions)
            if name == self._signature.example_input:
                feeds[name] = _dense(column, len(column), *[1] * (len(tensor.shape or [1]) - 1))
            elif tensor.layout == "ragged":
                feeds[name] = Ragged(_flat(column), column.offsets)
            elif tensor.layout == "sparse":
                widths = [np.diff(level).max(initial=1) for level in column.offsets]
                declared = (tensor.shape or [None] * (len(widths) + 1))[1:]
                shape = [size or width for size, width in zip(declared, widths, strict=True)]
                feeds[name] = Sparse(
                    column.indices(), _flat(column), np.array([len(column), *shape], np.int64)
                )
            elif tensor.shape == ():
                feeds[name] = _flat(column)[:1].reshape(())
            else:
                shapes, which = self._shapes[name]
                feeds[name] = _dense(column, len(column), *shapes[which[positions[0]]])
        return feeds

    def echoes(self, name: str, positions: np.ndarray, echo: np.ndarray) -> bool:
        """Whether an output holds the values that these rows gave for `name`."""
        column = self._features.get(name) or self._inputs.get(name)
        if column is None:  # The key went in inside a record that was passed on whole.
            dtype = self._signature.outputs[name].dtype
            scratch = Rows(self._rows.size, self._rows.columns)
            column = convert(scratch, name, dtype, rank=None, lists=False)
        column = column if len(positions) == len(column) else column.take(positions)
        if column.missing.any() or len(column.values) != echo.size:
            # A key of variable length comes back padded, so only its own values are compared.
            counts = np.where(column.missing, 0, np.diff(column.row_offsets()))
            echo = echo.reshape(len(positions), -1)
            echo = echo[np.arange(echo.shape[1]) < counts[:, None]]
            column = column.take(np.flatnonzero(~column.missing))
        if isinstance(column.values, pa.Array):
            return echo.dtype == object and pa.array(echo.ravel(), pa.binary()) == column.values
        return echo.dtype != object and np.array_equal(column.values, echo.ravel(), equal_nan=True)

    def _raw(self, name: str, tensor: Tensor) -> Nested:
        row_shape = None if tensor.shape is None else tensor.shape[1:]
        rank = None if row_shape is None else len(row_shape)
        dense = tensor.layout == "dense"
        lists = not dense or (row_shape is not None and any(size != 1 for size in row_shape))
        column = convert(self._rows, name, tensor.dtype, rank=rank, lists=lists)
        if dense:
            self._require(name, column)
            self._shapes[name] = self._fit(name, column, row_shape)
            return column
        column = column.deepened(rank or 1)
        if len(column.offsets) > (most := rank or _MAX_RANK):
            message = f"Column {name!r} holds lists nested deeper than the model's {most} levels."
            self._rows.failures.add(range(len(column)), "bad_value", message)
        return column

    def _fit(
        self, name: str, column: Nested, wanted: Shape | None
    ) -> tuple[list[tuple[int, ...]], np.ndarray]:
        """The shapes in which rows are fed, and the index of each row's."""
        failures = self._rows.failures
        if not column.offsets and (fit := _fitted((), wanted)) is not None:
            return [fit], np.zeros(len(column), np.int8)
        shapes, uneven = column.shapes()
        failures.add(uneven, "bad_value", f"Column {name!r} holds lists of unequal lengths.")
        if (shapes == shapes[:1]).all():
            distinct, which = shapes[:1], np.zeros(len(column), np.int64)
        else:
            distinct, which = np.unique(shapes, axis=0, return_inverse=True)
        fitted = []
        for index, shape in enumerate(distinct.tolist()):
            if (fit := _fitted(tuple(shape), wanted)) is None:
                message = (
                    f"Column {name!r} holds a value of shape {shape}, "
                    f"but the model takes {list(wanted or ())} for each row."
                )
                failures.add(np.flatnonzero(which == index), "bad_value", message)
            fitted.append(fit or ())
        return fitted, which.ravel()

    def _examples(self, input_name: str) -> Nested:
        rows, features = self._rows, self._signature.features
        for whole in SERIALIZED, input_name:
            if whole in rows.columns and not _is_encoded_from_columns(
                self._signature, rows.columns
            ):
                column = convert(rows, whole, "string", rank=0, lists=False)
                self._require(input_name, column)
                return column
        if features is None:
            raise UsageError(unknown_features(self._signature))
        for name, feature in features.items():
            self._features[name] = self._feature(name, feature)
        return Nested(encode_examples(self._features, rows.size), (), np.zeros(rows.size, bool))

    def _feature(self, name: str, feature: Feature) -> Nested:
        size = None if feature.shape is None else math.prod(feature.shape)
        column = convert(self._rows, name, feature.dtype, rank=_MAX_RANK, lists=size != 1)
        counts = np.diff(column.row_offsets())
        if size is not None:
            column = Nested(column.values, column.offsets, column.missing | (counts == 0))
        if feature.required:
            self._require(name, column)
        if size is not None:
            self._rows.failures.add(
                np.flatnonzero((counts != size) & ~column.missing),
                "bad_value",
                lambda row: f"Column {name!r} holds {counts[row]} values; the model takes {size}.",
            )
        return column

    def _require(self, name: str, column: Nested) -> None:
        message = f"Column {name!r} has no value, and the model has no default for it."
        self._rows.failures.add(column.missing.nonzero()[0], "missing_value", message)


def _is_encoded_from_columns(signature: Signature, columns: Mapping[str, object]) -> bool:
    """Whether Examples are built from `columns`, as opposed to one of them holding Examples."""
    return SERIALIZED not in columns and signature.example_input in (signature.features or ())


def unknown_features(signature: Signature) -> str:
    """The message for a tf.Example signature whose graph cannot be seen."""
    return (
        f"Signature {signature.name!r} takes tf.Examples, and a server does not tell their "
        "features' types. Pass --features-from (features_from=) with a local copy of the export."
    )


def _fitted(shape: tuple[int, ...], wanted: Shape | None) -> tuple[int, ...] | None:
    """The shape in which to feed a value, or None if it does not fit.

    Dimensions of size 1 come and go as needed, and a flat list fills a shape that is fully known.
    """
    if wanted is None:
        return shape
    if len(shape) == len(wanted) and all(
        w in (None, s) for s, w in zip(shape, wanted, strict=True)
    ):
        return shape
    sizes = [size for size in shape if size != 1]
    known = tuple(size for size in wanted if size is not None)
    if len(known) == len(wanted) and len(sizes) <= 1:
        return known if math.prod(sizes) == math.prod(known) else None
    slots = [size for size in wanted if size != 1]
    sizes = [1] * (len(slots) - len(sizes)) + sizes
    if len(sizes) > len(slots) or any(
        w not in (None, s) for s, w in zip(sizes, slots, strict=True)
    ):
        return None
    return tuple(1 if size == 1 else sizes.pop(0) for size in wanted)


def _dense(column: Nested, *shape: int) -> Text | np.ndarray:
    values = column.values
    return Text(values, shape) if isinstance(values, pa.Array) else values.reshape(shape)


def _flat(column: Nested) -> np.ndarray:
    return as_objects(column.values) if isinstance(column.values, pa.Array) else column.values


def _first_value_codes(column: Nested) -> np.ndarray:
    """A number for each row, equal where the rows' first values are."""
    codes = np.append(pa.array(column.values).dictionary_encode().indices.to_numpy(), 0)
    return codes[column.row_offsets()[:-1]]
