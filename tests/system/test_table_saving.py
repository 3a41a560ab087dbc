"""Tables in checkpoints and in model files, on real shards."""

import json
import shutil
import threading
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file, save_file

from pserver.checkpoints.manifest import DamagedError, Manifest
from pserver.checkpoints.restore import export
from pserver_optimizers import Adam, Sum
from pserver_proto.model.placement import shards_of_rows
from tests.support.harness import Cluster, join
from tests.support.tables import ones
from trainer_client import Client, ExhaustedError, PServerWarning, Rows

KEYS = np.random.default_rng(0).integers(-(2**63), 2**63 - 1, 150_000)


def declare(ps):
    ps.init_table("items", 4, Adam(lr=0.1))
    ps.init_table("capped", 1, Sum(), init_std=0, max_rows=300)
    ps.init_table("rare", 1, Sum(), init_std=0, min_count=3)
    ps.init_table("empty", 3, None)


def train(ps, steps):
    for step in steps:
        rng = np.random.default_rng(step)
        ids = KEYS[rng.integers(0, 2000, 500)]
        ps.send_grads(
            {
                "w": np.ones(2),
                "items": Rows(ids, ps.get_rows("items", ids) - rng.standard_normal((500, 4))),
                "capped": Rows(1000 - 20 * step - np.arange(20), np.ones((20, 1))),
                "rare": Rows(ids, np.ones((500, 1))),
            }
        )


def contents(path):
    """A model file, read by the safetensors library, with each table's rows in order of id."""
    tensors = load_file(path)
    for name in [name.removesuffix("/ids") for name in tensors if name.endswith("/ids")]:
        order = np.argsort(tensors[f"{name}/ids"])
        for column in ("ids", "values"):
            tensors[f"{name}/{column}"] = tensors[f"{name}/{column}"][order]
    return tensors


def assert_same(found, expected, but=()):
    assert found.keys() == expected.keys()
    for name in expected:
        if name.partition("/")[0] not in but:
            np.testing.assert_array_equal(found[name], expected[name], name, strict=True)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Two shards that saved all that they had at step 20, and a model file again at step 25."""
    folder = tmp_path_factory.mktemp("job")
    root = folder / "checkpoints"
    with Cluster(2, device="cpu", checkpoint_dir=root) as cluster, Client(cluster.address) as ps:
        join(ps, {"w": np.zeros(2, np.float32)}, Sum())
        declare(ps)
        ps.get_rows("items", KEYS)
        train(ps, range(20))
        ps.get_rows("capped", [750])  # it is old, but has now been used last
        checkpoint = root / ps.save_checkpoint("middle")
        ps.save_model(folder / "middle")
        rows = ps.get_rows("items", np.sort(KEYS), create=False)
        train(ps, range(20, 25))
        ps.save_model(folder / "end")
        yield SimpleNamespace(ps=ps, folder=folder, checkpoint=checkpoint, rows=rows)


@pytest.mark.extended
def test_a_model_file_and_an_export_hold_the_ids_and_values(job, tmp_path):
    saved = contents(job.folder / "middle")
    assert (saved["items/ids"] == np.sort(KEYS)).all() and (saved["items/values"] == job.rows).all()
    assert saved["capped/ids"].shape == (300,) and saved["empty/values"].shape == (0, 3)
    export(job.checkpoint, tmp_path / "exported")
    assert_same(contents(tmp_path / "exported"), saved)


@pytest.mark.extended
@pytest.mark.parametrize("shards", [1, 2, 3])
def test_training_goes_on_from_a_checkpoint_as_if_never_stopped(
    job, start_cluster, connect, tmp_path, shards
):
    shutil.copytree(job.checkpoint, tmp_path / job.checkpoint.name)
    ps = join(connect(start_cluster(shards, checkpoint_dir=tmp_path)), {})
    ps.save_model(tmp_path / "middle")
    train(ps, range(20, 25))
    declare(ps)
    ps.save_model(tmp_path / "end")
    # Each shard evicts on its own, so with another count the edge of what is kept moves a little.
    inexact = () if shards == 2 else ("capped",)
    for moment in ("middle", "end"):
        assert_same(contents(tmp_path / moment), contents(job.folder / moment), but=inexact)
    kept = set(contents(tmp_path / "end")["capped/ids"].tolist())
    assert len(kept) == 300 and kept >= {*range(501, 740), 750} and max(kept) < 860


def test_load_model_replaces_all_rows(job, tmp_path):
    job.ps.set_rows("empty", [1], [[1, 2, 3]])
    job.ps.load_model(job.folder / "middle")
    job.ps.save_model(tmp_path / "again")
    assert_same(contents(tmp_path / "again"), contents(job.folder / "middle"))


@pytest.mark.parametrize(
    "changes, error, message",
    [
        ({"rare/ids": None, "rare/values": None}, ValueError, "lacks these tensors.*rare/ids"),
        ({"new/ids": [1], "new/values": [[1.0]]}, KeyError, "table: new does not exist"),
        ({"rare/ids": [1], "rare/values": [[1.0, 2.0]]}, ValueError, "has a width of 1"),
        ({"rare/ids": [1.0], "rare/values": [[1.0]]}, ValueError, "must be 64-bit integers"),
        ({"rare/ids": [1], "rare/values": [[np.nan]]}, ValueError, "table rare must be finite"),
        ({"capped/ids": range(301), "capped/values": [[1.0]] * 301}, ValueError, "max_rows=300"),
    ],
)
def test_a_file_that_does_not_fit_changes_nothing(job, tmp_path, changes, error, message):
    tensors = {name: array + 1 for name, array in load_file(job.folder / "end").items()} | changes
    save_file({n: np.array(v) for n, v in tensors.items() if v is not None}, tmp_path / "bad")
    job.ps.save_model(tmp_path / "before")
    with pytest.raises(error, match=message):
        job.ps.load_model(tmp_path / "bad")
    job.ps.save_model(tmp_path / "after")
    assert_same(contents(tmp_path / "after"), contents(tmp_path / "before"))


def test_a_damaged_file_of_rows_is_named(job, tmp_path):
    folder = shutil.copytree(job.checkpoint, tmp_path / job.checkpoint.name)
    (path,) = folder.glob("rows-1-*")
    path.write_bytes(path.read_bytes()[:-1] + b"\x55")
    with pytest.raises(DamagedError, match=f"{path.name} does not match its checksum"):
        export(folder, tmp_path / "exported")


@pytest.mark.extended
def test_saves_during_training_are_whole_and_a_killed_shard_comes_back(
    start_cluster, connect, tmp_path
):
    root = tmp_path / "checkpoints"
    root.mkdir()
    cluster, ids = start_cluster(2, checkpoint_dir=root), KEYS[:40_000]
    ps, saver = connect(cluster), connect(cluster)
    assert ps.begin_init_params()
    ps.init_table("t", 64, Sum(), init_std=0)
    ps.init_table("churn", 1, Sum(), max_rows=200_000)
    fresh = {"churn/ids": np.arange(150_000), "churn/values": np.ones((150_000, 1))}
    save_file({"t/ids": ids, "t/values": np.zeros((len(ids), 64))} | fresh, tmp_path / "start")
    ps.load_model(tmp_path / "start")
    ps.finish_init_params()
    ones, begun, stop = np.ones((len(ids), 64), np.float32), threading.Event(), threading.Event()

    def keep_training():
        rng = np.random.default_rng(0)
        while not stop.is_set():
            ps.get_rows("churn", rng.integers(0, 400_000, 100_000))
            ps.send_grads({"t": Rows(ids, ones)})
            begun.set()

    trainer = threading.Thread(target=keep_training)
    trainer.start()
    try:
        assert begun.wait(60)
        checkpoint = root / saver.save_checkpoint()
        saver.save_model(tmp_path / "live")
    finally:
        stop.set()
        trainer.join()
    churned = load_file(tmp_path / "live")["churn/ids"]
    assert len(np.unique(churned)) == len(churned) > 150_000
    version = export(checkpoint, tmp_path / "exported").manifest.version
    assert version > 0 and (load_file(tmp_path / "exported")["t/values"] == version).all()

    ps.init_table("late", 1, Sum(), init_std=0)
    ps.set_rows("late", range(100), np.ones((100, 1)))
    cluster.kill(0)
    cluster.restart(0)
    with pytest.raises(ValueError, match="table late exists with dim=1"):
        saver.init_table("late", 2, Sum(), init_std=0)
    with pytest.warns(PServerWarning, match="restarted from a checkpoint"):
        ps.send_grads({"late": Rows(range(100), np.ones((100, 1)))})
    assert set(ps.get_rows("late", range(100)).ravel()) == {1, 2}
    assert ps.get_rows("t", ids).min() == version


def test_a_job_with_no_table_loads_no_numba_and_saves_no_trace_of_one(
    start_cluster, connect, tmp_path
):
    cluster = start_cluster(1, checkpoint_dir=tmp_path)
    ps = join(connect(cluster), {"t/ids": np.ones(2)})
    folder = tmp_path / ps.save_checkpoint()
    ps.save_model(tmp_path / "model")
    (entry,) = json.loads((folder / "manifest.json").read_text())["checkpoint"]["shards"]
    assert "tables" not in entry and Manifest.read(folder).table_specs() == []

    def maps_numba():
        process = psutil.Process(cluster.shards[0].process.pid)
        return any("/numba/" in mapping.path for mapping in process.memory_maps())

    assert not maps_numba()
    ps.init_table("t", 1, None)
    assert maps_numba()
    with pytest.raises(ValueError, match="table t and parameter t/ids would share a name"):
        ps.save_model(tmp_path / "model")


@pytest.mark.extended
def test_a_full_shard_counts_the_steps_of_all_tables(start_cluster, connect, tmp_path):
    ps = join(
        connect(start_cluster(2, checkpoint_dir=tmp_path, max_memory="20K")), {}, mode="async"
    )
    ps.init_table("a", 2, Adam(0.1))
    ps.init_table("b", 2, Adam(0.2))
    ids = np.arange(4000)
    crowded = ids[shards_of_rows(ids, 2) == 0]
    for _ in range(3):
        with pytest.raises(ExhaustedError):
            ps.send_grads({"a": ones(crowded, 2), "b": ones(ids[:8], 2)})
    shards = Manifest.read(tmp_path / ps.save_checkpoint()).shards
    assert [[table.steps for table in shard.tables] for shard in shards] == [[3, 3], [3, 3]]
