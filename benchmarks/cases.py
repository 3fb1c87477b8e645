"""The benchmark's contenders and workloads."""

from collections.abc import Mapping
from typing import NamedTuple

# A job on this many rows is nearly all start-up. Its cost is taken off that of the long job.
FEW_ROWS = 1000


class Contender(NamedTuple):
    """One way to do a job.

    Attributes:
        script: A file in contenders/. None means `keyed-estimator predict` with `flags`.
        python: Whose environment it runs in: "own", "peers" or "tfx".
        turns: The most turns in which it runs. Those that start slowly run in only one.
    """

    title: str
    script: str | None = None
    python: str = "own"
    flags: str = ""
    workers: int = 1
    turns: int | None = None


CONTENDERS = {
    "bare": Contender("Bare model call", "with_bare_model.py"),
    "ours": Contender("keyed-estimator"),
    "baseline": Contender("keyed-estimator, other checkout"),
    "no-optimize": Contender("keyed-estimator --no-optimize", flags="--no-optimize"),
    "no-row-check": Contender("keyed-estimator --skip-row-check", flags="--skip-row-check"),
    "two-workers": Contender("keyed-estimator --workers 2", workers=2),
    "transform": Contender("PredictWithKeys", "with_predict_with_keys.py"),
    "script": Contender("Hand-written script", "with_script.py", "peers"),
    "daft": Contender("Daft", "with_daft.py", "peers"),
    "ray": Contender("Ray Data", "with_ray.py", "peers", turns=1),
    "spark": Contender("Spark", "with_spark.py", "peers", turns=1),
    "run-inference": Contender("Beam's RunInference", "with_run_inference.py"),
    "tfx-bsl": Contender("tfx-bsl", "with_tfx_bsl.py", "tfx"),
}
PEERS = ("script", "daft", "ray", "spark")


class Workload(NamedTuple):
    """One job, and who does it. Models and files are named as in workload.py.

    Attributes:
        rows: For each contender, enough rows to stand clear of the noise in its start-up.
        bare: The model, the file and the rows of the bare call, which gives the right answers.
        batch_size: For the contenders that must be told one.
        whole_job: Whether start-up counts too.
    """

    title: str
    model: str
    file: str
    rows: Mapping[str, int]
    bare: tuple[str, str, int]
    batch_size: int = 16384
    whole_job: bool = False

    @property
    def output_format(self) -> str:
        return "parquet" if self.file.endswith(".parquet") else "jsonl"


M = 1_000_000
_CSV, _PARQUET, _TFRECORD = "census-{}.csv", "census-{}.parquet", "census-{}.tfrecord"
_CENSUS = ("census", _PARQUET, 400_000)
_EXAMPLES = ("census-example", _TFRECORD, 200_000)
_PEER_ROWS = {"script": 2 * M, "daft": 2 * M, "ray": 2 * M, "spark": M // 2}

WORKLOADS = {
    "csv": Workload(
        "Census, CSV to JSON Lines",
        "census",
        _CSV,
        {"ours": 4 * M, "two-workers": 4 * M, **_PEER_ROWS},
        _CENSUS,
    ),
    "parquet": Workload(
        "Census, Parquet to Parquet",
        "census",
        _PARQUET,
        {"ours": 4 * M, "no-row-check": 4 * M, **_PEER_ROWS},
        _CENSUS,
    ),
    "keras": Workload(
        "Keras with preprocessing layers, Parquet",
        "keras",
        _PARQUET,
        {"ours": 4 * M, "script": 2 * M},
        ("keras", _PARQUET, 400_000),
    ),
    "example": Workload(
        "Parquet to a tf.Example signature", "census-example", _PARQUET, {"ours": 4 * M}, _EXAMPLES
    ),
    "tfrecord": Workload(
        "TFRecord to a tf.Example signature",
        "census-example",
        _TFRECORD,
        {"ours": 2 * M, "tfx-bsl": 200_000},
        _EXAMPLES,
    ),
    "matrix": Workload(
        "Matrix-bound model, Parquet",
        "matrix",
        "matrix-{}.parquet",
        {"ours": 120_000, "script": 120_000},
        ("matrix", "matrix-{}.parquet", 32_768),
        batch_size=4096,
    ),
    "distinct": Workload(
        "A million distinct texts, Parquet",
        "distinct",
        "distinct-{}.parquet",
        {"ours": 2 * M, "no-optimize": 2 * M},
        ("distinct", "distinct-{}.parquet", 200_000),
    ),
    "wide": Workload(
        "2,000 tf.Example features, CSV",
        "wide",
        "wide-{}.csv",
        {"ours": 10_000},
        ("wide", "wide-{}.tfrecord", 1000),
        batch_size=1000,
        whole_job=True,
    ),
    "dicts": Workload(
        "Dicts in a Beam pipeline",
        "census",
        _CSV,
        {"transform": 200_000, "run-inference": 200_000},
        _CENSUS,
    ),
    "bad": Workload("Census CSV, 1% bad rows", "census", "bad-{}.csv", {"ours": 2 * M}, _CENSUS),
}


class Job(NamedTuple):
    """One process to run and measure."""

    workload: str
    contender: str
    rows: int
