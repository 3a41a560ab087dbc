"""One rank of Gloo all-reduce with fused Adam: gloo_peer.py WORKLOAD."""

import sys

import torch
from torch import distributed

from benchmarks.steps import workloads
from benchmarks.steps.fused import FusedAdam, piece_shapes, tensors
from benchmarks.steps.turns import take_turns


def run(name):
    workload = workloads.WORKLOADS[name]
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    shapes = piece_shapes(workload)
    weights = tensors(workloads.initial_weights(shapes))
    grads = [tensors(arrays) for arrays in workloads.gradients(shapes, rank)]
    buckets = [torch.empty_like(weight) for weight in weights]
    optimizers = [FusedAdam([weight], ranks) for weight in weights]

    def refill(index):
        """All-reduce overwrites its input. A backward pass refills it, so this is not timed."""
        torch._foreach_copy_(buckets, grads[index % 2])
        distributed.barrier()

    def step(_):
        reductions = [distributed.all_reduce(bucket, async_op=True) for bucket in buckets]
        for reduction, optimizer, bucket in zip(reductions, optimizers, buckets, strict=True):
            reduction.wait()
            optimizer.step([bucket])

    take_turns(workload, step, refill)
    workloads.check_weights([weight.numpy() for weight in weights], workload, ranks)


if __name__ == "__main__":
    torch.set_num_threads(1)
    distributed.init_process_group("gloo")
    run(sys.argv[1])
    distributed.destroy_process_group()
