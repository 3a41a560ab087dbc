"""One process of a torch.distributed.rpc parameter server.

rpc_peer.py WORKLOAD default|tcp [flatten]. Ranks below $TRAINERS train, and the others serve.
"""

import os
import sys
import threading

import torch
from torch.distributed import rpc

from benchmarks.steps import workloads
from benchmarks.steps.fused import FusedAdam, piece_shapes, tensors
from benchmarks.steps.turns import take_turns

RANK, WORLD, TRAINERS = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "TRAINERS"))
SERVERS = [f"rank{rank}" for rank in range(TRAINERS, WORLD)]
held = {}


class Group:
    """Tensors that travel in one call. The last trainer to arrive runs Adam and answers all."""

    def __init__(self, weights):
        self.adam, self.lock = FusedAdam(weights, TRAINERS), threading.Lock()
        self.total, self.arrived, self.done = None, 0, torch.futures.Future()


def create_group(key, weights):
    held[key] = Group(weights)


@rpc.functions.async_execution
def update(key, gradients):
    group = held[key]
    with group.lock:
        if group.arrived:
            torch._foreach_add_(group.total, gradients)
        else:
            group.total = gradients
        group.arrived, done = group.arrived + 1, group.done
        if group.arrived == TRAINERS:
            group.adam.step(group.total)
            group.total, group.arrived, group.done = None, 0, torch.futures.Future()
            done.set_result(group.adam.weights)
    return done


def create_table():
    held["rows"] = torch.ones(-(-workloads.ROWS // len(SERVERS)), workloads.DIM)
    held["sums"] = torch.zeros_like(held["rows"])


def pull_rows(ids):
    return held["rows"].index_select(0, ids)


def push_rows(ids, gradient):
    """Ids are distinct and trainers share none, so this needs no coalescing and no lock."""
    sums = held["sums"].index_select(0, ids).addcmul_(gradient, gradient)
    held["sums"].index_copy_(0, ids, sums)
    rows = pull_rows(ids).addcdiv_(
        gradient, sums.sqrt_().add_(workloads.ROW_EPS), value=-workloads.ROW_LR
    )
    held["rows"].index_copy_(0, ids, rows)


def dense(workload, *, flatten):
    shapes = piece_shapes(workload) if workload.size > 1 << 20 else workload.shapes
    weights = tensors(workloads.initial_weights(shapes))
    grads = [tensors(arrays) for arrays in workloads.gradients(shapes, RANK)]
    count = len(shapes) if workload.size > 1 << 20 else min(len(SERVERS), len(shapes))
    calls = [(key, SERVERS[key % len(SERVERS)], slice(key, None, count)) for key in range(count)]

    def pack(parts):
        return [torch.cat(parts)] if flatten else parts

    for key, server, own in calls if RANK == 0 else ():
        rpc.rpc_sync(server, create_group, (key, pack(weights[own])))

    def step(index):
        sent = grads[index % 2]
        replies = [
            rpc.rpc_async(server, update, (key, pack(sent[own]))) for key, server, own in calls
        ]
        for reply, (_, _, own) in zip(replies, calls, strict=True):
            new = reply.wait()
            torch._foreach_copy_(weights[own], new[0].split(shapes[0][0]) if flatten else new)

    take_turns(workload, step)
    workloads.check_weights([weight.numpy() for weight in weights], workload, TRAINERS)


def sparse(workload):
    for server in SERVERS if RANK == 0 else ():
        rpc.rpc_sync(server, create_table)
    batches = workloads.row_batches(workload, RANK, TRAINERS)
    gradient, count = torch.from_numpy(workloads.row_gradient()), len(SERVERS)

    def route(ids):
        places = [(ids % count == index).nonzero().squeeze(1) for index in range(count)]
        return [(server, at, ids[at] // count) for server, at in zip(SERVERS, places, strict=True)]

    def pull(routes, length):
        replies = [rpc.rpc_async(server, pull_rows, (local,)) for server, _, local in routes]
        rows = torch.empty(length, workloads.DIM)
        for reply, (_, at, _) in zip(replies, routes, strict=True):
            rows.index_copy_(0, at, reply.wait())
        return rows

    def step(index):
        ids = torch.from_numpy(batches[index])
        if count == 1:
            rpc.rpc_sync(SERVERS[0], pull_rows, (ids,))
            rpc.rpc_sync(SERVERS[0], push_rows, (ids, gradient))
            return
        routes = route(ids)
        pull(routes, len(ids))
        torch.futures.wait_all(
            [
                rpc.rpc_async(s, push_rows, (local, gradient.index_select(0, at)))
                for s, at, local in routes
            ]
        )

    take_turns(workload, step)
    workloads.check_rows(lambda ids: pull(route(torch.from_numpy(ids)), len(ids)).numpy(), batches)


def main(name, transport, option=None):
    torch.set_num_threads(1)  # RPC's own threads work on several pieces at once
    chosen = {"_transports": ["uv"], "_channels": ["basic"]} if transport == "tcp" else {}
    options = rpc.TensorPipeRpcBackendOptions(num_worker_threads=4, **chosen)
    rpc.init_rpc(f"rank{RANK}", rank=RANK, world_size=WORLD, rpc_backend_options=options)
    workload = workloads.WORKLOADS[name]
    if RANK < TRAINERS and workload.shapes:
        dense(workload, flatten=option == "flatten")
    elif RANK < TRAINERS:
        sparse(workload)
    rpc.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
