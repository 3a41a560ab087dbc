"""Tables get the rows and the gradients that nn.Embedding would, alone or in a collection."""

import copy
import warnings

import pytest
import torch
from safetensors.torch import save_file
from torch import nn, optim

from pserver import LocalCopy
from tests.support.harness import in_threads
from tests.support.tables import rows_of
from tests.trainer_client.torch.loops import assert_same
from trainer_client import Client, PServerWarning, StateError
from trainer_client.torch import (
    DistributedOptimizer,
    Embedding,
    EmbeddingBag,
    EmbeddingCollection,
    pull,
)

ROWS = 12
ALL = torch.arange(ROWS)


class Model(nn.Module):
    """`kind` is "local", "modules" or "collection". "user" and "friend" share a table."""

    def __init__(self, kind, **options):
        super().__init__()
        torch.manual_seed(0)
        if kind == "local":
            user = nn.Embedding(ROWS, 3, padding_idx=0)
            tables = [user, user, nn.Embedding(ROWS, 2), nn.EmbeddingBag(ROWS, 3, mode="sum")]
        else:
            tables = [Embedding("users", 3, padding_idx=0, **options) for _ in range(2)]
            tables += [Embedding("items", 2, **options), EmbeddingBag("tags", 3, mode="sum")]
        container = EmbeddingCollection if kind == "collection" else nn.ModuleDict
        self.tables = container(dict(zip(["user", "friend", "item", "tags"], tables, strict=True)))
        self.head = nn.Linear(11, 1)

    def embed(self, step):
        ids = torch.randint(ROWS, (4, 10), generator=torch.Generator().manual_seed(step))
        bag = ids[3], torch.arange(0, 10, 2), torch.linspace(1, 2, 10)
        inputs = {"user": ids[0, ::2], "friend": ids[1, :5], "item": ids[2, :5].int(), "tags": bag}
        if isinstance(self.tables, EmbeddingCollection):
            return self.tables(inputs)
        return {k: self.tables[k](*(v if k == "tags" else [v])) for k, v in inputs.items()}

    def forward(self, step):
        return self.head(torch.cat([*self.embed(step).values()], 1)).tanh().square().mean()

    def rows(self):
        user, _, item, tags = self.tables.values()
        with torch.no_grad():
            return [user(ALL), item(ALL), tags(ALL[:, None]), self.head.weight.clone()]


def like_local(kind):
    model = Model(kind)
    model.load_state_dict(Model("local").state_dict())
    return model


def plain(model, optimizer, step):
    optimizer.zero_grad()
    model(step).backward()


def in_place_and_partly_unused(model, optimizer, step):
    optimizer.zero_grad()
    found = model.embed(step)
    found["user"] += 1
    (found["user"].square().sum() + found["tags"].sum()).backward()


def only_some_inputs(model, optimizer, step):
    optimizer.zero_grad()
    model(step).backward(inputs=[model.head.weight, *model.tables["item"].parameters()])


def looks_at_gradients_first(model, optimizer, step):
    optimizer.zero_grad()
    loss = model(step)
    for _ in range(3):
        torch.autograd.grad(loss, [*model.parameters()], retain_graph=True)
    loss.backward()


def assigns_gradients(model, optimizer, step):
    grads = torch.autograd.grad(model(step) + model(step + 50), [*model.parameters()])
    if step % 2:
        optimizer.zero_grad()
    for tensor, grad in zip(model.parameters(), grads, strict=True):
        tensor.grad = grad / 2 if step % 2 else grad


def assigns_much_smaller_gradients(model, optimizer, step):
    optimizer.zero_grad(set_to_none=step % 2)
    grads = torch.autograd.grad(model(step) * 65536, [*model.parameters()])
    for tensor, grad in zip(model.parameters(), grads, strict=True):
        tensor.grad = grad / 65536


def penalises_the_gradient_of_an_output(model, optimizer, step):
    optimizer.zero_grad()
    found = model.embed(step)["item"]
    (slope,) = torch.autograd.grad(found.sin().sum(), found, create_graph=True)
    slope.square().sum().backward()


def has_hooks(model, optimizer, step):
    hooks = [
        tensor.register_hook(lambda grad: grad.clamp(-99, 99)) for tensor in model.parameters()
    ]
    hooks.append(model.tables["item"].register_forward_hook(lambda _, __, output: 2 * output))
    plain(model, optimizer, step)
    for hook in hooks:
        hook.remove()


LOOPS = [
    plain,
    in_place_and_partly_unused,
    only_some_inputs,
    looks_at_gradients_first,
    assigns_gradients,
    assigns_much_smaller_gradients,
    penalises_the_gradient_of_an_output,
    has_hooks,
]


@pytest.mark.mostly_extended
@pytest.mark.filterwarnings("error::trainer_client.PServerWarning")
@pytest.mark.parametrize("kind", ["modules", "collection"])
def test_every_loop_gives_what_it_gives_locally(cluster, connect, kind):
    model, reference = like_local(kind), Model("local")
    wrapped = DistributedOptimizer(
        model, optim.SGD(model.parameters(), 0.1), client=connect(cluster)
    )
    local = optim.SGD(reference.parameters(), 0.1)
    for loop in LOOPS:
        for each, optimizer in [(model, wrapped), (reference, local)]:
            for step in range(4):
                loop(each, optimizer, step)
                optimizer.step()
        torch.testing.assert_close(model.rows(), reference.rows(), msg=loop.__name__)


def test_gradients_that_cannot_reach_the_rows_are_named(wrap):
    model = like_local("collection")
    optimizer, weights = wrap(model, optim.SGD(model.parameters(), 0.1)), [*model.parameters()]
    for penalty in (torch.square, torch.abs, torch.norm):
        optimizer.zero_grad()
        (model(0) + 1e-4 * sum(penalty(weight).sum() for weight in weights)).backward()
        with pytest.warns(PServerWarning, match="term over the parameter of table"):
            optimizer.step()
    optimizer.zero_grad()
    first, second = (torch.autograd.grad(model(step), weights) for step in range(2))
    with pytest.raises(StateError, match=r"table users mixes a result of torch\.autograd\.grad"):
        weights[0].grad = first[0] + second[0]
    for factor in (1, 1e-4, -1e-4):
        plain(model, optimizer, 0)
        extra, *_ = torch.autograd.grad(model(1), weights)
        with pytest.raises(StateError, match="table users mixes"):
            weights[0].grad += factor * extra


def test_a_collection_makes_one_lookup_and_checks_its_input(wrap, monkeypatch):
    model, lookups, lookup = Model("collection"), [], Client.lookup
    wrap(model, optim.SGD(model.parameters()))
    monkeypatch.setattr(Client, "lookup", lambda *a, **k: lookups.append(a) or lookup(*a, **k))
    assert list(model.embed(0)) == ["user", "friend", "item", "tags"] and len(lookups) == 1
    assert model.tables({"item": ALL[:0]})["item"].shape == (0, 2) and model.tables({}) == {}
    assert model.half().tables({"user": ALL})["user"].dtype == torch.float16
    for inputs, message in [
        ({"other": ALL}, "no module 'other' among user, friend"),
        ({"item": (ALL, ALL)}, "module item takes ids"),
        ({"item": ALL.numpy()}, "must be integers in a tensor, not ndarray"),
        (ALL, "must be a dict"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.tables(inputs)
    with pytest.raises(ValueError, match=r"module a .* not torch\.nn"):
        EmbeddingCollection({"a": nn.Embedding(2, 2)})


def test_an_embeddings_rows_load_before_and_after_wrapping_and_from_a_file(wrap, tmp_path):
    reference, model = Model("local"), Model("collection")
    model.load_state_dict(copy.deepcopy(like_local("modules")).state_dict())
    optimizer = wrap(model, optim.SGD(model.parameters(), 0.1))
    assert_same(model.rows(), reference.rows(), 0)
    assert list(model.state_dict()) == ["head.weight", "head.bias"]
    for step, load in enumerate(["state_dict", "file"]):
        plain(model, optimizer, step), optimizer.step()
        if load == "file":
            save_file({k: v.clone() for k, v in reference.state_dict().items()}, tmp_path / "model")
            optimizer.client.load_model(tmp_path / "model"), pull(model, optimizer.client)
        else:
            model.load_state_dict(reference.state_dict())
        assert_same(model.rows(), reference.rows(), 0)

    plain(model, optimizer, 2), optimizer.step(), optimizer.close()
    trained, replacement = model.rows(), like_local("modules")
    optimizer.client.close()
    with pytest.warns(PServerWarning, match="keeps its rows of table items, tags, users"):
        wrap(replacement, optim.SGD(replacement.parameters(), 0.1))
    with pytest.warns(PServerWarning, match="the job keeps its tables"):
        replacement.tables.load_state_dict(reference.tables.state_dict())
    assert_same(replacement.rows(), trained, 0)


@pytest.mark.parametrize(
    "options, state, message",
    [
        ({}, {"weight": torch.ones(5, 3)}, r"shape is \(5, 3\), and the table has a width of 2"),
        ({"max_rows": 4}, {"weight": torch.ones(5, 2)}, "5 rows, and the table has max_rows=4"),
        ({"padding_idx": 1}, {"weight": torch.ones(5, 2)}, "row 1 is not zeros"),
        ({}, {"wieght": torch.ones(5, 2)}, "Unexpected key.*wieght"),
    ],
)
def test_rows_that_do_not_fit_are_refused(options, state, message):
    with pytest.raises(RuntimeError, match=message):
        Embedding("items", 2, **options).load_state_dict(state)


def test_a_pulled_model_finds_the_first_rows_and_never_creates_any(cluster, connect, tmp_path):
    def start(rank):
        model = Model("collection", max_rows=40)
        if rank == 0:
            pull(model, ps := connect(cluster))
            return model, ps, model.rows()
        model.load_state_dict(Model("local").state_dict())
        return DistributedOptimizer(model, optim.SGD(model.parameters()), client=connect(cluster))

    (reader, ps, first), _ = in_threads(start, 2)
    assert_same(first, Model("local").rows(), 0)
    assert reader.training and reader.tables({"item": torch.arange(999)})["item"].shape == (999, 2)
    assert rows_of(ps, "items").keys() == {*range(ROWS)}
    with pytest.raises(RuntimeError, match="only reads the table"):
        reader.load_state_dict(Model("local").state_dict())
    ps.save_model(tmp_path / "model")
    for source in (ps, tmp_path / "model"):
        served, local = Model("modules"), LocalCopy(source)
        assert pull(served, local) == 0
        assert_same([served(0), *served.rows()], [reader(0), *first], 0)
    with pytest.raises(ValueError, match="newer_than needs a Client"):
        pull(served, local, newer_than=0)


@pytest.mark.mostly_extended
@pytest.mark.parametrize("how", ["to_empty", "assign", "moved"])
def test_a_model_that_was_on_the_meta_device_trains(wrap, how):
    with torch.device("cpu" if how == "moved" else "meta"):
        model = Model("collection")
    model = model.to("meta") if how == "moved" else model
    model = model if how == "assign" else model.to_empty(device="cpu")
    reference = Model("local")
    model.load_state_dict(copy.deepcopy(reference.state_dict()), assign=how == "assign")
    wrapped = wrap(model, optim.SGD(model.parameters(), 0.1))
    with warnings.catch_warnings(action="error"):
        for each, optimizer in [
            (model, wrapped),
            (reference, optim.SGD(reference.parameters(), 0.1)),
        ]:
            plain(each, optimizer, 0), optimizer.step()
    assert_same(model.rows(), reference.rows(), 1e-6)


@pytest.mark.extended
def test_a_copys_rows_are_never_taken_for_the_jobs(wrap, start_cluster, connect):
    model = like_local("collection")
    optimizer = wrap(model, optim.SGD(model.parameters(), 0.1))
    pull(model, local := LocalCopy(optimizer.client))
    plain(model, optimizer, 0)
    with pytest.raises(StateError, match="reads from a LocalCopy"):
        optimizer.step()
    pull(model, optimizer.client)
    plain(model, optimizer, 0), optimizer.step()

    pull(other := Model("collection"), local)
    with pytest.warns(PServerWarning, match="starts empty, without the rows of the LocalCopy"):
        DistributedOptimizer(other, optim.SGD(other.parameters()), client=connect(start_cluster(1)))


@pytest.mark.extended
def test_loaded_rows_must_fit_the_cap_that_the_table_has_now(wrap):
    model, state = Model("modules", max_rows=8), Model("local").state_dict()
    ps = wrap(model, optim.SGD(model.parameters())).client
    ps.alter_table("users", max_rows=None), ps.alter_table("items", max_rows=None)
    model.load_state_dict(state)
    assert_same(model.rows(), Model("local").rows(), 0)
    ps.alter_table("tags", max_rows=4)
    with pytest.raises(RuntimeError, match="12 rows, and the table has max_rows=4"):
        model.load_state_dict(state)


@pytest.mark.extended
def test_a_collection_calls_a_forward_that_was_replaced(wrap):
    wrap(model := Model("collection"), optim.SGD(model.parameters()))
    model.tables["item"].forward = torch.neg
    assert torch.equal(model.tables({"item": ALL})["item"], -ALL)
