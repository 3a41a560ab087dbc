"""Loading tables under readers, and serving a model from a LocalCopy."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from pserver import LocalCopy
from pserver.checkpoints.restore import export
from pserver_optimizers import SGD, Sum
from tests.support.harness import in_threads, join, wait_for
from tests.support.tables import follow, ones, rows_of, total
from trainer_client import DeadlineError, FileError, PServerWarning, StateError
from trainer_client.operations.table_files import SavedTable

IDS = np.arange(1000)
TIGHT = 30_000  # bytes: a shard's 500 rows of 40 fit once, but not twice


def model_file(path, value, **others):
    save_file({"t/ids": IDS, "t/values": np.full((len(IDS), 2), value, np.float32), **others}, path)
    return path


@pytest.fixture
def interrupt(monkeypatch):
    """interrupt(function): the next load calls it after the shards have half of the rows."""
    batches = SavedTable.batches

    def interrupt(function):
        passes = iter([None, function])  # the first pass only checks the file

        def halves(table):
            function, (ids, values) = next(passes, None), *batches(table)
            yield ids[:500], values[:500]
            function and function()
            yield ids[500:], values[500:]

        monkeypatch.setattr(SavedTable, "batches", halves)

    return interrupt


def loaded_job(cluster, connect):
    ps = join(connect(cluster), {}, mode="async")
    ps.init_table("t", 2, Sum())
    ps.set_rows("t", *ones(IDS, 2))
    return ps, connect(cluster)


def test_readers_get_the_old_rows_until_a_load_ends(start_cluster, connect, tmp_path, interrupt):
    ps, reader = loaded_job(start_cluster(2), connect)
    seen, cursor = [], follow({}, reader.scan_rows("t")).cursor
    size = total(ps, "t", "bytes")
    interrupt(lambda: seen.extend([reader.get_rows("t", IDS), reader.get_rows("t", [-1])]))
    assert ps.load_model(model_file(tmp_path / "model", 2)) == ([], [])
    assert (seen[0] == 1).all() and rows_of(reader, "t") == dict.fromkeys(IDS.tolist(), 2)
    assert reader.scan_rows("t", since=cursor).whole
    assert sum(shard["memory_bytes"] for shard in ps.status()["shards"]) == size


@pytest.mark.extended
@pytest.mark.parametrize("create", [False, True])
def test_readers_wait_if_both_versions_do_not_fit(
    start_cluster, connect, tmp_path, interrupt, create
):
    cluster = start_cluster(2, max_memory=TIGHT, checkpoint_dir=tmp_path / "job")
    (ps, reader), waiting = loaded_job(cluster, connect), []

    def read():
        with pytest.raises(DeadlineError):
            connect(cluster, timeout=0.5).get_rows("t", IDS, create=create)
        waiting.append(pool.submit(reader.get_rows, "t", IDS, create=create))
        with pytest.raises(StateError, match="table t has no rows"):
            connect(cluster).save_checkpoint()

    with ThreadPoolExecutor(1) as pool:
        interrupt(read)
        ps.load_model(model_file(tmp_path / "model", 2))
        assert (waiting[0].result() == 2).all()
    ps.save_checkpoint()


@pytest.mark.extended
@pytest.mark.parametrize("memory", ["1M", TIGHT])
def test_a_load_that_is_cut_short_leaves_the_old_rows_or_an_error(
    start_cluster, connect, tmp_path, interrupt, memory
):
    ps, reader = loaded_job(start_cluster(2, max_memory=memory, lease=1), connect)
    size = total(ps, "t", "bytes")
    interrupt(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        ps.load_model(model_file(tmp_path / "model", 2))
    if memory == TIGHT:
        with pytest.raises(StateError, match="call load_model again"):
            reader.get_rows("t", IDS)
    else:
        wait_for(lambda: sum(shard["memory_bytes"] for shard in ps.status()["shards"]) == size)
        assert (reader.get_rows("t", IDS) == 1).all()
    reader.load_model(tmp_path / "model")
    assert (ps.get_rows("t", IDS) == 2).all()


@pytest.mark.extended
def test_loads_at_once_take_turns_and_one_wins_on_all_shards(start_cluster, connect, tmp_path):
    cluster = start_cluster(3)
    ps, _ = loaded_job(cluster, connect)
    files = [model_file(tmp_path / str(value), value) for value in range(2, 6)]
    in_threads(lambda n: connect(cluster).load_model(files[n]), len(files))
    assert set(ps.get_rows("t", IDS).flat) in [{2}, {3}, {4}, {5}]


@pytest.mark.extended
def test_a_load_that_is_not_strict_takes_what_matches(start_cluster, connect, tmp_path):
    ps = join(connect(start_cluster(2)), {"w": np.zeros(2), "head": np.zeros(1)}, mode="async")
    for name in ("t", "kept"):
        ps.init_table(name, 2, None)
        ps.set_rows(name, *ones([-5], 2))
    others = {"w": np.ones(2), "old": np.ones(1), "u/ids": IDS, "u/values": np.ones((1000, 1))}
    path = model_file(tmp_path / "model", 2, **others)
    with pytest.raises(KeyError, match="does not exist"):
        ps.load_model(path)
    left = ps.load_model(path, strict=False)
    assert (left.missing, sorted(left.unexpected)) == (["head", "kept"], ["old", "u"])
    assert [each.tolist() for each in ps.get_params().values()] == [[1, 1], [0]]
    assert rows_of(ps, "kept") == {-5: 1} and rows_of(ps, "t") == dict.fromkeys(IDS.tolist(), 2)
    with pytest.raises(ValueError, match="w has shape"):
        ps.load_model(model_file(path, 3, w=np.ones(3)), strict=False)
    assert (ps.get_rows("t", IDS) == 2).all()


@pytest.mark.extended
def test_a_copy_of_a_file_reads_as_the_job_does(start_cluster, connect, tmp_path):
    values = {"w": np.ones((2, 3), np.float16), "n": np.int64(7), "none": np.zeros((0, 2))}
    ps = join(connect(start_cluster(2, checkpoint_dir=tmp_path / "job")), values, mode="async")
    ps.init_table("t", 5, Sum(), init_std=0.3, seed=2**64 - 1)
    ps.init_table("empty", 1, None)
    ps.send_grads({"t": ones(IDS, 5)})
    ps.save_model(tmp_path / "saved"), ps.save_checkpoint()
    export(tmp_path / "job", tmp_path / "exported")
    asked = {"t": np.arange(-500, 1500).reshape(2, -1), "empty": [3]}
    for source in (tmp_path / "saved", str(tmp_path / "exported"), ps):
        copy = LocalCopy(source)
        np.testing.assert_equal(copy.lookup(asked, create=True), ps.lookup(asked, create=False))
        copy.get_params()["w"][:] = 0  # changes only a copy
        np.testing.assert_equal(dict(copy.get_params()), values)
    assert total(ps, "t", "rows") == len(IDS)
    with pytest.raises(KeyError, match="table: u does not exist"):
        copy.get_rows("u", [1])
    with pytest.raises(KeyError, match="parameter: v does not exist"):
        copy.get_params("v")
    with pytest.raises(StateError, match="only a LocalCopy of a Client"):
        LocalCopy(tmp_path / "saved").refresh()
    with pytest.raises(FileError, match="No such file"):
        LocalCopy(tmp_path / "absent")

    save_file(load_file(tmp_path / "saved"), tmp_path / "older")  # without the metadata
    older = LocalCopy(tmp_path / "older")
    with pytest.warns(PServerWarning, match="read as zeros") as caught:
        assert (older.get_rows("t", IDS) == ps.get_rows("t", IDS)).all() and not caught
        assert not older.get_rows("t", [-1]).any() and not older.get_rows("empty", [1]).any()
    assert len(caught) == 1


def test_a_refresh_moves_only_changes_and_follows_new_and_dropped_tables(start_cluster, connect):
    cluster, values = start_cluster(2), {"large": np.zeros(10**6, np.float32), "w": np.zeros(2)}
    ps = join(connect(cluster), values, SGD(1), mode="async")
    ps.init_table("t", 64, Sum())
    ps.get_rows("t", range(20_000))
    copy = LocalCopy(connect(cluster))
    ps.send_grads({"w": np.ones(2), "t": ones(range(10), 64)})
    ps.init_table("new", 1, None)

    def sent():
        ps.get_params([])  # a lane counts a reply just after sending it
        return sum(shard["sent_bytes"] for shard in ps.status()["shards"])

    before = sent()
    assert copy.refresh() == copy.get_params([]).version == 1
    assert sent() - before < 5000
    assert copy.get_params("w")["w"].tolist() == [-1, -1] and copy.get_rows("new", 1).shape == (1,)
    assert (copy.get_rows("t", range(99)) == ps.get_rows("t", range(99))).all()
    ps.drop_table("t"), copy.refresh()
    with pytest.raises(KeyError, match="table: t does not exist"):
        copy.get_rows("t", [1])


@pytest.mark.extended
@pytest.mark.filterwarnings("ignore:shard . at .* restarted")
def test_a_copy_answers_during_refreshes_and_while_shards_are_down(
    start_cluster, connect, tmp_path
):
    cluster, stop = start_cluster(2, checkpoint_dir=tmp_path / "job"), threading.Event()
    ps, _ = loaded_job(cluster, connect)
    copy, seen = LocalCopy(connect(cluster, timeout=2)), set()

    def serve():
        while not stop.wait(0.001):
            seen.update(copy.get_rows("t", IDS).flat)

    with ThreadPoolExecutor(1) as pool:
        serving = pool.submit(serve)
        try:
            for value in range(2, 6):
                ps.load_model(model_file(tmp_path / "model", value)), copy.refresh()
                ps.delete_rows("t", IDS), ps.set_rows("t", *ones(IDS, 2)), copy.refresh()
            ps.save_checkpoint(), ps.send_grads({"t": ones(IDS, 2)}), cluster.kill(1)
            with pytest.raises(DeadlineError):
                copy.refresh()
            assert (copy.get_rows("t", IDS) == 1).all()
        finally:
            stop.set()
        serving.result()
    assert 1 in seen and seen <= {1, 2, 3, 4, 5}
    cluster.restart(1), copy.refresh()
    assert (copy.get_rows("t", IDS) == ps.get_rows("t", IDS)).all()


@pytest.mark.extended
def test_a_cap_that_is_lowered_during_a_load_holds_when_it_ends(
    start_cluster, connect, tmp_path, interrupt
):
    ps, other = loaded_job(start_cluster(2), connect)
    interrupt(lambda: other.alter_table("t", max_rows=100))
    ps.load_model(model_file(tmp_path / "model", 2))
    assert [*rows_of(other, "t").values()] == [2] * 100
