"""Checkpoints that hold only what has changed."""

import shutil

import numpy as np
import psutil
import pytest

from pserver.checkpoints.directory import CheckpointDir
from pserver_optimizers import Adagrad, Adam, Sum
from pserver_proto.files.locations import list_files, size_of
from tests.support.harness import in_threads, join, random_arrays
from tests.support.systems import linux_only
from tests.support.tables import ones, rows_of
from tests.system.checkpoints.saved import chain, exported, flip_a_bit
from trainer_client import PServerWarning, Rows

ROWS, DIM = 40_000, 8
# "cold" and "hot" have different rules, so no slab has blocks of both.
START = {"cold": np.arange(3_000_000, dtype=np.float32), "hot": np.zeros(300_000, np.int64)}
HOT = {"hot": np.ones(300_000, np.int64)}


def begin(client):
    ps = join(client, START, {"hot": Sum()})
    ps.init_table("t", DIM, Sum(), init_std=0)
    ps.set_rows("t", *ones(np.arange(ROWS), DIM))
    return ps


def stop(cluster, ps):
    ps.close()
    cluster.stop_at_once()


def table_of(model):
    return dict(zip(model["t/ids"].tolist(), model["t/values"][:, 0].tolist(), strict=True))


def test_each_of_a_chain_has_the_right_values(start_cluster, connect, root, tmp_path):
    cluster, rng = start_cluster(2, checkpoint_dir=root, keep=2), np.random.default_rng(0)
    ps, rows, lengths = begin(connect(cluster)), dict.fromkeys(range(ROWS), 1.0), []
    for step in range(1, 20):
        pushed, deleted = (np.unique(rng.integers(ROWS + 500, size=n)) for n in (200, 50))
        ps.send_grads(HOT | {"t": ones(pushed, DIM)})
        ps.delete_rows("t", deleted)
        rows |= {id_: rows.get(id_, 0) + 1 for id_ in pushed.tolist()}
        for id_ in deleted.tolist():
            rows.pop(id_, None)
        model = exported(folder := root / ps.save_checkpoint(), tmp_path)
        assert table_of(model) == rows and len(model["t/ids"]) == len(rows)
        assert (model["hot"] == step).all() and (model["cold"] == START["cold"]).all()
        whole, *increments = map(size_of, chain(folder, 1, "rows"))
        assert all(size < whole / 50 for size in increments)
        lengths.append((len(increments), len(chain(folder, 1, "dense"))))
    assert max(lengths) == (14, 2) and lengths[15] == (0, 1)  # with the first checkpoint, 16

    kept = [root / item.folder for item in CheckpointDir(root).listed()]
    needed = {
        p.name for f in kept for i in (0, 1) for k in ("dense", "rows") for p in chain(f, i, k)
    }
    stored = root.rglob("*") if hasattr(root, "rglob") else map(root.__truediv__, list_files(root))
    assert len(kept) == 2 and {p.name for p in stored if p.suffix == ".safetensors"} == needed
    stop(cluster, ps)
    with pytest.warns(PServerWarning, match="may have lost"):
        assert rows_of(connect(start_cluster(3, checkpoint_dir=root)), "t") == rows


@pytest.mark.extended
@pytest.mark.parametrize("shards", [2, 3])
@pytest.mark.filterwarnings("ignore:.*may have lost")
def test_training_goes_on_from_a_chain_bit_for_bit(start_cluster, connect, tmp_path, shards):
    """With admission and eviction, whose state a chain must have too."""
    shapes = {"often": (1000,), "never": (900_000,)}

    def train(ps, steps):
        for step in steps:
            rng = np.random.default_rng(step)
            ids = np.unique(rng.integers(30_000, size=25_000 if step < 2 else 300))
            rows = Rows(ids, rng.standard_normal((len(ids), DIM), np.float32))
            ps.send_grads(random_arrays({"often": (1000,)}, step) | {"a": rows, "b": rows})
            folder = ps.save_checkpoint()
        return folder

    def state(ps, tables):
        return ps.get_state(), dict(ps.get_params()), [rows_of(ps, name) for name in tables]

    root = tmp_path / "saved"
    ps = connect(start_cluster(2, checkpoint_dir=root))
    join(ps, random_arrays(shapes, 0), {"often": Adam(), "never": Adagrad()})
    ps.init_table("a", DIM, Adam(), min_count=2, seed=1)
    ps.init_table("b", DIM, Adagrad(), max_rows=10_000, seed=1)
    folder = train(ps, range(8))
    assert len(chain(root / folder, 0, "rows")) > 2
    shutil.copytree(root / folder, tmp_path / "alone" / folder)
    resumed = join(connect(start_cluster(shards, checkpoint_dir=tmp_path / "alone")), {})
    for each in ps, resumed:
        train(each, range(8, 14))
    tables = "ab" if shards == 2 else "a"  # each shard evicts on its own
    np.testing.assert_equal(state(resumed, tables), state(ps, tables))


@pytest.mark.extended
def test_a_named_checkpoint_opens_alone(start_cluster, connect, root, tmp_path):
    ps = begin(connect(start_cluster(2, checkpoint_dir=root)))
    ps.save_checkpoint()
    ps.send_grads(HOT | {"t": ones([7], DIM)})
    folder = root / ps.save_checkpoint("best")
    (copy := tmp_path / "elsewhere").mkdir()
    for name in list_files(folder):
        (copy / name).write_bytes((folder / name).read_bytes())
    model = exported(copy, tmp_path)
    assert table_of(model) == dict.fromkeys(range(ROWS), 1) | {7: 2} and (model["hot"] == 1).all()


def save_three(ps):
    folders = []
    for _ in range(3):
        ps.send_grads(HOT | {"t": ones(np.arange(100), DIM)})
        folders.append(ps.save_checkpoint())
    return folders


@pytest.mark.parametrize(
    "order", ["damaged last", pytest.param("at once", marks=pytest.mark.extended)]
)
@pytest.mark.filterwarnings("ignore:.*may have lost")
def test_all_shards_go_back_to_before_a_damaged_link(start_cluster, connect, root, order):
    cluster = start_cluster(2, checkpoint_dir=root)
    with begin(connect(cluster)) as ps:
        folders = save_three(ps)
    flip_a_bit(link := chain(root / folders[2], 1, "rows")[1])
    for index in range(2):
        cluster.kill(index)
    if order == "at once":
        in_threads(cluster.restart, 2)
    else:
        cluster.restart(0)
        assert f"restored {folders[2]}" in cluster.log(0)
        cluster.restart(1)
    ps = join(connect(cluster), {})
    assert (ps.step(HOT)["hot"] == 2).all()
    assert (ps.get_rows("t", np.arange(100)) == 2).all()
    for index in range(2):
        assert f"{link.name} does not match its checksum" in cluster.log(index)


@pytest.mark.extended
@linux_only("counts of the bytes that a process reads")
def test_a_shard_reads_only_its_own_files(start_cluster, connect, tmp_path):
    cluster = start_cluster(3, checkpoint_dir=tmp_path)
    with join(connect(cluster), {"w": np.zeros(6_000_000)}) as ps:
        folder = tmp_path / ps.save_checkpoint()
    cluster.kill(1)
    cluster.restart(1, checkpoint_dir=tmp_path / "empty")
    to_start = psutil.Process(cluster.shards[1].process.pid).io_counters().read_chars
    cluster.kill(1)
    cluster.restart(1)
    read = psutil.Process(cluster.shards[1].process.pid).io_counters().read_chars - to_start
    assert read == pytest.approx(sum(map(size_of, chain(folder, 1, "dense"))), rel=0.1)
