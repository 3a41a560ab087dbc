"""`pserver resize`, which takes its daemons from etcd's spares."""

import pytest

from tests.support.copies import protected
from tests.support.daemons import ONES, command, counts, join_counting, ready
from tests.support.harness import wait_for
from tests.system.resizing.counting import Counting

pytestmark = pytest.mark.filterwarnings("error::trainer_client.PServerWarning")


def resize(job, shards):
    result = command("resize", job.address, "--shards", shards)
    return result.returncode, result.stdout + result.stderr


@pytest.mark.extended
@pytest.mark.parametrize("backups", [0, 1])
def test_spares_take_new_places_and_retired_shards_become_spares(job, connect, backups):
    copies = 1 + backups
    daemons = ready(*[job.serve(shards=2, backups=backups) for _ in range(3 * copies)])
    reader = connect(job)

    def await_spares(shards):
        wait_for(lambda: len(reader.status()["spares"]) == (3 - shards) * copies)
        assert len(protected(reader, backups)) == shards

    with Counting([connect(job) for _ in range(2)], "sync") as counting:
        await_spares(2)
        status, text = resize(job, 4)
        assert (
            status == 1
            and f"too few spares: {copies}, where the new shards need {2 * copies}" in text
        )
        for shards in 3, 1, 2:
            status, text = resize(job, shards)
            assert status == 0 and text.startswith(f"the job has {shards} shard"), text
            assert "saved in checkpoint-" in text
            counting.await_steps(3)
            await_spares(shards)
    counting.check(connect(job))
    assert not any("ERROR" in line and "4 shards" not in line for d in daemons for line in d.output)


@pytest.mark.extended
def test_the_layout_overrides_the_flag_and_outlasts_the_loss_of_etcds_data(job, connect, etcd):
    daemons = ready(*[job.serve(shards=1) for _ in range(2)])
    with join_counting(connect(job)) as ps:
        wait_for(lambda: ps.status()["spares"])
        assert resize(job, 2)[0] == 0
        ps.step(ONES)
    etcd.call("kv/deleterange", key=f"/{job.name}/", range_end=f"/{job.name}0")
    wait_for(lambda: etcd.get(f"/{job.name}/ps_layout") and etcd.get(f"/{job.name}/ps/1"))
    assert etcd.get(f"/{job.name}/ps_desired") == "2"
    for daemon in daemons:
        daemon.process.terminate()
    assert [daemon.status for daemon in daemons] == [0, 0]
    ready(*[job.serve(shards=1) for _ in range(2)])
    ps = join_counting(connect(job))
    assert counts(ps.step(ONES)) == [2, 2] and len(ps.status()["shards"]) == 2


def test_without_etcd_the_command_says_what_to_do():
    result = command("resize", "127.0.0.1:1", "--shards", 2)
    assert result.returncode == 2 and "LocalCluster.resize" in result.stderr
