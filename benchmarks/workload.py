"""Makes the benchmark's model and files: census-shaped, with rows of its own making."""

import shutil
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import tensorflow as tf

from keyed_estimator import add_keys
from keyed_estimator.core.convert import convert
from keyed_estimator.core.example import encode_examples
from keyed_estimator.core.rows import Rows
from keyed_estimator.formats.tfrecord.frames import framed

# Each number's upper bound, and each text column's count of categories.
NUMBERS = {"age": 90, "education_num": 16, "capital_gain": 9999, "capital_loss": 999, "hours": 99}
TEXTS = {
    "workclass": 9,
    "education": 16,
    "marital_status": 7,
    "occupation": 15,
    "relationship": 6,
    "race": 5,
    "gender": 2,
    "native_country": 42,
}
CHUNK = 50_000


def categories(name: str) -> list[str]:
    return [f"{name[:7]}-{index}" for index in range(TEXTS[name])]


def make_rows(start: int, count: int) -> pl.DataFrame:
    """Rows that depend only on their position, so that every file starts with the same ones."""
    random = np.random.default_rng(start)
    columns = {"id": pl.Series([f"r{i:09}" for i in range(start, start + CHUNK)])}
    for name, bound in NUMBERS.items():
        columns[name] = pl.Series(random.integers(bound, size=CHUNK))
    for name, size in TEXTS.items():
        columns[name] = pl.Series(categories(name)).gather(random.integers(size, size=CHUNK))
    return pl.DataFrame(columns).head(count)


def write_file(path: Path, count: int) -> None:
    with path.open("wb") as file:
        for start in range(0, count, CHUNK):
            rows = make_rows(start, count - start)
            if path.suffix == ".tfrecord":
                file.write(framed(as_examples(rows)))
                continue
            lines = rows.write_csv(include_header=not start).splitlines(keepends=True)
            if path.stem.startswith("bad"):  # One row in 100: a word for a number, or a lost cell.
                for i in range(50, len(lines), 100):
                    key, _, rest = lines[i].split(",", 2)
                    lines[i] = f"{key},{rest}" if i % 200 == 50 else f"{key},unknown,{rest}"
            file.write("".join(lines).encode())


def as_examples(frame: pl.DataFrame) -> list[bytes]:
    dtypes = {name: "float32" if name in NUMBERS else "string" for name in frame.columns}
    rows = Rows(len(frame), {name: pa.array(frame[name].to_list()) for name in dtypes})
    features = {n: convert(rows, n, dtype, rank=0, lists=False) for n, dtype in dtypes.items()}
    return encode_examples(features, rows.size).to_pylist()


def export_models(folder: Path) -> None:
    """Trains one model, and exports it as `raw`, `raw-keyed` and `example`."""
    fc = tf.feature_column
    columns = [fc.numeric_column(n, normalizer_fn=lambda v, b=b: v / b) for n, b in NUMBERS.items()]
    for name in TEXTS:
        vocabulary = fc.categorical_column_with_vocabulary_list(name, categories(name))
        columns.append(fc.embedding_column(vocabulary, 8))
    config = tf.estimator.RunConfig(str(folder / "training"), tf_random_seed=0)
    estimator = tf.estimator.DNNClassifier([128, 64], columns, config=config)
    rows = make_rows(0, CHUNK)
    features = {name: np.array(rows[name].to_list(), np.float32) for name in NUMBERS}
    features |= {name: rows[name].to_list() for name in TEXTS}
    labels = (features["age"] + features["hours"] > 100).astype(int)
    estimator.train(lambda: tf.data.Dataset.from_tensor_slices((features, labels)).batch(100))

    def raw():
        dtypes = dict.fromkeys(NUMBERS, tf.float32) | dict.fromkeys(TEXTS, tf.string)
        inputs = {name: tf.compat.v1.placeholder(dtype, [None]) for name, dtype in dtypes.items()}
        return tf.estimator.export.ServingInputReceiver(inputs, inputs)

    spec = fc.make_parse_example_spec(columns)
    example = tf.estimator.export.build_parsing_serving_input_receiver_fn(spec)
    for name, receiver in ("raw", raw), ("example", example):
        shutil.move(estimator.export_saved_model(str(folder), receiver).decode(), folder / name)
    add_keys(folder / "raw", folder / "raw-keyed", "id")


def main(folder: str, *files: str) -> None:
    """Makes what is not there yet. A file's name ends in its count of rows, as `good-1000.csv`."""
    root = Path(folder)
    if not (root / "models" / "raw-keyed").exists():
        shutil.rmtree(root / "models", ignore_errors=True)
        export_models(root / "models")
    for path in (root / name for name in files):
        if not path.exists():
            unfinished = path.with_stem(path.stem + "-unfinished")
            write_file(unfinished, int(path.stem.rpartition("-")[2]))
            unfinished.rename(path)


if __name__ == "__main__":
    main(*sys.argv[1:])
