import os
import re
import signal
import subprocess
import sys
import threading

import pytest
from safetensors.numpy import load_file

from pserver.checkpoints.directory import CheckpointDir
from pserver.checkpoints.restore import export
from tests.support.daemons import ONES, by_role, counts, join_counting
from tests.support.harness import freeze, in_threads, wait_for
from trainer_client import Client, PServerWarning


def test_only_the_last_clean_close_ends_the_job(start_cluster, connect, tmp_path):
    cluster = start_cluster(2, exit_when_done=True, checkpoint_dir=tmp_path)

    def train():
        return join_counting(Client(cluster.address, timeout=10), mode="async", trainers=2)

    with train() as early:  # the second has yet to come
        early.step(ONES)
    with Client(cluster.address, timeout=10) as reader:
        reader.get_params()
    with pytest.raises(ZeroDivisionError), train() as failing:
        failing.step(ONES)
        raise ZeroDivisionError
    with train() as replacement:
        assert counts(replacement.step(ONES)) == [3, 3]
        assert "the last trainer has finished" not in cluster.log(0) + cluster.log(1)
    assert [shard.process.wait(30) for shard in cluster.shards] == [0, 0]
    assert CheckpointDir(tmp_path).choose().manifest.version == 3


def test_a_shard_that_stands_still_at_the_close_hears_of_it(start_cluster, connect):
    cluster = start_cluster(1, exit_when_done=True)
    trainer, shard = join_counting(connect(cluster)), cluster.shards[0].process
    freeze(shard)
    threading.Timer(2, shard.send_signal, [signal.SIGCONT]).start()
    trainer.close()
    assert shard.wait(30) == 0


@pytest.mark.extended
def test_spares_exit_too_even_if_shard_0_dies_at_the_end(job, connect, tmp_path):
    first, *others = by_role([job.serve(shards=2, exit_when_done=True) for _ in range(4)])
    trainers = [connect(job) for _ in range(2)]
    in_threads(lambda i: join_counting(trainers[i], trainers=2).step(ONES), 2)
    first.kill()  # so it never hears that the trainers have finished
    in_threads(lambda i: trainers[i].close(), 2)
    assert [daemon.status for daemon in others] == [0, 0, 0]
    export(job.folder, tmp_path / "model.safetensors")
    assert counts(load_file(tmp_path / "model.safetensors")) == [0, 2]


@pytest.mark.extended
def test_a_successor_does_not_wait_for_trainers_that_have_been(job, connect):
    shard, spare = by_role([job.serve(shards=1, exit_when_done=True) for _ in range(2)])
    early, late = (join_counting(connect(job), mode="async", trainers=2) for _ in range(2))
    early.step(ONES)
    early.close()
    shard.kill()
    with pytest.warns(PServerWarning):
        late.step(ONES)
    late.close()
    assert spare.status == 0


SCRIPT = """
import sys
from pserver_optimizers import Sum
from trainer_client import Client

def train(status=None):
    global ps
    ps = Client(name="script")
    if ps.begin_init_params():
        ps.init_param("n", 0, Sum())
        ps.finish_init_params()
    ps.step({"n": 1})
    return status
"""
README_SCRIPT = """
import torch
from trainer_client.torch import DistributedOptimizer

model = torch.nn.Linear(2, 1)
optimizer = DistributedOptimizer(model, torch.optim.SGD(model.parameters(), lr=0.1))
model(torch.ones(2)).backward()
optimizer.step()
"""


def run_script(group, cluster, source):
    output, environment = [], os.environ | {"PSERVER_ADDRESS": cluster.address}
    return group.start([sys.executable, "-c", source], environment, output.append).wait(90)


def rare(*case):
    return pytest.param(*case, marks=pytest.mark.extended)


@pytest.mark.mostly_extended
@pytest.mark.parametrize(
    ("ending", "succeeds"),
    [
        ("train()", True),
        ("train(); 1 / 0", False),
        rare("sys.exit(train())", True),
        rare("train()\nwith ps: sys.exit(0)", True),
        rare("sys.exit(train(3))", False),
        rare("raise SystemExit(train(3))", False),
        rare("train()\ntry: sys.exit()\nfinally: raise KeyboardInterrupt", False),
    ],
)
def test_a_script_that_never_closes_finishes_if_it_succeeds(start_cluster, group, ending, succeeds):
    cluster = start_cluster(1, exit_when_done=True)
    assert (run_script(group, cluster, SCRIPT + ending) == 0) == succeeds
    goodbyes = wait_for(lambda: re.findall("'script' (finished|left)", cluster.log(0)))
    assert goodbyes == ["finished" if succeeds else "left"]
    assert not succeeds or cluster.shards[0].process.wait(30) == 0


COLLECTS_GARBAGE = """
import _thread, gc, sys, threading
from trainer_client.membership.script_end import ScriptEnd

def start_thread(*_):  # as a finaliser may, or another thread while a finaliser waits
    _thread.start_new_thread(int, ())

for _ in range(20):
    threading.Thread(target=threading.Event().wait, daemon=True).start()
gc.callbacks.append(start_thread)
gc.set_threshold(1)
ScriptEnd()
gc.callbacks.clear()
assert gc.isenabled()
gc.disable()
ScriptEnd()
assert not gc.isenabled()
"""


def test_watching_for_the_end_survives_a_garbage_collection():
    subprocess.run([sys.executable, "-c", COLLECTS_GARBAGE], timeout=30, check=True)


@pytest.mark.extended
def test_the_script_in_the_readme_ends_the_job(start_cluster, group, tmp_path):
    cluster = start_cluster(2, exit_when_done=True, checkpoint_dir=tmp_path)
    assert run_script(group, cluster, README_SCRIPT + "1 / 0") == 1
    assert run_script(group, cluster, README_SCRIPT) == 0
    assert [shard.process.wait(30) for shard in cluster.shards] == [0, 0]
    assert CheckpointDir(tmp_path).choose().manifest.version == 2
