import copy

import pytest
import torch
from torch import nn, optim
from torch.nn.utils import prune

from pserver_optimizers import SGD
from tests.trainer_client.torch.loops import assert_same, loss_of, mlp, train
from trainer_client import PServerError
from trainer_client.torch import DistributedOptimizer, pull


class Tweaked(optim.Adam):
    pass


def test_what_the_server_cannot_run_is_refused_by_name(wrap):
    model = mlp()
    tensors = list(model.parameters())
    for optimizer, options, message in [
        (optim.LBFGS(tensors), {}, "LBFGS.*local_steps"),
        (optim.Rprop(tensors), {}, "Rprop"),
        (Tweaked(tensors), {}, "Tweaked"),
        (optim.SparseAdam(tensors), {}, "SparseAdam only on tables, but 0.weight"),
        (optim.Adam(tensors, differentiable=True), {}, "differentiable=True"),
        (optim.SGD([*tensors, torch.ones(7)]), {}, r"shape \(7,\) that is not in the model"),
        (optim.SGD(tensors), {"outer": SGD()}, "outer needs local_steps"),
        (optim.SGD(tensors), {"local_seconds": 0}, "local_seconds must be a number of seconds"),
        (optim.SGD(tensors), {"local_seconds": 5, "local_steps": 5}, "not both"),
        (optim.SGD(tensors), {"local_steps": 0}, "local_steps must be"),
        (optim.SGD(tensors), {"local_steps": 2, "outer": optim.SGD(tensors)}, "outer must come"),
        (SGD(), {}, "must be a torch.optim.Optimizer"),
    ]:
        with pytest.raises(ValueError, match=message):
            wrap(model, optimizer, **options)
    for layer, message in [
        (nn.Linear(2, 2, dtype=torch.complex64), "weight is torch.complex64"),
        (nn.LazyLinear(2), "weight has no values yet"),
    ]:
        with pytest.raises(ValueError, match=message):
            wrap(layer, optim.SGD(layer.parameters()))

    # None of that has touched the job, and neither does what is refused later.
    reference = mlp()
    inner = optim.Adam(model[0].parameters(), lr=0.1)
    optimizer = wrap(model, inner)
    with pytest.raises(ValueError, match=r"add_param_group cannot add 2\.weight"):
        optimizer.add_param_group({"params": model[2].parameters()})
    with pytest.raises(ValueError, match="lacks the option"):
        optimizer.load_state_dict(optim.SGD(model[0].parameters()).state_dict())
    with pytest.raises(ValueError, match=r"amsgrad of 0\.weight cannot become True"):
        optimizer.load_state_dict(optim.Adam(model[0].parameters(), amsgrad=True).state_dict())
    with pytest.raises(ValueError, match=r"0\.weight has shape \(16, 6\), but its loaded exp_avg"):
        optimizer.load_state_dict(inner.state_dict() | {"state": {0: {"exp_avg": torch.ones(2)}}})
    with pytest.raises(TypeError, match="state_dict"):
        copy.deepcopy(optimizer)
    (loss_of(model, 0) * torch.nan).backward()
    with pytest.raises(ValueError, match=r"0\.weight must be finite"):
        optimizer.step()
    plain = optim.Adam(reference[0].parameters(), lr=0.1)
    assert_same(train(model, optimizer), train(reference, plain))

    inner.add_param_group({"params": model[2].parameters()})
    with pytest.raises(ValueError, match=r"add_param_group cannot add 2\.weight"):
        optimizer.step()


def test_a_different_model_is_refused_with_the_differences(wrap, cluster, connect, monkeypatch):
    monkeypatch.setenv("PSERVER_ADDRESS", cluster.address)
    model = mlp()
    optimizer = DistributedOptimizer(model, optim.Adam(model.parameters()))
    other = nn.Sequential(nn.Linear(6, 8).double(), nn.LayerNorm(8), nn.Linear(16, 3, bias=False))
    with pytest.raises(PServerError) as refusal:
        wrap(other, optim.SGD(other.parameters()))
    for difference in [
        "2.bias is only on the server",
        "1.weight is not on the server",
        "0.weight has shape (8, 6) here, but (16, 6) on the server",
        "2.weight has type float32 here, but float64 on the server",
        "0.bias has optimizer SGD here, but Adam on the server",
    ]:
        assert difference in str(refusal.value)
    reader = connect(cluster)
    with pytest.raises(ValueError, match=r"2\.bias is only on the server"):
        pull(other, reader)

    train(model, optimizer, range(2))  # it waits for neither of them
    evaluator = mlp(1)
    assert pull(torch.compile(nn.DataParallel(evaluator)), reader, newer_than=1) == 2
    assert_same(evaluator, model, 0)

    with torch.no_grad():
        model[0].bias.zero_()
    optimizer.close()
    optimizer.close()
    assert not reader.get_params()["0.bias"].any()
    with pytest.raises(PServerError, match="closed"):
        optimizer.step()


def test_shared_memory_and_a_vanished_parameter_are_refused_by_name(wrap):
    model = nn.Sequential(nn.Linear(6, 3), nn.Linear(3, 6))
    model[1].weight = nn.Parameter(model[0].weight.detach().t())
    with pytest.raises(ValueError, match=r"0\.weight and 1\.weight share memory"):
        wrap(model, optim.SGD(model.parameters()))

    whole = torch.zeros(9, 12)  # parts that interleave or adjoin share nothing
    model[0].weight, model[1].weight = nn.Parameter(whole[:3, :6]), nn.Parameter(whole[:6, 6:9])
    model[0].bias, model[1].bias = nn.Parameter(whole[8, :3]), nn.Parameter(whole[8, 3:9])
    optimizer = wrap(model, optim.SGD(model.parameters()))
    prune.identity(model[0], "weight")
    with pytest.raises(PServerError, match=r"0\.weight has left the model"):
        optimizer.step()
