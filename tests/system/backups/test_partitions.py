"""Jobs with backups on hosts that are cut off from each other and from etcd, or that are busy."""

import os
import re
import sys

import pytest

from tests.support.copies import protected
from tests.support.daemons import ONES, Daemon, counts, join_counting, ready
from tests.support.etcd_server import EtcdServer
from tests.support.harness import ROOT, wait_for
from tests.support.hosts import network
from tests.support.systems import linux_only
from tests.system.chaos import backups

pytestmark = pytest.mark.extended

TRAINER = """
import os, sys, time, warnings
from tests.support.daemons import ONES, counts, join_counting
from trainer_client import Client, PServerWarning

warnings.simplefilter("error", PServerWarning)
with Client(timeout=90) as ps:
    join_counting(ps)
    steps = 0
    while not os.path.exists(sys.argv[1]):
        steps += 1
        assert counts(ps.step(ONES)) == [steps, steps]
        print("step", flush=True)
        time.sleep(0.01)
"""
LEASE = 2


class Site:
    """One shard with a backup, a trainer and etcd, each on a host of its own."""

    def __init__(self, group, folder, monkeypatch):
        self.office, self.etcd_host, *self.machines = network(group, 4)
        self.etcd = EtcdServer(self.etcd_host, folder / "etcd", host=self.etcd_host.address).start()
        monkeypatch.setenv("PSERVER_TOKEN", "shared")
        monkeypatch.setenv("PSERVER_ADDRESS", f"etcd://{self.etcd.address}/job")
        monkeypatch.chdir(ROOT)
        flags = {"etcd": os.environ["PSERVER_ADDRESS"], "etcd_lease": LEASE, "shards": 1}
        flags |= {"listen": "0.0.0.0:7164", "backups": 1, "checkpoint_dir": folder / "job"}
        self.daemons = [ready(Daemon(machine, **flags))[0] for machine in self.machines]
        self._stop, self.lines = folder / "stop", []
        command = [sys.executable, "-c", TRAINER, str(self._stop)]
        self._trainer = self.office.start(command, os.environ, self.lines.append)
        self.trains()

    def trains(self, steps=20):
        goal = len(self.lines) + steps
        wait_for(lambda: len(self.lines) >= goal or None in self.lines, 60)
        assert None not in self.lines, [line for line in self.lines if line != "step"]

    def count(self, words):
        return sum(daemon.log.count(words) for daemon in self.daemons)

    def finish(self, syncs):
        wait_for(lambda: self.count("is in sync") >= syncs, 60)
        self.trains()
        self._stop.touch()
        assert self._trainer.wait(60) == 0, self.lines[-20:]
        assert not self.count("no copy of")


@pytest.fixture
def site(group, tmp_path, monkeypatch):
    return Site(group, tmp_path, monkeypatch)


@linux_only("network namespaces")
def test_a_primary_is_cut_off_from_its_backup(site):
    site.machines[0].set_route(site.machines[1], False)
    wait_for(lambda: site.count("took over") + site.count("gave up the backup"))
    site.trains(100 * 3 * LEASE)  # the other daemon, which sees no copy answer, must not roll back
    site.machines[0].set_route(site.machines[1], True)
    site.finish(syncs=2)


@linux_only("network namespaces")
@pytest.mark.parametrize("victim", [0, 1])
def test_a_copy_is_cut_off_from_all(site, victim):
    site.machines[victim].set_connected(False)
    site.trains(100)
    assert site.count("took over") == (victim == 0)
    site.machines[victim].set_connected(True)
    site.finish(syncs=2)


@linux_only("network namespaces")
def test_a_primary_is_cut_off_from_etcd_and_then_dies(site):
    site.machines[0].set_route(site.etcd_host, False)
    site.trains(100 * 3 * LEASE)
    assert site.count("no takeover can happen") == 1 and not site.count("took over")
    site.daemons[0].kill()
    site.finish(syncs=1)


@linux_only("network namespaces")
@pytest.mark.parametrize("victim", [0, 1])
def test_a_shard_that_loses_a_copy_while_etcd_is_down_waits(site, victim):
    site.etcd.kill()
    site.trains(100 * 2 * LEASE)
    site.daemons[victim].kill()
    survivor = site.daemons[1 - victim]
    before = len(site.lines)
    wait_for(lambda: any("waiting up to" in str(line) for line in site.lines))
    assert site.lines[before:].count("step") <= 2 and not re.search(
        "took over|gave up", survivor.log
    )
    site.etcd.start()
    site.finish(syncs=1)


def test_an_etcd_that_has_lost_its_data_gets_the_records_back(group, tmp_path, job_on, connect):
    etcd = EtcdServer(group, tmp_path / "etcd").start().wait_until_ready()
    job = job_on(etcd)
    daemons = [ready(job.serve(shards=1, backups=1))[0] for _ in range(3)]
    ps = join_counting(connect(job.address))
    ps.send_grads(ONES)
    etcd.kill()
    etcd.folder.rename(tmp_path / "old")
    etcd.start().wait_until_ready()
    wait_for(lambda: etcd.get(f"/{job.name}/ps/0") == daemons[0].address)
    daemons[0].kill()
    assert counts(ps.step(ONES)) == [2, 2]
    assert protected(ps)[0]["pid"] == daemons[1].process.pid


def test_a_busy_machine_causes_no_takeover(start_cluster, connect, group):
    cluster = start_cluster(2, backups=1)
    ps = join_counting(connect(cluster))
    before = [(shard["pid"], shard["backups"][0]["pid"]) for shard in protected(ps)]
    spin = "import time; end = time.time() + 20\nwhile time.time() < end: pass"
    hogs = [
        group.start([sys.executable, "-S", "-c", spin], os.environ, lambda _: None)
        for _ in range(12 * os.cpu_count())
    ]
    ps.init_table("late", 8, None)  # which makes every daemon load and run its compiler
    steps = 0
    while any(hog.poll() is None for hog in hogs):
        steps += ps.send_grads(ONES)
    assert counts(ps.get_params()) == [steps, steps]
    assert [(shard["pid"], shard["backups"][0]["pid"]) for shard in protected(ps)] == before
    assert not re.search("took over|gave up", "".join(map(cluster.log, range(4))))


@pytest.mark.parametrize("seed, has_etcd", [(0, True), (1, False)])
def test_chaos_with_backups_balances_its_books(seed, has_etcd):
    backups.run(seed, faults=15, has_etcd=has_etcd)
