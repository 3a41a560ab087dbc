import signal
import threading

import pytest
from safetensors.numpy import load_file

from pserver.checkpoints.directory import CheckpointDir
from pserver.checkpoints.restore import export
from tests.support.daemons import ONES, by_role, counts, join_counting
from tests.support.harness import freeze, in_threads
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


def test_spares_exit_too_even_if_shard_0_dies_at_the_end(job, connect, tmp_path):
    first, *others = by_role([job.serve(shards=2, exit_when_done=True) for _ in range(4)])
    trainers = [connect(job) for _ in range(2)]
    in_threads(lambda i: join_counting(trainers[i], trainers=2).step(ONES), 2)
    first.kill()  # so it never hears that the trainers have finished
    in_threads(lambda i: trainers[i].close(), 2)
    assert [daemon.status for daemon in others] == [0, 0, 0]
    export(job.folder, tmp_path / "model.safetensors")
    assert counts(load_file(tmp_path / "model.safetensors")) == [0, 2]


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
