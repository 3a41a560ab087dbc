"""The checkpoint folder shuts a replaced daemon out, also one that has not heard from etcd."""

import subprocess
import sys

import pytest

from pserver.checkpoints.directory import CheckpointDir, FencedError
from pserver.checkpoints.manifest import FileRecord, Manifest, ShardEntry
from pserver_proto.model.specs import Policy
from tests.support.daemons import ONES, counts, join_counting, ready
from tests.support.harness import ROOT
from trainer_client import PServerError


def manifest(*boots):
    entries = [ShardEntry(boot, 0, 0, {}, (FileRecord("file", 0, xxh3="0"),)) for boot in boots]
    return Manifest("job", Policy(), False, {}, entries)


@pytest.mark.parametrize("index", [0, 1])
def test_no_checkpoint_takes_a_replaced_daemons_file(tmp_path, index):
    store, boots = CheckpointDir(tmp_path), ["r9-a", "r8-b"]
    for shard, boot in enumerate(boots):
        store.take_over(shard, boot)
    store.commit(store.begin(boots[0]), manifest(*boots), "before")
    under_way = store.begin(boots[0])

    store.take_over(index, "r10-c")
    store.sweep(index, "r10-c")  # stops a commit that is already past its check
    with pytest.raises(FileNotFoundError):
        store.commit(under_way, manifest(*boots), "")
    current = ["r10-c" if shard == index else boot for shard, boot in enumerate(boots)]
    later = store.begin(current[0])
    with pytest.raises(FencedError, match=f"shard {index}"):
        store.commit(later, manifest(*boots), "")
    store.take_over(index, boots[index])  # a replaced daemon cannot take its place back
    for late in (lambda: store.sweep(index, boots[index]), lambda: store.begin("r1-a")):
        with pytest.raises(FencedError):
            late()
    assert store.newest()[0] == "checkpoint-000001-before"
    assert store.commit(later, manifest(*current), "").folder.name == "checkpoint-000002"
    store.commit(store.begin("f00"), manifest("f00", "ba5"), "")  # the job goes on without etcd


@pytest.mark.extended
def test_shard_0_exits_when_the_folder_knows_a_successor(job, connect):
    (shard,) = ready(job.serve(shards=1))
    trainer = join_counting(connect(job))
    trainer.step(ONES)
    trainer._shards._timeout = 3
    CheckpointDir(job.folder).take_over(0, "r1000000-c")
    with pytest.raises(PServerError):
        trainer.save_checkpoint()
    assert shard.status == 3 and shard.says("fenced")
    assert CheckpointDir(job.folder).choose().manifest.version == 0

    (successor,) = ready(job.serve())  # its revision is higher, though etcd's are not
    assert "at revision 1000001" in successor.log
    assert counts(connect(job).get_params()) == [0, 0]


FORKING = """
import os, psutil, sys
from tests.support.daemons import ONES, counts, join_counting
from tests.support.harness import wait_for
from trainer_client import Client

def ports():
    return {each.raddr.port for each in psutil.Process().net_connections() if each.raddr}

with Client(sys.argv[1]) as ps:
    join_counting(ps).step(ONES)
    wait_for(lambda: int(sys.argv[2]) in ports())
    if (child := os.fork()) == 0:
        print("child", ports(), flush=True)
        sys.exit()
    print("parent", os.waitpid(child, 0)[1], counts(ps.step(ONES)))
"""


def test_a_forked_child_holds_no_connection_to_etcd(job, etcd):
    ready(job.serve(shards=1))
    command = [sys.executable, "-c", FORKING, job.address, str(etcd.port)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert result.stdout == "child set()\nparent 0 [2, 2]\n", result.stderr
