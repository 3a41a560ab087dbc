"""Tables in service, beside the first release's clients, shards and checkpoints."""

import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest

from pserver import LocalCluster, LocalCopy
from pserver_optimizers import SGD, RMSprop, Sum
from pserver_proto.errors import StateError
from tests.releases.checkout import FIRST_RELEASE, import_path, unpack
from tests.support.daemons import Daemon, ready
from tests.support.harness import join
from trainer_client import Rows

pytestmark = pytest.mark.extended

IDS = np.arange(50)
ONES = Rows(IDS, np.ones((50, 2), np.float32))


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return import_path(unpack(FIRST_RELEASE, tmp_path_factory.mktemp("release")))


def test_an_old_client_trains_through_an_alteration_and_hears_of_a_drop(
    released, start_cluster, connect, stack
):
    script = """
        import sys, numpy as np
        from pserver_optimizers import Sum
        from trainer_client import Client, Rows
        with Client(sys.argv[1]) as ps:
            ps.init_table("t", 2, Sum(), init_std=0)
            for _ in sys.stdin:
                try:
                    ps.send_grads({"t": Rows([1], np.ones((1, 2)))})
                    print(ps.get_rows("t", [1])[0, 0], flush=True)
                except KeyError as error:
                    print(error, flush=True)
    """
    cluster = start_cluster(2)
    ps = connect(cluster)
    ps.init_table("t", 2, Sum(), init_std=0)
    ps.finish_init_params()
    command = [sys.executable, "-P", "-c", textwrap.dedent(script), cluster.address]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    old = subprocess.Popen(command, env=os.environ | {"PYTHONPATH": released}, **pipes)
    stack.enter_context(old)

    def step():
        print(file=old.stdin, flush=True)
        return old.stdout.readline().strip()

    assert step() == "1.0"
    ps.alter_table("t", max_rows=100, ttl="1h")
    assert step() == "2.0"
    ps.drop_table("t")
    assert "table: t does not exist" in step()


def test_old_shards_serve_lookups_and_name_what_they_lack(released, monkeypatch, stack, connect):
    monkeypatch.setenv("PYTHONPATH", released)
    ps = connect(stack.enter_context(LocalCluster(device="cpu")))
    for name in "ab":
        ps.init_table(name, 2, Sum(), init_std=0)
    join(ps, {}).send_grads({"a": ONES, "b": ONES})
    assert [rows.sum() for rows in ps.lookup({"a": IDS, "b": IDS[:5]}).values()] == [100, 10]
    for call in (
        lambda: ps.init_table("c", 2, Sum(), ttl=5),
        lambda: ps.delete_rows("a", IDS),
        lambda: list(ps.scan_rows("a")),
        lambda: ps.alter_table("a", max_rows=10),
        lambda: ps.drop_table("a"),
        lambda: LocalCopy(ps),
    ):
        with pytest.raises(StateError, match='"tables_in_service", which shard 0'):
            call()
    assert ps.get_rows("a", IDS).sum() == 100


@pytest.mark.parametrize("old", [{0}, {1}, {0, 1}])
def test_what_old_or_mixed_shards_save_goes_on_with_its_momentum(
    old, released, monkeypatch, group, connect, start_cluster, tmp_path
):
    rules = {"plain": SGD(1), "heavy": SGD(1, momentum=0.5), "rms": RMSprop(0.1, momentum=0.5)}

    def train(ps, steps):
        for name, rule in rules.items():
            ps.init_table(name, 2, rule, init_std=0)
        join(ps, {})
        for _ in range(steps):
            ps.send_grads(dict.fromkeys(rules, ONES))
        return ps

    daemons = []
    for index in range(2):
        with monkeypatch.context() as patch:
            if index in old:
                patch.setenv("PYTHONPATH", released)
            daemons.append(Daemon(group, index=index, shards=2, checkpoint_dir=tmp_path))
    with train(connect(",".join(daemon.address for daemon in ready(*daemons))), 2) as ps:
        ps.save_checkpoint()
    for daemon in daemons:
        daemon.process.terminate()
    assert [daemon.status for daemon in daemons] == [0, 0]
    resumed = train(connect(start_cluster(3, checkpoint_dir=tmp_path)), 2)
    unbroken = train(connect(start_cluster(1)), 4)
    for name in rules:
        assert np.array_equal(resumed.get_rows(name, IDS), unbroken.get_rows(name, IDS)), name
    assert (resumed.get_rows("heavy", IDS) == -(1 + 1.5 + 1.75 + 1.875)).all()
