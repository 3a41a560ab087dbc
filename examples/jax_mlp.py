"""Train a small network on handwritten digits, in JAX.

pserver run --shards 2 --trainers 2 examples/jax_mlp.py
"""

import itertools
import os

import jax
import jax.numpy as jnp
import numpy as np
from digits import load_data

from pserver_optimizers import Adam
from trainer_client import Client
from trainer_client import jax as psjax


def initial_params(sizes=(64, 128, 10)):
    keys = jax.random.split(jax.random.key(0), len(sizes) - 1)
    return [
        {"w": jax.random.normal(key, shape) * (2 / shape[0]) ** 0.5, "b": jnp.zeros(shape[1])}
        for key, shape in zip(keys, itertools.pairwise(sizes), strict=True)
    ]


def forward(params, values):
    for layer in params[:-1]:
        values = jax.nn.relu(values @ layer["w"] + layer["b"])
    return values @ params[-1]["w"] + params[-1]["b"]


@jax.jit
@jax.grad
def gradients(params, images, labels):
    return -jax.nn.log_softmax(forward(params, images))[jnp.arange(len(labels)), labels].mean()


def main():
    (images, labels), (test_images, test_labels) = load_data()
    rng = np.random.default_rng(int(os.environ.get("RANK", 0)))

    with Client() as ps:
        params = psjax.init(initial_params(), ps, Adam(lr=3e-3))
        for _ in range(600):
            batch = rng.choice(len(labels), 32)
            params = psjax.step(gradients(params, images[batch], labels[batch]), ps)

    accuracy = (forward(params, test_images).argmax(axis=1) == test_labels).mean()
    print(f"final held-out accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()
