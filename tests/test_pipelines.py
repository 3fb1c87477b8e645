"""The programs in pipelines/."""

import json

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.testing import test_stream
from apache_beam.testing.util import assert_that, equal_to

from pipelines import accuracy, batch_predict, streaming
from tests import exports, jobs


def test_scored_rows_are_joined_to_their_labels(tmp_path, capsys):
    model = exports.export_function(
        tmp_path / "m", lambda x: {"scores": exports.tf.stack([-x, x], 1)}, x=("float32", [None])
    )
    (tmp_path / "in.csv").write_text("id,x\na,1\nb,-1\nc,2\nd,3\ne,1\n")
    (tmp_path / "labels.csv").write_text("id,sign\nd,minus\nc,plus\nb,minus\na,plus\nf,plus\n")
    paths = f"--model {model} --input {tmp_path}/in.csv --output {tmp_path}/out"
    batch_predict.main([*paths.split(), "--key", "id"])
    assert capsys.readouterr().out.startswith("5 of 5 rows")
    accuracy.main(
        f"--predictions {tmp_path}/out/predictions-* --labels {tmp_path}/labels.csv --key id "
        f"--label sign --classes minus plus --output {tmp_path}/report.json".split()
    )
    assert json.loads(capsys.readouterr().out) == {
        "accuracy": 0.75,
        "right": 3,
        "wrong": 1,
        "without_label": 1,
        "without_prediction": 1,
    }


def test_stream_gives_each_message_one_result_at_its_own_time(doubler):
    stream = (
        test_stream.TestStream()
        .add_elements([b'{"id": "a", "x": 1}', b"nonsense"], event_timestamp=5)
        .advance_watermark_to(60)
        .add_elements([b'{"id": "b", "x": 666}', b'{"id": "c", "x": 3}'], event_timestamp=65)
        .advance_watermark_to_infinity()
    )

    def timed(message, field, time=beam.DoFn.TimestampParam):
        record = json.loads(message)
        return record.get("id"), record[field], int(time)

    with beam.Pipeline("BundleBasedDirectRunner", PipelineOptions([], streaming=True)) as pipeline:
        scored = pipeline | stream | streaming.ScoreMessages(str(doubler), ["id"])
        good = scored["predictions"] | "Good" >> beam.Map(timed, "y")
        bad = scored["errors"] | "Bad" >> beam.Map(timed, "code")
        assert_that(good, equal_to([("a", jobs.OK["a"], 5), ("c", jobs.OK["c"], 65)]), label="good")
        assert_that(
            bad, equal_to([(None, "bad_record", 5), (None, "model_error", 65)]), label="bad"
        )
