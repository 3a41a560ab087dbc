"""Who waits for whom."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from pserver_optimizers import Sum
from tests.support.harness import TRANSPORTS, in_threads, join, shard_status, wait_for
from trainer_client import PServerError

START = {"count": np.zeros(600_000, np.int64)}
ONE = {"count": np.ones(600_000, np.int64)}


def test_async_pushes_from_many_threads_and_clients_all_count(start_cluster, connect):
    cluster = start_cluster(2)
    clients = [join(connect(cluster, transport=t), START, Sum(), mode="async") for t in TRANSPORTS]
    clients.append(connect(cluster))  # an async job takes pushes without begin_init_params
    in_threads(lambda i: [clients[i % 4].send_grads(ONE) for _ in range(10)], 8)
    params = connect(cluster).get_params()
    assert params.version == 80
    assert (params["count"] == 80).all()


def test_ssp_holds_back_the_fastest_and_starts_a_newcomer_level(start_cluster, connect):
    cluster, options = start_cluster(2), {"mode": "ssp", "staleness": 2}
    fast, slow = (join(connect(cluster, name=n), START, Sum(), **options) for n in ("fast", "slow"))
    address = cluster.shards[0].address
    for _ in range(3):
        fast.send_grads(ONE)
    with ThreadPoolExecutor() as pool:
        held = pool.submit(fast.send_grads, ONE)
        wait_for(lambda: shard_status(address).waiting_for == ["slow"])
        assert (slow.get_params()["count"] == 3).all() and not held.done()
        slow.send_grads(ONE)
        assert held.result()
    join(connect(cluster, name="new"), {}, **options)
    assert {t.name: t.round for t in shard_status(address).trainers} == {
        "fast": 4,
        "slow": 1,
        "new": 1,
    }


@pytest.mark.extended
def test_timeouts_name_who_was_missing(start_cluster, connect):
    cluster = start_cluster(2)
    leader = connect(cluster, name="the leader")
    assert leader.begin_init_params(trainers=3)
    hasty = connect(cluster)

    @contextmanager
    def timing_out(message):
        hasty._shards._timeout = 1
        with pytest.raises(TimeoutError, match=message):
            yield
        hasty._shards._timeout = 60

    with timing_out("the leader to initialise"):
        hasty.get_params()
    with timing_out("the leader to initialise"):
        hasty.begin_init_params(trainers=3)
    join(leader, START, Sum(), trainers=3)
    assert not hasty.begin_init_params(trainers=3)
    with timing_out("1 more trainer to join"):
        hasty.send_grads(ONE)
    join(connect(cluster), {}, trainers=3).close()
    with timing_out(r"waits for the leader\n.*cut short.*all .* or none"):
        hasty.send_grads(ONE)
    with timing_out("still at version 0"):
        hasty.get_params(newer_than=0)
    leader.close()
    assert (hasty.step(ONE)["count"] == 1).all()


def test_readers_are_not_waited_for_and_can_wait_for_news(start_cluster, connect):
    cluster = start_cluster(2)
    reader = connect(cluster)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(reader.get_params, newer_than=0)
        trainer = join(connect(cluster), START, Sum())
        assert trainer.step(ONE).version == 1
        assert first.result().version == 1
        assert (first.result()["count"] == 1).all()
    with pytest.raises(PServerError, match="call begin_init_params"):
        reader.send_grads(ONE)
    with pytest.raises(ValueError, match="mode is sync, but the trainer asked for async"):
        reader.begin_init_params(mode="async")
    assert trainer.step(ONE).version == 2


def test_close_ends_another_threads_wait(start_cluster, connect):
    cluster = start_cluster(1)
    ps, _idle = (join(connect(cluster), START, Sum(), trainers=2) for _ in range(2))
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(ps.send_grads, ONE)
        wait_for(lambda: shard_status(cluster.address).waiting_for)
        ps.close()
        ps.close()
        with pytest.raises(PServerError, match="closed"):
            waiting.result()


@pytest.mark.mostly_extended
@pytest.mark.parametrize("transport", ["grpc", "tcp"])
def test_64_trainers_wait_in_one_round_while_health_answers(start_cluster, connect, transport):
    cluster, last_may_push = start_cluster(1, lease=60), threading.Event()

    def train(index):
        ps = connect(cluster, transport=transport, name=f"t{index}")
        join(ps, {"n": np.int64(0)}, Sum(), trainers=65)
        assert index or last_may_push.wait(60)
        return int(ps.step({"n": index})["n"])

    with ThreadPoolExecutor(65) as pool, grpc.insecure_channel(cluster.address) as channel:
        results = [pool.submit(train, index) for index in range(65)]
        wait_for(lambda: shard_status(cluster.address).waiting_for == ["t0"], timeout=60)
        reply = health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(), timeout=10
        )
        assert reply.status == reply.SERVING
        assert not any(result.done() for result in results)
        last_may_push.set()
        assert [result.result() for result in results] == [sum(range(65))] * 65
