"""Real daemons with backups: what a shard holds is the same after a takeover as with none."""

import os
import signal
import threading
from contextlib import suppress

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

from pserver import LocalCopy
from pserver.checkpoints.restore import export
from pserver_optimizers import SGD, Adagrad, Adam, Sum
from tests.support.copies import protected, strike
from tests.support.daemons import ONES, counts, join_counting
from tests.support.harness import in_threads, join, random_arrays, wait_for
from tests.support.tables import follow, ones, rows_of, total
from tests.system.test_table_loads import IDS, TIGHT, interrupt, model_file  # noqa: F401
from trainer_client import ExhaustedError, Rows, adapters

pytestmark = pytest.mark.filterwarnings("error::trainer_client.PServerWarning")

SHAPES = {"big": (700, 1000), "small": (3, 5)}


def adam_run(cluster, connect, disturb, compression=None, **options):
    """Two sync trainers. `disturb(step, client)` runs in a thread, so that it meets a push."""
    steps, observer = 24, connect(cluster)

    def train(rank):
        ps = connect(cluster, compression=compression, name=f"t{rank}")
        ps._rank = rank
        ps.init_table("t", 4, Adam(lr=0.1), max_rows=300, min_count=2)
        values = random_arrays(SHAPES, 0) | {"half": np.ones(9, ml_dtypes.bfloat16)}
        join(ps, values, Adam(lr=0.01), trainers=2)
        for step in range(steps):
            rng = np.random.default_rng([rank, step])
            grads = random_arrays(SHAPES | {"half": (9,)}, [rank, step])
            grads["t"] = Rows(rng.integers(0, 500, 200), rng.random((200, 4)))
            striking = rank == 0 and disturb(step, observer)
            held = ps.step(grads, weight=rank + 1.5, lr=0.1 / (step + 1), **options)
            if striking:
                striking.join()
        return dict(held)

    held = in_threads(train, 2)
    np.testing.assert_equal(*held)
    rows = observer.get_rows("t", np.arange(500), create=False)
    return held[0], dict(observer.get_params()), observer.get_state(), rows


@pytest.mark.extended
@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"max_grad_norm": 100.0}, marks=pytest.mark.extended),
        pytest.param({"compression": "bfloat16"}, marks=pytest.mark.extended),
        pytest.param({"compression": "int8", "max_grad_norm": 100.0}, marks=pytest.mark.extended),
    ],
    ids=str,
)
def test_adam_ends_bit_for_bit_after_three_takeovers(start_cluster, connect, options):
    struck = []

    def disturb(step, observer):
        if step in (5, 11, 17):
            pid = protected(observer)[int(step == 11)]["pid"]
            struck.append(pid)
            (timer := threading.Timer(step / 2000, os.kill, [pid, signal.SIGKILL])).start()
            return timer
        return None

    disturbed = adam_run(start_cluster(2, backups=1), connect, disturb, **options)
    undisturbed = adam_run(start_cluster(2), connect, lambda *_: None, **options)
    assert len(set(struck)) == 3
    for ours, expected in zip(disturbed, undisturbed, strict=True):
        np.testing.assert_equal(ours, expected)


@pytest.mark.extended
def test_a_backup_that_copies_during_training_has_all_that_tables_hold(start_cluster, connect):
    """The same calls go to a job with no backups. Evictions show the order of use."""
    jobs = [connect(start_cluster(1, backups=backups)) for backups in (1, 0)]
    ps, rng, cache = jobs[0], np.random.default_rng(0), {}
    for job in jobs:
        job.init_table("capped", 64, SGD(0.5), max_rows=20_000, min_count=2)
        job.init_table("plain", 64, Adagrad(0.5))
        job.init_table("gone", 1, Sum())
        job.drop_table("gone")
        join(job, {}, mode="async").set_rows("plain", *ones(np.arange(50_000), 64))

    def change():
        ids, momentum = rng.integers(0, 30_000, (3, 3000)), rng.choice([0, 0.5])
        cap = int(rng.integers(15_000, 20_000)) if rng.random() < 0.1 else None
        for job in jobs:
            grads = {name: ones(ids[0], 64) for name in ("capped", "plain")}
            job.send_grads(grads, settings={"capped": {"momentum": momentum}})
            job.lookup({"capped": ids[1], "plain": ids[1] + 40_000})
            job.delete_rows("capped", ids[2, :50])
            job.set_rows("capped", *ones(ids[2, 50:1500], 64))
            if cap:
                job.alter_table("capped", max_rows=cap)

    for _ in range(2):
        for _ in range(20):
            change()
        strike(ps, 0)
        wait_for(lambda: change() or any(b["in_sync"] for b in ps.status()["shards"][0]["backups"]))
    cursor = follow(cache, ps.scan_rows("capped")).cursor
    change()
    strike(ps, 0)
    for _ in range(5):
        change()
    for name in ("capped", "plain"):
        assert rows_of(ps, name) == rows_of(jobs[1], name)
        assert ps.status()["shards"][0]["tables"][name]["bytes"] == total(jobs[1], name, "bytes")
    assert total(ps, "capped", "evictions") == total(jobs[1], "capped", "evictions") > 0
    assert not follow(cache, ps.scan_rows("capped", since=cursor)).whole
    assert cache == rows_of(ps, "capped")
    with pytest.raises(KeyError, match="dropped"):
        ps.get_rows("gone", [1])


@pytest.mark.extended
def test_a_new_backup_keeps_the_order_of_use_of_a_table_with_a_ttl(start_cluster, connect):
    ps, ids = join(connect(start_cluster(1, backups=1)), {}, mode="async"), np.arange(40_000)
    ps.init_table("t", 64, Sum(), ttl=1000, max_rows=len(ids))
    ps.set_rows("t", *ones(ids, 64))
    ps.lookup({"t": ids[::-1]})
    strike(ps, 0, backup=True)
    protected(ps)
    ps.set_rows("t", *ones(np.arange(40_000, 50_000), 64))
    before = rows_of(ps, "t")
    strike(ps, 0)
    assert rows_of(ps, "t") == before


@pytest.mark.extended
def test_a_scan_and_a_copy_go_on_through_a_takeover(start_cluster, connect):
    cluster = start_cluster(1, backups=1)
    ps = join(connect(cluster), {"w": np.zeros(3)}, SGD(1), mode="async")
    ps.init_table("t", 64, Sum(), init_std=0)
    ps.init_table("brief", 1, Sum(), ttl=1)
    ps.set_rows("t", *ones(np.arange(40_000), 64))
    ps.set_rows("brief", *ones(np.arange(9)))
    copy, seen = LocalCopy(connect(cluster)), []
    wait_for(lambda: total(ps, "brief", "expiries") == 9)
    for number, chunk in enumerate(ps.scan_rows("t")):
        seen += chunk.ids.tolist()
        if number == 0:
            strike(ps, 0)
    assert number > 0 and sorted(seen) == [*range(40_000)]
    assert total(ps, "brief", "rows") == 0
    ps.send_grads({"w": np.ones(3), "t": ones([7], 64)})
    before = ps.status()["shards"][0]["sent_bytes"]
    copy.refresh()
    assert ps.status()["shards"][0]["sent_bytes"] - before < 10_000
    assert copy.get_rows("t", [7, 8])[:, 0].tolist() == [2, 1] and copy.get_params()["w"][0] == -1


@pytest.mark.extended
@pytest.mark.parametrize("memory", [None, pytest.param(2 * TIGHT, marks=pytest.mark.extended)])
def test_a_load_goes_on_through_a_takeover(start_cluster, connect, tmp_path, interrupt, memory):  # noqa: F811
    cluster = start_cluster(1, backups=1, max_memory=memory)
    ps, other = join(connect(cluster), {}, mode="async"), connect(cluster)
    ps.init_table("t", 2, Sum())
    ps.set_rows("t", *ones(IDS, 2))
    used = ps.status()["shards"][0]["memory_bytes"]
    interrupt(lambda: strike(other, 0))
    ps.load_model(model_file(tmp_path / "model", 2))
    strike(ps, 0)
    assert rows_of(ps, "t") == dict.fromkeys(IDS.tolist(), 2)
    assert ps.status()["shards"][0]["memory_bytes"] == used


@pytest.mark.extended
def test_a_frozen_backup_is_given_up_while_a_load_expires(
    start_cluster,
    connect,
    tmp_path,
    interrupt,  # noqa: F811
):
    cluster = start_cluster(1, backups=1, lease=1)
    values = {"w": np.ones(5_000_000, np.float32)}  # more than a backup's backlog may hold
    ps = join(connect(cluster, timeout=20), values, SGD(1), mode="async")
    ps.init_table("t", 2, Sum())
    pid = protected(ps)[0]["backups"][0]["pid"]
    interrupt(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        connect(cluster).load_model(model_file(tmp_path / "model", 2, **values))
    os.kill(pid, signal.SIGSTOP)
    assert not ps.step(values)["w"].any()
    os.kill(pid, signal.SIGCONT)


def test_an_edit_of_optimizer_state_outlives_a_takeover_in_its_round(start_cluster, connect):
    ps = join(connect(start_cluster(1, backups=1)), {"w": np.zeros(3, np.float32)}, Adam())
    ps.step({"w": np.ones(3, np.float32)})
    assert adapters.edit_state(ps, {"w": {"step": 7}})
    strike(ps, 0)
    assert ps.get_state()["w"]["step"] == 7


@pytest.mark.extended
def test_a_lowered_cap_is_reached_through_a_takeover(start_cluster, connect):
    cluster, rows = start_cluster(1, backups=1), 3_000_000
    ps, other = join(connect(cluster), {}, mode="async"), connect(cluster)
    ps.init_table("t", 1, Sum())
    ps.set_rows("t", *ones(np.arange(rows)))
    pid = protected(ps)[0]["pid"]

    def kill_while_it_trims():
        wait_for(lambda: total(other, "t", "rows") < rows - 200_000)
        os.kill(pid, signal.SIGKILL)

    (killer := threading.Thread(target=kill_while_it_trims)).start()
    ps.alter_table("t", max_rows=10)
    killer.join()
    wait_for(lambda: ps.status()["shards"][0]["pid"] not in (pid, None))
    assert total(ps, "t", "rows") == 10


@pytest.mark.extended
def test_a_drop_that_a_takeover_cuts_short_frees_the_rows(start_cluster, connect, tmp_path):
    cluster = start_cluster(1, backups=1, checkpoint_dir=tmp_path)
    ps, saver, other = join(connect(cluster), {}, mode="async"), connect(cluster), connect(cluster)
    ps.init_table("t", 64, Sum())
    ps.set_rows("t", *ones(np.arange(1_000_000), 64))
    pid = protected(ps)[0]["pid"]

    def is_saving_rows():
        with suppress(FileNotFoundError):  # it has just been renamed
            return any(path.stat().st_size > 1e6 for path in tmp_path.rglob("*"))

    def drop():  # the rows stay until the checkpoint has copied them
        wait_for(is_saving_rows)
        ps.drop_table("t")

    def kill():
        wait_for(lambda: "t" not in other.status()["shards"][0]["tables"])
        os.kill(pid, signal.SIGKILL)

    in_threads(lambda number: (saver.save_checkpoint, drop, kill)[number](), 3)
    shard = protected(ps)[0]
    assert shard["pid"] != pid and shard["memory_bytes"] == 0


@pytest.mark.extended
def test_a_full_shard_and_its_backup_refuse_the_same_rows(start_cluster, connect):
    ps = join(connect(start_cluster(1, backups=1, max_memory=100_000)), {}, mode="async")
    ps.init_table("narrow", 2, Sum(), init_std=0)
    ps.init_table("wide", 64, Sum(), init_std=0)
    backup = protected(ps)[0]["backups"][0]["pid"]
    with pytest.raises(ExhaustedError, match="table wide"):
        ps.send_grads({"narrow": ones(range(10), 2), "wide": ones(range(1000), 64)})
    ps.send_grads({"wide": ones(range(5), 64)})
    before = rows_of(ps, "narrow"), rows_of(ps, "wide")
    strike(ps, 0)
    assert ps.status()["shards"][0]["pid"] == backup
    assert (rows_of(ps, "narrow"), rows_of(ps, "wide")) == before and len(before[0]) == 10
    with pytest.raises(ExhaustedError, match="table wide"):
        ps.get_rows("wide", range(1000))


@pytest.mark.extended
def test_initialisation_goes_on_through_takeovers(start_cluster, connect, tmp_path):
    cluster = start_cluster(1, backups=1, checkpoint_dir=tmp_path)
    ps, values = connect(cluster), random_arrays(SHAPES, 0)
    assert ps.begin_init_params()
    ps.init_param("big", values["big"], SGD(1))
    strike(ps, 0)
    ps.init_param("small", values["small"], SGD(1))
    strike(ps, 0)
    ps.finish_init_params()
    np.testing.assert_equal(dict(ps.get_params()), values)
    ps.set_params({"small": np.ones((3, 5))})
    ps.set_state({"big": {"step": 7}})
    strike(ps, 0)
    assert ps.get_params()["small"].sum() == 15 and ps.get_state()["big"]["step"] == 7


def test_each_task_is_done_once_through_takeovers(start_cluster, connect):
    cluster, done = start_cluster(1, backups=1), []

    def work(rank):
        ps = join_counting(connect(cluster), mode="async")
        for task in ps.tasks("files", 40):
            if task in (9, 25):
                strike(ps, 0)
            ps.send_grads(ONES)
            done.append(task)
        return ps

    ps, _ = in_threads(work, 2)
    assert sorted(done) == [*range(40)] and counts(ps.get_params()) == [40, 40]
    assert not list(ps.tasks("files", 40))


@pytest.mark.mostly_extended
@pytest.mark.parametrize(
    "number, index",
    [
        (signal.SIGKILL, 0),
        pytest.param(signal.SIGKILL, 1, marks=pytest.mark.extended),
        pytest.param(signal.SIGSTOP, 0, marks=pytest.mark.extended),
        (signal.SIGSTOP, 1),
    ],
)
def test_a_checkpoint_goes_on_through_a_takeover(start_cluster, connect, tmp_path, number, index):
    cluster = start_cluster(2, backups=1, checkpoint_dir=tmp_path)
    ps = join_counting(connect(cluster))
    ps.send_grads(ONES)
    os.kill(protected(ps)[index]["pid"], number)
    folder = ps.save_checkpoint()
    assert counts(ps.step(ONES)) == [2, 2]
    export(tmp_path / folder, tmp_path / "model")
    assert counts(load_file(tmp_path / "model")) == [1, 1]


@pytest.mark.extended
def test_two_backups_outlive_two_deaths_at_once(start_cluster, connect):
    ps = join_counting(connect(start_cluster(1, backups=2)))
    for step in range(1, 4):
        (shard,) = protected(ps, 2)
        ps.send_grads(ONES)
        for pid in (shard["backups"][step % 2]["pid"], shard["pid"]):
            os.kill(pid, signal.SIGKILL)
        assert counts(ps.get_params()) == [step, step]
