"""Every writer takes outputs that are lists of any length and depth."""

import json

import pyarrow as pa
import pytest
import tensorflow as tf

from keyed_estimator.core.warnings import ignore_warning
from keyed_estimator.formats.part import PartSpec
from keyed_estimator.formats.writers import open_writer
from tests import jobs

RAGGED = {
    "words": (pa.list_(pa.binary()), [[], ["a", "é"], ["b"]]),
    "deep": (
        pa.list_(pa.list_(pa.list_(pa.int64()))),
        [[[[1, 2], []], [[3]]], [], [[], [[4]]]],
    ),
    "boxes": (pa.list_(pa.list_(pa.float32(), 2)), [[], [[0.5, 1.0], [2.0, 3.0]], [[4.0, 5.0]]]),
}


def write(folder, output_format):
    """Writes the rows in two batches, of which the first has only one."""
    types = {name: type_ for name, (type_, _) in RAGGED.items()}
    path = folder / f"predictions-0.{output_format}"
    with path.open("wb") as file:
        writer = open_writer(PartSpec(output_format, types), file, ignore_warning)
        for rows in slice(0, 1), slice(1, 3):
            columns = {name: pa.array(values, t)[rows] for name, (t, values) in RAGGED.items()}
            assert writer.write(columns) == {}
        writer.close()
    return path


@pytest.mark.parametrize("output_format", ["jsonl", "csv", "parquet"])
def test_ragged_outputs_keep_their_nesting(tmp_path, output_format):
    write(tmp_path, output_format)
    for name, (_, values) in RAGGED.items():
        found = [row[name] for row in jobs.predictions(tmp_path)]
        assert (list(map(json.loads, found)) if output_format == "csv" else found) == values


def test_tensorflow_restores_ragged_outputs_from_tfrecord(tmp_path):
    records = next(iter(tf.data.TFRecordDataset(str(write(tmp_path, "tfrecord"))).batch(3)))
    ragged = tf.io.RaggedFeature
    lengths = [ragged.RowLengths(f"deep_row_lengths_{depth}") for depth in (1, 2)]
    features = {
        "deep": ragged(tf.int64, partitions=lengths),
        "boxes": ragged(tf.float32, partitions=[ragged.UniformRowLength(2)]),
    }
    for name, parsed in tf.io.parse_example(records, features).items():
        assert parsed.to_list() == RAGGED[name][1]
