"""Checkpoints: what they hold, and what is left after crashes, damage and full disks."""

import json
import resource
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

from pserver_optimizers import SGD, Adam, Sum
from pserver_proto.net.addresses import parse_address
from pserver_proto.net.channels import Channel
from pserver_proto.net.credentials import Credentials
from pserver_proto.service_pb2 import OpenLaneRequest
from tests.support.harness import Cluster, join, random_arrays, shard_status, wait_for
from tests.support.systems import linux_only
from tests.system.checkpoints.saved import exported, flip_a_bit
from trainer_client import PServerError, PServerWarning

SHAPES = {"big": (700_001,), "rare/重み": (3, 5), "scalar": (), "empty": (0, 2), "half": (200_000,)}
COUNT = {"count": np.zeros(600_000, np.int64)}
ONE = {"count": np.ones(600_000, np.int64)}


def folders(root):
    return sorted(path.name for path in root.iterdir() if path.name != ".daemons")


def train(ps, steps):
    for step in steps:
        grads = random_arrays(SHAPES, seed=step)
        if step % 3:
            del grads["rare/重み"]
        params = ps.step(grads | {"count": step})
    return params


@pytest.mark.extended
def test_restoring_on_1_2_and_5_shards_is_bit_for_bit(start_cluster, connect, tmp_path):
    start = random_arrays(SHAPES, seed=99) | {"count": 0, "mask": np.array([-np.inf, 1])}
    start["half"] = start["half"].astype(ml_dtypes.bfloat16)
    rules = dict.fromkeys(SHAPES, Adam(lr=0.01)) | {"count": Sum(), "scalar": SGD(momentum=0.9)}
    cluster = start_cluster(2, checkpoint_dir=tmp_path / "saved")
    ps = join(connect(cluster), start, rules)
    halfway = train(ps, range(10))
    ps.save_checkpoint("halfway")
    unbroken = train(ps, range(10, 20))
    ps.close()
    for index in range(2):
        cluster.kill(index)

    command = [sys.executable, "-m", "pserver", "export", tmp_path / "saved", tmp_path / "file"]
    subprocess.run(command, check=True)
    assert {n: v.tobytes() for n, v in load_file(tmp_path / "file").items()} == {
        n: v.tobytes() for n, v in halfway.items()
    }
    for shards in (1, 2, 5):
        copy = shutil.copytree(tmp_path / "saved", tmp_path / f"on-{shards}")
        resumed = connect(start_cluster(shards, checkpoint_dir=copy))
        assert not resumed.begin_init_params()
        params = train(resumed, range(10, 20))
        assert (params.version, list(params)) == (20, list(unbroken))
        assert all(params[name].tobytes() == value.tobytes() for name, value in unbroken.items())


def test_checkpoints_taken_while_training_are_each_from_one_round(start_cluster, connect, tmp_path):
    root, stop = tmp_path / "saved", threading.Event()
    cluster = start_cluster(3, checkpoint_dir=root, keep=100)
    trainers = [join(connect(cluster), COUNT, Sum(), trainers=2) for _ in range(2)]

    def push(ps):
        with ps:
            while not stop.is_set():
                ps.send_grads(ONE)

    with ThreadPoolExecutor() as pool:
        pushing, reader, names = [pool.submit(push, ps) for ps in trainers], connect(cluster), []
        try:
            for _ in range(10):
                reader.get_params([], newer_than=reader.get_params([]).version)
                names.append(reader.save_checkpoint())
        finally:
            stop.set()
        assert [future.result() for future in pushing] == [None, None]
    counts = [np.unique(exported(root / name, tmp_path)["count"]).tolist() for name in names]
    assert all(len(count) == 1 and count[0] % 2 == 0 for count in counts), counts
    assert counts == sorted(counts) and counts[0] < counts[-1]


def test_regular_saves_keep_the_newest_and_the_named(start_cluster, connect, tmp_path):
    root = tmp_path / "saved"
    # So often that regular saves meet the first one and the named ones.
    cluster = start_cluster(2, checkpoint_dir=root, checkpoint_every=0.0002, keep=2)
    ps = join(connect(cluster), COUNT, Sum())
    for version in range(1, 5):
        ps.send_grads(ONE)
        wait_for(lambda version=version: f"at version {version}," in cluster.log(0))
        if version < 3:
            assert ps.save_checkpoint("best") == f"checkpoint-00000{2 * version + 1}-best"
    expected = ["checkpoint-000005-best", "checkpoint-000006", "checkpoint-000007"]
    wait_for(lambda: sorted(path.name for path in root.glob("checkpoint-*")) == expected)
    for name in ("../out", "a/b", "/tmp/x", "..", "a\nb", ""):
        with pytest.raises(ValueError, match="name"):
            ps.save_checkpoint(name)
    assert folders(tmp_path) == ["saved"]
    ps.close()
    for index in range(2):  # a folder serves one job at a time
        cluster.kill(index)
    branch = start_cluster(1, checkpoint_dir=root, restore="best")
    assert join(connect(branch), {}).step(ONE).version == 3
    assert connect(branch).save_checkpoint() == "checkpoint-000008"
    branch.kill(0)
    with pytest.raises(PServerError, match="no checkpoint 'worst'"):
        start_cluster(1, checkpoint_dir=root, restore="worst")


@pytest.mark.mostly_extended
@pytest.mark.parametrize("mode", ["sync", "async"])
def test_sigterm_to_all_shards_at_once_loses_no_acknowledged_push(connect, tmp_path, mode):
    acknowledged = []

    def push(ps):
        with suppress(PServerError):
            while True:
                acknowledged.append(ps.send_grads(ONE))

    with ThreadPoolExecutor() as pool:
        with Cluster(3, device="cpu", checkpoint_dir=tmp_path / "saved") as cluster:
            ps = join(connect(cluster), COUNT, Sum(), mode=mode)
            pool.submit(push, ps)
            wait_for(lambda: len(acknowledged) > 5)
        ps.close()
    assert [shard.process.returncode for shard in cluster.shards] == [0, 0, 0]
    count = exported(tmp_path / "saved", tmp_path)["count"]
    assert len(acknowledged) <= count.min() <= count.max() <= len(acknowledged) + 1
    assert mode == "async" or count.min() == count.max()


def test_the_last_checkpoint_waits_for_a_push_that_the_stopping_shard_has_taken(
    start_cluster, connect, tmp_path, monkeypatch
):
    cluster = start_cluster(2, checkpoint_dir=tmp_path / "saved")
    ps = join(connect(cluster), COUNT, Sum(), mode="async")
    ps.get_params()
    stopping, lane, arrives = cluster.shards[0], ps._shards.links[1].lane, threading.Event()
    flush = lane.flush
    monkeypatch.setattr(lane, "flush", lambda: arrives.is_set() and flush())  # a slow link
    with ThreadPoolExecutor() as pool:
        pushing = pool.submit(ps.send_grads, ONE)
        try:
            wait_for(lambda: shard_status(stopping.address).version == 1)
            stopping.process.terminate()
            with suppress(subprocess.TimeoutExpired):  # time to go wrong
                stopping.process.wait(2)
        finally:
            arrives.set()
        assert pushing.result()
    assert stopping.process.wait(30) == 0
    assert (exported(tmp_path / "saved", tmp_path)["count"] == 1).all()


def test_the_last_checkpoint_needs_no_trainer_and_survives_a_strange_address_list(
    connect, stack, tmp_path
):
    root = tmp_path / "saved"
    with Cluster(2, device="cpu", checkpoint_dir=root) as cluster:
        join(connect(cluster), COUNT, Sum()).close()
    with Cluster(2, device="cpu", checkpoint_dir=root) as cluster:
        for shard in cluster.shards:  # as a client behind a tunnel would
            channel = stack.enter_context(
                closing(Channel(parse_address(shard.address), Credentials()))
            )
            channel.call("OpenLane", OpenLaneRequest(addresses=["127.0.0.1:1"] * 2), 10)
        connect(cluster).set_params(ONE)
    assert (exported(root, tmp_path)["count"] == 1).all()


@linux_only("prlimit")
def test_a_full_disk_fails_the_save_and_nothing_else(start_cluster, connect, tmp_path):
    cluster = start_cluster(2, checkpoint_dir=tmp_path)
    ps = join(connect(cluster), COUNT, Sum())
    resource.prlimit(cluster.shards[1].process.pid, resource.RLIMIT_FSIZE, (4096, 4096))
    ps.send_grads(ONE)
    with pytest.raises(PServerError, match="shard 1 of 2 cannot write its checkpoint"):
        ps.save_checkpoint()
    assert ps.step(ONE).version == 2
    cluster.shards[1].process.terminate()
    assert cluster.shards[1].process.wait() == 1
    wait_for(lambda: "the last checkpoint failed" in cluster.log(1))
    assert folders(tmp_path) == ["checkpoint-000001"]


def edit_the_version(path):
    document = json.loads(path.read_text())
    document["checkpoint"]["shards"][0]["version"] += 1
    path.write_text(json.dumps(document))


@pytest.mark.extended
def test_damage_is_named_and_the_previous_checkpoint_is_used(start_cluster, connect, tmp_path):
    ps = join(connect(start_cluster(2, checkpoint_dir=tmp_path / "whole")), COUNT, Sum())
    ps.send_grads(ONE)
    newest, root = ps.save_checkpoint(), tmp_path / "damaged"
    for pattern, damage in [
        ("shard-1-*", flip_a_bit),
        ("shard-0-*", lambda path: path.write_bytes(path.read_bytes()[:-8])),
        ("shard-0-*", lambda path: path.unlink()),
        ("manifest.json", edit_the_version),
        ("manifest.json", lambda path: path.unlink()),
    ]:
        shutil.rmtree(root, ignore_errors=True)
        shutil.copytree(tmp_path / "whole", root, ignore=shutil.ignore_patterns(".daemons"))
        (path,) = (root / newest).glob(pattern)
        damage(path)
        cluster = start_cluster(1, checkpoint_dir=root)
        assert f"WARNING skipping {newest}: {path}" in cluster.log(0)
        with pytest.warns(PServerWarning, match="may have lost"):
            assert (connect(cluster).get_params()["count"] == 0).all()
        cluster.kill(0)
    flip_a_bit(next((root / "checkpoint-000001").glob("shard-0-*")))
    with pytest.raises(PServerError, match=r"no checkpoint in .* is usable.*shard-0-"):
        start_cluster(1, checkpoint_dir=root)


def test_shards_that_do_not_share_their_folder_say_so(start_cluster, connect, tmp_path):
    cluster = start_cluster(2, checkpoint_dir=tmp_path / "a")
    cluster.kill(1)
    cluster.restart(1, checkpoint_dir=tmp_path / "b")
    with pytest.raises(PServerError, match="must share --checkpoint-dir"):
        join(connect(cluster), COUNT, Sum()).save_checkpoint()
