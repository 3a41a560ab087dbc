"""What the PyTorch adapter's search for edits, and `share`, add to a step of the transformer.

Each contender is one trainer on two shards of its own, and they take steps in turn. Forward and
backward vary by more than the rest differs, so each is compared on the rest alone.
"""

import statistics
import time
from contextlib import ExitStack

import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.whole_step.models import Task, Transformer, python_reference
from pserver import LocalCluster
from pserver_optimizers import AdamW
from trainer_client import Client
from trainer_client.torch import DistributedOptimizer, share

STEPS, WARM_UP = 40, 4


def bare(model, loader, client):
    """No adapter: `Client.step` on the model's own arrays."""
    weights = {name: tensor.detach().numpy() for name, tensor in model.named_parameters()}
    client.begin_init_params()
    for name, values in weights.items():
        client.init_param(name, values, AdamW())
    client.finish_init_params()
    named = [*model.named_parameters()]
    return loader, lambda: client.step({n: t.grad.numpy() for n, t in named}, out=weights)


def wrapped(model, loader, client):
    optimizer = DistributedOptimizer(model, torch.optim.AdamW(model.parameters()), client=client)
    return loader, optimizer.step


def shared(model, loader, client):
    optimizer = DistributedOptimizer(model, torch.optim.AdamW(model.parameters()), client=client)
    return share(loader, optimizer), optimizer.step


def steps(contender, client):
    """For each step, the seconds of forward and backward, and those of the rest."""
    model, data = Transformer(), TensorDataset(*python_reference())
    loader, step = contender(model, DataLoader(data, Task.BATCH, True, drop_last=True), client)
    batches = (batch for _ in range(STEPS) for batch in loader)
    while True:
        began = time.perf_counter()
        inputs, targets = next(batches)
        fetched = time.perf_counter()
        model.zero_grad()
        cross_entropy(model(inputs).flatten(0, 1), targets.flatten()).backward()
        computing = time.perf_counter() - fetched
        step()
        yield computing, time.perf_counter() - began - computing


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    contenders = {"Client.step": bare, "DistributedOptimizer": wrapped, "and share": shared}
    with ExitStack() as stack:
        loops = []
        for contender in contenders.values():
            cluster = stack.enter_context(LocalCluster(2, device="cpu"))
            loops.append(steps(contender, stack.enter_context(Client(cluster.address))))
        turns = [[next(loop) for loop in loops] for _ in range(WARM_UP + STEPS)][WARM_UP:]
    whole = statistics.median(sum(turn[0]) for turn in turns)
    print(f"a whole step with no adapter takes {1000 * whole:.0f} ms\n")
    print("| | outside forward and backward, ms | added to a step |\n|---|---|---|")
    for number, name in enumerate(contenders):
        rest = statistics.median(turn[number][1] for turn in turns)
        added = statistics.median(turn[number][1] - turn[0][1] for turn in turns)
        print(f"| {name} | {1000 * rest:.1f} | {added / whole:.1%} |")


if __name__ == "__main__":
    main()
