"""Joins a job's predictions to labels by key, and reports a classifier's accuracy.

    python pipelines/accuracy.py --predictions 'out/predictions-*.jsonl' --labels test.csv \
        --key id --label income --classes '<=50K' '>50K' --output accuracy.json

The labels are a CSV file with a header. Other flags go to Beam.
"""

import argparse
import csv
import io
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam
from apache_beam.io import fileio
from apache_beam.io.filesystems import FileSystems
from apache_beam.options.pipeline_options import PipelineOptions


def predicted_class(line: str, key: str, classes: list[str] | None) -> tuple[str, str]:
    """A prediction's key, and its class with the highest score."""
    row = json.loads(line)
    scores = row.get("scores") or row["probabilities"]
    names = classes or row.get("all_classes") or row.get("classes") or range(len(scores))
    return str(row[key]), str(names[scores.index(max(scores))])


def read_labels(file: fileio.ReadableFile, key: str, label: str) -> Iterator[tuple[str, str]]:
    with io.TextIOWrapper(file.open(), encoding="utf-8-sig", newline="") as text:
        for row in csv.DictReader(text):
            yield row[key], row[label]


def outcome(key: str, joined: dict[str, Iterable[str]]) -> str:
    """What became of one key. One that is absent from either side is counted, never dropped."""
    predictions, labels = list(joined["predictions"]), list(joined["labels"])
    if not predictions or not labels:
        return "without_label" if predictions else "without_prediction"
    if len(predictions) > 1 or len(labels) > 1:
        return "repeated"
    return "right" if predictions == labels else "wrong"


def report(counts: dict[str, int]) -> str:
    tally = Counter(counts)
    judged = tally["right"] + tally["wrong"]
    return json.dumps({"accuracy": tally["right"] / judged if judged else None, **counts})


def build(pipeline: Any, args: argparse.Namespace) -> None:
    predictions = (
        pipeline
        | "ReadPredictions" >> beam.io.ReadFromText(args.predictions)
        | "KeyPredictions" >> beam.Map(predicted_class, args.key, args.classes)
    )
    labels = (
        pipeline
        | "MatchLabels" >> fileio.MatchFiles(args.labels)
        | "OpenLabels" >> fileio.ReadMatches()
        | "KeyLabels" >> beam.FlatMap(read_labels, args.key, args.label)
    )
    _ = (
        {"predictions": predictions, "labels": labels}
        | "JoinByKey" >> beam.CoGroupByKey()
        | "Judge" >> beam.MapTuple(outcome)
        | "Count" >> beam.combiners.Count.PerElement()
        | "Gather" >> beam.combiners.ToDict()
        | "Report" >> beam.Map(report)
        | "Write" >> beam.io.WriteToText(args.output, shard_name_template="")
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    for flag in "--predictions", "--labels", "--key", "--label", "--output":
        parser.add_argument(flag, required=True)
    parser.add_argument("--classes", nargs="+", help="the labels in the order of the scores")
    # Beam's default, DirectRunner, would download a binary.
    parser.add_argument("--runner", default="FnApiRunner")
    args, beam_options = parser.parse_known_args(argv)
    with beam.Pipeline(args.runner, PipelineOptions(beam_options)) as pipeline:
        build(pipeline, args)
    with FileSystems.open(args.output) as written:
        print(written.read().decode(), end="")


if __name__ == "__main__":
    main()
