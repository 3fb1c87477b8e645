"""The pipeline of with_run_inference.py, with `PredictWithKeys`: MODEL INPUT.csv OUTPUT."""

import json
import sys

import apache_beam as beam
from with_run_inference import run

from keyed_estimator import PredictWithKeys


def main(export, source, output, _batch_size):
    predict = PredictWithKeys(export, keys="id", signature="predict", select="probabilities")
    run(source, output, lambda rows: (rows | predict).predictions | beam.Map(json.dumps))


if __name__ == "__main__":
    main(*sys.argv[1:])
