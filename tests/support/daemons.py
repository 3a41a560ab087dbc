"""Daemons that a test starts one by one, and a job that shows every lost or repeated push."""

import os
import secrets
import subprocess
import sys

import numpy as np

from pserver.launch.daemons import ShardProcess
from pserver_optimizers import Sum
from tests.support.harness import join, wait_for

PSERVER = [sys.executable, "-m", "pserver"]
BLOCK = 131_072
ONES = {"count": np.ones(BLOCK + 1, np.int64)}  # two blocks, so two shards have one each


class Daemon(ShardProcess):
    def __init__(self, group, **flags):
        super().__init__(group, {"device": "cpu", "listen": "127.0.0.1:0"} | flags, lambda _: None)

    @property
    def log(self):
        return "\n".join(list(self.output))

    def says(self, words):
        wait_for(lambda: words in self.log)
        return True

    def kill(self):
        self.process.kill()
        self.process.wait()

    @property
    def status(self):
        """Its exit status, once it has one."""
        return self.process.wait(30)


def ready(*daemons):
    for daemon in daemons:
        daemon.wait_until_ready()
    return daemons


def by_role(daemons):
    """The shards by index, then the spares."""

    def role(daemon):
        line = next(line for line in list(daemon.output) if " is listening on " in line)
        return "spare" in line, line

    return sorted(ready(*daemons), key=role)


def join_counting(client, **options):
    return join(client, {"count": 0 * ONES["count"]}, Sum(), **options)


def counts(params):
    """How many pushes each of the two blocks has taken, the lower first."""
    values = params["count"]
    assert len(set(values[:BLOCK])) == 1
    return sorted([int(values[0]), int(values[-1])])


def command(*arguments, **variables):
    return subprocess.run(
        [*PSERVER, *map(str, arguments)],
        env=os.environ | {name: str(value) for name, value in variables.items()},
        capture_output=True,
        text=True,
        timeout=60,
    )


class EtcdJob:
    def __init__(self, group, etcd, folder):
        self.name = secrets.token_hex(4)
        self.address = f"etcd://{etcd.address}/{self.name}"
        self.folder = folder / self.name
        self._group = group

    def serve(self, **flags):
        own = {"etcd": self.address, "etcd_lease": 2, "checkpoint_dir": self.folder}
        return Daemon(self._group, **own | {"checkpoint_every": 0} | flags)
