"""Sync jobs against one process that trains on the combined batch."""

import numpy as np
import pytest
import torch

from pserver_optimizers import SGD, Adam, Sum
from tests.support.harness import TRANSPORTS, in_threads, join, random_arrays, reference_adam

SHAPES = {"wide": (3, 100_003), "bias": (3,), "scale": ()}
BATCHES = (2, 5, 3)
STEPS = 5


def loss(params, inputs):
    return (torch.tanh(inputs @ params["wide"].T / 300 + params["bias"]) * params["scale"]).mean()


def batch(step, trainer):
    generator = torch.Generator().manual_seed(100 * step + trainer)
    return torch.randn(BATCHES[trainer], SHAPES["wide"][1], generator=generator)


def train_in_one_process(start, trainers):
    params = {name: torch.tensor(value, requires_grad=True) for name, value in start.items()}
    optimizer = torch.optim.SGD(params.values(), lr=2.0, momentum=0.9, nesterov=True)
    for step in range(STEPS):
        optimizer.zero_grad()
        loss(params, torch.cat([batch(step, trainer) for trainer in range(trainers)])).backward()
        optimizer.step()
    return {name: value.detach().numpy() for name, value in params.items()}


@pytest.mark.parametrize("shards", [1, 2, 3])
def test_weights_match_one_process(start_cluster, connect, shards):
    """One job serves all nine cases: each has parameters of its own, and trainers of its own."""
    cluster, start = start_cluster(shards), random_arrays(SHAPES, seed=0)
    cases = [(transport, trainers) for transport in TRANSPORTS for trainers in (1, 2, 3)]
    everything = {f"{case}/{name}": value for case in cases for name, value in start.items()}
    with connect(cluster) as first:
        join(first, everything, SGD(lr=2.0, momentum=0.9, nesterov=True))

    for case in cases:
        transport, trainers = case
        clients = [join(connect(cluster, transport=transport), {}) for _ in range(trainers)]

        def train(trainer, case=case, clients=clients):
            with clients[trainer] as ps:
                pulled = ps.get_params([f"{case}/{name}" for name in SHAPES])
                for step in range(STEPS):
                    params = [torch.tensor(value, requires_grad=True) for value in pulled.values()]
                    loss(dict(zip(SHAPES, params, strict=True)), batch(step, trainer)).backward()
                    grads = {name: p.grad.numpy() for name, p in zip(pulled, params, strict=True)}
                    ps.step(grads, out=pulled, weight=BATCHES[trainer])
                assert {link.transport_in_use for link in ps._shards.links} == {
                    case[0].replace("auto", "tcp")
                }
                return list(pulled.values())

        results = in_threads(train, trainers)
        expected = train_in_one_process(start, trainers)
        for position, name in enumerate(SHAPES):
            error = np.linalg.norm(results[0][position] - expected[name])
            assert error <= 2e-4 * np.linalg.norm(expected[name] - start[name]), (case, name)
            assert all(np.array_equal(r[position], results[0][position]) for r in results)


def test_omitted_parameters_count_as_zero_or_stay(start_cluster, connect):
    cluster = start_cluster(2)
    start = random_arrays(dict.fromkeys("abcdef", (5,)) | {"big": (300_000,)}, seed=1)
    rng = np.random.default_rng(2)
    weights = rng.integers(0, 3, (12, 3))
    pushes = [
        [
            {
                n: rng.standard_normal(v.shape).astype("f4")
                for n, v in start.items()
                if rng.random() < 0.4
            }
            for _ in range(3)
        ]
        for _ in weights
    ]

    def train(trainer):
        ps = join(connect(cluster), start, Adam(lr=0.1), trainers=3)
        for weight, grads in zip(weights, pushes, strict=True):
            params = ps.step(grads[trainer], weight=weight[trainer])
        return params, ps.get_state()

    (params, state), *_ = in_threads(train, 3)
    means = [
        {
            name: sum(w * g[name].astype("f8") for w, g in zip(ws, gs, strict=True) if name in g)
            / ws.sum()
            for name in start
            if any(w and name in g for w, g in zip(ws, gs, strict=True))
        }
        for ws, gs in zip(weights, pushes, strict=True)
    ]
    assert params.version == 12
    for name, expected in reference_adam(start, means, lr=0.1).items():
        assert np.linalg.norm(params[name] - expected) < 1e-4 * np.linalg.norm(
            expected - start[name]
        )
        assert state[name]["step"] == sum(name in mean for mean in means)


def test_the_longest_serving_trainers_settings_hold_and_sum_never_averages(start_cluster, connect):
    cluster = start_cluster(2)
    start = {"w": np.zeros(600_000), "v": np.zeros(1), "count": np.zeros(1, np.int64)}
    rules = {"w": SGD(lr=1), "v": SGD(lr=1), "count": Sum()}
    clients = [join(connect(cluster), start, rules, trainers=2) for _ in range(2)]
    grads = {name: np.ones_like(value) for name, value in start.items()}
    options = [{"lr": 0.5, "settings": {"v": {"lr": 0.25}}}, {"lr": 8, "weight": 3}]
    params, _ = in_threads(lambda i: clients[i].step(grads, **options[i]), 2)
    assert (params["w"] == -0.5).all()
    assert (params["v"], params["count"]) == (-0.25, 2)
