import copy
import io

import pytest
import torch
from torch import optim

from pserver_optimizers import SGD
from tests.trainer_client.torch.loops import STEPS, assert_same, mlp, normed, train, unwrapped
from trainer_client import PServerWarning
from trainer_client.torch import DistributedOptimizer, pull

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def adam(model):
    return optim.Adam(model.parameters(), lr=0.05)


def damped(model):
    return optim.SGD(model.parameters(), lr=0.05, momentum=0.9, dampening=0.5)


def save(model, optimizer):
    file = io.BytesIO()
    torch.save([model.state_dict(), optimizer.state_dict()], file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_nadam_takes_its_product_of_changing_betas_to_the_server_and_back(wrap):
    def run(places):
        model, state = mlp(), None
        for number, place in enumerate(places):
            optimizer = place(model, optim.NAdam(model.parameters(), lr=0.05))
            if state:
                optimizer.load_state_dict(state)
            optimizer.param_groups[0]["betas"] = 0.95 - number / 10, 0.99
            state = save(train(model, optimizer, range(2)), optimizer)[1]
        return model, state["state"]

    (model, state), (reference, expected) = run([unwrapped, wrap, unwrapped]), run([unwrapped] * 3)
    assert_same(model, reference, 1e-7)  # torch's product is float32
    assert_same(state, expected, 1e-7)


@pytest.mark.mostly_extended
@pytest.mark.parametrize(
    ("make", "order"),
    [(adam, "load, wrap"), (damped, "wrap, load"), (adam, "optimizer first"), (adam, "into inner")],
)
def test_from_plain_torch_to_the_server_and_back(wrap, make, order):
    reference = normed()
    plain = make(reference)
    weights, state = save(train(reference, plain, range(7)), plain)
    train(reference, plain, range(7, STEPS))

    model = normed(1)
    inner = make(model)
    optimizer = inner if order == "load, wrap" else wrap(model, inner)
    if order != "optimizer first":
        model.load_state_dict(weights)
    (inner if order == "into inner" else optimizer).load_state_dict(state)
    if order == "optimizer first":
        model.load_state_dict(weights)
    if order == "load, wrap":
        optimizer = wrap(model, inner)
    weights, state = save(train(model, optimizer, range(7, 14)), optimizer)
    assert make is damped or optimizer.job_steps == 14  # torch's SGD saves no count

    model = normed(2)
    plain = make(model)
    model.load_state_dict(weights)
    plain.load_state_dict(state)
    assert_same(train(model, plain, range(14, STEPS)), reference)


@pytest.mark.mostly_extended
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.bfloat16, {}),
        (torch.float64, {"local_steps": 4, "outer": SGD(lr=0.7, momentum=0.9)}),
    ],
    ids=["bfloat16", "within a window"],
)
def test_resuming_on_new_shards_is_exact(wrap, start_cluster, connect, dtype, options):
    reference = mlp(0, dtype)
    optimizer = wrap(reference, adam(reference), **options)
    weights, state = save(train(reference, optimizer, range(10)), optimizer)
    train(reference, optimizer, range(10, STEPS))

    model = mlp(1, dtype)
    client = connect(start_cluster(1))
    for _ in range(2):  # the second time, a trainer that has pushed goes back on purpose
        if not hasattr(model, "optimizer"):
            model.optimizer = DistributedOptimizer(model, adam(model), client=client, **options)
        model.load_state_dict(weights)
        model.optimizer.load_state_dict(copy.deepcopy(state))
        assert model.optimizer.job_steps == 10
        assert_same(train(model, model.optimizer, range(10, STEPS)), reference, 0)


def test_an_unchanged_state_does_not_undo_the_steps_of_others(wrap):
    one, other, reference = mlp(), mlp(), mlp()
    first, second = (wrap(model, adam(model), mode="async") for model in (one, other))
    for done, steps in [(0, range(3)), (3, range(3, 6))]:
        state = second.state_dict()
        assert {slots["step"].item() for slots in state["state"].values()} <= {done}
        train(one, first, steps)
        second.load_state_dict(copy.deepcopy(state))
        second.step(weight=0)  # from now on it would be allowed to overwrite
    assert_same(train(one, first, range(6, 9)), train(reference, adam(reference), range(9)))

    state = second.state_dict()
    state["state"][0]["exp_avg"].zero_()
    second.load_state_dict(state)
    assert not first.state_dict()["state"][0]["exp_avg"].any()


def test_a_replacement_never_rewinds_the_job(wrap, cluster, connect):
    reference, model = normed(), normed()
    plain, optimizer = adam(reference), adam(model)
    old = save(train(reference, plain, range(3)), plain)
    model.load_state_dict(old[0])
    optimizer.load_state_dict(copy.deepcopy(old[1]))
    optimizer = wrap(model, optimizer)
    newest = save(train(model, optimizer, range(3, 10)), optimizer)
    optimizer.client.close()
    train(reference, plain, range(3, 10))

    def replace(saved, *, before):
        model = normed(1)
        optimizer = adam(model) if before else wrap(model, adam(model))
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(copy.deepcopy(saved[1]))
        optimizer = wrap(model, optimizer) if before else optimizer
        assert optimizer.job_steps == 10
        assert_same(model, reference)
        optimizer.client.close()

    for before in (True, False):
        with pytest.warns(PServerWarning, match="already under way"):
            replace(old, before=before)
        replace(newest, before=before)  # nothing to warn of

    model = normed(1)
    optimizer = wrap(model, adam(model))
    model.load_state_dict(old[0])
    with pytest.warns(PServerWarning, match="keeps its weights"):
        train(model, optimizer, [0])  # its gradient is of the old weights, and is dropped
    train(model, optimizer, range(10, STEPS))
    evaluator = normed(2)
    pull(evaluator, connect(cluster))
    assert_same(evaluator, train(reference, plain, range(10, STEPS)))


def test_a_trainer_that_pulls_does_not_undo_the_steps_of_others(wrap):
    one, other, reference = mlp(), mlp(), mlp()
    first, second = (wrap(model, adam(model), mode="async") for model in (one, other))
    second.step(weight=0)
    train(one, first, range(3))
    pull(other, second.client)
    train(one, first, range(3, 6))
    second.step(weight=0)
    assert_same(other, train(reference, adam(reference), range(6)))


def test_local_steps_resume_all_that_the_inner_optimizer_saves(wrap):
    class Counting(optim.SGD):
        count = 0

        def state_dict(self):
            return super().state_dict() | {"count": self.count}

        def load_state_dict(self, state_dict):
            super().load_state_dict(state_dict)
            self.count = state_dict.get("count", 0)

    model = mlp()
    inner = Counting(model.parameters())
    optimizer = wrap(model, inner, local_steps=2)
    optimizer.load_state_dict(optimizer.state_dict() | {"count": 7})
    assert inner.count == 7
