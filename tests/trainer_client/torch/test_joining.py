"""Whose weights a job starts from, and what a trainer is told when it joins."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import optim

from tests.support.harness import in_threads, wait_for
from tests.trainer_client.torch.loops import assert_same, mlp, train
from trainer_client import PServerWarning
from trainer_client.arrays import arguments
from trainer_client.membership import trainer
from trainer_client.torch import DistributedOptimizer

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def join_as(cluster, connect, monkeypatch):
    """join_as(rank, **options): the model of such a trainer, whose first weights are mlp(rank)."""
    own, models = threading.local(), [mlp(seed) for seed in range(3)]
    monkeypatch.setattr(arguments, "rank", lambda: own.rank)

    def join(rank, **options):
        own.rank, model = rank, models[rank]
        DistributedOptimizer(
            model, optim.SGD(model.parameters()), client=connect(cluster), **options
        )
        return model

    return join


@pytest.mark.mostly_extended
@pytest.mark.parametrize("options", [{"trainers": 2}, {"mode": "async"}], ids=["sync", "async"])
def test_the_job_waits_for_the_weights_of_rank_0(join_as, cluster, connect, options):
    with ThreadPoolExecutor() as pool:
        early, reader = pool.submit(join_as, 1, **options), connect(cluster)
        wait_for(lambda: "rank 0" in str(reader.status()))
        models = join_as(0, **options), early.result()
    for model in models:
        assert_same(model, mlp(0), 0)


def test_without_rank_0_the_lowest_rank_is_used(join_as, cluster, connect):
    with ThreadPoolExecutor() as pool:
        early, reader = pool.submit(join_as, 2, trainers=2), connect(cluster)
        wait_for(lambda: "rank 0" in str(reader.status()))
        with pytest.warns(PServerWarning, match="starts from the weights of rank 1"):
            join_as(1, trainers=2)
        assert_same(early.result(), mlp(1), 0)
    with pytest.warns(PServerWarning, match="had started from the weights of rank 1"):
        assert_same(join_as(0, trainers=2), mlp(1), 0)


def test_an_async_job_gives_rank_0_up(join_as, monkeypatch):
    monkeypatch.setattr(trainer, "_RANK_0_SECONDS", 0.01)
    with pytest.warns(PServerWarning, match="starts from the weights of rank 2"):
        join_as(2, mode="async")


@pytest.mark.mostly_extended
@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1}], ids=["plain", "two phases"])
def test_trainers_that_read_the_same_data_are_warned_once(wrap, options):
    models = [mlp(), mlp(), mlp()]

    def run(rank):
        optimizer = wrap(models[rank], optim.SGD(models[rank].parameters()), trainers=3, **options)
        for tensor in models[rank].parameters():
            tensor.grad = torch.zeros_like(tensor)
        optimizer.step()
        train(models[rank], optimizer, [rank // 2, 5, 5])

    with pytest.warns(PServerWarning, match="read the same data") as caught:
        in_threads(run, 3)
    assert len(caught) == 2


def test_a_second_run_in_one_process_is_told_that_it_continues(cluster, monkeypatch):
    monkeypatch.setenv("PSERVER_ADDRESS", cluster.address)
    model, reference = mlp(), mlp()
    optimizer = DistributedOptimizer(model, optim.Adam(model.parameters()))
    train(model, optimizer, range(3))
    model = mlp()
    with pytest.warns(PServerWarning, match="continues from the job's weights"):
        optimizer = DistributedOptimizer(model, optim.Adam(model.parameters()))
    train(model, optimizer, range(3, 6))  # the first run was never closed
    optimizer.close()
    optimizer = DistributedOptimizer(model, optim.Adam(model.parameters()))  # no surprise here
    train(model, optimizer, range(6, 9))
    optimizer.close()
    assert_same(model, train(reference, optim.Adam(reference.parameters()), range(9)))
