"""A trainer that runs each loop twice, on DistributedDataParallel and on the server."""

import math
import os
import sys
import warnings
from functools import partial

import pytest
from torch import distributed, nn, optim
from torch.amp import GradScaler
from torch.nn.parallel import DistributedDataParallel

from tests.trainer_client.torch.loops import STEPS, assert_same, loss_of, normed, train, wide
from tests.trainer_client.torch.ranker import Ranker
from trainer_client import PServerWarning
from trainer_client.torch import DistributedOptimizer


def dense(rank):
    def run(model, optimizer):
        scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=STEPS + 1)
        train(model, optimizer, range(rank, 2 * STEPS, 2), lambda _: scheduler.step())

    def adamw(model):
        groups = [{"params": model[:2].parameters(), "weight_decay": 0.2}]
        return optim.AdamW([*groups, {"params": model[3].parameters()}])

    model = normed(rank)  # the trainers' first weights differ
    optimizer = DistributedOptimizer(model, adamw(model))
    reference = normed()
    reference.load_state_dict(model.state_dict())
    run(model, optimizer)
    run(DistributedDataParallel(reference), adamw(reference))
    assert_same(dict(model.named_parameters()), dict(reference.named_parameters()))
    if rank == 0:  # DDP gives its buffers to the others
        assert_same(model, reference)


def clipped(rank, overlap=False):
    """With a norm that bites at some steps and not at others."""
    size, limit, model, reference = distributed.get_world_size(), 1.0, wide(), wide()
    options = {"max_grad_norm": limit, "overlap": overlap}
    optimizer = DistributedOptimizer(model, optim.AdamW(model.parameters(), 0.003), **options)
    ddp, local = DistributedDataParallel(reference), optim.AdamW(reference.parameters(), 0.003)
    norms = []
    for step in range(50):
        for network, own in ((model, optimizer), (ddp, local)):
            own.zero_grad()
            (loss_of(network, size * step + rank) * (0.02, 0.02, 1)[step % 3]).backward()
        norms.append(nn.utils.clip_grad_norm_(reference.parameters(), limit).item())
        local.step()
        optimizer.step()
        assert optimizer.grad_norm == pytest.approx(norms[-1], rel=1e-9)
    assert 10 <= sum(norm > limit for norm in norms) <= 40, norms
    assert_same(model, reference)


def tables(rank):
    """Dense layers on DDP and rows on the server, against one process on both batches."""
    model = Ranker(remote=True)
    rows = DistributedOptimizer(model.tables, optim.Adagrad(model.tables.parameters(), lr=0.1))
    reference = Ranker(remote=False).like(model, rows.client)
    distributed.barrier()
    ddp = DistributedDataParallel(model, find_unused_parameters=True)
    optimizers = [
        rows,
        optim.Adam(model.head.parameters(), lr=0.01),
        optim.Adagrad(reference.tables.parameters(), lr=0.1),
        optim.Adam(reference.head.parameters(), lr=0.01),
    ]
    for step in range(STEPS):
        batches = [{"number": 2 * step + r, "history": r == 0 or step % 3 == 0} for r in range(2)]
        ddp(**batches[rank]).backward()
        (sum(reference(**batch) for batch in batches) / 2).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    reference.assert_matches(model, rows.client)

    # Ranks must agree on the loss scale, so an overflow in the rows of one reaches all.
    def overflow(module, inputs, output):
        output.register_hook(lambda grad: grad * math.inf if rank else grad)

    model.tables["users"].register_forward_hook(overflow)
    scaler = GradScaler("cpu", init_scale=8)
    scaler.scale(ddp(0)).backward()
    scaler.step(rows)
    scaler.update()
    assert scaler.get_scale() == 4
    reference.assert_matches(model, rows.client)


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    warnings.simplefilter("error", PServerWarning)  # such as that overlap has turned itself off
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = distributed.FileStore(os.environ["MEETING_FILE"], size)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=size)
    scenarios = {"dense": dense, "tables": tables, "clipped": clipped}
    (scenarios | {"overlapped": partial(clipped, overlap=True)})[sys.argv[1]](rank)
    distributed.barrier()
    distributed.destroy_process_group()
    print("matches DDP")
