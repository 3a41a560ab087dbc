"""compression="int8" on real shards, against exact arithmetic."""

import numpy as np
import pytest

from pserver_optimizers import SGD, Sum
from tests.support.harness import TRANSPORTS, in_threads, join, random_arrays
from trainer_client import Rows

SHAPES = {"wide": (3, 100_003), "bias": (3,)}
VALUES = 3 * 100_003 + 3
START = random_arrays(SHAPES, seed=0)


def gradients(step, trainer):
    return random_arrays(SHAPES, seed=1 + 10 * step + trainer)


def total(client, key):
    return sum(shard[key] for shard in client.status()["shards"])


def assert_near(params, expected, error):
    for name in SHAPES:
        np.testing.assert_allclose(params[name], expected[name], rtol=0, atol=error)


@pytest.mark.extended
def test_sync_trainers_hold_one_copy_and_rounding_does_not_add_up(start_cluster, connect):
    cluster, steps = start_cluster(2), 30
    clients = [
        join(connect(cluster, transport=transport, compression="int8"), START, SGD(lr=1))
        for transport in TRANSPORTS
    ]
    in_threads(lambda trainer: clients[trainer].step({}), 3)  # brings the weights whole
    before = {key: total(clients[0], key) for key in ("received_bytes", "sent_bytes")}
    exact = {name: value.astype(np.float64) for name, value in START.items()}
    for step in range(steps):
        pushes = [gradients(step, trainer) for trainer in range(3)]
        held = in_threads(lambda trainer, pushes=pushes: clients[trainer].step(pushes[trainer]), 3)
        for name in SHAPES:
            exact[name] -= sum(push[name] for push in pushes) / 3
        assert_near(held[1], held[0], 0)
        assert_near(held[2], held[0], 0)
    for key, earlier in before.items():
        assert 1 < (total(clients[0], key) - earlier) / (3 * steps * VALUES) < 1.01

    one_rounding = 6 / 254  # half a step, for values within six standard deviations
    stored = clients[0].get_params()
    assert_near(stored, exact, one_rounding)
    assert_near(held[0], stored, one_rounding)
    assert not np.array_equal(held[0]["wide"], stored["wide"])


def test_gradients_too_small_for_their_run_arrive_in_the_end(start_cluster, connect):
    client = join(connect(start_cluster(1), compression="int8"), {"w": np.zeros(2, "f4")}, SGD(1))
    for _ in range(100):
        client.send_grads({"w": np.array([1, 1e-3], np.float32)})
    np.testing.assert_allclose(client.get_params()["w"], [-100, -0.1], atol=1 / 250)


def test_a_write_and_a_restart_bring_the_weights_whole(start_cluster, connect, tmp_path):
    cluster = start_cluster(1, checkpoint_dir=tmp_path)
    client = join(connect(cluster, compression="int8"), START, SGD(lr=1))
    client.step(gradients(0, 0))
    written = {name: 1000 * value for name, value in gradients(1, 0).items()}
    connect(cluster).set_params(written)
    assert_near(client.step({}), written, 0)

    client.save_checkpoint()
    client.step({name: 1000 * value for name, value in gradients(2, 0).items()})
    cluster.kill(0)
    cluster.restart(0)
    with pytest.warns(UserWarning, match="lost"):
        assert_near(client.step({}), written, 0)


@pytest.mark.extended
def test_async_weights_come_back_as_bfloat16_and_integers_stay_exact(start_cluster, connect):
    client = connect(start_cluster(2), compression="int8")
    rules = dict.fromkeys(SHAPES, SGD(lr=1)) | {"count": Sum()}
    join(client, START | {"count": np.zeros(2, np.int64)}, rules, mode="async")
    client.init_table("rows", 2, SGD(lr=1), init_std=0)
    pulled = client.step(gradients(0, 0) | {"count": [100_001, 3], "rows": Rows([5], [[1.0, 3.0]])})
    stored = client.get_params()
    assert_near(stored, {name: START[name] - gradients(0, 0)[name] for name in SHAPES}, 6 / 254)
    assert np.array_equal(pulled["wide"], stored["wide"].astype("bfloat16").astype(np.float32))
    assert pulled["count"].tolist() == [100_001, 3]
    assert client.get_rows("rows", 5).tolist() == [-1, -3]


@pytest.mark.mostly_extended
@pytest.mark.parametrize("trainers", [1, 4])
def test_a_shard_keeps_one_copy_for_two_phases_and_one_for_int8(start_cluster, connect, trainers):
    cluster = start_cluster(1)

    def copies(compression=None, **options):
        clients = [connect(cluster, compression=compression) for _ in range(trainers)]
        for client in clients:
            join(client, START, SGD(lr=1))
        for step in range(2):
            in_threads(
                lambda n, step=step: clients[n].step(gradients(step, n), **options), trainers
            )
        used = total(clients[0], "memory_bytes")
        for client in clients:
            client.close()
        return used / (4 * VALUES)

    assert copies() == 2  # the weights and their momentum
    assert copies(max_grad_norm=1) == 3
    assert copies("int8", max_grad_norm=1) == 4
