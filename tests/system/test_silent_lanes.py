"""A lane that falls silent is opened again, and one that only waits is left alone."""

import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

from pserver_optimizers import Sum
from pserver_proto.net.addresses import parse_address
from tests.support.daemons import ONES, counts, join_counting
from tests.support.harness import TRANSPORTS, freeze, in_threads, join, reserve_port
from tests.support.systems import linux_only
from trainer_client import PServerWarning
from trainer_client.transport import silence

pytestmark = linux_only("127.0.0.2")


@pytest.fixture(autouse=True)
def frequent_probes(monkeypatch):
    monkeypatch.setattr(silence, "_PROBE_EVERY_SECONDS", 0.15)


class Network:
    """Leads from 127.0.0.2 to a port on 127.0.0.1. A silenced connection passes nothing any more,
    not even its end."""

    def __init__(self, stack, port):
        self.connections = self._silenced = 0
        self.bytes_a_second = float("inf")
        self._stack, self._port = stack, port
        self._listener = self._kept(socket.create_server(("127.0.0.2", port)))
        threading.Thread(target=self._accept, daemon=True).start()

    def silence(self):
        self._silenced = self.connections

    def _kept(self, end):
        self._stack.enter_context(end)
        self._stack.callback(_shut, end)
        return end

    def _accept(self):
        with suppress(OSError):
            while near := self._kept(self._listener.accept()[0]):
                far = self._kept(socket.socket())
                if far.connect_ex(("127.0.0.1", self._port)):
                    _shut(near)
                    continue
                self.connections += 1
                for ends in ((near, far), (far, near)):
                    arguments = (*ends, self.connections)
                    threading.Thread(target=self._pump, args=arguments, daemon=True).start()

    def _pump(self, source, target, number):
        with suppress(OSError):
            while (data := source.recv(1 << 15)) and number > self._silenced:
                target.sendall(data)
                time.sleep(len(data) / self.bytes_a_second)
        if number > self._silenced:
            _shut(target)


def _shut(end):
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def far_shard(start_cluster, stack, tmp_path):
    """A cluster of one, with the networks to its gRPC port and to its lanes."""
    lane_port = reserve_port()
    cluster = start_cluster(1, lane_port=lane_port, checkpoint_dir=tmp_path, lease=60)
    cluster.rpcs = Network(stack, parse_address(cluster.address).port)
    cluster.lanes = Network(stack, lane_port)
    cluster.far_address = cluster.address.replace("127.0.0.1", "127.0.0.2")
    return cluster


@pytest.mark.parametrize("transport", [pytest.param("tcp", marks=pytest.mark.extended), "grpc"])
def test_the_host_of_a_shard_loses_power_and_comes_back(far_shard, connect, transport):
    trainer = join_counting(connect(far_shard.far_address, transport=transport, timeout=15))
    trainer.step(ONES)
    far_shard.rpcs.silence()
    far_shard.lanes.silence()
    far_shard.kill(0)
    far_shard.restart(0)
    with pytest.warns(PServerWarning, match="lost 1 update"):
        assert counts(trainer.step(ONES)) == [1, 1]


def test_a_firewall_forgets_the_lanes(far_shard, connect):
    clients = [connect(far_shard.far_address, transport="tcp", timeout=15) for _ in range(3)]
    *trainers, reader = clients
    in_threads(lambda i: join_counting(trainers[i], trainers=2).step(ONES), 2)
    reader.get_params()
    far_shard.lanes.silence()
    assert in_threads(lambda i: counts(trainers[i].step(ONES)), 2) == [[4, 4]] * 2
    assert counts(reader.get_params()) == [4, 4]


@pytest.mark.extended
def test_a_firewall_forgets_a_lane_over_grpc(far_shard, connect):
    trainer = join_counting(connect(far_shard.far_address, transport="grpc"))
    trainer.step(ONES)
    far_shard.rpcs.silence()
    assert counts(trainer.step(ONES)) == [2, 2]


@pytest.mark.extended
def test_a_lane_stays_for_a_slow_trainer_and_a_paused_shard(start_cluster, connect, caplog):
    cluster, large = start_cluster(1), {"n": np.ones(3_000_000, np.int64)}  # more than any window
    slow, *others = (connect(cluster, transport=each) for each in ("auto", *TRANSPORTS))
    for trainer in (slow, *others):
        join(trainer, large, Sum())
    with ThreadPoolExecutor() as pool:
        steps = [pool.submit(trainer.step, large) for trainer in others]
        time.sleep(1.5)
        freeze(cluster.shards[0].process)
        threading.Timer(2.5, cluster.shards[0].process.send_signal, [signal.SIGCONT]).start()
        assert (slow.step(large)["n"] == 5).all()
        assert all(step.result().applied for step in steps)
    assert "silent" not in caplog.text


@pytest.mark.extended
def test_a_lane_stays_while_a_frame_trickles_in(far_shard, connect):
    trainer = join_counting(connect(far_shard.far_address, transport="tcp", timeout=15))
    far_shard.lanes.bytes_a_second = 0.7e6
    assert counts(trainer.get_params()) == [0, 0]
    assert far_shard.lanes.connections == 1
