"""pserver.spark on real PySpark. Training functions add known integers, so sums are exact."""

import importlib
import logging
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

import numpy as np
import psutil
import pytest
from pyspark import TaskContext, cloudpickle
from safetensors.numpy import load_file

import pserver.spark
from pserver.spark import keeper
from pserver_optimizers import Sum
from pserver_proto.net.addresses import parse_address
from tests.support.harness import ROOT, wait_for
from trainer_client import Client, PServerError

cloudpickle.register_pickle_by_value(sys.modules[__name__])

ROWS = 12


def count_rows(ps, rows, **options):
    """Afterwards, seen[i] is how often row i was trained on."""
    if ps.begin_init_params(**options):
        ps.init_param("seen", np.zeros(ROWS, np.int64), Sum())
        ps.finish_init_params()
    for (row,) in rows:
        assert ps.send_grads({"seen": np.eye(ROWS, dtype=np.int64)[row]})


def running(marker, *words):
    """Processes that inherited the marker, wherever in the process tree they have ended up."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            command = " ".join(process.cmdline())
            if any(word in command for word in words) and marker in process.environ().values():
                found.append(process)
    return found


def ours(marker):
    """Shards, their keepers, and the keepers' watchdogs."""
    return running(marker, "pserver serve", "spark.keeper", "killpg")


@pytest.fixture(scope="module", autouse=True)
def marker():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARK_TEST_MARKER", marker := f"spark test {os.getpid()}")
        patch.setenv("WORLD_SIZE", "9")  # a platform's, which must not hold up the first round
        yield marker


@pytest.fixture(autouse=True)
def nothing_is_left_running(marker):
    yield
    wait_for(lambda: not ours(marker), timeout=5)


def train(data, function, **options):
    return pserver.spark.train(data, function, **{"device": "cpu", "timeout": 60} | options)


@pytest.mark.extended
def test_the_example_trains_the_digits_model(spark, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "examples")
    example = importlib.import_module("spark_digits")
    cloudpickle.register_pickle_by_value(example)  # as when it is __main__

    params = example.train(spark, save_to=tmp_path / "digits.safetensors")

    _, held_out = example.digits.load_data()
    assert example.digits.accuracy(params, *held_out) > 0.94
    np.testing.assert_equal(load_file(tmp_path / "digits.safetensors"), dict(params))


@pytest.mark.extended
def test_every_row_counts_with_few_slots_empty_partitions_and_retries(spark, tmp_path):
    def unreliable(ps, rows):
        task = TaskContext.get()
        rows = list(rows)
        assert rows, "an empty partition reached the function"
        if task.attemptNumber() == 0 and rows[0].id in (0, 6):
            ps.begin_init_params()
            (tmp_path / f"failed-{task.taskAttemptId()}").touch()
            if rows[0].id == 0:
                raise RuntimeError("the first attempt fails")
            os.kill(os.getpid(), signal.SIGKILL)
        count_rows(ps, rows)

    # Two of the six partitions are empty, and there are as many shards as slots.
    data = spark.range(0, 18, 1, numPartitions=6).where("id < 12")
    params = train(data, unreliable, shards=2, epochs=2)

    assert params["seen"].tolist() == [2] * ROWS
    assert len(list(tmp_path.iterdir())) == 4


@pytest.mark.extended
def test_a_second_call_goes_on_from_the_last_checkpoint(spark, tmp_path):
    def generator(ps, rows):
        yield count_rows(ps, rows, trainers=2)

    data = spark.sparkContext.parallelize([(row,) for row in range(ROWS)], 2)
    first = train(data, generator, checkpoint_dir=tmp_path)
    second = train(data, generator, checkpoint_dir=tmp_path)

    assert (first.version, first["seen"].tolist()) == (ROWS // 2, [1] * ROWS)
    assert (second.version, second["seen"].tolist()) == (ROWS, [2] * ROWS)


def test_an_exception_reaches_the_caller_and_the_token_reaches_nobody(
    spark, marker, tmp_path, caplog
):
    def pry(ps, _):
        address, (shard,) = ps._shards.addresses, running(marker, "pserver serve")
        token = shard.environ()["PSERVER_TOKEN"]
        (tmp_path / "token").write_text(token)
        assert address[0].startswith("127.0.0.1:")
        assert not running(marker, token)
        with pytest.raises(PServerError, match="token"):
            Client(address, timeout=10)
        raise ZeroDivisionError("a mistake in the " + "function")

    caplog.set_level(logging.INFO, "pserver.spark")
    with pytest.raises(Exception, match="ZeroDivisionError: a mistake in the function") as caught:
        train(spark.range(1, numPartitions=1), pry, shards=1)

    assert not running(marker, "pserver serve")
    assert "is listening on" in caplog.text
    assert (tmp_path / "token").read_text() not in caplog.text + str(caught.value)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("victim", "fate"),
    [("pserver serve", "ended with status -9"), ("spark.keeper", "was lost with its executor")],
)
def test_a_dead_shard_ends_the_job_without_waiting_for_a_timeout(spark, marker, victim, fate):
    def saboteur(ps, rows):
        count_rows(ps, [])
        (process,) = running(marker, victim)
        process.kill()
        threading.Event().wait()

    with pytest.raises(PServerError, match=f"shard 0 on 127.0.0.1 {fate}"):
        train(spark.range(1, numPartitions=1), saboteur, shards=1)

    wait_for(lambda: not spark.sparkContext.statusTracker().getActiveJobsIds())
    assert not spark.sparkContext.getJobTags()


@pytest.mark.extended
@pytest.mark.parametrize(
    ("rows", "function", "flags", "message"),
    [
        (0, count_rows, {}, "no rows"),
        (1, lambda ps, rows: None, {}, "without calling finish_init_params"),
        (1, count_rows, {"lease": "soon"}, r"(?s)shard 0 .*--lease: 'soon' is not a duration"),
    ],
)
def test_a_job_that_cannot_train_says_why(spark, rows, function, flags, message):
    with pytest.raises(PServerError, match=message):
        train(spark.range(rows), function, shards=1, **flags)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": [1, 2]}, "DataFrame or RDD, not list"),
        ({"function": None}, "function must"),
        ({"shards": 0}, "shards must"),
        ({"epochs": 1.5}, "epochs must"),
        ({"save_to": "no/such/folder/model"}, "writable folder"),
        ({"token": "secret"}, "token cannot be set"),
        ({"listen": "127.0.0.1:1"}, "listen cannot be set"),
    ],
)
def test_wrong_arguments_are_refused_before_anything_starts(arguments, message):
    with pytest.raises(ValueError, match=message):
        pserver.spark.train(**{"data": None, "function": count_rows} | arguments)


@pytest.mark.extended
def test_shards_end_when_the_driver_is_killed(marker):
    """The executor, played by this process, lives on."""
    script = """
import socket, sys
from pserver.spark import shards
listener = socket.create_server(("127.0.0.1", 0))
print("127.0.0.1:%d" % listener.getsockname()[1], flush=True)
(lifeline,) = shards._accept(listener, {input().encode()})
shard = shards.RemoteShard(0, lifeline)
shard.start({"device": "cpu"})
shard.settled.wait()
print(shard.address, flush=True)
input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as driver:
        address = parse_address(driver.stdout.readline())
        keeper.launch(address)  # an attempt whose result Spark did not take
        print(keeper.launch(address).decode(), file=driver.stdin, flush=True)
        assert driver.stdout.readline().startswith("127.0.0.1:")
        assert len(running(marker, "pserver serve")) == 1
        driver.kill()
    wait_for(lambda: not ours(marker))
