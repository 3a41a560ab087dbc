"""Two trainers run a loop with and without overlap, and must end with the very same weights."""

import math
import os
import signal
import subprocess
import sys

import pytest
import torch
from torch import nn, optim

from tests.support.harness import ROOT, TRANSPORTS, in_threads, wait_for
from tests.trainer_client.torch.loops import assert_same, loss_of, mlp, train, wide
from tests.trainer_client.torch.ranker import Ranker
from trainer_client import InvalidArgumentError, PServerWarning
from trainer_client.torch import DistributedOptimizer

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def early_push(optimizer):
    return optimizer._updates.overlap.forecast.early


def usual(model, optimizer, loss):
    loss().backward()


def edits_a_gradient(model, optimizer, loss):
    loss().backward()
    model[2].weight.grad.data[7, 7] += 1  # which counts no version


def accumulates_under_no_sync(model, optimizer, loss):
    with optimizer.no_sync():
        loss().backward()
    loss().backward()


def accumulates(model, optimizer, loss):
    loss().backward()
    loss().backward()


def changes_the_rate(model, optimizer, loss):
    loss().backward()
    optimizer.param_groups[0]["lr"] *= 0.9


def skips_a_step(model, optimizer, loss):
    (3 * loss()).backward()
    optimizer.zero_grad()
    loss().backward()


def meets_a_nan(model, optimizer, loss):
    hook = model[2].weight.register_hook(lambda grad: grad * math.nan)
    loss().backward()
    hook.remove()
    model[2].weight.grad.zero_()


def reads_the_state(model, optimizer, loss):
    loss().backward()
    optimizer.state_dict()


# What the senior trainer does, and whether the push that began during backward must be redone.
HABITS = {
    edits_a_gradient: True,
    accumulates_under_no_sync: False,
    accumulates: True,
    changes_the_rate: True,
    skips_a_step: True,
    meets_a_nan: True,
    reads_the_state: True,
}


@pytest.fixture
def two_trainers(start_cluster, connect):
    """two_trainers(make, transport, **options): their models and optimizers, on new shards."""

    def start(make, transport="auto", **options):
        cluster, pairs = start_cluster(2), []
        for _ in range(2):  # in turn, since torch's seed is shared
            model, client = make(), connect(cluster, transport=transport)
            inner = optim.AdamW(model.parameters(), 0.003)
            pairs.append((model, DistributedOptimizer(model, inner, client=client, **options)))
        return pairs

    return start


@pytest.mark.mostly_extended
@pytest.mark.parametrize(
    ("transport", "options"),
    [
        (TRANSPORTS[0], {}),
        ("tcp", {"compression": "int8", "max_grad_norm": 1.5}),
        pytest.param("grpc", {"max_grad_norm": 1.5}, marks=pytest.mark.extended),
        pytest.param("grpc", {"compression": "int8"}, marks=pytest.mark.extended),
        pytest.param("tcp", {"compression": "bfloat16"}, marks=pytest.mark.extended),
    ],
    ids=str,
)
def test_unusual_steps_are_redone_and_others_are_not(two_trainers, transport, options):
    steps = [usual] + [each for habit in HABITS for each in (usual, habit)] + [usual]

    def run(overlap):
        pairs = two_trainers(
            lambda: wide(dtype=torch.float32), transport, overlap=overlap, **options
        )

        def loop(rank):
            (model, optimizer), redone = pairs[rank], []
            for step, habit in enumerate(steps):
                optimizer.zero_grad()
                before = model[6].weight.clone()
                (usual if rank else habit)(
                    model, optimizer, lambda n=2 * step + rank: loss_of(model, n)
                )
                assert torch.equal(model[6].weight, before)
                early = overlap and early_push(optimizer)
                if habit is changes_the_rate and rank:
                    optimizer.param_groups[0]["lr"] *= 0.9
                optimizer.step()
                redone.append(early and bool(early.redone))
            return model, redone

        return in_threads(loop, 2)

    (plain, _), _ = run(False)
    for model, redone in run(True):
        assert_same(model, plain, 0)
        assert redone == [None] + [HABITS.get(habit, False) for habit in steps[1:]]


@pytest.mark.extended
def test_tables_beside_dense_weights(two_trainers):
    def run(overlap):
        pairs = two_trainers(lambda: Ranker(remote=True), overlap=overlap, max_grad_norm=0.3)

        def loop(rank):
            (model, optimizer), norms = pairs[rank], []
            for step in range(6):
                optimizer.zero_grad()
                model(2 * step + rank).backward()
                early = overlap and early_push(optimizer)
                optimizer.step()
                norms.append(optimizer.grad_norm)
            assert not overlap or not early.redone
            return norms, model(99).item()

        return in_threads(loop, 2)

    assert run(True) == run(False)


def test_overlap_turns_itself_off_and_says_why_once(cluster, connect):
    model, reference = mlp(), mlp()
    optimizer = optim.SGD(model.parameters(), 0.1)
    optimizer = DistributedOptimizer(model, optimizer, client=connect(cluster), overlap=True)

    def run(model, optimizer):
        optimizer.register_step_pre_hook(
            lambda *_: nn.utils.clip_grad_norm_(model.parameters(), 0.1) and None
        )
        train(model, optimizer)

    with pytest.warns(PServerWarning, match="overlap is now off.*pass max_grad_norm") as caught:
        run(model, optimizer)
    run(reference, optim.SGD(reference.parameters(), 0.1))
    assert len(caught) == 1
    assert_same(model, reference)


def test_a_gradient_that_is_edited_and_put_back_arrives_as_it_was(start_cluster, connect):
    cluster, models, reference = start_cluster(1), [wide(), wide()], wide()
    optimizers = [
        DistributedOptimizer(
            model, optim.SGD(model.parameters(), 0.1), client=connect(cluster), overlap=True
        )
        for model in models
    ]
    with pytest.warns(PServerWarning, match="same data"):
        in_threads(lambda rank: train(models[rank], optimizers[rank], [0]), 2)
    for model, optimizer in zip(models, optimizers, strict=True):
        optimizer.zero_grad()
        loss_of(model, 1).backward()  # the first's last slabs wait for the second's backward
        for parameter in model.parameters():
            parameter.grad.data.neg_()
    parts = [early_push(optimizer)._exchange.parts[0] for optimizer in optimizers]
    wait_for(lambda: all(part._answered == len(part._calls) for part in parts))
    for parameter in [*models[0].parameters(), *models[1].parameters()]:
        parameter.grad.data.neg_()
    in_threads(lambda rank: optimizers[rank].step(), 2)
    assert_same(models[0], train(reference, optim.SGD(reference.parameters(), 0.1), [0, 1]))


def test_a_preview_beyond_float16_does_not_fail_a_step_that_is_clipped(cluster, connect):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    options = {"overlap": True, "compression": "float16", "max_grad_norm": 1}
    inner = optim.SGD(model.parameters(), 4)
    optimizer = DistributedOptimizer(model, inner, client=connect(cluster), **options)
    for gradient in (0.5, 30_000):
        optimizer.zero_grad()
        (gradient * model.weight).sum().backward()
        optimizer.step()
    assert model.weight.item() == -6


def test_backward_works_once_the_client_is_closed(cluster, connect):
    model = mlp()
    with connect(cluster) as client:
        inner = optim.SGD(model.parameters(), 0.1)
        optimizer = DistributedOptimizer(model, inner, client=client, overlap=True)
        train(model, optimizer, [0])
    optimizer.zero_grad()
    loss_of(model, 1).backward()
    assert model[0].weight.grad.any()


def test_the_step_after_one_that_timed_out_counts(cluster, connect):
    model, reference = mlp(), mlp()
    options = {"client": connect(cluster, timeout=1), "overlap": True}
    optimizer = DistributedOptimizer(model, optim.SGD(model.parameters(), 0.1), **options)
    train(model, optimizer, [0])
    with connect(cluster) as idle:
        idle.begin_init_params()
        with pytest.raises(TimeoutError):
            train(model, optimizer, [1])
    train(model, optimizer, [2, 3])
    assert_same(model, train(reference, optim.SGD(reference.parameters(), 0.1), [0, 2, 3]))


def test_two_optimizers_on_one_client_each_push_their_own_gradient(cluster, connect):
    client, models, reference = connect(cluster), [mlp(), mlp()], mlp()
    with pytest.warns(PServerWarning, match="already joined"):
        first, second = [
            DistributedOptimizer(m, optim.SGD(m.parameters(), 0.1), client=client, overlap=True)
            for m in models
        ]
    train(models[0], first, [0])
    train(models[1], second, [1])
    loss_of(models[0], 2).backward()
    wait_for(lambda: any(part._answered for part in early_push(first)._exchange.parts))
    reference.load_state_dict(models[1].state_dict())
    train(models[1], second, [3])
    assert_same(models[1], train(reference, optim.SGD(reference.parameters(), 0.1), [3]))


def die_in_backward(address):
    """At its third step, once the last layers' gradients have reached the shards."""
    torch.set_num_threads(1)
    os.environ["PSERVER_ADDRESS"] = address
    model = wide()
    optimizer = DistributedOptimizer(
        model, optim.SGD(model.parameters(), 0.1), trainers=2, overlap=True
    )
    train(model, optimizer, [100, 101])

    def die(_):
        wait_for(lambda: any(part._answered for part in early_push(optimizer)._exchange.parts))
        os.kill(os.getpid(), signal.SIGKILL)

    model[0].weight.register_hook(die)
    train(model, optimizer, [102])


@pytest.mark.extended
def test_a_trainer_that_dies_in_backward_leaves_nothing_behind(cluster, connect):
    code = f"from {__name__} import die_in_backward; die_in_backward({cluster.address!r})"
    model, reference = wide(), wide()
    options = {"client": connect(cluster), "trainers": 2, "overlap": True}
    optimizer = DistributedOptimizer(model, optim.SGD(model.parameters(), 0.1), **options)
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT) as other:
        train(model, optimizer, range(5))
    assert other.returncode == -signal.SIGKILL

    local = optim.SGD(reference.parameters(), 0.1)
    for numbers in ([0, 100], [1, 101], [2], [3], [4]):
        local.zero_grad()
        (sum(loss_of(reference, number) for number in numbers) / len(numbers)).backward()
        local.step()
    assert_same(model, reference)


@pytest.mark.parametrize("options", [{"mode": "async"}, {"local_steps": 2}], ids=str)
def test_overlap_is_only_for_sync_steps(options):
    model = mlp()
    with pytest.raises(InvalidArgumentError, match="overlap needs"):
        DistributedOptimizer(model, optim.SGD(model.parameters(), 0.1), overlap=True, **options)


@pytest.mark.mostly_extended
@pytest.mark.parametrize("options", [{}, {"overlap": True}, {"local_steps": 2}], ids=str)
def test_a_late_trainer_gets_the_rounded_weights_of_the_rest(cluster, connect, options):
    def start():
        model = wide(dtype=torch.float32)
        inner, client = optim.AdamW(model.parameters(), 0.003), connect(cluster)
        return model, DistributedOptimizer(
            model, inner, client=client, compression="int8", **options
        )

    pairs = [start()]
    train(*pairs[0], range(4))
    pairs.append(start())
    (first, optimizer), (late, _) = pairs
    assert_same(late, first, 0)
    stored = optimizer.client.get_params("2.weight")["2.weight"]
    assert 0 < abs(first[2].weight.detach().numpy() - stored).max() < 1e-4
    in_threads(lambda rank: train(*pairs[rank], range(4 + rank, 12, 2)), 2)
    assert_same(late, first, 0)
