"""Checkpoints and model files in a real S3 server."""

import os
import resource
import signal

import numpy as np
import pytest

from pserver import LocalCopy
from pserver.checkpoints.directory import CheckpointDir, FencedError
from pserver.checkpoints.manifest import FileRecord, Manifest, ShardEntry
from pserver_optimizers import Adagrad, Adam
from pserver_proto.files.locations import list_files
from pserver_proto.model.specs import Policy
from tests.support.copies import strike
from tests.support.daemons import ONES, command, counts, join_counting, ready
from tests.support.harness import freeze, in_threads, join, random_arrays, reference_adam
from tests.support.s3_server import BUCKET, S3Server
from tests.support.tables import ones, rows_of
from trainer_client import PServerError, PServerWarning

pytestmark = pytest.mark.s3

SHAPES = {"big": (700_001,), "small/重み": (3, 5)}


def test_a_job_that_is_killed_whole_resumes_on_more_shards(start_cluster, connect, store):
    start, grads = random_arrays(SHAPES, 99), [random_arrays(SHAPES, step) for step in range(6)]
    cluster = start_cluster(2, checkpoint_dir=str(store))
    with join(connect(cluster), start, Adam(lr=0.01)) as ps:
        ps.init_table("t", 1, Adagrad(lr=1), init_std=0)
        for each in grads[:3]:
            ps.send_grads(each | {"t": ones(np.arange(50))})
            ps.save_checkpoint()
    cluster.stop_at_once()
    with pytest.warns(PServerWarning, match="may have lost"):
        ps = join(connect(start_cluster(3, checkpoint_dir=str(store))), {})
        for each in grads[3:]:
            params = ps.step(each | {"t": ones(np.arange(50))})
    for name, expected in reference_adam(start, grads, lr=0.01).items():
        np.testing.assert_allclose(params[name], expected, atol=1e-5)
    moved = -sum(n**-0.5 for n in range(1, 7))
    assert rows_of(ps, "t") == pytest.approx(dict.fromkeys(range(50), moved), abs=1e-5)


@pytest.mark.extended
def test_model_files(start_cluster, connect, store):
    values, cluster = random_arrays(SHAPES, 0), start_cluster(1, checkpoint_dir=str(store))
    ps = join(connect(cluster), values)
    ps.init_table("t", 1, None)
    ps.set_rows("t", *ones([3, 4]))
    ps.save_model(saved := f"{store.parent}/saved/model.safetensors")
    assert ps.save_checkpoint() == ps.status()["shards"][0]["checkpoint"]["name"]
    made = f"{store.parent}/made.safetensors"
    assert command("export", store, made).returncode == 0
    for url in saved, made, f" S3{saved[2:].removesuffix('model.safetensors')}":
        ps.set_params(random_arrays(SHAPES, 1))
        ps.delete_rows("t", [3])
        ps.load_model(url)
        np.testing.assert_equal(dict(ps.get_params()), values)
        assert rows_of(ps, "t") == {3: 1, 4: 1}
    assert LocalCopy(made).get_rows("t", [4]).tolist() == [[1]]
    with pytest.raises(PServerError, match=r"absent.*No such file"):
        ps.load_model(f"{store.parent}/absent")
    with pytest.raises(PServerError, match="No such file or bucket"):
        ps.save_model("s3://mistyped/model.safetensors")
    with pytest.raises(PServerError, match="names a directory"):
        ps.save_model(str(store))


@pytest.mark.extended
@pytest.mark.parametrize(
    ("url", "flags", "variables", "words"),
    [
        ("s3://absent/job", [], {}, "bucket"),
        ("s3://", [], {}, "names no bucket"),
        (f"s3://{BUCKET}/job", [], {"AWS_SECRET_ACCESS_KEY": "wrong"}, "AWS_*"),
        (f"s3://{BUCKET}/job", ["--backups=1"], {}, "--etcd"),
        ("s4://bucket/job", [], {}, "Protocol not known"),
    ],
)
def test_a_store_that_cannot_be_used_is_refused_at_the_start(s3, url, flags, variables, words):
    result = command(
        "serve", "--listen=127.0.0.1:0", f"--checkpoint-dir={url}", *flags, **variables
    )
    assert result.returncode and words in result.stderr and "Traceback" not in result.stderr


@pytest.mark.extended
@pytest.mark.timeout(600)
@pytest.mark.filterwarnings("ignore:.*checkpoints keep failing")
@pytest.mark.parametrize("fault", ["slow", "down", "full"])
def test_training_goes_on_while_the_store_fails(
    start_cluster, connect, group, tmp_path, monkeypatch, fault
):
    server = S3Server(group, tmp_path).start()
    for name, value in server.variables.items():
        monkeypatch.setenv(name, value)
    cluster = start_cluster(2, checkpoint_dir=f"s3://{BUCKET}/job")
    ps, pid, failed = join_counting(connect(cluster, timeout=5)), server.process.pid, []
    saver = connect(cluster, timeout=300)
    ps.step(ONES)
    {
        "slow": lambda: freeze(server.process),
        "down": server.kill,
        "full": lambda: resource.prlimit(pid, resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY)),
    }[fault]()

    def save():
        try:
            with pytest.raises(PServerError, match=f"s3://{BUCKET}/job.*the store has failed"):
                saver.save_checkpoint()
        finally:
            failed.append(True)

    def train():
        params = ps.step(ONES)
        while not failed or params.version <= 2:  # a store that is down can fail within a step
            assert not any(shard["error"] for shard in ps.status()["shards"])
            params = ps.step(ONES)
        return params

    _, params = in_threads(lambda number: (save, train)[number](), 2)
    assert counts(params) == [params.version] * 2 and params.version > 2
    if fault == "slow":
        os.kill(pid, signal.SIGCONT)
    else:
        server.kill()
        server.start()
    saver.save_checkpoint()
    shown = command("inspect", f"s3://{BUCKET}/job", "--verify", "--json")
    assert shown.returncode == 0 and f'"version": {params.version},' in shown.stdout


@pytest.mark.extended
def test_backups_need_no_shared_folder(job, connect, store):
    ready(*[job.serve(shards=1, backups=1, checkpoint_dir=store) for _ in range(2)])
    ps = join_counting(connect(job))
    ps.step(ONES)
    strike(ps, 0)
    assert counts(ps.step(ONES)) == [2, 2]
    assert "manifest.json" in list_files(store / ps.save_checkpoint())


def test_no_checkpoint_takes_a_replaced_daemons_file(store):
    directory, boots = CheckpointDir(store), ["r9-a", "r8-b"]

    def commit(folder, base=None):
        name = base.manifest.files()[0].name if base else folder
        if not base:
            (store / folder / name).write_bytes(b"1")
        entries = [ShardEntry(b, 0, 0, {}, (FileRecord(name, 1, xxh3="0"),)) for b in boots]
        return directory.commit(folder, Manifest("job", Policy(), False, {}, entries), "", base)

    first = commit(directory.begin(boots[0]))
    second = commit(directory.begin(boots[0]), first)
    directory.prune(keep=1)
    directory.folders.abandon(first.folder.name)  # as a frozen daemon that had chosen that name
    second.require_files()

    (store / (under_way := directory.begin(boots[0])) / "file").write_bytes(b"1")
    directory.sweep(1, "r10-c")  # stops a commit that is already past its check
    with pytest.raises(PServerError, match="was given up"):
        commit(under_way)
    directory.take_over(1, "r10-c")
    with pytest.raises(FencedError, match="shard 1"):
        commit(directory.begin(boots[0]))
    assert directory.newest()[0] == second.folder.name
