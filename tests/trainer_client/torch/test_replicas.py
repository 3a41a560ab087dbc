import threading

import pytest
import torch
from torch import nn, optim
from torch.nn.utils import prune

from tests.support.harness import in_threads
from tests.trainer_client.torch.loops import STEPS, assert_same, batch, mlp, normed
from trainer_client.parallel.executor import ParallelExecutor


class Twins(nn.Module):
    """Autograd gives `left` and `right` one tensor as their gradient."""

    def __init__(self):
        super().__init__()
        self.network, self.unused = mlp(), nn.Linear(2, 2)
        self.left, self.right = (nn.Parameter(torch.zeros(3).double()) for _ in range(2))

    def forward(self, inputs):
        return self.network(inputs) + (self.left + self.right)


def loss(model, inputs, targets):
    return nn.functional.mse_loss(model(inputs), targets)


@pytest.mark.mostly_extended
@pytest.mark.parametrize("use_cuda", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_two_trainers_of_two_replicas_equal_one_process(wrap, use_cuda):
    if use_cuda and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    reference, *models = (Twins() for _ in range(3))

    def run(rank):
        model = models[rank].cuda() if use_cuda else models[rank]
        optimizer = wrap(model, optim.Adam(model.parameters(), lr=0.05), trainers=2)
        options = {"use_cuda": True} if use_cuda else {"replicas": 2}
        with ParallelExecutor(optimizer, loss, **options) as executor:
            for step in range(STEPS):
                executor.step(*(a[5:] if rank else a[:5] for a in batch(step, 12)))

    in_threads(run, 2)
    optimizer = optim.Adam(reference.parameters(), lr=0.05)
    for step in range(STEPS):
        optimizer.zero_grad()
        loss(reference, *batch(step, 12)).backward()
        optimizer.step()
    for model in models:
        assert_same(model.cpu(), reference)


def test_replicas_share_parameters_and_keep_their_own_statistics(wrap):
    model, reference, seen = normed(), normed(), []

    def watched(replica, inputs, targets):
        seen.append((replica[0].weight is model[0].weight, replica.training))
        if len(inputs) == 2:
            raise ZeroDivisionError
        return loss(replica, inputs, targets)

    optimizer = wrap(model, optim.SGD(model.parameters(), lr=0.1))
    with ParallelExecutor(optimizer, watched, replicas=2) as executor:
        executor.step(*batch(0))
        reference(batch(0)[0][:4])
        assert_same(model[1].running_mean, reference[1].running_mean)
        model.eval()
        with pytest.raises(ZeroDivisionError):
            executor.step(*batch(1, 5))
        expected = loss(model, *batch(2)).item()
        assert executor.step(*batch(2)) == pytest.approx(expected)
    assert seen == [(True, True)] * 2 + [(True, False)] * 4
    assert optimizer.job_steps == 2


def test_replicas_follow_settings_that_the_loop_changes(wrap):
    model, reference = (nn.Sequential(mlp(), nn.LeakyReLU()) for _ in range(2))
    plain = optim.SGD(reference.parameters(), lr=0.1)
    optimizer = wrap(model, optim.SGD(model.parameters(), lr=0.1))
    with ParallelExecutor(optimizer, loss, replicas=2) as executor:
        for step in range(5):
            model[1].negative_slope = reference[1].negative_slope = step / 5
            executor.step(*batch(step))
            plain.zero_grad()
            loss(reference, *batch(step)).backward()
            plain.step()
    assert_same(model, reference)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.network, self.act, self.gate = mlp(), nn.Identity(), torch.ones(3)
        prune.l1_unstructured(self.network[0], "weight", 0.5)

    def forward(self, inputs):
        return self.act(self.network(inputs)) * self.gate


def test_replicas_of_a_pruned_model_follow_its_hooks_modules_and_tensors(wrap):
    model, reference, handles = Gated(), Gated(), {}

    def halve(tensor):
        tensor.grad.div_(2)

    changes = [
        lambda m: None,
        lambda m: handles.update({m: m.act.register_forward_hook(lambda *call: call[2] / 2)}),
        lambda m: handles[m].remove(),
        lambda m: setattr(m, "act", nn.Tanh()),
        lambda m: setattr(m, "gate", torch.tensor([1.0, 0.0, 2.0])),
        lambda m: m.gate.add_(1),
        lambda m: m.network[0].bias.register_post_accumulate_grad_hook(halve),
    ]
    plain = optim.SGD(reference.parameters(), lr=0.1)
    optimizer = wrap(model, optim.SGD(model.parameters(), lr=0.1))
    with ParallelExecutor(optimizer, loss, replicas=2) as executor:
        for step, change in enumerate(changes):
            change(model), change(reference)
            executor.step(*batch(step))
            plain.zero_grad()
            loss(reference, *batch(step)).backward()
            plain.step()
            assert_same(model, reference)
        replicas = list(executor._replicas._models)
        executor.step(*batch(0))
        assert executor._replicas._models == replicas  # with no change, nothing is copied
        model.lock = threading.Lock()
        with pytest.raises(ValueError, match=r"a copy of the model.*lock"):
            executor.step(*batch(0))
