"""One trainer for each partition, as ordinary Spark tasks."""

import contextlib
import itertools
import os
import secrets
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from pserver.spark.shards import ExecutorShards
from pserver_proto.errors import InvalidArgumentError, StateError
from pserver_proto.files.targets import FileError, file_to_write
from pserver_proto.limits import MAX_SHARDS
from trainer_client import Client
from trainer_client.params import Params

Function = Callable[[Client, Iterator[Any]], object]

# Flags that start like these control discovery, security and exit, which `train` sets itself.
_OWN_FLAGS = ("advertise", "cluster", "etcd", "exit_when_done", "index", "listen", "tls", "token")


def train(
    data: Any,
    function: Function,
    *,
    shards: int = 2,
    epochs: int = 1,
    save_to: str | os.PathLike[str] | None = None,
    timeout: float = 300.0,
    compression: str | None = None,
    **flags: object,
) -> Params:
    """Call `function(client, rows)` on each partition of a DataFrame or RDD; return the weights.

    The function is a trainer like any other, and starts with `begin_init_params`. It runs once an
    epoch for each partition that has rows, and again if Spark retries the task. `save_to` is a file
    on the driver for `save_model`, which includes tables. `timeout` and `compression` are those of
    Client. Further keywords are flags of `pserver serve`, such as `checkpoint_dir`.

    The shards run on the executors, hold no task slot, and are gone when this returns or raises.
    """
    _check(function, shards, epochs, save_to, flags)
    partitions = _as_rdd(data)
    with ExecutorShards(partitions.context, shards, flags) as cluster:
        options: dict[str, Any] = {"timeout": timeout, "compression": compression}
        connect = partial(_TaskClient, cluster.address, token=cluster.token, **options)
        with (
            connect(name="driver") as reader,
            _cancellable(partitions.context) as cancel,
            cluster.watching(cancel, reader.close),
        ):
            tasks = partitions.mapPartitionsWithIndex(partial(_run_partition, function, connect))
            for _ in range(epochs):
                if not tasks.collect():
                    raise InvalidArgumentError("the data has no rows to train on")
                reader.require_model()
            if save_to is not None:
                reader.save_model(save_to)
            return reader.get_params()


class _TaskClient(Client):
    def begin_init_params(self, *, trainers: int | None = None, **options: Any) -> bool:
        """Spark decides how many tasks run at once, so by default none waits for another."""
        return super().begin_init_params(trainers=1 if trainers is None else trainers, **options)

    def require_model(self) -> None:
        """Raise if no task initialised the job, since a pull would then wait until its timeout."""
        if not all(info.initialized for info in self._shards.describe(self._shards.deadline())):
            raise StateError("the training function returned without calling finish_init_params")


def _run_partition(
    function: Function, connect: Callable[..., Client], index: int, rows: Iterator[Any]
) -> list[int]:
    """Returns the partition's index, if it had rows."""
    rows = iter(rows)
    first = list(itertools.islice(rows, 1))
    if not first:
        return []
    with connect(name=f"partition {index}") as client:
        result = function(client, itertools.chain(first, rows))
        if isinstance(result, Iterator):  # a generator, written as for mapPartitions
            for _ in result:
                pass
    return [index]


@contextlib.contextmanager
def _cancellable(context: Any) -> Iterator[Callable[[], None]]:
    """Yields a function that cancels the Spark jobs started in this block, and no others."""
    tag = f"pserver-{secrets.token_hex(4)}"
    context.addJobTag(tag)
    try:
        yield partial(context.cancelJobsWithTag, tag)
    finally:
        context.removeJobTag(tag)
        context.cancelJobsWithTag(tag)


def _as_rdd(data: Any) -> Any:
    if hasattr(data, "mapPartitionsWithIndex"):
        return data
    if type(data).__module__.startswith("pyspark.sql.connect"):
        raise InvalidArgumentError("pserver.spark needs a classic session, not Spark Connect")
    if not hasattr(type(data), "rdd"):
        raise InvalidArgumentError(
            f"data must be a Spark DataFrame or RDD, not {type(data).__name__}"
        )
    return data.rdd


def _check(
    function: object,
    shards: object,
    epochs: object,
    save_to: str | os.PathLike[str] | None,
    flags: dict[str, object],
) -> None:
    if not callable(function):
        raise InvalidArgumentError(f"function must take a client and rows, and is {function!r}")
    if not isinstance(shards, int) or not 1 <= shards <= MAX_SHARDS:
        raise InvalidArgumentError(f"shards must be from 1 to {MAX_SHARDS}, not {shards!r}")
    if not isinstance(epochs, int) or epochs < 1:
        raise InvalidArgumentError(f"epochs must be a whole number from 1, not {epochs!r}")
    if save_to is not None:  # now, rather than after hours of training
        try:
            file_to_write(save_to)
        except FileError as error:
            raise InvalidArgumentError(
                f"save_to must be a file in a writable folder: {error}"
            ) from None
    for name in flags:
        if name.startswith(_OWN_FLAGS):
            raise InvalidArgumentError(f"{name} cannot be set for shards that run on Spark")
