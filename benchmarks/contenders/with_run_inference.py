"""The job with Beam's `RunInference` and `KeyedModelHandler`: MODEL INPUT.csv OUTPUT.

Beam's own TensorFlow handlers take one tensor a row, so a signature needs a small handler.
"""

import csv
import json
import sys

import apache_beam as beam
import tensorflow as tf
from apache_beam.ml.inference.base import (
    KeyedModelHandler,
    ModelHandler,
    PredictionResult,
    RunInference,
)
from apache_beam.options.pipeline_options import PipelineOptions


class SignatureHandler(ModelHandler):
    def __init__(self, export):
        super().__init__()
        self._export = export

    def load_model(self):
        return tf.saved_model.load(self._export)

    def run_inference(self, batch, model, inference_args=None):
        tensors = {name: tf.constant([row[name] for row in batch]) for name in batch[0]}
        scores = model.signatures["predict"](**tensors)["probabilities"].numpy()
        return [PredictionResult(row, score) for row, score in zip(batch, scores, strict=True)]


def parse(line, header):
    key, *cells = next(csv.reader([line]))
    return dict(zip(header, [key, *map(float, cells[:5]), *cells[5:]], strict=True))


def to_json(key, result):
    return json.dumps({"id": key, "probabilities": result.inference.tolist()})


def run(source, output, score):
    """Reads rows as dicts, has `score` turn them into lines of JSON, and writes those."""
    with open(source) as file:
        header = next(csv.reader(file))
    with beam.Pipeline("FnApiRunner", PipelineOptions([])) as pipeline:
        lines = pipeline | beam.io.ReadFromText(source, skip_header_lines=1)
        scored = score(lines | beam.Map(parse, header))
        _ = scored | beam.io.WriteToText(f"{output}/predictions", file_name_suffix=".jsonl")


def main(export, source, output, _batch_size):
    predict = RunInference(KeyedModelHandler(SignatureHandler(export)))
    with_key = beam.Map(lambda row: (row.pop("id"), row))
    run(source, output, lambda rows: rows | with_key | predict | beam.MapTuple(to_json))


if __name__ == "__main__":
    main(*sys.argv[1:])
