"""Checks a job's output against the bare model's: RIGHT OUTPUT ROWS EXPECTED_ROWS.

Each of the input's ROWS keys may come out once, and EXPECTED_ROWS of them must. Those that the bare
model scored too must have its answer.
"""

import sys
from pathlib import Path

import polars as pl

TOLERANCE = 1e-5


def read(folder: str) -> pl.DataFrame:
    files = [path for path in Path(folder).iterdir() if path.name[0] not in "._"]
    frames = (pl.read_parquet(f) if f.suffix == ".parquet" else pl.read_ndjson(f) for f in files)
    scores = pl.col("probabilities").cast(pl.List(pl.Float64))
    return pl.concat(frame.select("id", scores) for frame in frames)


def main(right: str, output: str, rows: str, expected: str) -> None:
    found = read(output)
    positions = found["id"].str.slice(1).cast(pl.Int64)
    if not len(found) == positions.n_unique() == int(expected) or positions.max() >= int(rows):
        sys.exit(f"{output} has {len(found)} rows with {positions.n_unique()} keys, of {expected}.")
    joined = read(right).join(found, on="id")
    gaps = (joined["probabilities"].explode() - joined["probabilities_right"].explode()).abs()
    if joined.is_empty() or not (gaps <= TOLERANCE).all(ignore_nulls=False):
        sys.exit(f"The answers in {output} differ from the bare model's by {gaps.max()}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
