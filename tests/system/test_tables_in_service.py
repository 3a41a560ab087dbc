"""Looking up many tables, scanning, deleting, altering, dropping and expiry, on real shards."""

import signal
import time
from datetime import timedelta

import numpy as np
import pytest

from pserver import LocalCopy
from pserver_optimizers import SGD, Adagrad, Adam, Sum
from pserver_proto.lanes.ends import SocketLane
from tests.support.harness import TRANSPORTS, Cluster, freeze, in_threads, join, wait_for
from tests.support.tables import follow, ones, rows_of, total
from trainer_client import Client, ExhaustedError, Rows, StateError

pytestmark = pytest.mark.filterwarnings("ignore:shard . at .* restarted")


@pytest.fixture(scope="module")
def cluster():
    with Cluster(2, device="cpu") as cluster:
        with Client(cluster.address) as ps:
            join(ps, {"count": np.zeros(1, np.int64)}, Sum(), mode="async")
        yield cluster


@pytest.fixture
def ps(cluster, connect):
    """A client of a job with no tables."""
    client = connect(cluster)
    for name in client.status()["shards"][0]["tables"]:
        client.drop_table(name)
    return client


@pytest.mark.mostly_extended
@pytest.mark.parametrize("compression", [None, "bfloat16"])
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_many_tables_at_once_equal_each_alone(ps, cluster, connect, transport, compression):
    ps, rng = (
        connect(cluster, transport=transport, compression=compression),
        np.random.default_rng(0),
    )
    rules = [Adagrad(0.1), Adam(0.1), SGD(0.1), Sum()]
    for k in range(12):
        for twin in "ab":
            ps.init_table(
                f"{twin}{k}", [3, 16, 1][k % 3], rules[k % 4], seed=k, min_count=1 + k % 2
            )
    for size in (7, 0, 30, 9000, 9000, 5):
        ids = {k: rng.integers(0, 5 * size + 1, (rng.integers(1, 3), size)) for k in range(12)}
        found = ps.lookup({f"a{k}": own for k, own in reversed(ids.items())})
        assert list(found) == [f"a{k}" for k in reversed(ids)]
        grads = {k: Rows(ids[k], rng.standard_normal(found[f"a{k}"].shape)) for k in ids}
        for k, own in ids.items():
            np.testing.assert_array_equal(found[f"a{k}"], ps.get_rows(f"b{k}", own), strict=True)
            ps.send_grads({f"b{k}": grads[k]}, settings={"b4": {"lr": 0.3}})
        ps.send_grads({f"a{k}": grads[k] for k in grads}, settings={"a4": {"lr": 0.3}})
    assert all(rows_of(ps, f"a{k}") == rows_of(ps, f"b{k}") != {} for k in range(12))
    assert ps.lookup({}) == {}


def test_a_lookup_and_a_push_of_many_tables_are_one_frame_for_each_shard(ps, monkeypatch):
    names = [f"t{k}" for k in range(40)]
    for k, name in enumerate(names):
        ps.init_table(name, 1 + k % 5, Adagrad())
    ps.send_grads({})
    frames, send = [], SocketLane.send
    monkeypatch.setattr(SocketLane, "send", lambda *frame: frames.append(1) or send(*frame))
    found = ps.lookup(dict.fromkeys(names, range(50)))
    assert len(frames) == 2
    ps.send_grads({name: Rows(range(50), rows) for name, rows in found.items()})
    assert len(frames) == 4


def test_a_bad_table_in_a_batch_is_named_and_nothing_changes(ps):
    for name in "abc":
        ps.init_table(name, 1, Sum(), init_std=0)
    with pytest.raises(KeyError, match="table: d does not exist"):
        ps.lookup({"a": [1], "d": [1]})
    with pytest.raises(ValueError, match=r"ids for table b .*hash_ids"):
        ps.lookup({"a": [1], "b": ["x"]})
    with pytest.raises(ValueError, match="ids must be a dict"):
        ps.lookup([1])
    with pytest.raises(ValueError, match=r"gradient of table b must be finite.* index 1"):
        ps.send_grads({"a": ones([1]), "b": Rows([1, 2], [[1], [np.nan]]), "c": ones([1])})
    assert total(ps, "a", "rows") == 0


@pytest.mark.extended
@pytest.mark.parametrize("max_grad_norm", [None, 1e9])
def test_sync_trainers_may_push_different_tables_in_frames_of_any_size(
    start_cluster, connect, max_grad_norm
):
    cluster, names = start_cluster(2), "abcdef"
    chosen = np.random.default_rng(0).random((3, 25, len(names))) < 0.6

    def train(rank):
        ps = connect(cluster)
        for name in names:
            ps.init_table(name, 1, Sum(), init_std=0)
        join(ps, {}, trainers=3)
        if rank == 0:  # like a client of the first release, it sends a frame for each table
            ps._shards.have = lambda capability: capability != "tables_in_service"
        for own in chosen[rank]:
            grads = {name: ones(range(9)) for name, has in zip(names, own, strict=True) if has}
            assert ps.send_grads(grads, max_grad_norm=max_grad_norm)
        return ps.lookup(dict.fromkeys(names, range(9)))

    for found in in_threads(train, 3):
        assert [set(rows.flat) for rows in found.values()] == [{n} for n in chosen.sum((0, 1))]


def test_a_scan_lists_changes_and_any_client_can_use_its_cursor(ps, cluster, connect):
    ps.init_table("t", 1, Sum(), init_std=0)
    ps.set_rows("t", *ones(range(300_000)))  # several chunks on each shard
    copy = {}
    scan = follow(copy, ps.scan_rows("t"))
    assert scan.whole and copy == dict.fromkeys(range(300_000), 1)
    ps.get_rows("t", range(1000))
    assert not [*ps.scan_rows("t", since=scan.cursor)]
    ps.send_grads({"t": ones([5, 6])})
    ps.delete_rows("t", [[6, 7], [8, -1]])
    ps.get_rows("t", [8, -2])
    later = connect(cluster).scan_rows("t", since=f" {scan.cursor}\r\n")
    assert not later.whole
    with pytest.raises(StateError, match="only once all of its chunks"):
        _ = later.cursor
    removals, *changes = later
    assert sorted(removals.removed) == [6, 7] and removals.values.shape == (0, 1)
    pairs = sorted((i, v[0]) for c in changes for i, v in zip(c.ids, c.values, strict=True))
    assert pairs == [(-2, 0), (5, 2), (8, 0)]
    ps.delete_rows("t", range(290_000))
    assert ps.scan_rows("t", since=later.cursor.encode()).whole


def test_a_scan_is_outdated_by_a_new_table_of_another_width(ps):
    ps.init_table("t", 1, Sum())
    ps.set_rows("t", *ones(range(9)))
    scan = ps.scan_rows("t")
    ps.drop_table("t"), ps.init_table("t", 2, Sum())
    with pytest.raises(StateError, match="during the scan; scan it again"):
        next(scan)


def test_none_lifts_min_count(ps):
    ps.init_table("t", 1, Sum(), init_std=0, min_count=5)
    ps.alter_table("t", min_count=None)
    ps.send_grads({"t": ones([7])})
    assert rows_of(ps, "t") == {7: 1}


def test_a_bad_cursor_is_named(ps, start_cluster, connect):
    other = join(connect(start_cluster(2)), {})
    cursors = {}
    for client, name in [(ps, "t"), (ps, "u"), (other, "t")]:
        client.init_table(name, 1, None)
        cursors[client, name] = follow({}, client.scan_rows(name)).cursor
    good = cursors[ps, "t"]
    flipped = good[:20] + "AB"[good[20] == "A"] + good[21:]
    for bad in (
        "",
        "x",
        good[:-1],
        good[4:],
        good + "A",
        flipped,
        "é",
        5,
        b"\xff",
        ps.scan_rows("t"),
    ):
        with pytest.raises(ValueError, match="is not a cursor"):
            ps.scan_rows("t", since=bad)
    with pytest.raises(ValueError, match="from another table than t"):
        ps.scan_rows("t", since=cursors[ps, "u"])
    with pytest.raises(ValueError, match="from another job"):
        ps.scan_rows("t", since=cursors[other, "t"])
    with pytest.raises(KeyError, match="table: v does not exist"):
        ps.scan_rows("v")


def test_a_deleted_id_starts_again_with_no_state_and_no_count(ps):
    ps.init_table("t", 1, Adagrad(1), min_count=2)
    first = ps.get_rows("t", [1, 2])
    for ids in ([1], [1], [1, 2]):
        ps.send_grads({"t": ones(ids)})
    ps.delete_rows("t", [1, 2])
    for moved in (0, 1):
        ps.send_grads({"t": ones([1, 2])})
        np.testing.assert_allclose(ps.get_rows("t", [1, 2]), first - moved, atol=1e-6)


def test_a_dropped_table_stays_gone_until_init_table(ps, cluster, connect):
    stale, before = connect(cluster), ps.status()["shards"][0]["memory_bytes"]
    stale.init_table("t", 1, Sum(), init_std=0)
    stale.send_grads({"t": ones(range(99))})
    scan, count = follow({}, stale.scan_rows("t")), ps.get_params()["count"]
    ps.drop_table("t")
    assert ps.status()["shards"][0]["memory_bytes"] == before
    for call in (
        lambda client: client.send_grads({"count": [1], "t": ones([1])}),
        lambda client: client.get_rows("t", [1]),
        lambda client: client.set_rows("t", *ones([1])),
        lambda client: client.delete_rows("t", [1]),
        lambda client: client.scan_rows("t"),
        lambda client: client.alter_table("t", ttl=1),
        lambda client: client.drop_table("t"),
    ):
        stale._tables._known["t"] = scan._spec
        for client in (stale, ps):
            with pytest.raises(KeyError, match="table: t does not exist; it was dropped"):
                call(client)
    assert ps.get_params()["count"] == count
    stale._tables._known["t"] = scan._spec
    ps.init_table("t", 3, None, init_std=0)
    assert stale.get_rows("t", [1]).tolist() == [[0, 0, 0]]
    assert stale.scan_rows("t", since=scan.cursor).whole


def test_alter_table_takes_effect_under_a_trainer_that_knows_the_old_settings(ps, cluster, connect):
    trainer = connect(cluster)
    trainer.init_table("t", 1, Sum(), max_rows=1000)
    trainer.send_grads({"t": ones(range(500))})
    trainer.get_rows("t", range(10))
    ps.alter_table("t", max_rows=100)
    assert total(ps, "t", "evictions") == 400 and rows_of(ps, "t").keys() >= {*range(10)}
    ps.alter_table("t", max_rows=None, min_count=2)
    for rows in (100, 2100):
        trainer.send_grads({"t": ones(range(1000, 3000))})
        assert total(ps, "t", "rows") == rows
    for limits in ({"max_rows": 1000}, {"min_count": 2}):
        connect(cluster).init_table("t", 1, Sum(), **limits)
    with pytest.raises(ValueError, match=r"max_rows=None, not 100;.*alter_table changes that"):
        trainer.init_table("t", 1, Sum(), max_rows=100)
    for bad, message in [
        ({"max_rows": 1}, "at least the number of shards, 2"),
        ({"max_rows": 9, "min_count": 0}, "min_count must be"),
        ({"ttl": -1}, "ttl must be"),
        ({"ttl": "soon"}, "ttl must be"),
        ({"dim": 4}, "but not dim"),
    ]:
        with pytest.raises(ValueError, match=message):
            ps.alter_table("t", **bad)
    assert total(ps, "t", "rows") == total(ps, "t", "admissions") - 400 == 2100


def test_clients_that_alter_at_once_all_take_effect(ps, cluster, connect):
    ps.init_table("t", 1, None)
    settings = {"max_rows": 50, "min_count": 3, "ttl": 900}
    in_threads(lambda n: connect(cluster).alter_table("t", **dict([[*settings.items()][n]])), 3)
    ps.init_table("t", 1, None, **settings)


def test_a_change_that_reached_only_shard_0_is_completed(ps):
    ps.init_table("t", 1, None)
    ps.get_rows("t", range(50))
    ps._tables._define(ps._tables.find("t").dropped(), 1)
    ps.init_table("t", 1, None)
    assert rows_of(ps, "t") == {}


def test_alter_table_relieves_a_full_shard(start_cluster, connect):
    ps = join(connect(start_cluster(1, max_memory=4000)), {}, mode="async")
    ps.init_table("t", 2, None)  # 40 bytes a row, and 64 under a cap
    ps.get_rows("t", range(100))
    with pytest.raises(ExhaustedError, match="alter_table"):
        ps.get_rows("t", [100])
    with pytest.raises(ExhaustedError, match=r"to 6336 bytes.* a lower max_rows"):
        ps.alter_table("t", max_rows=99)
    ps.alter_table("t", max_rows=62)
    ps.get_rows("t", range(100, 150))
    assert total(ps, "t", "bytes") == ps.status()["shards"][0]["memory_bytes"] == 62 * 64


@pytest.mark.extended
def test_unused_rows_expire_but_not_while_their_shard_is_away(start_cluster, connect, tmp_path):
    cluster = start_cluster(1, checkpoint_dir=tmp_path)
    ps = join(connect(cluster), {}, mode="async")
    ps.init_table("t", 1, Sum(), ttl=timedelta(seconds=1))
    ps.init_table("t", 1, Sum(), ttl="1s")
    started = time.monotonic()
    ps.get_rows("t", [1, 2, 3])

    def only_the_used_row_is_left():
        ps.get_rows("t", [1]), ps.get_rows("t", [2], create=False)
        return rows_of(ps, "t").keys() == {1}

    wait_for(only_the_used_row_is_left)
    assert time.monotonic() - started > 1 and total(ps, "t", "expiries") == 2
    ps.alter_table("t", ttl=4)
    ps.get_rows("t", [1])
    process = cluster.shards[0].process
    freeze(process)
    time.sleep(4)
    process.send_signal(signal.SIGCONT)
    process.terminate()
    assert process.wait() == 0
    cluster.restart(0)
    assert rows_of(ps, "t").keys() == {1}
    wait_for(lambda: not rows_of(ps, "t"))


@pytest.mark.extended
def test_a_table_that_a_rollback_lost_comes_back_at_the_next_call(start_cluster, connect, tmp_path):
    cluster = start_cluster(1, checkpoint_dir=tmp_path / "checkpoints")
    ps = join(connect(cluster), {}, mode="async")
    ps.save_checkpoint()
    ps.init_table("t", 1, Sum(), init_std=0)
    cluster.kill(0)
    cluster.restart(0)
    ps.save_model(tmp_path / "model")  # lists the tables
    with pytest.raises(ValueError, match="must have shape"):
        ps.send_grads({"t": ones([1], dim=2)})
    assert ps.get_rows("t", [1]).tolist() == [[0]]


@pytest.mark.extended
def test_what_a_restart_and_a_rollback_keep(start_cluster, connect, tmp_path):
    cluster = start_cluster(2, checkpoint_dir=tmp_path)
    ps, copy = join(connect(cluster), {}, mode="async"), {}
    for name in ("t", "capped", "dropped", "again"):
        ps.init_table(name, 1, Sum(), init_std=0)
        ps.set_rows(name, *ones(range(100)))
    cursor = follow(copy, ps.scan_rows("t")).cursor
    ps.delete_rows("t", range(10))
    ps.send_grads({"t": ones(range(90, 110))})
    for index in (0, 1, 0):
        cluster.shards[index].process.terminate()
        assert cluster.shards[index].process.wait() == 0
        cluster.restart(index)
        ps.send_grads({})  # tells it of the other shard
    scan = ps.scan_rows("t", since=cursor)
    assert not scan.whole and follow(copy, scan) and copy == rows_of(ps, "t")
    assert sum(len(chunk.ids) for chunk in ps.scan_rows("t", since=cursor)) == 20

    ps.save_checkpoint("before")
    ps.alter_table("capped", max_rows=10)
    ps.drop_table("dropped"), ps.drop_table("again"), ps.init_table("again", 2, None)
    unfinished = ps.scan_rows("t")
    for index in range(2):
        cluster.kill(index)
    in_threads(cluster.restart, 2)
    with pytest.raises(StateError, match="during the scan; scan it again"):
        next(unfinished)
    ps = connect(cluster)
    assert ps.scan_rows("t", since=scan.cursor).whole
    rows = {name: total(ps, name, "rows") for name in ps.status()["shards"][1]["tables"]}
    assert rows == {"t": 100, "capped": 10, "again": 0}
    with pytest.raises(KeyError, match="it was dropped"):
        ps.get_rows("dropped", [1])

    for flags in ({"restore": "before"}, {}):  # going back on purpose undoes them, for good
        for index in range(2):
            cluster.kill(index)
        in_threads(lambda index, flags=flags: cluster.restart(index, **flags), 2)
        assert [len(rows_of(connect(cluster), n)) for n in ("capped", "dropped")] == [100, 100]


@pytest.mark.extended
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.extended) for n in range(1, 6))]
)
def test_a_copy_equals_its_tables_after_any_mix_of_changes(start_cluster, connect, tmp_path, seed):
    """`save_model` lists ids by their hash, and reads no stamp or removal."""
    cluster, rng = start_cluster(2, checkpoint_dir=tmp_path / "job"), np.random.default_rng(seed)
    ps = join(connect(cluster), {"w": np.zeros(3)}, SGD(1), mode="async")
    tables = {"plain": {}, "capped": {"max_rows": 150}, "brief": {"ttl": 0.3, "min_count": 2}}
    for name, limits in tables.items():
        ps.init_table(name, 3, Adagrad(0.1), **limits)
    copy, reader, kinds = LocalCopy(connect(cluster)), connect(cluster), set()

    def ids():
        return rng.integers(0, 600, rng.integers(0, 60))

    def push():
        grads = {name: Rows(own := ids(), rng.standard_normal((len(own), 3))) for name in tables}
        ps.send_grads(grads | {"w": np.ones(3)})

    def alter(name):
        limits = {"max_rows": [None, 40, 300], "ttl": [None, 0.2], "min_count": [1, 2]}
        setting = str(rng.choice([*limits]))
        ps.alter_table(name, **{setting: rng.choice(limits[setting])})

    def restart(how):
        index = int(rng.integers(2))
        cluster.shards[index].process.send_signal(how)
        cluster.shards[index].process.wait()
        cluster.kill(index), cluster.restart(index), push()

    def saved():
        reader.save_model(tmp_path / "model")
        return contents_of(LocalCopy(tmp_path / "model"))

    def contents_of(model):
        held = {name: model._tables[name].table.scan(0, 1) for name in tables}
        rows = {name: model.get_rows(name, np.sort(own)).tolist() for name, own in held.items()}
        return {n: sorted(own) for n, own in held.items()}, rows, model.get_params()["w"].tolist()

    def is_equal_when_quiet():
        before, _, after = saved(), copy.refresh(), saved()
        assert before != after or contents_of(copy) == after
        return before == after  # or else rows have expired meanwhile

    actions = [
        *[lambda _: push()] * 5,
        lambda name: ps.get_rows(name, ids()),
        lambda name: ps.delete_rows(name, ids()),
        lambda name: ps.set_rows(name, own := ids(), rng.standard_normal((len(own), 3))),
        lambda _: copy.refresh(),
        alter,
    ]
    rare = {
        4: lambda: restart(signal.SIGTERM),
        8: ps.save_checkpoint,
        12: lambda: restart(signal.SIGKILL),
        16: lambda: (ps.drop_table("plain"), ps.init_table("plain", 3, Adagrad(0.1))),
        20: lambda: wait_for(lambda: ps.alter_table("brief", ttl=0.1) or not rows_of(ps, "brief")),
    }
    for turn in range(30):
        for _ in range(12):
            actions[rng.integers(len(actions))](str(rng.choice([*tables])))
        rare.get(turn, tuple)()
        kinds.add((turn, reader.scan_rows("plain", since=copy._cursors["plain"]).whole))
        wait_for(is_equal_when_quiet)
    assert {turn for turn, is_whole in kinds if is_whole} == {12, 16}
    assert all(sum(total(ps, name, key) for name in tables) for key in ("evictions", "expiries"))
