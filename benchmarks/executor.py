"""How much faster ParallelExecutor is with more CPU replicas, on a compute-bound model.

python benchmarks/executor.py [--replicas 2]
"""

# ruff: noqa: E402
import os

for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
    os.environ[variable] = "1"  # before any BLAS loads

import argparse
import contextlib
import importlib.util
import statistics
import sys

import numpy as np

from pserver import LocalCluster
from pserver_optimizers import Adam
from trainer_client import Client
from trainer_client.parallel.executor import ParallelExecutor

WIDTH, LAYERS, ROWS = 512, 4, 4096
TARGET = 1.5  # for two replicas


def numpy_model(client):
    rng = np.random.default_rng(0)
    client.begin_init_params(trainers=1)
    for layer in range(LAYERS):
        weights = rng.standard_normal((WIDTH, WIDTH), np.float32) / WIDTH**0.5
        client.init_param(str(layer), weights, Adam(lr=1e-4))
    client.finish_init_params()

    def loss_and_gradients(params, inputs, targets):
        values = [inputs]
        for weights in params.values():
            values.append(np.maximum(values[-1] @ weights, 0))
        error = values[-1] - targets
        back, grads = error * (2 / error.size), {}
        for name in reversed(params):
            back *= values.pop() > 0
            grads[name] = values[-1].T @ back
            back = back @ params[name].T
        return np.vdot(error, error) / error.size, grads

    return client, loss_and_gradients, rng.random((2, ROWS, WIDTH), np.float32)


def torch_model(client):
    import torch
    from torch import nn

    from trainer_client.torch import DistributedOptimizer

    torch.manual_seed(0)
    layers = [layer for _ in range(LAYERS) for layer in (nn.Linear(WIDTH, WIDTH), nn.ReLU())]
    model = nn.Sequential(*layers)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
    return (
        DistributedOptimizer(model, optimizer, client=client, trainers=1),
        lambda model, inputs, targets: nn.functional.mse_loss(model(inputs), targets),
        torch.rand(2, ROWS, WIDTH),
    )


def measure(build, counts, steps):
    """Median seconds by count of replicas and by phase. The counts take turns, to share noise."""
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(LocalCluster(2, device="cpu"))
        trainer, function, batch = build(stack.enter_context(Client(cluster.address)))
        executors = [ParallelExecutor(trainer, function, replicas=count) for count in counts]
        timings = {stack.enter_context(executor): [] for executor in executors}
        for _ in range(steps + 3):
            for executor, seen in timings.items():
                executor.step(*batch)
                seen.append(executor.timings | {"step": sum(executor.timings.values())})
    return [
        {phase: statistics.median(step[phase] for step in seen[3:]) for phase in seen[0]}
        for seen in timings.values()
    ]


def main():
    parser = argparse.ArgumentParser(description="Compare one CPU replica with several.")
    parser.add_argument("--replicas", type=int, default=2)
    parser.add_argument("--steps", type=int, default=15)
    args = parser.parse_args()

    models = {"NumPy": numpy_model}
    if importlib.util.find_spec("torch"):
        models["PyTorch"] = torch_model
    print(f"{LAYERS} layers of {WIDTH} × {WIDTH}, {ROWS} rows, one BLAS thread a replica; in ms")
    print("| model | replicas | split | compute | reduce | update | step | speed-up |")
    print("|---" * 8 + "|")
    counts, missed = (1, args.replicas), False
    for name, build in models.items():
        results = measure(build, counts, args.steps)
        for count, phases in zip(counts, results, strict=True):
            speedup = results[0]["step"] / phases["step"]
            cells = " | ".join(f"{seconds * 1000:.1f}" for seconds in phases.values())
            print(f"| {name} | {count} | {cells} | {speedup:.2f} |")
        missed |= speedup < TARGET
    if missed:
        sys.exit(f"missed the target: a speed-up of {TARGET}")


if __name__ == "__main__":
    main()
