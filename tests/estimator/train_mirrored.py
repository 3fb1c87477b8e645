"""Trains a model on two logical CPUs, with keys and without, and prints what each predicts."""

import json
import sys

import tensorflow as tf

from keyed_estimator import forward_features
from tests.estimator import models
from tests.estimator.models import IDS, X


def main(folder):
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    result = {}
    for name in "plain", "keyed":
        # With the default reduction, even an unkeyed Estimator can hang on logical CPUs.
        reduction = tf.distribute.ReductionToOneDevice()
        strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"], reduction)
        config = models.config(f"{folder}/{name}", train_distribute=strategy)
        estimator = tf.estimator.LinearRegressor(models.columns(), config=config)
        if name == "keyed":
            estimator = forward_features(estimator, "id")
        estimator.train(models.input_fn({"x": X}, 2 * X), steps=3)
        got = models.predict(estimator, {"x": X, "id": IDS})
        result[name] = got["predictions"].ravel().tolist()
    result["ids"] = [key.decode() for key in got["id"]]
    print(json.dumps(result | {"replicas": strategy.num_replicas_in_sync}))


if __name__ == "__main__":
    main(sys.argv[1])
