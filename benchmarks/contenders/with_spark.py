"""The job with Spark's `predict_batch_udf` on `local[1]`: MODEL INPUT OUTPUT BATCH_SIZE."""

import os
import sys
from inspect import Parameter, Signature

from model import Model
from pyspark.ml.functions import predict_batch_udf
from pyspark.sql import SparkSession
from pyspark.sql.types import ArrayType, FloatType


def main(export, source, output, batch_size):
    os.environ["PYSPARK_PYTHON"] = sys.executable
    settings = {
        "spark.ui.enabled": "false",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.sql.execution.arrow.maxRecordsPerBatch": batch_size,
    }
    spark = SparkSession.builder.master("local[1]").config(map=settings).getOrCreate()
    is_csv = source.endswith(".csv")
    if is_csv:  # With a declared schema, Spark does not read the file twice.
        first = spark.read.csv(source, header=True).first().asDict()
        schema = ", ".join(f"{n} {'float' if v.isdigit() else 'string'}" for n, v in first.items())
        rows = spark.read.csv(source, schema, header=True)
    else:
        rows = spark.read.parquet(source)

    def make_predict_fn():
        call = Model(export).call
        # Spark counts the function's parameters, so it needs one for each column.
        predict = lambda *columns: call(*columns)  # noqa: E731
        predict.__signature__ = signature
        return predict

    features = sorted(set(rows.columns) - {"id"})
    signature = Signature([Parameter(name, Parameter.POSITIONAL_ONLY) for name in features])
    udf = predict_batch_udf(
        make_predict_fn, return_type=ArrayType(FloatType()), batch_size=int(batch_size)
    )
    scored = rows.select("id", udf(*features).alias("probabilities"))
    (scored.write.json if is_csv else scored.write.parquet)(output)
    spark.stop()


if __name__ == "__main__":
    main(*sys.argv[1:])
