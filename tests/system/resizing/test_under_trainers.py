"""A job changes its number of shards while trainers run, and they see only a pause."""

import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

from pserver import LocalCopy
from pserver_optimizers import SGD, Adagrad, Adam, Sum
from tests.support.daemons import ONES, join_counting
from tests.support.harness import in_threads, join, random_arrays, wait_for
from tests.support.tables import follow, ones, rows_of
from tests.system.resizing.counting import Counting
from tests.system.test_overlap_parts import Trainer, gradients
from trainer_client import OutdatedError, Rows

pytestmark = pytest.mark.filterwarnings("error::trainer_client.PServerWarning")

SHAPES = {
    "big": (700_001,),
    "small": (3, 5),
    "scalar": (),
    "empty": (0, 2),
    "half": (200_000,),
}


@pytest.mark.mostly_extended
@pytest.mark.parametrize(
    ("mode", "backups", "transport"),
    [
        ("async", 0, "auto"),
        ("sync", 0, "grpc"),
        ("ssp", 0, "tcp"),
        ("sync", 1, "auto"),
        ("async", 1, "auto"),
    ],
)
def test_sums_stay_exact_from_2_to_5_to_1_shards(start_cluster, connect, mode, backups, transport):
    cluster = start_cluster(2, backups=backups)
    first_address = cluster.address
    with Counting([connect(cluster, transport=transport) for _ in range(3)], mode) as job:
        for shards in 5, 1:
            job.await_steps(5)
            cluster.resize(shards)
            assert len(cluster.address.split(",")) == shards * (1 + backups)
            assert len(job.clients[0].status()["shards"]) == shards
        job.await_steps(5)
    job.check(connect(first_address))


def train_in_step(cluster, clients, step, sizes):
    """The trainers take steps until all resizes are over, or else `sizes` is how many."""
    last = [sizes if isinstance(sizes, int) else None]
    reached, lock = [0] * len(clients), threading.Lock()

    def loop(rank):
        params = None
        while True:
            with lock:
                if reached[rank] == last[0]:
                    return params
                number, reached[rank] = reached[rank], reached[rank] + 1
            params = step(rank, number)

    with ThreadPoolExecutor() as pool:
        training = pool.submit(in_threads, loop, len(clients))
        try:
            for shards in () if last[0] else sizes:
                wait_for(lambda start=reached[0]: reached[0] > start + 2 or training.done())
                cluster.resize(shards)
        finally:
            with lock:
                last[0] = last[0] or max(reached) + 3
        return training.result(), last[0]


@pytest.mark.extended
@pytest.mark.parametrize("limit", [None, 0.5])
def test_sync_adam_ends_bit_for_bit_the_same(start_cluster, connect, limit):
    start = random_arrays(SHAPES, seed=99) | {"mask": np.array([True, False])}
    start["half"] = start["half"].astype(ml_dtypes.bfloat16)
    rules = dict.fromkeys(SHAPES, Adam(lr=0.01)) | {"scalar": SGD(momentum=0.9)}
    grads = [random_arrays(SHAPES, seed) for seed in range(7)]

    def run(sizes):
        cluster = start_cluster(2)
        clients = [join(connect(cluster), start, rules) for _ in range(2)]

        def step(rank, number):
            own = grads[(2 * number + rank) % 7]
            own = {name: own[name] for name in own if number % 3 or name != "small"}
            return clients[rank].step(own, weight=1 + rank, max_grad_norm=limit)

        results, steps = train_in_step(cluster, clients, step, sizes)
        assert results[0].version == steps
        return [dict(each) for each in results], connect(cluster).get_state(), steps

    resized = run([5, 1])
    np.testing.assert_equal(resized, run(resized[-1]))


@pytest.mark.extended
def test_overlap_goes_on_with_the_same_weights(start_cluster, connect):
    def run(sizes):
        cluster = start_cluster(2)
        trainers = [Trainer(connect(cluster), overlap=True) for _ in range(2)]

        def step(rank, number):
            return dict(trainers[rank].train(gradients(number % 20, rank)))

        outcome = train_in_step(cluster, trainers, step, sizes)
        assert trainers[0].redone[-1] is False
        return outcome

    resized = run([3, 1])
    np.testing.assert_equal(resized, run(resized[-1]))


@pytest.mark.extended
@pytest.mark.parametrize("backups", [0, 1])
def test_tables_keep_their_state_and_admission(start_cluster, connect, backups):
    def run(sizes):
        cluster = start_cluster(2, backups=backups)
        ps = join(connect(cluster), {})
        ps.init_table("adam", 4, Adam(), min_count=2, seed=1)
        ps.init_table("timed", 8, Adagrad(), ttl=3600, seed=2)
        ps.init_table("dropped", 1, None)
        ps.drop_table("dropped")

        def step(_, number):
            rng = np.random.default_rng(number)
            ids = np.unique(rng.integers(30_000, size=2000))
            values = rng.standard_normal((len(ids), 8), np.float32)
            ps.send_grads({"adam": Rows(ids, values[:, :4]), "timed": Rows(ids, values)})
            ps.delete_rows("timed", ids[::7])
            return {}

        _, steps = train_in_step(cluster, [ps], step, sizes)
        with pytest.raises(KeyError, match="dropped"):
            ps.get_rows("dropped", [1])
        return [rows_of(ps, name) for name in ("adam", "timed")], steps

    resized = run([3, 2])
    assert resized == run(resized[-1])


def test_idle_clients_readers_and_tasks_follow(start_cluster, connect, tmp_path):
    cluster = start_cluster(2, lease=2, checkpoint_dir=tmp_path)
    ps = join(connect(cluster), {"n": np.zeros(600_000, np.int64)}, Sum())
    ps.init_table("t", 1, Sum(), init_std=0)
    ps.set_rows("t", *ones(np.arange(1000)))
    reader, copy, tasks = connect(cluster), LocalCopy(connect(cluster)), ps.tasks("files", 4)
    cursor = follow({}, reader.scan_rows("t")).cursor
    scan, taken = reader.scan_rows("t"), [next(tasks), next(tasks)]

    cluster.resize(3)
    assert len([*tmp_path.glob("checkpoint-000002/shard-*")]) == 3
    # It is heard of on the new shard, although it has made no call.
    wait_for(lambda: "reconnected" in cluster.log(2))
    with pytest.raises(OutdatedError, match="resized"):
        next(scan)
    assert [*taken, *tasks] == [0, 1, 2, 3]
    assert ps.step({"n": np.ones(600_000, np.int64), "t": ones([5])}).applied
    cluster.resize(1)
    expected = dict.fromkeys(range(1000), 1) | {5: 2}
    assert follow(rows := {}, reader.scan_rows("t", since=cursor)).whole and rows == expected
    assert copy.refresh() == 1 and (copy.get_params()["n"] == 1).all()
    assert copy.get_rows("t", [4, 5]).tolist() == [[1], [2]]


@pytest.mark.extended
def test_heartbeats_go_on_while_another_thread_keeps_the_client(start_cluster, connect):
    """As when the call that has followed the resize waits long for its round."""
    cluster = start_cluster(1)
    ps = join_counting(connect(cluster))
    with ps._turn():
        cluster.resize(2)
        wait_for(lambda: ps._shards._newest.number)
        assert ps.step(ONES).applied
        wait_for(lambda: "reconnected" in cluster.log(0))
