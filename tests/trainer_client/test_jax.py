import os
import subprocess
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pserver_optimizers import SGD
from tests.support.harness import in_threads
from trainer_client import jax as psjax

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Layer(NamedTuple):
    w: jax.Array
    b: jax.Array


def network(seed):
    first, second = jax.random.split(jax.random.key(seed))
    layers = [
        Layer(jax.random.normal(first, (4, 8)), jnp.zeros(8)),
        Layer(jax.random.normal(second, (8, 2)), jnp.zeros(2)),
    ]
    return {"layers": layers, "gain": 0.5, "nothing": None, "order": jnp.array([1, 0])}


def loss(params, rows):
    (w1, b1), (w2, b2) = params["layers"]
    outputs = params["gain"] * (jnp.tanh(rows[:, :4] @ w1 + b1) @ w2 + b2)
    return jnp.mean((outputs[:, params["order"]] - rows[:, 4:]) ** 2)


gradient = jax.jit(jax.grad(loss, allow_int=True))
RULES = {"layers": SGD(lr=0.1, momentum=0.9), "gain": None, "nothing": None, "order": None}
DATA = np.random.default_rng(0).standard_normal((20, 8, 6), np.float32)


def one_jax_loop(max_norm=np.inf):
    """RULES on the whole of each batch. Returns the weights, and each step's norm."""
    params, norms = network(0), []
    velocity = jax.tree.map(jnp.zeros_like, params["layers"])
    for rows in DATA:
        grads = gradient(params, rows)["layers"]
        norms.append(jnp.sqrt(sum(jnp.sum(g**2) for g in jax.tree.leaves(grads))))
        factor = min(1, max_norm / (norms[-1] + 1e-6))
        velocity = jax.tree.map(lambda v, g, f=factor: 0.9 * v + f * g, velocity, grads)
        params["layers"] = jax.tree.map(lambda w, v: w - 0.1 * v, params["layers"], velocity)
    return params, norms


def train(params, client, rank, batches=DATA, **options):
    """Two trainers split each batch unevenly."""
    for rows in batches[:, :3] if rank else batches[:, 3:]:
        params = psjax.step(gradient(params, rows), client, weight=len(rows), **options)
    return params


def assert_close(tree, expected, error):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=0, atol=error), tree, expected)


def test_two_trainers_match_one_jax_loop_and_a_reader_gets_the_tree(start_cluster, connect):
    cluster = start_cluster(2)

    def run(rank):
        client = connect(cluster)
        first = psjax.init(network(0), client, RULES, trainers=2)
        return train(first, client, rank), first

    (params, first), _ = in_threads(run, 2)
    reader, (expected, _) = connect(cluster), one_jax_loop()
    for tree in (params, psjax.pull(jax.eval_shape(lambda: network(1)), reader, newer_than=19)):
        assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(tree))
        assert_close(tree, expected, 1e-5)
    jax.tree.map(np.testing.assert_array_equal, first, network(0))  # old trees are not overwritten
    assert psjax.pull({"gain": 0.0}, reader) == {"gain": 0.5}
    assert "layers.1.w" in reader.get_params()


@pytest.mark.extended
def test_max_grad_norm_clips_the_mean_of_the_trained_leaves(start_cluster, connect):
    cluster, limit = start_cluster(2), 1.0
    expected, norms = one_jax_loop(limit)
    assert min(norms) < limit < max(norms)

    def run(rank):
        client = connect(cluster)
        params = psjax.init(network(0), client, RULES, trainers=2)
        return train(params, client, rank, max_grad_norm=limit)

    for params in in_threads(run, 2):
        assert_close(params, expected, 1e-5)


@pytest.mark.mostly_extended
@pytest.mark.parametrize("limit", [None, 1.0])
def test_int8_trainers_and_a_late_one_hold_the_same_weights(start_cluster, connect, limit):
    cluster = start_cluster(2)
    clients = [connect(cluster, compression="int8") for _ in range(3)]

    def run(trees, batches):
        def loop(n):
            return train(trees[n], clients[n], n, batches, max_grad_norm=limit)

        return in_threads(loop, len(trees))

    trees = run([psjax.init(network(0), client, RULES) for client in clients[:2]], DATA)
    trees.append(psjax.init(network(1), clients[2], RULES))
    stored = psjax.pull(trees[0], connect(cluster))
    assert_close(stored, one_jax_loop(limit or np.inf)[0], 0.01)
    assert_close(trees[0], stored, 0.001)
    assert not np.array_equal(trees[0]["layers"][0].w, stored["layers"][0].w)
    for first, *others in trees, run(trees, DATA[:5]):
        for other in others:
            assert_close(other, first, 0)


def test_bfloat16_and_refusals(start_cluster, connect):
    cluster = start_cluster(1)
    client, params = connect(cluster), {"w": jnp.ones(3, jnp.bfloat16), "b": np.zeros(2)}
    for tree, rules, message in [
        ({"a.b": 1.0, "a": {"b": 1.0}}, SGD(), "two leaves of the tree have the name a.b"),
        ({"w": "text"}, SGD(), "leaf w is not an array"),
        (params, {"w": SGD()}, "no prefix of the tree"),
        (params, "adam", "must come from pserver_optimizers"),
    ]:
        with pytest.raises(ValueError, match=message):
            psjax.init(tree, client, rules)
    params = psjax.init(params, client, SGD(lr=1))
    with pytest.raises(ValueError, match=r"w has shape \(4,\) here, but \(3,\) on the server"):
        psjax.init(params | {"w": jnp.ones(4, jnp.bfloat16)}, connect(cluster), SGD())
    with pytest.raises(ValueError, match="x is not on the server"):
        psjax.pull({"x": 1.0}, client)
    with pytest.raises(KeyError, match="x does not exist"):
        psjax.step({"x": 1.0}, client)
    with pytest.raises(ValueError, match=r"outside jax\.jit"):
        jax.jit(lambda grads: psjax.step(grads, client))(params)

    params = psjax.step(jax.tree.map(jnp.ones_like, params), client, lr=0.25)
    assert (params["w"].dtype, params["b"].dtype) == (jnp.bfloat16, jnp.float32)
    assert (params["w"].tolist(), params["b"].tolist()) == ([0.75] * 3, [-0.25] * 2)


def test_random_keys_come_back_as_keys(start_cluster, connect):
    cluster = start_cluster(1)
    keys = {"one": jax.random.key(3), "many": jax.random.split(jax.random.key(4, impl="rbg"))}
    client, tree = connect(cluster), {"w": jnp.ones(2), "keys": keys}
    with pytest.raises(ValueError, match=r"keys\.many is a random key.*optimizer None"):
        psjax.init(tree, client, SGD())
    first = psjax.init(tree, client, {"w": SGD(lr=1), "keys": None})
    stepped = psjax.step(jax.grad(lambda p: p["w"].sum(), allow_int=True)(first), client)
    assert stepped["w"].tolist() == [0, 0]
    for got in first, stepped, psjax.pull(jax.eval_shape(lambda: tree), connect(cluster)):
        for name, key in keys.items():
            assert got["keys"][name].dtype == key.dtype
            assert (got["keys"][name] == key).all()


SHARDED = """
import sys, jax, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from pserver_optimizers import SGD
from trainer_client import Client, jax as psjax

mesh = Mesh(np.array(jax.devices()), ("d",))
by_rows, whole = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in (["d"], []))
ones = np.ones((4, 2), "f4")
with Client(sys.argv[1]) as ps:
    tree = jax.device_put({"w": ones, "late": ones}, {"w": by_rows, "late": jax.devices()[0]})
    psjax.init(tree, ps, SGD(lr=1))
    for w in ones, jax.device_put(ones, whole):
        got = psjax.step({"w": w, "late": jax.device_put(ones, by_rows)}, ps)
        assert got["w"].sharding == got["late"].sharding == by_rows, got
    assert (np.asarray(got["w"]) == -1).all()
    ps.init_table("items", 2, None)
    ps.set_rows("items", jax.device_put(np.arange(4), by_rows), got["w"])
    assert (ps.get_rows("items", range(4)) == -1).all()
"""


def test_weights_stay_split_over_devices_whatever_their_gradients_are(start_cluster):
    two = {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    command = [sys.executable, "-c", SHARDED, start_cluster(1).address]
    subprocess.run(command, env=os.environ | two, check=True)
