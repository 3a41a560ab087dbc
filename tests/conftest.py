import os
import signal
from contextlib import ExitStack

import psutil
import pytest

from pserver.launch.processes import ProcessGroup
from tests.support.daemons import EtcdJob
from tests.support.etcd_server import EtcdServer
from tests.support.harness import Cluster
from tests.support.loopback import has_only_loopback
from tests.support.remote import Remote
from trainer_client import Client

os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or hundreds of daemons each compile our source
for variable in list(os.environ):
    if variable in ("RANK", "WORLD_SIZE") or (
        variable.startswith("PSERVER_") and not variable.startswith("PSERVER_TEST_")
    ):
        del os.environ[variable]
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # or PyTorch 2.4 leaves its compilers running

# A shell ignores SIGINT in background jobs, and programs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    if not has_only_loopback():  # test_in_namespace.py runs these
        items[:] = [item for item in items if not item.get_closest_marker("s3")]
    seen = set()
    for item in items:
        marks = {mark.name for mark in item.iter_markers()}
        if "mostly_extended" in marks and not marks & {"extended", "gpu"}:
            if item.function in seen:
                item.add_marker("extended")
            seen.add(item.function)


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def start_cluster(stack):
    """start_cluster(shards, **flags): a Cluster that lasts until the test ends."""

    def start(shards=2, **flags):
        cluster = Cluster(shards, **{"device": "cpu", "checkpoint_every": 0} | flags).__enter__()
        stack.callback(cluster.stop_at_once)
        return cluster

    return start


@pytest.fixture
def connect(stack):
    """connect(cluster or address, **options): a Client that is closed when the test ends."""

    def connect(where, **options):
        address = getattr(where, "address", where)
        return stack.enter_context(Client(address, **{"timeout": 60} | options))

    return connect


@pytest.fixture(scope="session", autouse=True)
def no_process_is_left_behind():
    yield
    children = psutil.Process().children(recursive=True)
    _, alive = psutil.wait_procs(children, timeout=1)
    commands = [" ".join(child.cmdline()) for child in alive]
    # multiprocessing's own helpers end with this process.
    assert not [command for command in commands if command and "multiprocessing" not in command]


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


@pytest.fixture
def job_on(group, tmp_path):
    """job_on(etcd): a job of its own, whose `serve(**flags)` starts a daemon."""
    return lambda etcd: EtcdJob(group, etcd, tmp_path)


@pytest.fixture
def job(job_on, etcd):
    return job_on(etcd)


@pytest.fixture
def remote(stack):
    """remote(cluster or address, **options): a Remote that is killed when the test ends."""

    def start(where, **options):
        trainer = Remote(getattr(where, "address", where), **options)
        stack.callback(trainer.kill)
        return trainer

    return start
