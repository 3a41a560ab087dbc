"""A daemon whose thread dies, or cannot start, recovers or exits. It never only seems alive."""

import os
from contextlib import ExitStack, closing, suppress

import pytest

from pserver.checkpoints.directory import CheckpointDir
from pserver_proto.errors import PServerError
from pserver_proto.net.addresses import parse_address
from pserver_proto.net.channels import Channel
from pserver_proto.net.credentials import Credentials
from pserver_proto.service_pb2 import DescribeRequest
from tests.support.daemons import ONES, Daemon, counts, join_counting, ready
from tests.support.harness import in_threads, wait_for

# A daemon's Python runs this first. A function fails while a file of its name exists.
HOOKS = """
import os, threading
from pserver.lanes.session import Sessions
from pserver.monitoring.status import Reporter

def hook(owner, name, error):
    real, path = getattr(owner, name), os.path.join(os.path.dirname(__file__), name)
    def function(*arguments):
        if os.path.exists(path):
            raise error
        return real(*arguments)
    setattr(owner, name, function)

hook(threading.Thread, "start", RuntimeError("can't start new thread"))
hook(Reporter, "sample", MemoryError())
hook(Sessions, "open", MemoryError())
"""


@pytest.fixture
def hooks(tmp_path, monkeypatch):
    folder = tmp_path / "hooks"
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(HOOKS)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    return folder


def call_at_once(daemon, count):
    """Calls that each hold a thread of the daemon's pool for a while."""
    request = DescribeRequest(wait_seconds=0.3, newer_than=1000)
    with closing(Channel(parse_address(daemon.address), Credentials())) as channel:

        def call(_):
            with suppress(PServerError):
                channel.call("Describe", request, 1)

        in_threads(call, count)


def test_when_the_tick_dies_the_daemon_saves_and_exits(group, hooks, connect, tmp_path):
    (daemon,) = ready(Daemon(group, checkpoint_dir=tmp_path / "job", checkpoint_every=0))
    join_counting(connect(daemon)).step(ONES)
    (hooks / "sample").touch()
    assert daemon.status == 1 and daemon.says("a thread has died of MemoryError")
    assert CheckpointDir(tmp_path / "job").choose().manifest.version == 1


def test_when_grpc_gets_no_thread_the_daemon_frees_its_index(job, etcd, hooks, connect):
    (daemon,) = ready(job.serve(shards=1, etcd_lease=60))
    join_counting(connect(job)).step(ONES)  # its stream holds a thread, which never ends
    (hooks / "start").touch()
    call_at_once(daemon, 20)
    assert daemon.status == 1 and daemon.says("can't start new thread")
    assert etcd.get(f"/{job.name}/ps/0") is None


def test_a_daemon_that_can_start_no_thread_exits(group, hooks):
    (hooks / "start").touch()
    daemon = Daemon(group)
    assert daemon.status == 1 and daemon.says("can't start new thread")


def test_lanes_and_checkpoints_recover(group, hooks, connect, tmp_path):
    (daemon,) = ready(Daemon(group, checkpoint_dir=tmp_path / "job", checkpoint_every=0.1))
    trainer = join_counting(connect(daemon))
    trainer.step(ONES)
    call_at_once(daemon, 20)  # so that gRPC has threads to spare
    for function, news in (("start", "cannot serve a lane"), ("open", "a lane failed")):
        with ExitStack() as failing:
            (hooks / function).touch()
            failing.callback((hooks / function).unlink)
            with pytest.raises(PServerError, match="cannot be reached by transport tcp"):
                connect(daemon, transport="tcp").get_params()
            assert daemon.says(news) and daemon.says("training goes on: can't start new thread")
    trainer.step(ONES)
    assert counts(connect(daemon, transport="tcp").get_params()) == [2, 2]
    wait_for(lambda: "at version 2" in daemon.log)
