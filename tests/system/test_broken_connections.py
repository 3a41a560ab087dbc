"""Exactly once, through a relay that cuts connections anywhere."""

import socket
from contextlib import closing

import numpy as np
import pytest

from pserver_optimizers import Sum
from pserver_proto.lanes.ends import SocketLane
from pserver_proto.net.addresses import parse_address
from pserver_proto.net.channels import Channel
from pserver_proto.net.credentials import Credentials
from pserver_proto.service_pb2 import OpenLaneRequest
from tests.support.harness import SHM, join
from tests.support.relay import Relay
from tests.support.systems import linux_only

PUSHES = 40  # by each of two trainers
SHAPE = (10, 131_072)  # a block to a row, and three slabs on each shard


def push_columns(ps, first, mode):
    """Push i adds 1 to column i of every block, so a lost or repeated one shows where it was."""
    direct = SocketLane.over_shared_memory
    SocketLane.over_shared_memory = lambda name, *rest: direct(f"{name}-relay", *rest)
    join(ps, {"count": np.zeros(SHAPE, np.int64)}, Sum(), mode=mode, trainers=2)
    acknowledged = []
    for column in range(first, first + PUSHES):
        gradient = np.zeros(SHAPE, np.int64)
        gradient[:, column] = 1
        params = ps.step({"count": gradient})
        if params.applied:
            assert (params["count"][:, column] == 1).all()
            acknowledged.append(column)
    ps.close()
    return acknowledged


@pytest.mark.mostly_extended
@linux_only("127.0.0.2")
@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("transport", [SHM, "tcp", "grpc"])  # RDMA would bypass the relay
def test_a_sum_equals_the_acknowledged_pushes(
    start_cluster, connect, remote, stack, transport, mode
):
    cluster, relays = start_cluster(2), []
    for seed, shard in enumerate(cluster.shards):
        address = parse_address(shard.address)
        with closing(Channel(address, Credentials())) as channel:
            offer = channel.call("OpenLane", OpenLaneRequest(), 10)
        for port in (address.port, offer.tcp_port):
            ends = ("127.0.0.2", port), ("127.0.0.1", port)
            relays.append(Relay(socket.AF_INET, *ends, seed=seed, most_bytes=50_000_000))
        if offer.unix_name:
            ends = f"\0{offer.unix_name}-relay", f"\0{offer.unix_name}"
            relays.append(Relay(socket.AF_UNIX, *ends, seed=seed, most_bytes=4000))
    for relay in relays:
        stack.callback(relay.close)

    relayed = cluster.address.replace("127.0.0.1", "127.0.0.2")
    trainers = [remote(relayed, transport=transport) for _ in range(2)]
    for index, trainer in enumerate(trainers):
        trainer.start(push_columns, index * PUSHES, mode)
    acknowledged = [column for trainer in trainers for column in trainer.result()]

    count = connect(cluster).get_params()["count"]
    assert sum(relay.cuts for relay in relays) >= 20
    assert (count[:, acknowledged] == 1).all()
    # A trainer that a busy machine keeps away for half a second is evicted, and told so.
    dropped = 2 * PUSHES - len(acknowledged)
    assert dropped <= sum(len(trainer.warnings) for trainer in trainers) <= PUSHES // 4
    assert count.max() == 1 and (count.sum(axis=1) <= len(acknowledged) + dropped).all()


def test_a_lane_that_always_breaks_is_named_at_the_timeout(start_cluster, connect, monkeypatch):
    def reset(*_):
        raise ConnectionResetError("reset by a firewall")

    cluster = start_cluster(1)
    join(connect(cluster), {"count": np.zeros(1)}, Sum())
    monkeypatch.setattr(SocketLane, "receive", reset)
    with pytest.raises(TimeoutError, match="its lane last broke with: reset by a firewall"):
        connect(cluster, transport="tcp", timeout=2).get_params()
