"""Weights that the program changes, and weights that are frozen."""

import threading

import pytest
import torch
from safetensors.torch import load_file
from torch import nn, optim

from pserver.lanes.session import Session
from pserver_proto import release
from tests.support.harness import evict, in_threads
from tests.support.in_process import empty_shard, served
from tests.trainer_client.torch.loops import assert_same, loss_of, mlp, train, unwrapped
from trainer_client import Client, PServerWarning
from trainer_client.torch import DistributedOptimizer

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:overlap is now off")


def climb(optimizer, weight):
    optimizer.zero_grad()
    (-weight).sum().backward()
    optimizer.step()


def traffic(client):
    shards = client.status()["shards"]
    return [sum(shard[way] for shard in shards) for way in ("received_bytes", "sent_bytes")]


def test_edits_through_data_are_found_whenever_they_come(wrap):
    def run(wrap):
        model = mlp()
        optimizer = wrap(model, optim.Adam(model.parameters(), lr=0.05))
        model[0].bias.data.neg_()

        def edit(step):
            if step == 14:  # a swap keeps any sum of the values
                model[2].weight.data[[0, 1]] = model[2].weight.data[[1, 0]]
            if step == 17:
                model[0].weight.detach().numpy()[3, 2] = 0

        return train(model, optimizer, after=edit)

    assert_same(run(wrap), run(unwrapped))


@pytest.mark.mostly_extended
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_edit_leaves_the_other_values_to_the_other_trainers(wrap, dtype):
    models = [nn.ParameterList([torch.ones(300_000, dtype=dtype)]) for _ in range(2)]
    editor, other = (wrap(m, optim.SGD(m.parameters(), 2**-10), mode="async") for m in models)
    climb(editor, models[0][0])
    climb(other, models[1][0])
    before, _ = traffic(editor.client)
    models[0][0].data[[5, 299_999]] = -3
    editor.flush()
    assert traffic(editor.client)[0] - before < 30_000
    for _ in range(6):  # only together do the eight steps show in bfloat16
        climb(other, models[1][0])
    expected = torch.full((300_000,), 1 + 8 * 2**-10)
    expected[[5, 299_999]] = -3 + 6 * 2**-10
    assert torch.equal(models[1][0], expected.to(dtype))


def test_the_edit_of_an_evicted_trainer_is_dropped(wrap):
    models = [nn.ParameterList([torch.zeros(())]) for _ in range(2)]
    sleeper = wrap(models[0], optim.SGD(models[0].parameters(), 1))
    climb(sleeper, models[0][0])
    evict(sleeper.client)
    steady = wrap(models[1], optim.SGD(models[1].parameters(), 1))
    for _ in range(5):
        climb(steady, models[1][0])
    steady.client.close()
    models[0][0].data.clamp_(max=0.5)
    with pytest.warns(PServerWarning) as caught:
        climb(sleeper, models[0][0])
    assert any("edit of 0 was dropped" in str(warning.message) for warning in caught)
    climb(sleeper, models[0][0])
    assert models[0][0].item() == 7


def test_a_step_outdates_only_the_graphs_of_what_it_moves(wrap):
    model = mlp()
    optimizer = wrap(model, optim.Adam(model.parameters()))
    hidden = model[0](torch.ones(6, dtype=torch.float64, requires_grad=True))
    outdated = model[2](hidden).sum()
    model[2](hidden.detach()).sum().backward()
    optimizer.step()
    hidden.sum().backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        outdated.backward()


def adapted():
    """A large frozen base, with a small part that trains."""
    torch.manual_seed(0)
    base = nn.Sequential(nn.Linear(6, 700), nn.Linear(700, 700), nn.Linear(700, 4))
    return nn.Sequential(base.requires_grad_(False), nn.Linear(4, 3)).double()


def test_frozen_weights_move_once_and_are_saved(wrap, tmp_path):
    size, reference = 700 * 700 * 8, adapted()
    plain = optim.Adam(reference.parameters())
    train(reference, plain, range(2))

    def resume():
        model = adapted()
        inner = optim.Adam(model.parameters())
        train(model, inner, range(2))
        optimizer = wrap(model, inner)
        model.load_state_dict(reference.state_dict())
        return model, optimizer

    _, first = resume()
    first.client.close()
    model, optimizer = resume()
    before = traffic(optimizer.client)
    train(model, optimizer, range(2, 20))
    assert len(optimizer.state_dict()["state"]) == 2
    after = traffic(optimizer.client)
    assert after[1] - before[1] < size / 10
    assert size < after[0] < 1.2 * size
    assert_same(model, train(reference, plain, range(2, 20)))

    model[0][1].weight.data.mul_(2)
    optimizer.client.save_model(tmp_path / "model")
    assert_same(load_file(tmp_path / "model"), model, 0)


def test_a_frozen_weight_follows_other_trainers_and_the_client(wrap):
    models = [mlp(), mlp()]
    models[1][0].requires_grad_(False)

    def run(rank):
        optimizer = wrap(models[rank], optim.SGD(models[rank].parameters(), 0.1), trainers=2)
        train(models[rank], optimizer, range(rank, 14, 2))
        return optimizer

    first, second = in_threads(run, 2)
    assert_same(*models, 0)
    second.client.close()
    models[0][0].requires_grad_(False)
    train(models[0], first, range(5))
    first.client.set_params({"0.bias": torch.ones(16)})
    train(models[0], first, [0])
    assert models[0][0].bias.eq(1).all()


def test_parameters_under_another_optimizer_are_warned_of(cluster, connect):
    models = [mlp(), mlp()]
    wrapped = [
        DistributedOptimizer(m, optim.SGD(m[0].parameters()), client=connect(cluster), mode="async")
        for m in models
    ]
    other = optim.SGD(models[0][2].parameters())
    loss_of(models[0], 0).backward()
    wrapped[0].step()
    other.step()
    with pytest.warns(PServerWarning, match=r"2\.weight, 2\.bias .* drift apart"):
        wrapped[0].step()


@pytest.mark.mostly_extended
@pytest.mark.parametrize("is_released", [False, True], ids=["these shards", "0.1.0"])
def test_frozen_weights_that_one_trainer_loads_reach_the_others(wrap, monkeypatch, is_released):
    if is_released:
        monkeypatch.setattr(release, "WRITE_COUNTS", "one that shards lack")
    models, loaded, joined = [mlp(), mlp()], mlp(1), threading.Barrier(2)

    def run(rank):
        models[rank][0].requires_grad_(False)
        optimizer = wrap(models[rank], optim.SGD(models[rank].parameters(), 0.1), trainers=2)
        joined.wait(60)
        if rank == 0:
            models[0][0].load_state_dict(loaded[0].state_dict())
        joined.wait(60)
        train(models[rank], optimizer, [rank])

    in_threads(run, 2)
    for model in models:
        assert_same(model[0], loaded[0], 0)


@pytest.mark.parametrize("weight", [0, 1], ids=["sits out", "two phases"])
def test_a_slow_trainer_does_not_pull_the_edit_that_it_will_make_too(monkeypatch, weight):
    models = [nn.ParameterList([torch.ones(())]) for _ in range(2)]
    has_edited, read = threading.Event(), Session._read

    def slowly(session, *arguments):
        if session._push and session._member.id == slow.client._trainer._identity:
            has_edited.wait(0.5)
        return read(session, *arguments)

    def run(rank):
        optimizer, tensor = optimizers[rank], models[rank][0]
        (-tensor * (1 + 2 * rank)).backward()
        optimizer.step(weight=weight if rank else 1)
        tensor.data.mul_(0.5)
        optimizer.flush()
        has_edited.set()

    with served(empty_shard()) as address, Client(address) as one, Client(address) as two:
        optimizers = _, slow = [
            DistributedOptimizer(m, optim.SGD(m.parameters(), 1), client=client, max_grad_norm=9)
            for m, client in zip(models, (one, two), strict=True)
        ]
        monkeypatch.setattr(Session, "_read", slowly)
        in_threads(run, 2)
        assert one.get_params()["0"] == (1.5 if weight else 1)
