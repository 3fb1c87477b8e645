"""Scores Parquet files with Ray Data, on this machine.

    python pipelines/ray_predict.py --model MODEL --key id --input rows/ --output scored/

It needs ray[data]. On a cluster, call `score` from your own job.
"""

import argparse
import os

import ray

from keyed_estimator import Predictor


def score(rows: ray.data.Dataset, predictor: Predictor) -> ray.data.Dataset:
    """Returns the keys, the outputs and `error`. Each worker process loads the model once."""
    return rows.map_batches(predictor, batch_format="pyarrow", batch_size=10_000)


def start_local_ray(cpus: int | None) -> None:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    ray.init("local", num_cpus=cpus, _node_ip_address="127.0.0.1", include_dashboard=False)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    for flag in "--model", "--input", "--output":
        parser.add_argument(flag, required=True)
    parser.add_argument("--key", nargs="+", help="default: the keys of the model's signature")
    parser.add_argument("--cpus", type=int, help="default: all")
    args = parser.parse_args(argv)
    start_local_ray(args.cpus)
    with Predictor(args.model, keys=args.key) as predictor:
        score(ray.data.read_parquet(args.input), predictor).write_parquet(args.output)


if __name__ == "__main__":
    main()
