"""The job with tfx-bsl's `RunInference`: MODEL INPUT.tfrecord OUTPUT. In its own environment."""

import json
import sys

import apache_beam as beam
import tensorflow as tf
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from tfx_bsl.public.beam import RunInference
from tfx_bsl.public.proto import model_spec_pb2


def keyed(record):
    example = tf.train.Example.FromString(record)
    return example.features.feature["id"].bytes_list.value[0].decode(), example


def to_json(key, log):
    classes = log.classify_log.response.result.classifications[0].classes
    return json.dumps({"id": key, "probabilities": [each.score for each in classes]})


def main(model, source, output, _batch_size):
    spec = model_spec_pb2.InferenceSpecType(
        saved_model_spec=model_spec_pb2.SavedModelSpec(model_path=model)
    )
    with beam.Pipeline(FnApiRunner(), PipelineOptions([])) as pipeline:
        _ = (
            pipeline
            | beam.io.ReadFromTFRecord(source)
            | beam.Map(keyed)
            | RunInference(spec)
            | beam.MapTuple(to_json)
            | beam.io.WriteToText(f"{output}/predictions", file_name_suffix=".jsonl")
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
