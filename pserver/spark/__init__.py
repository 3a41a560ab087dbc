"""Train over a Spark DataFrame's partitions, with shards that run on the executors."""

from pserver.spark.training import train

__all__ = ["train"]
