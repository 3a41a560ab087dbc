"""Client.tasks, through real shards."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pserver_optimizers import SGD, Sum
from pserver_proto.errors import DeadlineError, InvalidArgumentError, StateError
from tests.support.harness import in_threads, join, wait_for

COUNT = 12


def join_tally(ps, **options):
    params = {"tally": np.zeros(COUNT, np.int64), "w": np.zeros(2, np.float32)}
    return join(ps, params, {"tally": Sum(), "w": SGD(lr=1)}, **options)


def work(ps, task, **options):
    grads = {"tally": np.eye(COUNT, dtype=np.int64)[task], "w": np.ones(2, np.float32)}
    return ps.send_grads(grads, **options)


def work_all(ps):
    return [task for task in ps.tasks("files", COUNT) if work(ps, task)]


def tally(ps):
    return ps.get_params()["tally"].tolist()


def hold_one(ps):
    ps.held = ps.tasks("files", COUNT)
    return next(ps.held)


def work_on_held(ps, task):
    return work(ps, task), [task for task in ps.held if work(ps, task)]


@pytest.mark.mostly_extended
@pytest.mark.parametrize(
    ("policy", "pushes"),
    [
        ({"mode": "sync"}, {}),
        ({"mode": "sync"}, {"max_grad_norm": 100.0}),
        ({"mode": "ssp", "staleness": 1}, {}),
    ],
    ids=str,
)
def test_a_trainer_that_waits_holds_up_no_round(start_cluster, connect, policy, pushes):
    cluster = start_cluster(2)
    busy, idle = (join_tally(connect(cluster), trainers=2, **policy) for _ in range(2))
    with ThreadPoolExecutor(1) as pool:
        for task in busy.tasks("one", 1):
            waiting = pool.submit(list, idle.tasks("one", 1))
            assert all(work(busy, task, **pushes) for _ in range(10))
            assert not waiting.done()
        assert waiting.result() == []
    params = idle.get_params()
    assert (params.version, params["tally"][0], params["w"][0]) == (10, 10, -10)


@pytest.mark.extended
def test_a_wait_outlasts_the_timeout_while_the_job_makes_updates(start_cluster, connect):
    cluster = start_cluster(1)
    busy, idle = (join_tally(connect(cluster, timeout=1.5), mode="async") for _ in range(2))
    with ThreadPoolExecutor(1) as pool:
        for task in busy.tasks("one", 1):
            waiting, end = pool.submit(list, idle.tasks("one", 1)), time.monotonic() + 3.5
            wait_for(lambda: work(busy, task) and time.monotonic() > end)  # noqa: B023
        assert waiting.result() == []


def test_trainers_and_threads_do_each_task_once_and_a_name_is_used_once(start_cluster, connect):
    cluster = start_cluster(2)
    clients = [join_tally(connect(cluster), mode="async"), connect(cluster)]
    done = in_threads(lambda n: work_all(clients[n % 2]), 4)
    assert sorted(task for own in done for task in own) == list(range(COUNT))
    ps = clients[0]
    assert tally(ps) == [1] * COUNT
    assert list(ps.tasks("files", COUNT)) == list(ps.tasks("none", 0)) == []
    assert next(ps.tasks("huge", 1 << 60)) == 0
    with pytest.raises(InvalidArgumentError, match="count of 12, not 13"):
        list(ps.tasks("files", 13))
    for name, count in [("", 1), (3, 1), ("a", -1), ("a", 1.5), ("a", 1 << 63)]:
        with pytest.raises(InvalidArgumentError):
            ps.tasks(name, count)


def test_a_task_goes_back_when_its_loop_is_left_and_a_wait_names_its_holder(start_cluster, connect):
    cluster = start_cluster(1)
    holder = join_tally(connect(cluster, name="holder"), trainers=1)
    with pytest.raises(StateError, match=r"call begin_init_params before you use Client\.tasks"):
        connect(cluster).tasks("files", 3)
    for task in holder.tasks("files", 3):
        if task == 1:
            break
    held = holder.tasks("files", 3)
    assert next(held) == 1
    hasty, got = join_tally(connect(cluster, timeout=0.3)), []
    with pytest.raises(DeadlineError, match="files waits for holder"):
        got.extend(hasty.tasks("files", 3))
    assert got == [2]

    patient = join_tally(connect(cluster))
    threading.Timer(0.05, patient.close).start()
    with pytest.raises(StateError, match="closed"):
        next(patient.tasks("files", 3))


def test_the_task_of_a_frozen_or_dead_trainer_goes_to_the_others(start_cluster, connect, remote):
    cluster = start_cluster(1, lease=1)
    frozen, dead = remote(cluster), remote(cluster)
    ps = join_tally(connect(cluster), mode="async")
    assert [frozen.call(hold_one), dead.call(hold_one)] == [0, 1]
    frozen.signal(signal.SIGSTOP)
    dead.kill()
    done = work_all(ps)
    assert sorted(done) == list(range(COUNT))
    frozen.signal(signal.SIGCONT)
    assert frozen.call(work_on_held, 0) == (False, [])
    assert tally(ps) == [1] * COUNT


@pytest.mark.filterwarnings("ignore::trainer_client.PServerWarning")
def test_a_task_whose_push_is_dropped_is_not_done(start_cluster, connect):
    ps = join_tally(connect(start_cluster(2)))
    ps._trainer.stale = True  # as after an eviction that a read has found
    assert work_all(ps) == list(range(COUNT))
    assert tally(ps) == [1] * COUNT


@pytest.mark.filterwarnings("ignore::trainer_client.PServerWarning")
def test_a_rollback_brings_back_the_tasks_whose_work_it_lost(start_cluster, connect, tmp_path):
    cluster = start_cluster(1, checkpoint_dir=tmp_path)
    ps, seen = join_tally(connect(cluster)), []
    for task in ps.tasks("files", COUNT):
        seen.append(task)
        if len(seen) == 4:
            ps.save_checkpoint()
        work(ps, task)
        if len(seen) == 7:
            cluster.kill(0)
            cluster.restart(0)
    assert seen == [*range(7), *range(3, COUNT)]
    assert tally(ps) == [1] * COUNT


@pytest.mark.extended
def test_a_queue_alone_is_worth_a_checkpoint_and_opens_on_more_shards(
    start_cluster, connect, tmp_path
):
    cluster = start_cluster(1, checkpoint_dir=tmp_path, exit_when_done=True)
    ps = join_tally(connect(cluster))
    assert list(ps.tasks("finished", 2)) == [0, 1]
    tasks = ps.tasks("files", 5)
    assert [next(tasks) for _ in range(3)] == [0, 1, 2]
    ps.close()
    wait_for(lambda: cluster.shards[0].process.poll() == 0)
    ps = join_tally(connect(start_cluster(2, checkpoint_dir=tmp_path)))
    assert [list(ps.tasks("finished", 2)), list(ps.tasks("files", 5))] == [[], [2, 3, 4]]
