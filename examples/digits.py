"""Train a small network on handwritten digits, in plain NumPy.

pserver run --shards 2 --trainers 2 examples/digits.py
"""

import argparse
import os
import time

import numpy as np
from sklearn.datasets import load_digits

from pserver_optimizers import Adam
from trainer_client import Client


def load_data():
    """Training and held-out images, from a seeded shuffle."""
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    images, labels = (images[order] / 16).astype(np.float32), labels[order]
    return (images[360:], labels[360:]), (images[:360], labels[:360])


def initial_params():
    rng = np.random.default_rng(0)
    return {
        "hidden.weight": rng.normal(0, 0.18, (64, 128)).astype(np.float32),
        "hidden.bias": np.zeros(128, np.float32),
        "output.weight": rng.normal(0, 0.09, (128, 10)).astype(np.float32),
        "output.bias": np.zeros(10, np.float32),
    }


def forward(params, images):
    hidden = np.maximum(images @ params["hidden.weight"] + params["hidden.bias"], 0)
    return hidden, hidden @ params["output.weight"] + params["output.bias"]


def gradients(params, images, labels):
    """Of the mean cross-entropy."""
    hidden, logits = forward(params, images)
    d_logits = np.exp(logits - logits.max(axis=1, keepdims=True))
    d_logits /= d_logits.sum(axis=1, keepdims=True)
    d_logits[np.arange(len(labels)), labels] -= 1
    d_logits /= len(labels)
    d_hidden = d_logits @ params["output.weight"].T * (hidden > 0)
    return {
        "hidden.weight": images.T @ d_hidden,
        "hidden.bias": d_hidden.sum(axis=0),
        "output.weight": hidden.T @ d_logits,
        "output.bias": d_logits.sum(axis=0),
    }


def accuracy(params, images, labels):
    return (forward(params, images)[1].argmax(axis=1) == labels).mean()


def main():
    parser = argparse.ArgumentParser(description="Train a small network on handwritten digits.")
    parser.add_argument("--steps", type=int, default=1000, help="of the job, not of this trainer")
    parser.add_argument("--pause", type=float, default=0, help="seconds between steps")
    parser.add_argument("--save", metavar="FILE", help="write the weights here")
    args = parser.parse_args()

    (images, labels), held_out = load_data()
    rank = os.environ.get("RANK")
    rng = np.random.default_rng(int(rank) if rank else None)

    with Client() as ps:
        if ps.begin_init_params(mode="sync"):  # True for one trainer; the others wait here
            for name, value in initial_params().items():
                ps.init_param(name, value, Adam(lr=3e-3))
            ps.finish_init_params()

        params = ps.get_params()
        while params.version < args.steps:  # so a late or restarted trainer knows when to stop
            batch = rng.choice(len(labels), 32)
            ps.step(gradients(params, images[batch], labels[batch]), out=params)
            if params.version % 100 == 0:
                print(f"step {params.version}: held-out accuracy {accuracy(params, *held_out):.1%}")
            time.sleep(args.pause)

        print(f"final held-out accuracy {accuracy(params, *held_out):.1%}")
        if args.save:
            ps.save_model(args.save)


if __name__ == "__main__":
    main()
