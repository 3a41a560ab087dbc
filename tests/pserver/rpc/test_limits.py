"""Past a limit, the shard itself refuses, and before it allocates."""

import tracemalloc

import numpy as np
import pytest

from pserver.storage.memory import default_limit
from pserver_optimizers import Adam
from pserver_proto import lane_pb2, limits, model_pb2
from pserver_proto import service_pb2 as pb
from tests.support.in_process import InProcess, RefusedError
from trainer_client import PServerError


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"name": "x" * 1025}, "the limit is 1024"),
        ({"shape": [1] * 33}, "the limit is 32"),
        ({"shape": [1 << 32, 1 << 32]}, "past the limit"),
        ({"shape": [1 << 39]}, "--max-memory"),
        ({"shape": [1 << 22]}, "--max-memory"),
    ],
)
def test_a_parameter_past_a_limit_allocates_nothing(fields, words):
    shard = InProcess(False)
    parameter = model_pb2.Parameter(**{"name": "big"} | fields)
    message = lane_pb2.Request(init={"parameter": parameter}).SerializeToString()
    used = shard.shard.budget.used
    tracemalloc.start()  # which NumPy reports to
    try:
        assert words in shard.answer(message, b"").message
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
    assert shard.shard.budget.used == used


def test_the_number_of_parameters(monkeypatch):
    monkeypatch.setattr("pserver.storage.model.MAX_PARAMETERS", 2)
    request = pb.InitParamRequest(value={"name": "third", "content": bytes(4)})
    with pytest.raises(RefusedError, match="past the limit of 2"):
        InProcess(False).call("InitParam", request)


def test_what_trainers_may_ask():
    shard = InProcess(True)
    for fields, words in [
        ({"trainers": limits.MAX_TRAINERS + 1}, "past the limit"),
        ({"name": "x" * 1025}, "the limit is 1024"),
        ({"addresses": ["a" * 400_000]}, "past the limit"),
        ({"addresses": [" " * 300_000]}, "no address"),
    ]:
        with pytest.raises(RefusedError, match=words):
            shard.call("Attend", pb.Heartbeat(trainer="u", **fields))
    for number in range(1, limits.MAX_TRAINERS):
        shard.call("Attend", pb.Heartbeat(trainer=str(number)))
    with pytest.raises(RefusedError, match="limit of 1024 trainers"):
        shard.call("Attend", pb.Heartbeat(trainer="one more"))


def test_max_memory_counts_optimizer_state_and_loses_nothing(start_cluster, connect, tmp_path):
    cluster = start_cluster(1, max_memory="4M", checkpoint_dir=tmp_path)
    client, mebibyte = connect(cluster), np.ones(1 << 18, np.float32)
    assert client.begin_init_params()
    client.init_param("first", mebibyte, Adam())
    with pytest.raises(PServerError, match=r"parameter second needs 3145728 .* --max-memory"):
        client.init_param("second", mebibyte, Adam())
    client.init_param("second", mebibyte)
    client.finish_init_params()
    assert list(client.get_params()) == ["first", "second"]
    (status,) = client.status()["shards"]
    assert status["memory_bytes"] == status["memory_limit_bytes"] == 4 << 20
    cluster.kill(0)
    with pytest.raises(PServerError, match=r"the checkpoint needs .* --max-memory"):
        cluster.restart(0, max_memory="3M")


def test_the_default_leaves_room_for_a_snapshot(monkeypatch):
    monkeypatch.setattr("pserver.storage.memory.usable_memory", lambda: 1000)
    assert (default_limit(snapshots=True), default_limit(snapshots=False)) == (400, 750)
