"""Train the network of digits.py over the partitions of a Spark DataFrame.

python examples/spark_digits.py                    # on this machine
spark-submit --master URL examples/spark_digits.py
"""

import argparse
import os

import digits
import numpy as np
from pyspark.sql import SparkSession

import pserver.spark
from pserver_optimizers import Adam


def train_partition(ps, rows):
    """One pass over one partition. It runs on an executor."""
    if ps.begin_init_params(mode="sync"):
        for name, value in digits.initial_params().items():
            ps.init_param(name, value, Adam(lr=3e-3))
        ps.finish_init_params()

    rows = list(rows)
    images = np.array([row.image for row in rows], np.float32)
    labels = np.array([row.label for row in rows])
    params = ps.get_params()
    order = np.random.default_rng(params.version).permutation(len(rows))
    for batch in np.array_split(order, max(1, len(rows) // 16)):
        grads = digits.gradients(params, images[batch], labels[batch])
        ps.step(grads, out=params, weight=len(batch))


def train(spark, *, partitions=2, epochs=8, save_to=None):
    spark.sparkContext.addPyFile(digits.__file__)
    (images, labels), _ = digits.load_data()
    rows = zip(images.tolist(), labels.tolist(), strict=True)
    data = spark.createDataFrame(rows, "image array<float>, label int")
    data = data.repartition(partitions).cache()
    return pserver.spark.train(data, train_partition, shards=2, epochs=epochs, save_to=save_to)


def main():
    parser = argparse.ArgumentParser(description="Train on handwritten digits, with Spark.")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--partitions", type=int, default=2)
    parser.add_argument("--save", metavar="FILE", help="write the weights here")
    args = parser.parse_args()

    builder = SparkSession.builder.appName("pserver digits")
    if "PYSPARK_GATEWAY_PORT" not in os.environ:  # without spark-submit, stay on loopback
        os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
        builder = builder.master("local[2]").config("spark.ui.enabled", "false")
    with builder.getOrCreate() as spark:
        params = train(spark, partitions=args.partitions, epochs=args.epochs, save_to=args.save)
    _, held_out = digits.load_data()
    print(f"final held-out accuracy {digits.accuracy(params, *held_out):.1%}")


if __name__ == "__main__":
    main()
