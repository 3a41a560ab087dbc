"""One rank of Gloo all-reduce with fused Adam: gloo_peer.py WORKLOAD..."""

import sys
import time

import torch
from torch import distributed

from benchmarks.steps import workloads
from benchmarks.steps.fused import FusedAdam, piece_shapes, tensors


def run(name):
    workload, rank, ranks = (
        workloads.WORKLOADS[name],
        distributed.get_rank(),
        distributed.get_world_size(),
    )
    shapes = piece_shapes(workload)
    weights = tensors(workloads.initial_weights(shapes))
    grads = [tensors(arrays) for arrays in workloads.gradients(shapes, rank)]
    buckets = [torch.empty_like(weight) for weight in weights]
    optimizers, times = [FusedAdam([weight], ranks) for weight in weights], []
    for index in range(workload.total_steps):
        # All-reduce overwrites its input. A backward pass would refill it, so that is not timed.
        torch._foreach_copy_(buckets, grads[index % 2])
        distributed.barrier()
        started = time.perf_counter()
        reductions = [distributed.all_reduce(bucket, async_op=True) for bucket in buckets]
        for reduction, optimizer, bucket in zip(reductions, optimizers, buckets, strict=True):
            reduction.wait()
            optimizer.step([bucket])
        times.append(time.perf_counter() - started)
    workloads.report(name, sum(times[workload.warm_up :]) / workload.steps)
    workloads.check_weights([weight.numpy() for weight in weights], workload, ranks)


if __name__ == "__main__":
    torch.set_num_threads(1)
    distributed.init_process_group("gloo")
    for name in sys.argv[1:]:
        run(name)
    distributed.destroy_process_group()
