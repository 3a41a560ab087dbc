"""Time each rule on one thread, beside torch's fused optimizers and a plain copy.

    python benchmarks/kernels.py [--device cpu] [--mib 64] [--repeats 15] [--check]

The weights are cut into slabs of 2 MiB and updated one call at a time, as a shard does it.
Gradients start in host memory, so on a GPU the figures include the upload.
"""

import argparse
import statistics
import sys
import time
import timeit
from functools import partial

import numpy as np
import torch

import pserver_optimizers
from pserver_optimizers import Adam
from pserver_optimizers.devices import open_device
from pserver_optimizers.dtypes import BFLOAT16, FLOAT16, FLOAT32
from pserver_optimizers.weights import Weights, add_scaled, prepare
from pserver_proto.model.placement import SLAB_BYTES

SLAB_VALUES = SLAB_BYTES // 4

# (label, class, settings, whether torch has it fused, whether we must match that)
RULES = [
    ("Adam", "Adam", {}, True, True),
    ("SGD, momentum", "SGD", {"momentum": 0.9}, True, True),
    ("Adagrad", "Adagrad", {}, True, True),
    ("SGD", "SGD", {}, True, False),
    ("AdamW", "AdamW", {}, True, False),
    ("Adam, AMSGrad", "Adam", {"amsgrad": True}, True, False),
    ("RMSprop", "RMSprop", {}, False, False),
    ("Adadelta", "Adadelta", {}, False, False),
    ("Ftrl", "Ftrl", {"l1": 0.1}, False, False),
    ("Sum", "Sum", {}, False, False),
]


def race(contestants, repeats, clock):
    """The median seconds of each. They take turns, so that noise falls on all alike."""
    times = {name: [] for name in contestants}
    for _ in range(2 + repeats):
        for name, run in contestants.items():
            start = clock()
            run()
            times[name].append(clock() - start)
    return {name: statistics.median(seconds[2:]) for name, seconds in times.items()}


def our_step(device, optimizer, gradient):
    prepare(device, FLOAT32, optimizer)
    parts = gradient.reshape(-1, SLAB_VALUES)
    slabs = [Weights(device, FLOAT32, optimizer, SLAB_VALUES) for _ in parts]
    for weights, part in zip(slabs, parts, strict=True):
        weights.write(0, part)
    counts = iter(range(sys.maxsize))

    def step():
        count = next(counts)
        for weights, part in zip(slabs, parts, strict=True):
            weights.update(0, part, 1.0, optimizer, count)
        if device.name != "cpu":  # reading from the last slabs waits for all queues
            for weights in slabs[-4:]:
                weights.read(0, np.empty(1, FLOAT32))

    return step


def torch_step(name, settings, gradient):
    weights = torch.tensor(gradient)
    weights.grad = torch.from_numpy(gradient)
    return getattr(torch.optim, name)([weights], fused=True, **settings).step


def compare_rules(device, gradient, repeats):
    """Prints a table, and returns the rules that fall short of torch."""
    print("| rule | ms | torch fused, ms | torch ÷ ours | GB/s | copy, GB/s | share of copy |")
    print("|---|---|---|---|---|---|---|")
    # On the CPU this thread does all the work, and its own clock leaves other programs out.
    clock = time.thread_time if device.name == "cpu" else time.perf_counter
    target, behind = np.empty_like(gradient), []
    for label, name, settings, fused, promised in RULES:
        optimizer = getattr(pserver_optimizers, name)(**settings)
        contestants = {
            "ours": our_step(device, optimizer, gradient),
            "copy": lambda: np.copyto(target, gradient),
        }
        if fused:
            contestants["torch"] = torch_step(name, settings, gradient)
        seconds = race(contestants, repeats, clock)
        # The gradient is read; each array that changes is read and written. So is a copy's.
        rate = gradient.nbytes * (1 + 2 * len(optimizer.program.stores)) / seconds["ours"] / 1e9
        copy_rate = 2 * gradient.nbytes / seconds["copy"] / 1e9
        peer = "- | -"
        if fused:
            peer = f"{seconds['torch'] * 1e3:.1f} | {seconds['torch'] / seconds['ours']:.2f}"
        print(
            f"| {label} | {seconds['ours'] * 1e3:.1f} | {peer} "
            f"| {rate:.1f} | {copy_rate:.1f} | {rate / copy_rate:.0%} |"
        )
        if promised and seconds["torch"] < seconds["ours"]:
            behind.append(label)
    return behind


def time_calls(device):
    print("\n| call | µs for 16 values | µs for a slab, in cache |\n|---|---|---|")
    adam, rows = Adam(), {}
    for size in (16, SLAB_VALUES):
        weights = Weights(device, FLOAT32, adam, size)
        ones, out, half, brain = (np.ones(size, t) for t in (FLOAT32, FLOAT32, FLOAT16, BFLOAT16))
        calls = {
            "Adam": partial(weights.update, 0, ones, 1.0, adam, 9),
            "Adam, float16 gradient": partial(weights.update, 0, half, 1.0, adam, 9),
            "Adam, returning the weights": partial(weights.update, 0, out, 1.0, adam, 9, echo=True),
            "read": partial(weights.read, 0, out),
            "read as float16": partial(weights.read, 0, half),
            "read as bfloat16": partial(weights.read, 0, brain),
            "add to a sum": partial(add_scaled, out, ones, 0.5),
        }
        for label, call in calls.items():
            micros = min(timeit.repeat(call, number=20, repeat=10)) / 20 * 1e6
            rows.setdefault(label, []).append(f"{micros:.1f}")
    for label, cells in rows.items():
        print(f"| {label} | {' | '.join(cells)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--mib", type=int, default=64, help="of float32 weights")
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument(
        "--check", action="store_true", help="fail if torch wins at Adam, momentum or Adagrad"
    )
    args = parser.parse_args()
    torch.set_num_threads(1)

    start = time.perf_counter()
    try:
        device = open_device(args.device)
    except ValueError as error:
        parser.error(str(error))
    prepare(device, FLOAT32, Adam())
    print(f"{args.mib} MiB of float32 on {device.name}; torch {torch.__version__} on the CPU")
    print(f"Opening the device and compiling Adam took {time.perf_counter() - start:.2f} s\n")

    slabs = -(-(args.mib << 20) // SLAB_BYTES)
    gradient = np.random.default_rng(0).standard_normal(slabs * SLAB_VALUES, FLOAT32)
    behind = compare_rules(device, gradient, args.repeats)
    time_calls(device)
    if args.check and behind:
        sys.exit(f"slower than torch: {'; '.join(behind)}")


if __name__ == "__main__":
    main()
