import secrets

import pytest

from pserver.processes import ProcessGroup
from tests.cluster.daemons import Daemon
from tests.cluster.etcd_server import EtcdServer


@pytest.fixture
def group(stack):
    group = ProcessGroup()
    stack.callback(group.kill)
    return group


@pytest.fixture(scope="module")
def etcd(tmp_path_factory):
    group = ProcessGroup()
    try:
        yield EtcdServer(group, tmp_path_factory.mktemp("etcd")).start().wait_until_ready()
    finally:
        group.kill()


class EtcdJob:
    def __init__(self, group, etcd, folder):
        self.name = secrets.token_hex(4)
        self.address = f"etcd://{etcd.address}/{self.name}"
        self.folder = folder / self.name
        self._group = group

    def serve(self, **flags):
        own = {"etcd": self.address, "etcd_lease": 2, "checkpoint_dir": self.folder}
        return Daemon(self._group, **own | {"checkpoint_every": 0} | flags)


@pytest.fixture
def job_on(group, tmp_path):
    """job_on(etcd): a job of its own, whose `serve(**flags)` starts a daemon."""
    return lambda etcd: EtcdJob(group, etcd, tmp_path)


@pytest.fixture
def job(job_on, etcd):
    return job_on(etcd)
