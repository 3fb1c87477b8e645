"""The job with Ray Data's `map_batches` on one actor: MODEL INPUT OUTPUT BATCH_SIZE."""

import sys

import pyarrow as pa
import ray
from model import Model


class Predict:
    def __init__(self, export):
        self.model = Model(export)

    def __call__(self, batch):
        return pa.table({"id": batch["id"], "probabilities": self.model.predict(batch)})


def main(export, source, output, batch_size):
    # The actor holds one logical CPU, so reading and writing need another.
    ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")
    ray.data.DataContext.get_current().enable_progress_bars = False
    is_csv = source.endswith(".csv")
    rows = ray.data.read_csv(source) if is_csv else ray.data.read_parquet(source)
    scored = rows.map_batches(
        Predict,
        fn_constructor_args=[export],
        compute=ray.data.ActorPoolStrategy(size=1),
        batch_size=int(batch_size),
        batch_format="pyarrow",
    )
    (scored.write_json if is_csv else scored.write_parquet)(output)


if __name__ == "__main__":
    main(*sys.argv[1:])
