"""max_grad_norm against NumPy, with dense weights, rows and a sum in one push."""

import numpy as np
import pytest

from pserver_optimizers import SGD, Sum
from tests.support.harness import TRANSPORTS, in_threads, join, random_arrays
from trainer_client import InvalidArgumentError, Rows

SHAPES = {"wide": (3, 100_003), "bias": (3,), "rare": (5,)}
WEIGHTS, LIMIT = (2, 5, 3), 100.0
IDS = np.arange(6)


def gradients(step, trainer):
    """Those of odd steps are within the limit. The last is for all rows, and some are zero."""
    arrays = random_arrays(SHAPES | {"rows": (6, 4)}, seed=10 * step + trainer)
    arrays["rows"][trainer] = 0
    arrays["rows"] *= 50
    if trainer:
        del arrays["rare"]
    return {name: value * (0.01 if step % 2 else 1) for name, value in arrays.items()}


def as_push(arrays, trainer):
    ids = np.delete(IDS, trainer).repeat(2)  # each comes twice, with half of its gradient
    return arrays | {"rows": Rows(ids, arrays["rows"][ids] / 2), "sum": np.full(2, 1e3, np.float32)}


def start(client, **policy):
    zeros = {name: np.zeros(shape, np.float32) for name, shape in (SHAPES | {"sum": 2}).items()}
    join(client, zeros, dict.fromkeys(SHAPES, SGD(lr=1)) | {"sum": Sum()}, **policy)
    client.init_table("rows", 4, SGD(lr=1), init_std=0)
    return client


def clipped(mean):
    norm = np.sqrt(sum(np.square(value, dtype=np.float64).sum() for value in mean.values()))
    return norm, {name: value * min(1, LIMIT / (norm + 1e-6)) for name, value in mean.items()}


def assert_holds(client, updates, pushes):
    held = dict(client.get_params()) | {"rows": client.get_rows("rows", IDS)}
    assert held.pop("sum").tolist() == [1e3 * pushes] * 2
    for name, value in held.items():
        np.testing.assert_allclose(value, -sum(u[name] for u in updates), rtol=1e-4, atol=1e-5)
    return held


@pytest.mark.extended
def test_the_mean_is_clipped_alike_on_any_number_of_shards(start_cluster, connect):
    means = []
    for step in range(4):
        own = [gradients(step, trainer) for trainer in range(3)]
        shares = [(weight / sum(WEIGHTS), each) for weight, each in zip(WEIGHTS, own, strict=True)]
        means.append({name: sum(s * each.get(name, 0) for s, each in shares) for name in own[0]})
    norms, updates = zip(*map(clipped, means), strict=True)
    assert norms[0] > LIMIT > norms[1]

    def run(cluster):
        clients = [start(connect(cluster, transport=transport)) for transport in TRANSPORTS]

        def train(trainer):
            pushes = [as_push(gradients(step, trainer), trainer) for step in range(4)]
            options = {"weight": WEIGHTS[trainer], "max_grad_norm": LIMIT}
            return [clients[trainer].step(push, **options).grad_norm for push in pushes]

        seen = in_threads(train, 3)
        assert seen[0] == seen[1] == seen[2] == pytest.approx(norms, rel=1e-6)
        return seen[0], assert_holds(clients[0], updates, 12)

    np.testing.assert_equal(run(start_cluster(1)), run(start_cluster(3)))


@pytest.mark.extended
def test_an_async_trainer_clips_its_push(start_cluster, connect):
    client = start(connect(start_cluster(2)), mode="async")
    norms, updates = zip(*(clipped(gradients(step, 0)) for step in range(2)), strict=True)
    for step, norm in enumerate(norms):
        pulled = client.step(as_push(gradients(step, 0), 0), max_grad_norm=LIMIT)
        assert pulled.grad_norm == pytest.approx(norm, rel=1e-6)
    assert_holds(client, updates, 2)
    assert client.step({}).grad_norm is None
    for wrong in (0, -1.0, np.nan, "1"):
        with pytest.raises(InvalidArgumentError, match="max_grad_norm"):
            client.send_grads({}, max_grad_norm=wrong)


@pytest.mark.mostly_extended
@pytest.mark.parametrize("limits", [(1.0, 2.0), (1.0, None)], ids=str)
def test_trainers_that_disagree_hear_so(start_cluster, connect, limits):
    cluster = start_cluster(1)
    clients = [start(connect(cluster)) for _ in limits]

    def push(trainer):
        try:
            return clients[trainer].send_grads(
                {"bias": np.ones(3, np.float32)}, max_grad_norm=limits[trainer]
            )
        except InvalidArgumentError as error:
            return "give all trainers the same" in str(error) and "refused"

    assert set(in_threads(push, 2)) == {True, "refused"}
