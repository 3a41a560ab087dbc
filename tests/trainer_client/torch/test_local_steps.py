import copy
import shutil
import subprocess
import sys
import threading
from datetime import timedelta

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn, optim

from pserver_optimizers import SGD, DelayedNesterov
from tests.support.harness import ROOT, evict, in_threads
from tests.trainer_client.torch.loops import assert_same, loss_of, mlp, normed, train
from trainer_client import Client, PServerWarning
from trainer_client.torch import DistributedOptimizer, local_steps, pull


def test_two_trainers_match_a_replay_in_one_process(wrap, cluster, connect):
    """ASGD is not among the server's rules. The last window is cut short."""
    windows = [range(20), range(20, 40), range(40, 60), range(60, 67)]
    models, joined = [normed(), normed()], threading.Barrier(2)

    def run(rank):
        model, outer = models[rank], SGD(lr=0.7, momentum=0.9, nesterov=True)
        inner = optim.ASGD(model.parameters(), lr=0.01)
        optimizer = wrap(model, inner, trainers=2, local_steps=20, outer=outer)
        joined.wait(60)  # or the later one could take the buffers of the other's first window
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
        train(model, optimizer, range(1000 * rank, 1000 * rank + 67), lambda _: scheduler.step())
        assert optimizer.job_steps == 67
        optimizer.close()

    in_threads(run, 2)

    shared, workers = normed(), [normed(), normed()]
    outer = optim.SGD(shared.parameters(), lr=0.7, momentum=0.9, nesterov=True)
    inners = [optim.ASGD(worker.parameters(), lr=0.01) for worker in workers]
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


@pytest.mark.extended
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


def descend(optimizer, model, steps):
    """On the parabola (w - 1)², where a window of five steps all but reaches the minimum."""
    for _ in range(steps):
        optimizer.zero_grad()
        (model.weight - 1).square().sum().backward()
        optimizer.step()


def on_a_parabola(wrap, **options):
    model = nn.Linear(1, 1, bias=False, dtype=torch.float64)
    nn.init.zeros_(model.weight)
    return wrap(model, optim.SGD(model.parameters(), lr=0.25), **options), model


@pytest.mark.parametrize(
    ("paces", "options"),
    [
        ([1, 1, 1, 1], {"mode": "async"}),
        ([1, 1, 1, 1], {"mode": "ssp", "staleness": 1}),
        ([1, 1, 1, 2, 2, 3, 7, 20], {"mode": "async"}),
        ([1, 1, 1, 1], {"mode": "async", "outer": DelayedNesterov(0.3, 0.5, 4)}),
    ],
    ids=["async", "ssp", "uneven", "delayed"],
)
@pytest.mark.extended
def test_stale_trainers_settle_on_a_parabola(wrap, cluster, connect, paces, options):
    """They take turns, so every push is stale. None is told how many they are."""
    trainers = [on_a_parabola(wrap, local_steps=5, **options) for _ in paces]
    misses, reader = [], connect(cluster)
    for turn in range(60):
        for pace, trainer in zip(paces, trainers, strict=True):
            if turn % pace == 0:
                descend(*trainer, steps=5)
        misses.append(abs(reader.get_params()["weight"].item() - 1))
    assert max(misses) < 1 and misses[-1] < 1e-3


def test_an_async_change_counts_by_the_trainers_present(wrap):
    (first, model), (second, _) = (on_a_parabola(wrap, local_steps=1, mode="async") for _ in "ab")
    descend(first, model, steps=1)
    assert model.weight.item() == 0.5 / 2
    second.client.close()
    descend(first, model, steps=1)
    assert model.weight.item() == 0.25 + 0.75 / 2


def test_a_given_outer_rule_gets_the_whole_change(wrap):
    trainers = [on_a_parabola(wrap, local_steps=1, mode="async", outer=SGD(lr=1)) for _ in "ab"]
    descend(*trainers[0], steps=1)
    assert trainers[0][1].weight.item() == 0.5


def test_in_local_seconds_each_trainer_takes_the_steps_that_fit(wrap, monkeypatch):
    clock = threading.local()
    monkeypatch.setattr(local_steps, "monotonic", lambda: clock.now)
    models, seconds, counts = [mlp(), mlp()], [1, 3], [10, 3]

    def run(rank):
        model, clock.now, windows = models[rank], 0, []
        inner = optim.Adam(model.parameters(), lr=0.01)
        optimizer = wrap(model, inner, trainers=2, local_seconds="10s")
        for step in range(3 * counts[rank]):
            clock.now += seconds[rank]
            train(model, optimizer, [1000 * rank + step])
            windows.append(optimizer.job_steps)
        assert windows == [(step + 1) // counts[rank] for step in range(3 * counts[rank])]

    in_threads(run, 2)

    workers = [mlp(), mlp()]
    inners = [optim.Adam(worker.parameters(), lr=0.01) for worker in workers]
    for window in range(3):
        for rank, count in enumerate(counts):
            first = 1000 * rank + window * count
            train(workers[rank], inners[rank], range(first, first + count))
        for fast, slow in zip(*(worker.parameters() for worker in workers), strict=True):
            fast.data.copy_(slow.data.copy_((10 * fast + 3 * slow) / 13))
    for model in models:
        assert_same(model, workers[0])


def test_a_step_longer_than_local_seconds_is_a_window(wrap):
    optimizer, model = on_a_parabola(wrap, local_seconds=1e-9)
    descend(optimizer, model, steps=3)
    assert (optimizer.job_steps, optimizer.client.get_params()["weight"].item()) == (3, 0.875)


def test_close_sends_the_open_window_of_local_seconds(wrap):
    optimizer, model = on_a_parabola(wrap, local_seconds=timedelta(hours=1))
    descend(optimizer, model, steps=3)
    assert optimizer.client.get_params()["weight"].item() == 0
    optimizer.close()
    assert optimizer.client.get_params()["weight"].item() == 0.875


@pytest.mark.filterwarnings("ignore:.*restarted from a checkpoint")
def test_job_steps_counts_short_windows_for_everyone(start_cluster, connect, tmp_path):
    cluster = start_cluster(2, checkpoint_dir=tmp_path)

    def wrap(model, inner, **options):
        return DistributedOptimizer(model, inner, client=connect(cluster), **options)

    optimizer, model = on_a_parabola(wrap, local_steps=1000)
    for steps in (10, 7):
        descend(optimizer, model, steps)
        optimizer.flush()
    assert optimizer.job_steps == 17
    optimizer.client.save_checkpoint()
    optimizer.client.close()
    cluster = start_cluster(1, checkpoint_dir=shutil.copytree(tmp_path, tmp_path / "copy"))
    assert on_a_parabola(wrap, local_steps=5)[0].job_steps == 17


def test_a_window_that_is_lost_is_reported(wrap):
    optimizer, model = on_a_parabola(wrap, local_steps=3)
    descend(optimizer, model, steps=2)
    evict(optimizer.client)
    with pytest.warns(PServerWarning) as caught:
        descend(optimizer, model, steps=3)
    assert "3 local steps is lost, since the trainer was evicted" in str(caught[-1].message)
    with pytest.warns(PServerWarning, match="2 local steps is lost, since the client was closed"):
        optimizer.client.close()


_OPEN_WINDOW = """
import sys, torch
from trainer_client import Client
from trainer_client.torch import DistributedOptimizer
def main():
    model = torch.nn.ParameterList([torch.zeros(())])
    inner = torch.optim.SGD(model.parameters(), lr=1)
    optimizer = DistributedOptimizer(model, inner, client=Client(sys.argv[1]), local_steps=50)
    for _ in range(7):
        optimizer.zero_grad()
        (-model[0]).backward()
        optimizer.step()
main()
"""


@pytest.mark.extended
def test_the_open_window_is_pushed_when_the_program_ends(cluster, connect):
    subprocess.run([sys.executable, "-c", _OPEN_WINDOW, cluster.address], cwd=ROOT, check=True)
    assert connect(cluster).get_params()["0"] == 7


def test_an_optimizer_that_needs_no_gradients_is_averaged(wrap):
    class Search(optim.Optimizer):
        def step(self):
            self.param_groups[0]["params"][0].data.add_(self.defaults["move"])

    models = [nn.ParameterList([torch.zeros(())]).requires_grad_(False) for _ in range(2)]

    def run(rank):
        inner = Search(models[rank].parameters(), {"move": 1 + 2 * rank})
        optimizer = wrap(models[rank], inner, trainers=2, local_steps=2)
        for _ in range(4):
            optimizer.step()

    in_threads(run, 2)
    assert [model[0].item() for model in models] == [8, 8]
