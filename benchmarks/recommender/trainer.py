"""One trainer of one contender: trainer.py CONTENDER OUTPUT."""

import os
import sys
import warnings

import numpy as np
import torch
from torch import distributed, nn

from benchmarks.steps.turns import take_turns
from benchmarks.steps.workloads import Workload
from trainer_client import PServerWarning
from trainer_client.torch import DistributedOptimizer, Embedding, EmbeddingCollection

TABLES, ROWS, DIM, BATCH, HIDDEN, LR = 26, 100_000, 16, 1024, 64, 0.01
ADAGRAD = {
    "lr": LR,
    "initial_accumulator_value": 1e-6,
}  # or a sign's rounding would be a whole step
WORKLOAD = Workload([], steps=20, warm_up=5, turns=15)
COMPARED_STEPS = 4  # over many more, rounding sends even the two forms of DDP apart
KEYS = [f"feature{number:02}" for number in range(TABLES)]
_OFFSETS = torch.arange(TABLES) * ROWS


class Separate(nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables = tables

    def forward(self, ids):
        inputs = dict(zip(KEYS, ids, strict=True))
        if isinstance(self.tables, EmbeddingCollection):
            return torch.cat([*self.tables(inputs).values()], 1)
        return torch.cat([self.tables[key](own) for key, own in inputs.items()], 1)


class Fused(nn.Module):
    def __init__(self, table):
        super().__init__()
        self.table = table

    def forward(self, ids):
        return self.table(ids.T + _OFFSETS).flatten(1)


def _local(rows):
    return nn.Embedding(rows, DIM, sparse=True)


FEATURES = {
    "ddp-modules": lambda: Separate(nn.ModuleDict({key: _local(ROWS) for key in KEYS})),
    "ddp-fused": lambda: Fused(_local(TABLES * ROWS)),
    "collection": lambda: Separate(EmbeddingCollection({k: Embedding(k, DIM) for k in KEYS})),
    "modules": lambda: Separate(nn.ModuleDict({key: Embedding(key, DIM) for key in KEYS})),
    "fused": lambda: Fused(Embedding("all", DIM)),
}


def new_model(contender):
    """All contenders start from the same rows and weights."""
    features = FEATURES[contender]()
    torch.manual_seed(0)
    rows = torch.randn(TABLES, ROWS, DIM) / 100
    if isinstance(features, Fused):
        features.load_state_dict({"table.weight": rows.flatten(0, 1)})
    else:
        features.load_state_dict({f"tables.{k}.weight": r for k, r in zip(KEYS, rows, strict=True)})
    return nn.Sequential(features, nn.Linear(TABLES * DIM, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 1))


def draw_batch(*seed):
    """The chance of an id falls as 1 / rank. About 56% of a table's ids in a batch are distinct."""
    ranks = (ROWS ** np.random.default_rng(seed).random((TABLES, BATCH))).astype(np.int64) - 1
    ids = torch.from_numpy(ranks * 7919 % ROWS)
    return ids, (ids[:4].sum(0) % 2).float()


def main(contender, output):
    rank, is_ddp = int(os.environ["RANK"]), contender.startswith("ddp")
    torch.set_num_threads(1)
    torch.sparse.check_sparse_tensor_invariants.disable()
    warnings.simplefilter("error", PServerWarning)
    model = forward = new_model(contender)
    probe, _ = draw_batch(0, 0)
    optimizer = torch.optim.Adagrad(model.parameters(), **ADAGRAD)
    if is_ddp:
        distributed.init_process_group("gloo")
        forward = nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=True, broadcast_buffers=False
        )
    else:
        optimizer = DistributedOptimizer(model, optimizer)
    before = model[0](probe).detach()
    batches = [draw_batch(rank, index) for index in range(WORKLOAD.total_steps)]

    def prepare(index):
        if index == COMPARED_STEPS:
            np.save(f"{output}.{rank}.npy", (model[0](probe).detach() - before).numpy())

    def step(index):
        ids, labels = batches[index]
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(forward(ids).flatten(), labels).backward()
        optimizer.step()

    take_turns(WORKLOAD, step, prepare)
    distributed.destroy_process_group() if is_ddp else optimizer.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
