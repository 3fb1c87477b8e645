"""Reads TFRecord files of tf.Examples.

TensorFlow's parser decodes each block. If one record has another kind of value than the first
records had, or is no Example, the block is decoded one record at a time.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import tensorflow as tf
from google.protobuf.message import DecodeError

from keyed_estimator.core.arrays import offsets_of
from keyed_estimator.core.rows import SERIALIZED, Failures, Rows
from keyed_estimator.core.values import column_of
from keyed_estimator.formats.layout import Extent, Wanted, Warn, cut
from keyed_estimator.formats.streams import Read, read_extent
from keyed_estimator.formats.tfrecord.frames import read_frames

_DTYPES = {"bytes_list": "string", "float_list": "float32", "int64_list": "int64"}
_TYPES = {"string": pa.binary(), "float32": pa.float32(), "int64": pa.int64()}
_SAMPLE_RECORDS = 500


@dataclass(frozen=True)
class TfRecordLayout:
    """A TFRecord file.

    Attributes:
        dtypes: The features to decode, with the type that each is expected to have.
        lists: Those that are given as lists even where they have one value.
        whole: Whether the serialized records are given too.
    """

    dtypes: Mapping[str, str]
    lists: frozenset[str]
    whole: bool
    columns: tuple[str, ...] | None
    types: Mapping[str, pa.DataType]

    def split(self, file: BinaryIO, size: int, pieces: int) -> list[Extent]:
        starts = (frames.bounds[:-1] + frames.offset for frames in read_frames(file.read, 0))
        return cut(((offsets, np.ones_like(offsets)) for offsets in starts), size, pieces)

    def read(self, file: BinaryIO, extent: Extent, warn: Warn) -> Iterator[Rows]:
        for frames in read_frames(read_extent(file, extent), extent.start):
            serialized, records = frames.records()
            try:
                rows = self._decode_together(records)
            except (tf.errors.InvalidArgumentError, UnicodeDecodeError):
                # TensorFlow quotes the record in its message, and may then fail to decode that.
                rows = self._decode_apart(records)
            if self.whole:
                rows.columns[SERIALIZED] = serialized
            yield rows

    def _decode_together(self, records: np.ndarray) -> Rows:
        parsed = _parser(tuple(self.dtypes.items()))(records) if self.dtypes else {}
        columns = {}
        for name, (values, splits) in parsed.items():
            flat, counts = pa.array(values, _TYPES[self.dtypes[name]]), np.diff(splits)
            if name in self.lists:
                columns[name] = pa.ListArray.from_arrays(offsets_of(counts).astype(np.int32), flat)
            elif counts.max() <= 1:
                columns[name] = flat.take(pa.array(splits[:-1], mask=counts == 0))
            else:
                return self._decode_apart(records)
        return Rows(len(records), columns)

    def _decode_apart(self, records: np.ndarray) -> Rows:
        examples = [_features(record) for record in records]
        failures = Failures()
        broken = (position for position, example in enumerate(examples) if example is None)
        failures.add(broken, "bad_record", "The record is not a serialized tf.Example.")
        columns = {}
        for name, dtype in self.dtypes.items():
            values = [self._value(name, (example or {}).get(name)) for example in examples]
            columns[name] = column_of(values)
            if dtype == "float32" and columns[name].type == pa.float64():
                columns[name] = columns[name].cast(pa.float32())
        return Rows(len(records), columns, failures)

    def _value(self, name: str, feature: Any) -> Any:
        kind = feature and feature.WhichOneof("kind")
        values = list(getattr(feature, kind).value) if kind else []
        return values if name in self.lists or len(values) > 1 else next(iter(values), None)


def sniff_tfrecord(read: Read, wanted: Wanted) -> TfRecordLayout:
    """Describes a file from its first block of Examples."""
    records = next((frames.records()[1] for frames in read_frames(read, 0)), ())
    kinds: dict[str, Counter[tuple[str, bool]]] = {}
    for record in records[:: max(1, len(records) // _SAMPLE_RECORDS)]:
        for name, feature in (_features(record) or {}).items():
            seen = kinds.setdefault(name, Counter())
            if kind := feature.WhichOneof("kind"):
                seen[_DTYPES[kind], len(getattr(feature, kind).value) > 1] += 1
    names = wanted.carried if wanted.examples else (*wanted.carried, *wanted.dtypes)
    dtypes, lists, types = {}, set(), {}
    for name in names:
        seen = kinds.get(name) or Counter(
            {(_stored_as(wanted.dtypes.get(name, "string")), False): 1}
        )
        dtypes[name] = seen.most_common(1)[0][0][0]
        types[name] = pa.string() if dtypes[name] == "string" else _TYPES[dtypes[name]]
        if any(several for _, several in seen):
            lists.add(name)
            types[name] = pa.list_(types[name])
    columns = (*sorted(kinds), *[SERIALIZED] * wanted.examples) if kinds else None
    return TfRecordLayout(dtypes, frozenset(lists), wanted.examples, columns, types)


def _stored_as(dtype: str) -> str:
    return dtype if dtype == "string" else "float32" if "float" in dtype else "int64"


def _features(record: bytes) -> Mapping[str, Any] | None:
    try:
        return tf.train.Example.FromString(record).features.feature
    except (DecodeError, UnicodeError):
        return None


@lru_cache(maxsize=16)
def _parser(dtypes: Sequence[tuple[str, str]]) -> Callable[[np.ndarray], dict[str, Any]]:
    """Gives each feature's flat values and row splits. A session works in eager and graph mode."""
    with tf.Graph().as_default() as graph:
        records = tf.compat.v1.placeholder(tf.string, [None])
        parsed = tf.io.parse_example(
            records, {name: tf.io.RaggedFeature(tf.as_dtype(dtype)) for name, dtype in dtypes}
        )
        fetches = {name: (ragged.values, ragged.row_splits) for name, ragged in parsed.items()}
    config = tf.compat.v1.ConfigProto(
        inter_op_parallelism_threads=-1, intra_op_parallelism_threads=1, device_count={"GPU": 0}
    )
    return tf.compat.v1.Session(graph=graph, config=config).make_callable(fetches, [records])
