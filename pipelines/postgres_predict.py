"""Scores the rows of a PostgreSQL query into a new table, one batch at a time.

    python pipelines/postgres_predict.py --model MODEL --key id \
        --uri 'postgresql:///shop?host=/run/postgresql' --query 'SELECT * FROM rows' --table scored

It needs adbc-driver-postgresql. The table appears only if every batch was written.
"""

import argparse

import pyarrow as pa
from adbc_driver_postgresql import dbapi

from keyed_estimator import Predictor


def score(uri: str, query: str, table: str, predictor: Predictor) -> int:
    """Writes the keys, the outputs, `error_code` and `error_message`. Returns the row count."""
    # A connection does one thing at a time, so one reads while the other writes.
    with dbapi.connect(uri) as source, dbapi.connect(uri) as target:
        with source.cursor() as reader, target.cursor() as writer:
            scored = predictor.score(reader.execute(query).fetch_record_batch())
            schema = flatten(scored.schema.empty_table()).schema
            batches = (flat for batch in scored for flat in flatten(batch).to_batches())
            count = writer.adbc_ingest(table, pa.RecordBatchReader.from_batches(schema, batches))
        target.commit()
    return count


def flatten(scored: pa.Table | pa.RecordBatch) -> pa.Table:
    """Turns the `error` struct into two columns, since the driver cannot write a struct."""
    names = {"error.code": "error_code", "error.message": "error_message"}
    return pa.table(scored).flatten().rename_columns(names)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    for flag in "--model", "--uri", "--query", "--table":
        parser.add_argument(flag, required=True)
    parser.add_argument("--key", nargs="+", help="default: the keys of the model's signature")
    args = parser.parse_args(argv)
    with Predictor(args.model, keys=args.key) as predictor:
        print(f"Wrote {score(args.uri, args.query, args.table, predictor):,} rows to {args.table}.")


if __name__ == "__main__":
    main()
