"""Kills and freezes in a job with backups, whose integer sums must come out exact.

Each trainer adds 1 to a place of its own in every block and in rows on every shard, and prints a
line for each push that is acknowledged.
"""

import os
import random
import signal
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

import numpy as np

from pserver.launch.processes import ProcessGroup
from pserver_optimizers import Sum
from tests.support.daemons import BLOCK, Daemon, ready
from tests.support.etcd_server import EtcdServer
from tests.support.harness import ROOT, TRANSPORTS, join, reserve_port, wait_for
from trainer_client import Client, PServerWarning, Rows

SHARDS, TRAINERS, BLOCKS, PLACES = 2, 2, 4, 1000
_IDS = np.arange(8) * PLACES


def _join(ps, mode):
    ps.init_table("rows", 1, Sum(), init_std=0, max_rows=100_000)
    values = {"sums": np.zeros((BLOCKS, BLOCK), np.int32)}
    return join(ps, values, Sum(), mode=mode, staleness=2 if mode == "ssp" else None)


def train(address, mode, place, transport):
    """Until SIGTERM. Any warning is an error."""
    warnings.simplefilter("error", PServerWarning)
    stops = []
    signal.signal(signal.SIGTERM, lambda *_: stops.append(True))
    sums = np.zeros((BLOCKS, BLOCK), np.int32)
    sums[:, place] = 1
    grads = {"sums": sums, "rows": Rows(_IDS + place, np.ones((len(_IDS), 1)))}
    with Client(address, transport=transport, timeout=60) as ps:
        _join(ps, mode)
        while not stops:
            ps.send_grads(grads)
            print("pushed", flush=True)
            time.sleep(0.002)


class _Trainer:
    def __init__(self, group, address, mode, place):
        self.pushes, self.others, self.has_ended, self.was_killed = 0, [], False, False
        call = f"train({address!r}, {mode!r}, {place}, {TRANSPORTS[place % len(TRANSPORTS)]!r})"
        command = [sys.executable, "-c", f"from {__name__} import train; {call}"]
        self.process = group.start(command, os.environ | {"PYTHONPATH": str(ROOT)}, self._read)

    def _read(self, line):
        if line == "pushed":
            self.pushes += 1
        elif line is None:
            self.has_ended = True
        else:
            self.others.append(line)


class _Job:
    def __init__(self, group, folder, mode, has_etcd):
        self._group, self._mode = group, mode
        shared = {"shards": SHARDS, "backups": 1, "checkpoint_dir": folder / "saved"}
        shared |= {"checkpoint_every": 3, "lease": 20}
        if has_etcd:
            etcd = EtcdServer(group, folder / "etcd").start().wait_until_ready()
            self.address = f"etcd://{etcd.address}/chaos"
            self._flags = [shared | {"etcd": self.address}] * (2 * SHARDS + 1)
        else:
            ports = [f"127.0.0.1:{reserve_port()}" for _ in range(2 * SHARDS)]
            self.address = ",".join(ports)
            self._flags = [shared | {"listen": a, "index": k % SHARDS} for k, a in enumerate(ports)]
        self.daemons = [*ready(*(Daemon(group, **flags) for flags in self._flags))]
        self.trainers = []

    def working(self):
        return [trainer for trainer in self.trainers if not trainer.was_killed]

    def add_trainer(self):
        self.trainers.append(_Trainer(self._group, self.address, self._mode, len(self.trainers)))

    def await_progress(self):
        before = sum(trainer.pushes for trainer in self.trainers)

        def has_moved():
            assert not any(t.has_ended for t in self.working()), [t.others for t in self.working()]
            assert all(d.process.poll() is None for d in self.daemons), [
                d.log for d in self.daemons
            ]
            return sum(trainer.pushes for trainer in self.trainers) > before + 2 * TRAINERS

        wait_for(has_moved, 60)

    def kill(self, pid):
        for number, daemon in enumerate(self.daemons):
            if daemon.process.pid == pid:
                daemon.kill()
                self.daemons[number] = Daemon(self._group, **self._flags[number])
                return
        (trainer,) = [trainer for trainer in self.working() if trainer.process.pid == pid]
        trainer.was_killed = True
        trainer.process.kill()
        self.add_trainer()


def _victims(job, ps, role):
    """No shard loses its last copy that is in sync."""
    if role == "trainer":
        return [trainer.process.pid for trainer in job.working() if trainer.pushes]
    living = {daemon.process.pid for daemon in job.daemons}
    pairs = [
        (shard["pid"], backup["pid"])
        for shard in ps.status()["shards"]
        for backup in shard.get("backups", ())
        if backup["in_sync"] and {shard["pid"], backup["pid"]} <= living
    ]
    return [pair[role == "backup"] for pair in pairs]


def run(seed, *, faults, has_etcd):
    rng, mode = random.Random(seed), ("sync", "async", "ssp")[seed % 3]
    group, fired = ProcessGroup(), Counter()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("error", PServerWarning)
        try:
            job = _Job(group, Path(folder), mode, has_etcd)
            with Client(job.address, timeout=60) as ps:
                for _ in range(TRAINERS):
                    job.add_trainer()
                for _ in range(faults):
                    job.await_progress()
                    fired[_strike(job, ps, rng)] += 1
                pushes = _check(job, ps)
        finally:
            group.kill()
    print(f"{mode}, {'with' if has_etcd else 'no'} etcd: {pushes} pushes are exact. {dict(fired)}")


def _strike(job, ps, rng):
    role = rng.choice(["primary", "primary", "backup", "trainer"])
    pid = rng.choice(wait_for(lambda: _victims(job, ps, role), 60))
    time.sleep(rng.random() * 0.02)
    if rng.random() < 0.75:
        job.kill(pid)
        return f"{role} killed"
    os.kill(pid, signal.SIGSTOP)
    time.sleep(rng.choice([0.3, 1.9, 2.2, 3]))
    os.kill(pid, signal.SIGCONT)
    time.sleep(0.3)  # a takeover may be under way, which the status does not show yet
    return f"{role} frozen"


def _check(job, ps):
    """A killed trainer's last push may be in any block and row, or not."""
    wait_for(lambda: all(trainer.pushes or trainer.has_ended for trainer in job.working()), 60)
    for trainer in job.working():
        trainer.process.terminate()
    assert not any(t.process.wait(60) for t in job.working()), [t.others for t in job.working()]
    wait_for(lambda: all(trainer.has_ended for trainer in job.trainers))
    sums = ps.get_params()["sums"]
    assert not sums[:, len(job.trainers) :].any()
    for place, trainer in enumerate(job.trainers):
        found = {*sums[:, place], *ps.get_rows("rows", _IDS + place, create=False)[:, 0]}
        assert found <= {trainer.pushes, trainer.pushes + trainer.was_killed}, (place, found)
    assert not [shard for shard in ps.status()["shards"] if shard["lost"]]
    return sum(trainer.pushes for trainer in job.trainers)
