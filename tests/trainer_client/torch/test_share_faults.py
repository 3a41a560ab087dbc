"""`share` while trainers die and join, and shards restart."""

from collections import Counter
from itertools import islice

import pytest
import torch

from pserver_proto.service_pb2 import LeaveRequest
from tests.support.harness import Cluster, in_threads, wait_for
from tests.trainer_client.torch import sharing
from tests.trainer_client.torch.sharing import Trainer, counts, die, flat, in_order, looking_ahead
from trainer_client import PServerWarning


def at_once(*calls):
    return in_threads(lambda number: calls[number](), len(calls))


@pytest.mark.extended
@pytest.mark.parametrize(
    ("mode", "workers"),
    [
        ("sync", 0),
        pytest.param("sync", 1, marks=pytest.mark.extended),
        pytest.param("async", 0, marks=pytest.mark.extended),
        pytest.param("async", 1, marks=pytest.mark.extended),
    ],
)
def test_one_of_three_is_killed_one_is_added_and_the_job_resumes_in_mid_epoch(
    start_cluster, connect, remote, tmp_path, mode, workers
):
    def local(cluster, trainers):
        sharing.begin(client := connect(cluster), 86, workers=workers, mode=mode, trainers=trainers)
        return client

    def train(clients, steps=None):
        return in_threads(lambda number: sharing.train(clients[number], steps), len(clients))

    cluster = start_cluster(2, checkpoint_dir=tmp_path)
    victim, clients = remote(cluster), [local(cluster, 3), local(cluster, 3)]
    victim.call(sharing.begin, 86, workers=workers, mode=mode, trainers=3)
    victim.start(sharing.train, 3)
    runs = [*train(clients, 3), victim.result()]
    unfinished = victim.call(sharing.fetch)
    victim.kill()
    runs += train(clients, 2)
    clients.append(local(cluster, 3))
    runs += train(clients, 3)
    clients[0].save_checkpoint("middle")
    assert len(flat(*runs)) == len(set(flat(*runs))) == 44
    assert [sample for sample, count in enumerate(counts(clients[0])) if count] == flat(*runs)

    # 21 batches of this epoch are left, and 43 of the next.
    ended = train(clients), counts(clients[0])
    for client in clients:
        client.close()
    cluster.kill(0), cluster.kill(1)
    resumed_on = start_cluster(2, checkpoint_dir=tmp_path, restore="middle")
    newcomers = [local(resumed_on, 3) for _ in range(3)]
    resumed = train(newcomers), counts(newcomers[0])
    for rest, weights in (ended, resumed):
        seen = Counter(flat(*runs, *rest))
        assert set(unfinished) <= set(flat(*runs[3:], *rest))
        if mode == "sync":
            assert [len(steps) for steps in rest] == [7 + 15] * 3
            assert Counter(seen.values()) == {2: 82, 3: 4}  # with two fillers
            assert all(count > 0.6 for count in weights)
            assert sum(weights) == pytest.approx(2 * (8 + 7 + 15))
        else:
            assert seen == dict.fromkeys(range(86), 2) and weights == [2] * 86


def test_a_newcomer_falls_through_and_ends_with_the_others(start_cluster, connect):
    cluster = start_cluster(1)
    first = in_order(connect(cluster), 9)
    first.epoch(looking_ahead(looking_ahead(first.loader)))
    batches = looking_ahead(looking_ahead(first.loader))
    assert first.epoch(islice(batches, 4)) == [[0], [1], [2], [3]]
    second = in_order(connect(cluster), 9)
    assert second.epoch() == []
    rest = at_once(lambda: first.epoch(batches), second.epoch)
    assert rest == [[[4], [5], [6]], [[7], [8], [0]]]
    assert counts(first.client) == [2] * 4 + [1.5, 1.5, 2, 1.5, 1.5]


@pytest.mark.parametrize(
    ("loop", "done"),
    [
        (lambda t, batches: t.step(next(batches)), 1),
        (lambda t, batches: t.step(next(batches), next(batches)), 2),
        (lambda t, batches: (t.step(next(batches)), next(batches), next(batches)), 1),
        (lambda t, batches: t.epoch(islice(looking_ahead(batches), 1)), 1),
        (lambda t, batches: t.epoch(islice(looking_ahead(batches), 3)), 3),
        (lambda t, batches: [t.step(torch.cat([*islice(batches, 2)])) for _ in range(2)], 4),
    ],
    ids=["plain", "accumulated", "fetched", "ahead", "ahead later", "concatenated"],
)
def test_a_batch_is_done_once_its_push_is_acknowledged(shared_cluster, connect, loop, done):
    first = in_order(connect(shared_cluster), 6)
    first.loader.set_epoch(epoch := first.optimizer.job_steps)
    loop(first, batches := iter(first.loader))
    die(first)
    del batches
    second = in_order(connect(shared_cluster), 6)
    second.loader.set_epoch(epoch)
    assert flat(second.epoch()) == list(range(done, 6))


@pytest.fixture(scope="module")
def shared_cluster():
    with Cluster(1, device="cpu") as cluster:
        yield cluster


def test_a_trainer_that_fails_in_its_loop_does_not_end_the_epoch(start_cluster, connect):
    cluster = start_cluster(1)
    with pytest.raises(ZeroDivisionError), connect(cluster) as client:
        first = in_order(client, 5)
        for batch in first.loader:
            first.step(batch), 1 / (2 - int(batch))
    assert in_order(connect(cluster), 5).epoch() == [[3], [4]]


def test_an_epoch_that_the_others_have_left_outlives_its_last_trainer(start_cluster, connect):
    cluster = start_cluster(1)
    first, second = (in_order(connect(cluster), 6, mode="async") for _ in range(2))
    first.epoch(islice(first.loader, 1))
    second.epoch(islice(batches := iter(second.loader), 2))
    die(second)
    assert in_order(connect(cluster), 6, mode="async").epoch() == [[3], [4], [5]] and batches


def test_the_last_batch_of_a_dead_trainer_gets_a_round_of_its_own(start_cluster, connect):
    cluster = start_cluster(1)
    first, second, third = (in_order(connect(cluster), 3, trainers=3) for _ in range(3))
    assert next(held := iter(third.loader)) == 2
    runs = at_once(first.epoch, second.epoch, lambda: die(third))
    assert runs[:2] == [[[0], [2]], [[1], [1]]] and held
    assert counts(first.client) == [0.5, 0.5, 1]


def test_a_window_that_is_lost_after_its_epoch_goes_into_the_next(start_cluster, connect):
    cluster = start_cluster(1)
    first, second = (in_order(connect(cluster), 4, trainers=2, local_steps=3) for _ in range(2))
    assert at_once(first.epoch, second.epoch) == [[[0], [2]], [[1], [3]]]
    die(second)
    with pytest.warns(PServerWarning, match="2 batches .* only if another follows"):
        first.optimizer.flush()
    assert flat(first.epoch()) == [0, 1, 1, 2, 3, 3]
    first.optimizer.flush()
    assert counts(first.client) == [2] * 4


@pytest.mark.mostly_extended
@pytest.mark.parametrize("shard", [0, 1])
def test_an_evicted_trainer_repeats_the_batch_whose_push_was_dropped(start_cluster, connect, shard):
    trainer, seen = in_order(connect(start_cluster(2)), 4), []
    with pytest.warns(PServerWarning, match="was dropped"):
        for batch in trainer.loader:
            if seen == [0]:
                member = trainer.client._trainer._heartbeaters[shard]
                member.link.channel.call("Leave", LeaveRequest(trainer=member.trainer), 10)
                wait_for(lambda member=member: member.failure, 10)
            seen += trainer.step(batch)
    assert seen == [0, 1, 1, 2, 3] and counts(trainer.client) == [1] * 4


def test_a_batch_whose_step_is_discarded_goes_back(start_cluster, connect):
    cluster = start_cluster(1)
    first = in_order(connect(cluster), 4)
    first.step(next(batches := iter(first.loader)))
    die(first)
    second = in_order(connect(cluster), 4)
    with torch.no_grad():
        second.model.counts.fill_(7)  # as a replacement that loads the job's first weights
    with pytest.warns(PServerWarning, match="keeps its weights"):
        assert second.epoch() == [[1], [1], [2], [3]] and batches
    assert counts(second.client) == [1] * 4


@pytest.mark.filterwarnings("ignore::trainer_client.PServerWarning")
def test_a_rollback_takes_the_epoch_back_with_the_weights(start_cluster, connect, tmp_path):
    cluster = start_cluster(1, checkpoint_dir=tmp_path)
    trainers = [Trainer(connect(cluster), 40, trainers=2) for _ in range(2)]
    batches = [iter(trainer.loader) for trainer in trainers]

    def train(steps):
        return in_threads(lambda n: trainers[n].epoch(islice(batches[n], steps)), 2)

    train(3)
    trainers[0].client.save_checkpoint()
    lost = train(2)
    cluster.kill(0)
    cluster.restart(0)
    rest = train(None)
    assert set(flat(*lost)) <= set(flat(*rest)) and len(rest[0]) == len(rest[1])
    assert min(counts(trainers[0].client)) >= 0.5


def test_the_model_of_a_trainer_that_waited_has_the_rounds_that_it_sat_out(start_cluster, connect):
    cluster = start_cluster(1)
    trainers = [in_order(connect(cluster), 3, trainers=2) for _ in range(2)]

    def run(rank):
        for task in trainers[rank].client.tasks("one", 1):
            trainers[rank].epoch(torch.tensor([[task], [1], [2]]))
        return trainers[rank].model.counts.tolist(), trainers[rank].optimizer.job_steps

    assert in_threads(run, 2) == [([1, 1, 1], 3)] * 2


def test_an_epoch_that_is_over_and_a_new_length_are_reported(start_cluster, connect):
    cluster = start_cluster(1)
    first = in_order(connect(cluster), 4)
    assert len(first.loader) == len(first.epoch()) == len(first.epoch()) == 4
    second = in_order(connect(cluster), 4)
    with pytest.warns(PServerWarning, match="epoch 0 .* is over.*set_epoch") as caught:
        assert second.epoch() == second.epoch() == []
    assert len(caught) == 1
    with pytest.warns(PServerWarning, match=r"2 steps where len\(loader\) was 4"):
        at_once(first.epoch, second.epoch)
