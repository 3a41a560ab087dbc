"""One pserver trainer: ours.py WORKLOAD TRANSPORT [COMPRESSION]."""

import os
import sys

import numpy as np

import trainer_client
from benchmarks.steps import workloads
from benchmarks.steps.turns import take_turns
from pserver_optimizers import Adagrad, Adam

RANK, TRAINERS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def dense(ps, workload, compression):
    names = [f"layer{index}" for index in range(len(workload.shapes))]
    if ps.begin_init_params():
        for key, value in zip(names, workloads.initial_weights(workload.shapes), strict=True):
            ps.init_param(key, value, Adam(lr=workloads.LR, eps=workloads.EPS))
        ps.finish_init_params()
    grads = [dict(zip(names, g, strict=True)) for g in workloads.gradients(workload.shapes, RANK)]
    params = ps.get_params()
    take_turns(workload, lambda index: ps.step(grads[index % 2], out=params))
    if compression:
        pulled, params = params, ps.get_params()
        for key, master in params.items():
            assert np.array_equal(pulled[key], master.astype(compression).astype(np.float32))
    workloads.check_weights(params.values(), workload, TRAINERS, compression)


def sparse(ps, workload):
    if ps.begin_init_params(mode="async"):
        ps.init_table("table", workloads.DIM, Adagrad(lr=workloads.ROW_LR))
        for ids in np.array_split(np.arange(workloads.ROWS), 20):
            ps.set_rows("table", ids, np.ones((len(ids), workloads.DIM), "f4"))
        ps.finish_init_params()
    batches, gradient = workloads.row_batches(workload, RANK, TRAINERS), workloads.row_gradient()

    def step(index):
        ps.get_rows("table", batches[index])
        ps.send_grads({"table": trainer_client.Rows(batches[index], gradient)})

    take_turns(workload, step)
    workloads.check_rows(lambda ids: ps.get_rows("table", ids), batches)


def main(name, transport, compression=None):
    workload = workloads.WORKLOADS[name]
    with trainer_client.Client(transport=transport, compression=compression) as ps:
        if workload.shapes:
            dense(ps, workload, compression)
        else:
            sparse(ps, workload)


if __name__ == "__main__":
    main(*sys.argv[1:])
