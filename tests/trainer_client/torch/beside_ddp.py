"""A trainer that runs each loop twice, on DistributedDataParallel and on the server."""

import os
import sys

from torch import distributed, optim
from torch.nn.parallel import DistributedDataParallel

from tests.trainer_client.torch.loops import STEPS, assert_same, normed, train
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


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    rank = int(os.environ["RANK"])
    store = distributed.FileStore(os.environ["MEETING_FILE"], 2)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    globals()[sys.argv[1]](rank)
    distributed.barrier()
    distributed.destroy_process_group()
    print("matches DDP")
