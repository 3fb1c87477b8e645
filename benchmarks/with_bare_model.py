"""The model alone, on NumPy arrays in memory: MODEL INPUT.csv OUTPUT.

It uses the cheapest call that TensorFlow has for them, and only the calls are timed.
Their CPU seconds go to OUTPUT/cpu_seconds.
"""

import sys
import time
from pathlib import Path

import numpy as np
import polars as pl
import tensorflow as tf

from keyed_estimator._tf_compat import session_callable
from keyed_estimator.core.arrays import as_objects

BATCH, PASSES = 16384, 10  # The batch size at which this model is fastest.


def main(model, source, output):
    rows = pl.read_csv(source)
    config = tf.compat.v1.ConfigProto(
        inter_op_parallelism_threads=-1, intra_op_parallelism_threads=1
    )
    with tf.compat.v1.Session(graph=tf.Graph(), config=config) as session:
        signature = tf.compat.v1.saved_model.load(session, ["serve"], model).signature_def[
            "predict"
        ]
        inputs = [tensor.name for tensor in signature.inputs.values()]
        call = session_callable(session, inputs, [signature.outputs["probabilities"].name])
        columns = [
            as_objects(rows[name].cast(pl.Binary).to_arrow())
            if rows[name].dtype == pl.String
            else rows[name].to_numpy().astype(np.float32)
            for name in signature.inputs
        ]
        batches = [[c[i : i + BATCH] for c in columns] for i in range(0, len(rows), BATCH)]
        call(*batches[0])
        began = time.process_time()
        for _ in range(PASSES):
            scores = [call(*batch)[0] for batch in batches]
        seconds = (time.process_time() - began) / PASSES
    Path(output).mkdir()
    Path(output, "cpu_seconds").write_text(str(seconds))
    answers = pl.DataFrame({"id": rows["id"], "probabilities": np.concatenate(scores)})
    answers.write_ndjson(f"{output}/predictions.jsonl")


if __name__ == "__main__":
    main(*sys.argv[1:])
