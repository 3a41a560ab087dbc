"""Several optimizers over one model."""

import copy

import pytest
import torch
from torch import nn, optim

from tests.support.harness import evict
from tests.trainer_client.torch.loops import assert_same, batch, loss_of, mlp, train
from trainer_client import PServerWarning
from trainer_client.torch import DistributedOptimizer

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:overlap is now off")


def two_for(model):
    return [optim.Adam(model[0].parameters(), 0.05), optim.SGD(model[2].parameters(), 0.1, 0.9)]


@pytest.mark.parametrize("options", [{}, {"local_steps": 3}], ids=["server", "local"])
def test_parts_take_turns_as_in_a_gan(wrap, options):
    def run(wrap):
        model = mlp()
        making, judging = wrap(model, two_for(model))
        schedulers = [optim.lr_scheduler.ExponentialLR(o, 0.9) for o in (making, judging)]
        for step in range(8):
            made = model[:2](batch(step)[0].requires_grad_())
            judging.zero_grad()
            model[2](made.detach()).square().mean().backward()
            judging.step()
            model[2].weight.data.clamp_(-0.2, 0.2)
            making.zero_grad()
            (-model[2](made).mean()).backward()  # which leaves a gradient on the judge too
            making.step()
            for scheduler in schedulers:
                scheduler.step()
        return model

    def with_parts(model, optimizers):
        wrapped.append(wrap(model, optimizers, **options))
        return wrapped[0].parts

    wrapped = []
    model = run(with_parts)
    assert_same(model, run(lambda model, optimizers: optimizers))
    wrapped[0].parts[0].close()
    assert wrapped[0].job_steps == (14 if options else 16)
    assert_same({n: torch.tensor(w) for n, w in wrapped[0].client.get_params().items()}, model)


@pytest.mark.mostly_extended
@pytest.mark.parametrize("options", [{}, {"local_steps": 3}], ids=["server", "local"])
def test_the_whole_takes_all_parts_in_one_round(wrap, start_cluster, connect, options):
    reference, plain = (reference := mlp()), two_for(reference)
    for step in range(8):
        reference.zero_grad()
        loss_of(reference, step).backward()
        nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        for optimizer in plain:
            optimizer.step()

    model, calls = mlp(), []
    inners = two_for(model)
    inners[1].register_step_post_hook(lambda *_: calls.append(1))
    optimizer = wrap(model, inners, max_grad_norm=0.5, **options)
    train(model, optimizer, range(4))
    assert (optimizer.job_steps, len(calls), len(optimizer.state)) == (4, 4, 4)
    assert [group["lr"] for group in optimizer.param_groups] == [0.05, 0.1]
    assert optimizer.state[model[0].bias]["step"] == 4
    weights, state = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
    with pytest.raises(ValueError, match="that of 1 optimizers, not of 2"):
        optimizer.load_state_dict(state["parts"][0])
    optimizer.close()

    model, client = mlp(1), connect(start_cluster(1))
    optimizer = DistributedOptimizer(
        model, two_for(model), client=client, max_grad_norm=0.5, **options
    )
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    assert_same(train(model, optimizer, range(4, 8)), reference, 1e-7)
    optimizer.close()


def test_what_parts_cannot_do_is_refused(wrap):
    model = mlp()
    with pytest.raises(ValueError, match=r"0\.weight is in optimizers 0 and 1"):
        wrap(model, [optim.SGD(model[0].parameters()), optim.SGD(model.parameters())])
    with pytest.raises(ValueError, match="or a list of them, not list"):
        wrap(model, [])
    optimizer = wrap(model, two_for(model), local_seconds=5)
    with pytest.raises(ValueError, match="a part cannot step alone"):
        optimizer.parts[0].step()
    with pytest.raises(ValueError, match=r"use one of `\.parts`"):
        optimizer.add_param_group({"params": []})


def test_each_part_drops_what_rests_on_weights_from_before_an_eviction(wrap):
    models = [nn.ParameterList([torch.zeros(()), torch.zeros(())]) for _ in range(2)]

    def join(model):
        return wrap(model, [optim.SGD([tensor], 1) for tensor in model])

    def climb(model, optimizer):
        for tensor, part in zip(model, optimizer.parts, strict=True):
            tensor.data.clamp_(max=0.5 if model is models[0] and is_back else 99)
            tensor.grad = -torch.ones(())
            part.step()

    sleeper, is_back = join(models[0]), False
    climb(models[0], sleeper)
    evict(sleeper.client)
    steady = join(models[1])
    for _ in range(5):
        climb(models[1], steady)
    steady.client.close()
    is_back = True
    with pytest.warns(PServerWarning) as caught:
        climb(models[0], sleeper)
    assert any("edit of 1 was dropped" in str(warning.message) for warning in caught)
    assert [tensor.item() for tensor in models[0]] == [6, 6]
    is_back = False
    climb(models[0], sleeper)
    assert [tensor.item() for tensor in models[0]] == [7, 7]
