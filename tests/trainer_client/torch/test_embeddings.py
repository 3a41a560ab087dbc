import copy
import itertools
import pickle

import pytest
import torch
from safetensors.torch import load_file
from torch import nn, optim

from pserver_optimizers import Adagrad
from tests.trainer_client.torch.loops import STEPS, assert_same
from tests.trainer_client.torch.ranker import IDS, PADDING, Ranker
from trainer_client import PServerError
from trainer_client.parallel.executor import ParallelExecutor
from trainer_client.torch import DistributedOptimizer, Embedding, EmbeddingBag, pull

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")


@pytest.mark.mostly_extended
@pytest.mark.parametrize(
    ("shards", "kind"), [(1, optim.SGD), (3, optim.Adagrad), (3, optim.Adam), (1, optim.SparseAdam)]
)
def test_training_matches_torch_with_a_scheduler_and_accumulation(
    start_cluster, connect, shards, kind
):
    model, client = Ranker(remote=True), connect(start_cluster(shards))
    part = model.tables if kind is optim.SparseAdam else model
    optimizer = DistributedOptimizer(part, kind(part.parameters(), lr=0.05), client=client)
    reference = Ranker(remote=False).like(model, client)
    for_rows = optim.SparseAdam if kind is optim.Adam else kind
    plain = [for_rows(reference.tables.parameters(), lr=0.05)]
    if part is model:
        plain.append(kind(reference.head.parameters(), lr=0.05))

    for module, optimizers in [(model, [optimizer]), (reference, plain)]:
        schedulers = [optim.lr_scheduler.StepLR(each, 6, 0.5) for each in optimizers]
        for step in range(STEPS):
            module(1000).backward()  # forgotten by each way of clearing gradients
            if step % 2:
                module.zero_grad()
            else:
                for each in optimizers:
                    each.zero_grad(set_to_none=step % 4 == 0 or module is reference)
            module.tables["users"].requires_grad_(step != 5)
            for part_of_batch in range(2):
                module(2 * step + part_of_batch, history=step % 3 > 0).backward()
            module.requires_grad_(True)
            for each in optimizers + schedulers:
                each.step()
    reference.assert_matches(model, client)


@pytest.mark.extended
def test_loss_scaling_and_clipping_cover_rows_and_dense_gradients(wrap):
    model, scaler = Ranker(remote=True), torch.amp.GradScaler("cpu", init_scale=1000.0)
    optimizer = wrap(model, optim.SGD(model.parameters(), lr=0.1))
    reference = Ranker(remote=False).like(model, optimizer.client)
    plain = optim.SGD(reference.parameters(), lr=0.1)

    def overflow_in_rows(module, inputs, output):
        output.register_hook(lambda grad: grad * torch.inf if step == 4 else grad)

    model.tables["history"].register_forward_hook(overflow_in_rows)
    for step in range(STEPS):
        model.zero_grad(), reference.zero_grad()
        scaler.scale(model(step)).backward()
        reference(step).backward()
        if step % 2:
            for tensor in reference.parameters():
                tensor.grad = tensor.grad.to_dense()
            scaler.unscale_(optimizer)
            expected = nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
            assert expected > 0.5
            assert_same(optimizer.clip_grad_norm_(0.5), expected, 1e-5)
        scaler.step(optimizer)
        scaler.update()
        if step != 4:
            plain.step()
    assert scaler.get_scale() == 500
    reference.assert_matches(model, optimizer.client)


@pytest.mark.extended
def test_a_compiled_training_step(wrap):
    model = nn.Sequential(Embedding("items", 2, init_std=0), nn.Tanh())
    optimizer = wrap(model, optim.SGD(model.parameters(), lr=0.5))

    @torch.compile(backend="eager")
    def step(ids):
        model(ids).sum().backward()
        optimizer.step()

    step(torch.tensor([4, 9, 4]))
    assert optimizer.client.get_rows("items", [4, 9]).tolist() == [[-1, -1], [-0.5, -0.5]]


@pytest.mark.extended
def test_bags_follow_the_conventions_of_torch(wrap):
    """All modules share one table, so its rows get the sum of their gradients."""
    cases = list(itertools.product(["sum", "mean", "max"], [False, True], [None, PADDING]))
    model = nn.ModuleList(
        EmbeddingBag(
            "shared", 3, mode=mode, include_last_offset=last, padding_idx=padding and IDS[padding]
        )
        for mode, last, padding in cases
    )
    optimizer = wrap(model, optim.SGD(model.parameters(), lr=1))
    weight = torch.tensor(optimizer.client.get_rows("shared", IDS), requires_grad=True)
    torch.manual_seed(0)
    indices, offsets = torch.tensor([1, 2, 2, 3, 1, 1, 5, 0]), torch.tensor([0, 4, 4, 6, 8])
    for bag, (mode, last, padding) in zip(model, cases, strict=True):
        options = {"mode": mode, "include_last_offset": last, "padding_idx": padding}
        for chosen, starts in [
            (indices, offsets),
            (indices.view(2, 4), None),
            (indices[:0], offsets * 0),
        ]:
            own, theirs = (torch.linspace(1, 2, chosen.numel()).view_as(chosen) for _ in range(2))
            weights = [w.requires_grad_() if mode == "sum" else None for w in (own, theirs)]
            output = bag(IDS[chosen], starts, weights[0])
            expected = nn.functional.embedding_bag(
                chosen, weight, starts, per_sample_weights=weights[1], **options
            )
            assert_same(output, expected, 1e-6)
            ((output + expected) * torch.randn_like(output)).sum().backward()
            assert_same(own.grad, theirs.grad, 1e-6)
    optimizer.step()
    rows = torch.tensor(optimizer.client.get_rows("shared", IDS))
    assert_same(rows, (weight - weight.grad).detach(), 1e-5)


def test_evaluation_padding_and_bad_input_store_nothing(wrap, cluster, connect, tmp_path):
    model = nn.Sequential(Embedding("items", 2, padding_idx=0), nn.Linear(2, 1)).bfloat16()
    with pytest.raises(PServerError, match="items has no client yet"):
        model(torch.tensor([1]))
    with pytest.raises(ValueError, match="items cannot be trained with local_steps"):
        wrap(model, optim.SGD(model.parameters()), local_steps=2)
    optimizer, reader = wrap(model, optim.SGD(model.parameters(), lr=0.5)), connect(cluster)

    for ids in ([[0, 5], [5, -9]], []):
        optimizer.zero_grad()
        model(torch.tensor(ids, dtype=torch.int32)).sum().backward()
        optimizer.step()
    assert model[0](torch.tensor(0)).tolist() == [0, 0]
    with pytest.raises(ValueError, match=r"must be integers, not torch\.float32"):
        model(torch.tensor([1.0]))
    before = reader.get_rows("items", [5])
    (model[0](torch.tensor([5])).sum() * torch.nan).backward()
    with pytest.raises(ValueError, match="table items must be finite"):
        optimizer.step()
    assert (reader.get_rows("items", [5]) == before).all()

    evaluator = pickle.loads(pickle.dumps(copy.deepcopy(model))).eval()
    assert type(evaluator[0].handle) is type(model[0].handle)
    evaluator.load_state_dict(model.state_dict())
    pull(evaluator, reader)
    ids = torch.tensor([5, 6, 0, 7])
    assert_same(evaluator(ids), model.eval()(ids), 0)
    reader.save_model(tmp_path / "model")
    assert sorted(load_file(tmp_path / "model")["items/ids"].tolist()) == [-9, 5]

    for table, message in [(Embedding("items", 3), "has width 2"), (Embedding("x", 2), "is not")]:
        with pytest.raises(ValueError, match=f"{message} on the server"):
            pull(nn.Sequential(table, model[1]), reader)
    with pytest.raises(ValueError, match="has a name and no fixed size"):
        Embedding(1000, 8)
    with pytest.raises(ValueError, match="no option max_norm"):
        Embedding("items", 8, max_norm=1)


@pytest.mark.extended
def test_a_table_with_its_own_rule_under_replicas_and_a_replacement(wrap):
    def build(lr):
        model = Ranker(remote=True)
        own = {"padding_idx": IDS[PADDING], "init_std": 1, "optimizer": Adagrad(lr=0.2)}
        model.tables["users"] = Embedding("users", 4, **own)
        return model, wrap(model, optim.SGD(model.parameters(), lr=lr))

    model, optimizer = build(0.1)
    reference = Ranker(remote=False).like(model, optimizer.client)
    rest = [*reference.tables["history"].parameters(), *reference.head.parameters()]
    for steps, lr in [(range(10), 0.1), (range(10, STEPS), 0.05)]:
        if steps.start:
            optimizer.client.close()
            model, optimizer = build(lr)  # a rate that differs from the table's is no conflict
        else:
            adagrad = optim.Adagrad(reference.tables["users"].parameters(), lr=0.2)
        with ParallelExecutor(optimizer, lambda m, n, r: m(n, rows=r), replicas=4) as executor:
            for step in steps:
                executor.step(step, torch.arange(6))
                reference.zero_grad()
                reference(step).backward()
                adagrad.step(), optim.SGD(rest, lr=lr).step()
    reference.assert_matches(model, optimizer.client)


def test_a_rule_of_its_own_is_never_ignored(wrap):
    def build(lr):
        return nn.Sequential(Embedding("items", 2, optimizer=Adagrad(lr=lr)), nn.Linear(2, 1))

    model = build(0.1)
    with pytest.raises(ValueError, match=r"table items has an optimizer.*in no group"):
        wrap(model, optim.Adam(model[1].parameters()))
    model[0].requires_grad_(False)
    wrap(model, optim.Adam(model[1].parameters())).client.close()

    model = build(0.2)
    with pytest.raises(ValueError, match=r"items.*lr=0\.1"):
        wrap(model, optim.Adam(model.parameters()))
