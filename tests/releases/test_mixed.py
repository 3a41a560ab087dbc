"""The first release's client on today's shards, and today's client on its shards."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from pserver import LocalCluster
from pserver_optimizers import SGD, DelayedNesterov, Lion
from pserver_proto.errors import StateError
from pserver_proto.release import VERSION
from tests.releases import trainer
from tests.releases.checkout import FIRST_RELEASE, import_path, unpack
from tests.support.copies import protected
from tests.support.daemons import ONES, command, counts, join_counting, ready
from tests.support.harness import ROOT, SHM, in_threads, reference_adam
from tests.support.tables import ones
from tests.trainer_client.torch.loops import assert_same, mlp, train
from trainer_client import PServerWarning
from trainer_client.torch import DistributedOptimizer

pytestmark = pytest.mark.extended


@pytest.fixture(scope="module")
def trees(tmp_path_factory):
    return {"released": unpack(FIRST_RELEASE, tmp_path_factory.mktemp("release")), "today": ROOT}


def run_trainer(tree, *arguments):
    result = subprocess.run(
        [sys.executable, "-P", trainer.__file__, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": import_path(tree)},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("mode", ["sync", "ssp", "async"])
@pytest.mark.parametrize("transport", [SHM, "tcp", "grpc"])  # all that the release has
@pytest.mark.parametrize("clients, shards", [("released", "today"), ("today", "released")])
def test_mixed_releases_train(
    trees, clients, shards, transport, mode, tmp_path, monkeypatch, stack, connect
):
    monkeypatch.setenv("PYTHONPATH", import_path(trees[shards]))
    cluster = stack.enter_context(LocalCluster(device="cpu", checkpoint_dir=tmp_path / "saved"))
    reports = in_threads(
        lambda rank: run_trainer(
            trees[clients], cluster.address, transport, mode, rank, tmp_path / f"{rank}.safetensors"
        ),
        2,
    )
    for report in reports:
        assert report["client"].startswith(str(trees[clients]))
        assert report["errors"] == [None, None] and report["steps"] >= trainer.STEPS
        assert (tmp_path / "saved" / report["checkpoint"] / "manifest.json").exists()
    ps = connect(cluster)
    stated = {"released": "0.1.0", "today": VERSION}[shards]
    assert [shard["release"]["version"] for shard in ps.status()["shards"]] == [stated] * 2
    params = ps.get_params()
    assert (params["count"] == 2 * trainer.STEPS).all() and params["note"] == 7
    assert (ps.get_rows("t", trainer.IDS) == 2 * trainer.STEPS).all()
    assert ps.get_rows("t", 1000).tolist() == [1, 2]
    if mode == "sync":
        means = [
            {"w": (trainer.gradient(0, step) + trainer.gradient(1, step)) / 2}
            for step in range(trainer.STEPS)
        ]
        expected = reference_adam({"w": np.zeros(trainer.VALUES)}, means, lr=0.01)
        np.testing.assert_allclose(params["w"], expected["w"], atol=1e-5)


def test_a_rule_that_the_first_release_lacks_is_refused_by_name(trees, monkeypatch, stack, connect):
    monkeypatch.setenv("PYTHONPATH", import_path(trees["released"]))
    ps = connect(stack.enter_context(LocalCluster(device="cpu")))
    assert ps.begin_init_params()
    rule, refusal = DelayedNesterov(0.7, 0.9, 4), '"delayed_nesterov", which shard 0.* 0.1.0'
    with pytest.raises(StateError, match=refusal):
        ps.init_param("w", np.zeros(1), rule)
    with pytest.raises(StateError, match=refusal):
        ps.init_table("t", 2, rule)
    with pytest.raises(StateError, match='Lion needs the capability "lion"'):
        ps.init_param("w", np.zeros(1), Lion())
    ps.init_param("w", np.zeros(1), SGD(1))
    ps.finish_init_params()
    assert ps.step({"w": np.ones(1)})["w"] == -1


def test_options_that_the_first_release_lacks_are_refused_by_name(
    trees, monkeypatch, stack, connect
):
    monkeypatch.setenv("PYTHONPATH", import_path(trees["released"]))
    cluster = stack.enter_context(LocalCluster(device="cpu"))
    model, reference = mlp(), mlp()
    inner = torch.optim.SGD(model.parameters(), 0.1)
    optimizer = DistributedOptimizer(model, inner, client=connect(cluster), overlap=True)
    with pytest.warns(PServerWarning, match=r'overlap is now off.*"two_phase", which shard 0'):
        train(model, optimizer)
    train(reference, torch.optim.SGD(reference.parameters(), 0.1))
    assert_same(model, reference)
    with pytest.raises(StateError, match=r'max_grad_norm.*"two_phase", which shard 0'):
        optimizer.client.step({}, max_grad_norm=1)
    with pytest.raises(StateError, match='"int8", which shard 0'):
        connect(cluster, compression="int8").step({})


_THROUGH_A_TAKEOVER = """
import os, signal, sys
from pserver_optimizers import Sum
from trainer_client import Client

with Client(sys.argv[1], timeout=60) as ps:
    if ps.begin_init_params():
        ps.init_param("n", 0, Sum())
        ps.finish_init_params()
    ps.step({"n": 1})
    os.kill(int(sys.argv[2]), signal.SIGKILL)
    print(ps.step({"n": 1})["n"])
"""


def test_the_first_releases_client_follows_a_takeover_with_etcd(trees, job, connect):
    def run(address):
        return subprocess.run(
            [sys.executable, "-P", "-c", _THROUGH_A_TAKEOVER, address, str(shard["pid"])],
            env=os.environ | {"PYTHONPATH": import_path(trees["released"])},
            capture_output=True,
            text=True,
            timeout=120,
        )

    ready(*(job.serve(shards=1, backups=1) for _ in range(2)))
    (shard,) = protected(connect(job))
    assert "is a backup of shard 0" in run(shard["backups"][0]["address"]).stderr
    result = run(job.address)
    assert result.stdout == "2\n" and "restarted" in result.stderr, result.stderr


def test_a_folder_of_the_first_release_goes_on(trees, tmp_path, monkeypatch, connect):
    root, one = tmp_path / "saved", {"count": np.ones(trainer.VALUES, np.int64)}
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", import_path(trees["released"]))
        with LocalCluster(device="cpu", checkpoint_dir=root) as cluster:
            run_trainer(trees["released"], cluster.address, "auto", "async", 0, tmp_path / "model")
    earlier = {path.name for path in root.glob("checkpoint-*")}
    for step in range(1, 3):
        with LocalCluster(device="cpu", checkpoint_dir=root) as cluster, connect(cluster) as ps:
            for _ in range(2):
                params = ps.step(one | {"t": ones(trainer.IDS, 2)})
                ps.save_checkpoint()
            assert (params["count"] == trainer.STEPS + 2 * step).all()
            assert (ps.get_rows("t", trainer.IDS) == trainer.STEPS + 2 * step).all()
    assert earlier and earlier.isdisjoint(path.name for path in root.glob("checkpoint-*"))
    assert command("inspect", root, "--verify").returncode == 0


_ACROSS_A_RESIZE = """
import sys
import numpy as np
from trainer_client import Client, PServerError

with Client(sys.argv[1], timeout=60, transport=sys.argv[2]) as ps:
    one = {"count": np.ones(131_073, np.int64)}
    ps.step(one)
    print(flush=True), input()
    for call in (lambda: ps.step(one), ps.get_params, lambda: ps.set_params(one)):
        try:
            call()
        except PServerError as error:
            print(error)
"""


@pytest.mark.parametrize("transport", ["auto", "grpc"])
def test_the_first_releases_client_is_told_of_a_resize(trees, start_cluster, connect, transport):
    cluster = start_cluster(2)
    ps = join_counting(connect(cluster), mode="async")
    with subprocess.Popen(
        [sys.executable, "-P", "-c", _ACROSS_A_RESIZE, cluster.address, transport],
        env=os.environ | {"PYTHONPATH": import_path(trees["released"])},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as released:
        released.stdout.readline()
        cluster.resize(3)
        errors = released.communicate("\n", timeout=120)[0].splitlines()
    assert len(errors) == 3 and all("has been resized to 3 shards" in error for error in errors)
    assert counts(ps.step(ONES)) == [2, 2]
