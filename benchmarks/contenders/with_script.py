"""The job as a hand-written script on Arrow and polars: MODEL INPUT OUTPUT BATCH_SIZE."""

import os
import sys

import polars as pl
import pyarrow as pa
from model import Model
from pyarrow import csv, parquet


def main(export, source, output, batch_size):
    model = Model(export)
    os.mkdir(output)

    def score(batch):
        return pa.table({"id": batch["id"], "probabilities": model.predict(batch)})

    if source.endswith(".csv"):
        reading = csv.ReadOptions(use_threads=False, block_size=2 << 20)
        converting = csv.ConvertOptions(column_types=model.inputs)
        with open(f"{output}/predictions.jsonl", "wb") as file:
            for batch in csv.open_csv(source, reading, convert_options=converting):
                pl.from_arrow(score(batch)).write_ndjson(file)
        return
    schema = pa.schema({"id": pa.string(), "probabilities": pa.list_(pa.float32(), 2)})
    path = f"{output}/predictions.parquet"
    with parquet.ParquetWriter(path, schema, use_dictionary=False) as writer:
        for batch in parquet.ParquetFile(source).iter_batches(int(batch_size), use_threads=False):
            writer.write_table(score(batch))


if __name__ == "__main__":
    main(*sys.argv[1:])
