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


def test_two_trainers_match_one_jax_loop_and_a_reader_gets_the_tree(start_cluster, connect):
    cluster = start_cluster(2)
    data = np.random.default_rng(0).standard_normal((20, 8, 6), np.float32)
    rules = {"layers": SGD(lr=0.1, momentum=0.9), "gain": None, "nothing": None, "order": None}

    def run(rank):
        client = connect(cluster)
        params = psjax.init(network(0), client, rules, trainers=2)
        history = []
        for rows in data[:, :3] if rank else data[:, 3:]:
            history.append(params)
            params = psjax.step(gradient(params, rows), client, weight=len(rows))
        return params, history[0]

    expected = network(0)
    velocity = jax.tree.map(jnp.zeros_like, expected["layers"])
    for rows in data:
        grads = gradient(expected, rows)["layers"]
        velocity = jax.tree.map(lambda v, g: 0.9 * v + g, velocity, grads)
        expected["layers"] = jax.tree.map(lambda w, v: w - 0.1 * v, expected["layers"], velocity)

    (params, first), _ = in_threads(run, 2)
    reader = connect(cluster)
    for tree in (params, psjax.pull(jax.eval_shape(lambda: network(1)), reader, newer_than=19)):
        assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(tree))
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), tree, expected)
    jax.tree.map(np.testing.assert_array_equal, first, network(0))  # old trees are not overwritten
    assert psjax.pull({"gain": 0.0}, reader) == {"gain": 0.5}
    assert "layers.1.w" in reader.get_params()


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
