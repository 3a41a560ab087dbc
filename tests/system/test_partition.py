"""A shard is cut off from the network, is replaced, and comes back."""

import os
import shutil
import subprocess
import sys

import pytest

from pserver.checkpoints.directory import CheckpointDir
from pserver_proto.etcd.revisions import revision_of
from tests.support.daemons import Daemon, by_role
from tests.support.etcd_server import EtcdServer, missing
from tests.support.harness import ROOT, wait_for
from tests.support.systems import linux_only

TRAINER = """
import os, sys, pathlib, warnings
from tests.support.daemons import ONES, counts, join_counting
from tests.support.harness import wait_for
from trainer_client import Client

warnings.simplefilter("always")
with Client(transport=sys.argv[2], timeout=90) as ps:
    join_counting(ps, trainers=2)
    for step in range(1, 21):
        params = ps.step(ONES)
        if step == 5:
            ps.save_checkpoint()
        if step in (8, 15):
            print("after step", step)
            wait_for(pathlib.Path(sys.argv[1], str(step)).exists, 90)
    print("counts", counts(params))
"""


class Host:
    """A network namespace that only a process holds, so nothing outlives the test.

    The first is the switch, and owns the user namespace that lets anyone run this without root.
    """

    def __init__(self, group, switch=None):
        self._group, self._switch = group, switch
        unshare = ["unshare", "--net"] if switch else ["unshare", "--net", "--map-root-user"]
        lines = []
        holder = [*unshare, "sh", "-c", "echo ready; exec sleep 600"]
        self.pid = (switch or group).start(holder, os.environ, lines.append).pid
        if wait_for(lambda: lines)[0] != "ready":
            missing(f"this machine does not allow network namespaces: {lines[0]}")
        self._enter = ["nsenter", f"--target={self.pid}", "-U", "-n", "--preserve-credentials"]
        self.ip("link set lo up")

    def start(self, command, environment, on_line):
        return self._group.start([*self._enter, *command], environment, on_line)

    def ip(self, *commands):
        batch = "\n".join(commands) + "\n"
        subprocess.run([*self._enter, "ip", "-batch", "-"], input=batch, text=True, check=True)

    def plug_in(self, number):
        self.address, self._port = f"10.7.0.{number}", f"port{number}"
        self._switch.ip(f"link add {self._port} up type veth peer name eth0 netns {self.pid}")
        self.ip(f"address add {self.address}/24 dev eth0", "link set eth0 up")
        self.set_connected(True)
        return self

    def set_connected(self, connected):
        """Cut off, its packets vanish and no connection is reset."""
        self._switch.ip(f"link set {self._port} {'master bridge0' if connected else 'nomaster'}")


@linux_only("network namespaces")
@pytest.mark.parametrize("index", [0, pytest.param(1, marks=pytest.mark.extended)])
def test_a_shard_that_is_cut_off_is_replaced_and_fenced(group, tmp_path, monkeypatch, index):
    if not all(map(shutil.which, ("ip", "unshare", "nsenter"))):
        missing("ip, unshare and nsenter are needed; install iproute2 and util-linux")
    switch = Host(group)
    switch.ip("link add bridge0 up type bridge")
    office, *machines = (Host(group, switch).plug_in(number) for number in range(1, 5))
    etcd = EtcdServer(office, tmp_path / "etcd", host=office.address).start()
    monkeypatch.setenv("PSERVER_TOKEN", "shared")
    monkeypatch.setenv("PSERVER_ADDRESS", f"etcd://{etcd.address}/job")
    flags = {
        "etcd": os.environ["PSERVER_ADDRESS"],
        "etcd_lease": 3,
        "shards": 2,
        "checkpoint_every": 0,
    }
    flags |= {"listen": "0.0.0.0:7164", "checkpoint_dir": tmp_path / "job", "exit_when_done": True}
    hosts = {Daemon(machine, **flags): machine for machine in machines}
    daemons = by_role(hosts)
    victim, spare = daemons[index], daemons[2]

    outputs = {"auto": [], "grpc": []}
    monkeypatch.chdir(ROOT)
    script = [sys.executable, "-u", "-c", TRAINER, str(tmp_path)]
    trainers = [
        office.start([*script, transport], os.environ, lines.append)
        for transport, lines in outputs.items()
    ]

    def all_print(line):
        wait_for(lambda: all(line in lines or None in lines for lines in outputs.values()), 90)
        assert all(line in lines for lines in outputs.values()), outputs

    all_print("after step 8")
    hosts[victim].set_connected(False)
    (tmp_path / "8").touch()
    all_print("after step 15")
    assert victim.process.poll() is None  # it still believes that it is the shard
    hosts[victim].set_connected(True)
    assert victim.status == 3 and victim.says("fenced")
    (tmp_path / "15").touch()

    all_print("counts [34, 40]")
    news = f"shard {index} at {hosts[spare].address}:7164 restarted from a checkpoint and lost 3 "
    assert all(any(news in str(line) for line in lines) for lines in outputs.values()), outputs
    assert [trainer.wait(30) for trainer in trainers] == [0, 0]
    assert [daemon.status for daemon in daemons if daemon is not victim] == [0, 0]
    store = CheckpointDir(tmp_path / "job")
    last = store.choose().manifest
    assert last.version == 20
    assert f"at revision {revision_of(last.shards[index].boot)}" in spare.log
