import copy

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn, optim

from pserver_optimizers import SGD
from tests.support.harness import in_threads
from tests.trainer_client.torch.loops import assert_same, loss_of, mlp, normed, train
from trainer_client import Client
from trainer_client.torch import DistributedOptimizer, pull


def test_two_trainers_match_a_replay_in_one_process(wrap, cluster, connect):
    """NAdam is not among the server's rules. The last window is cut short."""
    windows = [range(20), range(20, 40), range(40, 60), range(60, 67)]
    models = [normed(), normed()]

    def run(rank):
        model, outer = models[rank], SGD(lr=0.7, momentum=0.9, nesterov=True)
        inner = optim.NAdam(model.parameters(), lr=0.01)
        optimizer = wrap(model, inner, trainers=2, local_steps=20, outer=outer)
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
        train(model, optimizer, range(1000 * rank, 1000 * rank + 67), lambda _: scheduler.step())
        assert optimizer.job_steps == 67
        optimizer.close()

    in_threads(run, 2)

    shared, workers = normed(), [normed(), normed()]
    outer = optim.SGD(shared.parameters(), lr=0.7, momentum=0.9, nesterov=True)
    inners = [optim.NAdam(worker.parameters(), lr=0.01) for worker in workers]
    schedulers = [optim.lr_scheduler.ExponentialLR(inner, 0.99) for inner in inners]
    for window in windows:
        for rank, worker in enumerate(workers):
            steps = [1000 * rank + step for step in window]
            train(worker, inners[rank], steps, lambda _, rank=rank: schedulers[rank].step())
        tensors = list(zip(*(m.parameters() for m in (shared, *workers)), strict=True))
        for tensor, first, second in tensors:
            tensor.grad = (tensor - (first + second) / 2).detach()
        outer.step()
        for tensor, first, second in tensors:
            first.data.copy_(tensor), second.data.copy_(tensor)
    for model, worker in zip(models, workers, strict=True):
        assert_same(model, worker)
    assert pull(shared, connect(cluster)) == 4
    assert shared[1].num_batches_tracked == 67


def test_one_trainer_with_the_default_outer_rule_is_the_plain_loop(wrap):
    def run(wrap):
        model = mlp()
        optimizer = wrap(model, optim.LBFGS(model.parameters(), lr=0.1, max_iter=3))

        def closure():
            optimizer.zero_grad()
            (loss := loss_of(model, 0)).backward()
            return loss

        return [optimizer.step(closure).item() for _ in range(6)]

    losses = run(lambda model, optimizer: wrap(model, optimizer, local_steps=2))
    assert losses == pytest.approx(run(lambda model, optimizer: optimizer), rel=1e-8)


class Metered(Client):
    """Counts the bytes of the arrays that it sends and receives."""

    moved = 0

    def count(self, arrays):
        self.moved += sum(array.nbytes for array in arrays.values())
        return arrays

    def step(self, grads, **options):
        return self.count(super().step(self.count(grads), **options))

    def get_params(self, *names, **options):
        return self.count(super().get_params(*names, **options))

    def set_params(self, values):
        super().set_params(self.count(values))


def test_digits_split_by_class_on_a_twentieth_of_the_bytes(start_cluster, stack):
    images, labels = map(torch.as_tensor, load_digits(return_X_y=True))
    torch.manual_seed(0)
    order = torch.randperm(len(labels))
    images, held_out, seen = images.float() / 16, order[:360], order[360:]
    first = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

    def measure(**options):
        cluster, models = start_cluster(2), [copy.deepcopy(first) for _ in range(2)]

        def run(rank):
            model, own = models[rank], seen[labels[seen] // 5 == rank]
            inner = optim.SGD(model.parameters(), lr=0.2)
            client = stack.enter_context(Metered(cluster.address))
            optimizer = DistributedOptimizer(model, inner, client=client, trainers=2, **options)
            generator = torch.Generator().manual_seed(rank)
            for _ in range(1500):
                rows = own[torch.randint(len(own), (32,), generator=generator)]
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
                optimizer.step()
            return client.moved

        moved = sum(in_threads(run, 2))
        accuracy = (models[0](images[held_out]).argmax(1) == labels[held_out]).float().mean()
        return accuracy.item(), moved

    accuracy, traffic = measure()
    local_accuracy, local_traffic = measure(local_steps=20)
    print(f"{accuracy:.1%} on {traffic} bytes, and {local_accuracy:.1%} on {local_traffic}")
    assert accuracy > 0.95
    assert local_accuracy > accuracy - 0.03
    assert 19 < traffic / local_traffic <= 20
