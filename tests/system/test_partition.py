"""A shard is cut off from the network, is replaced, and comes back."""

import os
import sys

import pytest

from pserver.checkpoints.directory import CheckpointDir
from pserver_proto.etcd.revisions import revision_of
from tests.support.daemons import Daemon, by_role
from tests.support.etcd_server import EtcdServer
from tests.support.harness import ROOT, wait_for
from tests.support.hosts import network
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


@pytest.mark.extended
@linux_only("network namespaces")
@pytest.mark.parametrize("index", [0, pytest.param(1, marks=pytest.mark.extended)])
def test_a_shard_that_is_cut_off_is_replaced_and_fenced(group, tmp_path, monkeypatch, index):
    office, *machines = network(group, 4)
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
