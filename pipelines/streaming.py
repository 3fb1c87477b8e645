"""Scores a stream of JSON messages under their keys, from one Pub/Sub subscription to two topics.

    python pipelines/streaming.py --model MODEL --key id --subscription projects/P/subscriptions/S \
        --predictions projects/P/topics/scores --errors projects/P/topics/failed --runner=...

It needs apache-beam[gcp]. `ScoreMessages` takes bytes from any source, such as Kafka.
"""

import argparse
import json
from collections.abc import Iterator
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions

from keyed_estimator import PredictWithKeys


class ScoreMessages(beam.PTransform):
    """Gives each message one JSON message in "predictions" or in "errors", at its own time."""

    def __init__(self, model: str, keys: list[str] | None) -> None:
        super().__init__()
        self._predict = PredictWithKeys(model, keys=keys)

    def expand(self, messages: Any) -> dict[str, Any]:
        parsed = messages | "Parse" >> beam.FlatMap(parse).with_outputs("errors", main="rows")
        scored = parsed.rows | "Predict" >> self._predict
        errors = (parsed.errors, scored.errors) | "AllErrors" >> beam.Flatten()
        return {
            "predictions": scored.predictions | "EncodePredictions" >> beam.Map(encode),
            "errors": errors | "EncodeErrors" >> beam.Map(encode),
        }


def parse(message: bytes) -> Iterator[Any]:
    try:
        row = json.loads(message)
    except (ValueError, RecursionError):
        row = None
    if isinstance(row, dict):
        yield row
    else:
        error = {"key": {}, "code": "bad_record", "message": "The message is no JSON object."}
        yield beam.pvalue.TaggedOutput("errors", error | {"row": message})


def encode(record: dict[str, Any]) -> bytes:
    return json.dumps(record, default=lambda raw: raw.decode(errors="backslashreplace")).encode()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    for flag in "--model", "--subscription", "--predictions", "--errors", "--runner":
        parser.add_argument(flag, required=True)
    parser.add_argument("--key", nargs="+", help="default: the keys of the model's signature")
    args, beam_options = parser.parse_known_args(argv)
    with beam.Pipeline(args.runner, PipelineOptions(beam_options, streaming=True)) as pipeline:
        messages = pipeline | "Read" >> beam.io.ReadFromPubSub(subscription=args.subscription)
        scored = messages | "Score" >> ScoreMessages(args.model, args.key)
        _ = scored["predictions"] | "WritePredictions" >> beam.io.WriteToPubSub(args.predictions)
        _ = scored["errors"] | "WriteErrors" >> beam.io.WriteToPubSub(args.errors)


if __name__ == "__main__":
    main()
