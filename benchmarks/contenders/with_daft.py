"""The job with Daft, as a class with a batch method: MODEL INPUT OUTPUT BATCH_SIZE."""

import sys

import daft
import pyarrow as pa
from model import Model


def main(export, source, output, batch_size):
    @daft.cls(use_process=False)
    class Predict:
        def __init__(self):
            self.model = Model(export)

        @daft.method.batch(
            return_dtype=daft.DataType.list(daft.DataType.float32()), batch_size=int(batch_size)
        )
        def __call__(self, **columns):
            scores = self.model.predict({name: c.to_arrow() for name, c in columns.items()})
            return scores.cast(pa.large_list(pa.float32()))

    is_csv = source.endswith(".csv")
    rows = daft.read_csv(source) if is_csv else daft.read_parquet(source)
    features = {name: rows[name] for name in rows.column_names if name != "id"}
    scored = rows.select("id", Predict()(**features).alias("probabilities"))
    (scored.write_json if is_csv else scored.write_parquet)(output)


if __name__ == "__main__":
    main(*sys.argv[1:])
