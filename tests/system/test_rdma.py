"""The lane over RDMA. A software device will do: `rdma link add rxe0 type rxe netdev eth0`."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from pserver_optimizers import Sum
from pserver_proto.errors import StateError
from tests.support.daemons import ONES, PSERVER, command, counts, join_counting
from tests.support.harness import HAS_RDMA, ROOT, in_threads, join, wait_for

PATIENT = {"PSERVER_LEASE": "120"}  # a software device may run on an emulated processor


def with_a_device(test):
    marks = pytest.mark.rdma, pytest.mark.extended, pytest.mark.timeout(1800)
    for mark in (*marks, pytest.mark.skipif(not HAS_RDMA, reason="needs an RDMA device")):
        test = mark(test)
    return test


def packets():
    """That the first device has received."""
    port = min(Path("/sys/class/infiniband").glob("*/ports/*"))
    files = port / "hw_counters/rcvd_pkts", port / "counters/port_rcv_packets"
    return int(next(filter(Path.exists, files)).read_text())


@pytest.mark.skipif(HAS_RDMA, reason="needs a machine with no RDMA device")
def test_no_device_is_named_and_auto_never_asks(start_cluster, connect):
    cluster = start_cluster(1)
    ps = join_counting(connect(cluster))
    with pytest.raises(StateError, match="transport rdma: this machine has no RDMA device"):
        connect(cluster, transport="rdma").get_params()
    assert counts(ps.step(ONES)) == [1, 1]
    assert "DEVICE[:PORT[:GID]]" in command("serve", "--rdma-device=mlx5_0:one").stderr


def break_after_a_request(lane, breaks):
    send = lane.send
    lane.send = lambda *frame: (send(*frame), breaks.append(lane.socket.shutdown(socket.SHUT_RDWR)))


@with_a_device
def test_sums_cross_the_device_and_retries_count_once(start_cluster, connect):
    values = {"large": np.arange(700_000), "small": np.arange(3)}  # more than a ring holds
    cluster = start_cluster(2, lease=120)
    clients = [
        join(connect(cluster, transport="rdma", timeout=600), values, Sum()) for _ in range(2)
    ]
    before, breaks = packets(), []
    for step in range(1, 4):
        if step == 2:
            break_after_a_request(clients[0]._shards.links[0].lane, breaks)
        for params in in_threads(lambda rank: clients[rank].step(values), 2):
            np.testing.assert_equal(
                dict(params), {k: v * (1 + 2 * step) for k, v in values.items()}
            )
    assert breaks and packets() - before > 3 * 4 * values["large"].nbytes / 4096


@with_a_device
def test_the_demo_trains(tmp_path):
    script, steps, before = tmp_path / "digits.py", 300, packets()
    source = (ROOT / "examples/digits.py").read_text()
    script.write_text(source.replace("Client()", 'Client(transport="rdma")'))
    run = [*PSERVER, "run", "--shards=2", "--trainers=2", script, f"--steps={steps}"]
    done = subprocess.run(run, capture_output=True, text=True, env=os.environ | PATIENT)
    accuracies = re.findall(r"final held-out accuracy ([\d.]+)%", done.stdout)
    assert done.returncode == 0 and len(accuracies) == 2, done.stdout + done.stderr
    assert min(map(float, accuracies)) > 94
    assert packets() - before > steps * 2 * 2 * 2  # trainers, shards and directions


@with_a_device
def test_a_dead_shard_is_noticed(start_cluster, connect, tmp_path):
    cluster = start_cluster(1, lease=120, checkpoint_dir=tmp_path)
    ps = join_counting(connect(cluster, transport="rdma", timeout=600))
    ps.step(ONES)
    ps.save_checkpoint()
    cluster.kill(0)
    with pytest.warns(UserWarning, match="restarted"):
        _, params = in_threads(lambda n: ps.step(ONES) if n else cluster.restart(0), 2)
    assert counts(params) == [2, 2]
    descriptors = Path(f"/proc/{cluster.shards[0].process.pid}/fd")

    def count_channels():
        return sum("infinibandevent" in str(path.resolve()) for path in descriptors.iterdir())

    while_open = count_channels()
    ps.close()
    wait_for(lambda: count_channels() < while_open)


@with_a_device
def test_what_cannot_work_is_named(start_cluster, connect, monkeypatch):
    cluster = start_cluster(1, rdma_device="absent", lease=120)
    join_counting(connect(cluster, timeout=600))
    device = min(os.listdir("/sys/class/infiniband"))
    for chosen, cause in [
        (f"{device}:1", f"on the shard, no RDMA port absent is active; .* are {device}:1"),
        (f"{device}:9", f"no RDMA port {device}:9 is active"),
        (f"{device}:1:99", "has no GID 99"),
    ]:
        monkeypatch.setenv("PSERVER_RDMA_DEVICE", chosen)
        with pytest.raises(StateError, match=cause):
            connect(cluster, transport="rdma", timeout=600).get_params()
    limited = """
import os, resource
from pserver_proto.lanes.verbs import Connection, Port
Connection(Port(), 4096).close()
resource.setrlimit(resource.RLIMIT_MEMLOCK, (65536, 65536))
os.getuid() or os.setuid(65534)  # root has no limit
Connection(Port(), 2 << 20)
"""
    result = subprocess.run([sys.executable, "-c", limited], capture_output=True, text=True)
    assert "locked memory is limited to 65536 bytes" in result.stderr
