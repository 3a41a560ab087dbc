"""`optimizer.state` reads and writes the job's state."""

import copy
import threading
from collections import defaultdict

import pytest
import torch
from torch import optim
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

from tests.support.harness import in_threads
from tests.trainer_client.torch.loops import assert_same, loss_of, mlp, train, unwrapped

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:overlap is now off")


def test_reads_and_writes_act_as_they_do_locally(wrap):
    def run(wrap):
        model = mlp()
        inner = optim.Adam(model.parameters(), lr=0.05)
        optimizer, (weight, bias), seen = wrap(model, inner), model[0].parameters(), []
        assert not optimizer.state and optimizer.state.get(weight) is None
        edits = {
            1: lambda: optimizer.state[weight]["exp_avg"].mul_(0.5),
            2: lambda: inner.state[bias].update(exp_avg_sq=torch.ones_like(bias), mine="kept"),
            4: lambda: seen.append(optimizer.state[bias].pop("mine") == "kept"),
            5: lambda: optimizer.state.pop(weight),
            7: lambda: optimizer.state.clear(),
            9: lambda: setattr(optimizer, "state", defaultdict(dict)),
            11: lambda: optimizer.state[bias]["step"].fill_(100),
            13: lambda: inner.load_state_dict(copy.deepcopy(inner).state_dict()),
            15: lambda: optimizer.state.__setitem__(weight, {}),
        }

        def after(step):
            edits.get(step, int)()
            seen.append(len(optimizer.state))
            seen.append(sum(slots["step"].item() for slots in inner.state.values() if slots))

        train(model, optimizer, range(15), after)
        edits[15]()
        train(model, optimizer, range(15, 18))
        optimizer.zero_grad()
        saved = get_optimizer_state_dict(model, optimizer)["state"]
        return model, seen, {name: slots["exp_avg"] for name, slots in saved.items()}

    (model, seen, saved), (reference, expected, expected_saved) = run(wrap), run(unwrapped)
    assert seen == expected
    assert_same(model, reference)
    assert_same(saved, expected_saved)


def test_an_edit_that_all_sync_trainers_make_counts_once(wrap):
    models, has_sent = [mlp(), mlp(), mlp()], threading.Event()

    def halve(optimizer):
        for slots in optimizer.state.values():
            slots["momentum_buffer"].mul_(0.5)

    def run(rank):
        optimizer = wrap(models[rank], optim.SGD(models[rank].parameters(), 0.1, 0.9), trainers=2)
        train(models[rank], optimizer, [rank])
        assert rank == 0 or has_sent.wait(60)  # so the second reads what the first has written
        halve(optimizer)
        optimizer.flush()
        has_sent.set()
        train(models[rank], optimizer, [2 + rank])

    in_threads(run, 2)
    reference, plain = models[2], optim.SGD(models[2].parameters(), 0.1, 0.9)
    for step in (0, 2):
        plain.zero_grad()
        ((loss_of(reference, step) + loss_of(reference, step + 1)) / 2).backward()
        plain.step()
        halve(plain)
    assert_same(models[0], reference)


def test_reading_does_not_undo_the_steps_of_others(wrap):
    one, other, reference = mlp(), mlp(), mlp()
    first, second = (wrap(m, optim.Adam(m.parameters()), mode="async") for m in (one, other))
    train(one, first, range(2))
    second.step(weight=0)
    assert [slots["step"] for slots in second.state.values()] == [2] * 4
    train(one, first, range(2, 4))
    second.step(weight=0)
    train(one, first, range(4, 6))
    assert_same(one, train(reference, optim.Adam(reference.parameters()), range(6)))


def test_sync_trainers_may_edit_the_state_of_different_parameters(wrap):
    models = [mlp(), mlp()]

    def run(rank):
        optimizer = wrap(models[rank], optim.Adam(models[rank].parameters()), trainers=2)
        train(models[rank], optimizer, [rank])
        return optimizer

    optimizers, everything = in_threads(run, 2), [[*model.parameters()] for model in models]
    for rank, edited in enumerate([everything[0][1:3], everything[1]]):
        for tensor in edited:
            optimizers[rank].state[tensor]["exp_avg"].fill_(5 + rank)
            optimizers[rank].state[tensor]["step"].fill_(5 + rank)
        optimizers[rank].flush()
    for tensor, expected in zip(everything[0], [6, 5, 5, 6], strict=True):
        slots = optimizers[0].state[tensor]
        assert slots["step"] == expected and slots["exp_avg"].eq(expected).all()
