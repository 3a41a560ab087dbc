"""One trainer of one contender: trainer.py DEVICE PLAN, with the plan in JSON."""

import json
import os
import sys
import time
import warnings
from dataclasses import dataclass

import numpy as np
import psutil
import torch
from torch import distributed, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

from benchmarks.steps.turns import take_turns
from benchmarks.steps.workloads import Workload
from benchmarks.whole_step.contenders import TIGHT
from benchmarks.whole_step.models import Task
from trainer_client import PServerWarning
from trainer_client.torch import DistributedOptimizer

LR, POWERSGD_RANK = 3e-4, 4


@dataclass(frozen=True)
class Plan:
    kind: str  # this and `options` are a `contenders.Entry`'s
    options: dict
    model: str
    output: str  # the start of the names of the files to write
    warm_up: int  # steps before the first turn
    turns: int
    steps: int  # timed in a turn, after one that is not
    buckets: list  # DDP's, in MiB. With several, a model for each takes every so many steps
    slowdown: float = 1  # of rank 1
    seconds: float = 0  # if set, a timed step of "alone" is as many as this takes
    has_backups: bool = False


class Loop:
    """A user's training loop."""

    def __init__(self, task, plan, bucket):
        self.model = self._forward = task.new_model()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), LR, fused=True)
        self._task, self._is_ddp = task, plan.kind == "ddp"
        self._max_norm = plan.options.get("max_grad_norm")
        self._slowdown = plan.slowdown if int(os.environ["RANK"]) else 1
        self._busy = 0.0  # the processor time of the last step
        self.phases = []  # the last step's seconds in forward, backward and the rest
        if self._is_ddp:
            self._forward = _ddp(self.model, bucket, plan.options.get("hook"))
        elif plan.kind == "pserver":
            self.optimizer = DistributedOptimizer(self.model, self.optimizer, **plan.options)

    def step(self):
        if self._slowdown > 1:
            time.sleep((self._slowdown - 1) * self._busy)
        started, marks = time.thread_time(), [time.perf_counter()]
        self.optimizer.zero_grad()
        loss = self._task.next_loss(self._forward)
        marks.append(time.perf_counter())
        loss.backward()
        marks.append(time.perf_counter())
        if self._max_norm and self._is_ddp:
            norm = nn.utils.clip_grad_norm_(self.model.parameters(), self._max_norm, foreach=True)
        self.optimizer.step()
        if self._max_norm:
            norm = float(norm if self._is_ddp else self.optimizer.grad_norm)
            assert (norm > self._max_norm) == (self._max_norm == TIGHT), f"the norm was {norm}"
        self._busy = time.thread_time() - started
        self.phases = np.diff([*marks, time.perf_counter()]).tolist()


def _ddp(model, bucket, hook):
    ddp = nn.parallel.DistributedDataParallel(
        model, bucket_cap_mb=bucket, gradient_as_bucket_view=True, broadcast_buffers=False
    )
    if hook == "float16":
        ddp.register_comm_hook(None, default_hooks.fp16_compress_hook)
    elif hook == "powersgd":
        state = powerSGD_hook.PowerSGDState(None, POWERSGD_RANK, start_powerSGD_iter=2)
        ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return ddp


def _advance(loop, plan, *, timed):
    """Take a step, a window of local steps, or `plan.seconds` of steps. Returns how many."""
    count = 0
    if "local_seconds" in plan.options:
        window = loop.optimizer.job_steps
        while loop.optimizer.job_steps == window:
            loop.step()
            count += 1
        return count
    end = time.perf_counter() + (plan.seconds if timed and plan.kind == "alone" else 0)
    while not count or time.perf_counter() < end:
        loop.step()
        count += 1
    return count


def train(device, plan):
    rank = int(os.environ["RANK"])
    task = Task(plan.model, rank)
    loops = [Loop(task, plan, bucket) for bucket in plan.buckets or [None]]
    first = _weights(loops[0].model)
    for loop in loops:
        for _ in range(plan.warm_up):
            loop.step()
    if "local_seconds" in plan.options:
        loops[0].optimizer.flush()  # with no window open, the trainers are level
    records = []

    def step(index):
        timed = index % (1 + plan.steps) > 0
        sent, started = _bytes_sent(device), time.perf_counter()
        loop = loops[len(records) % len(loops)]
        count = _advance(loop, plan, timed=timed)
        seconds = time.perf_counter() - started
        if timed:
            record = {"steps": count, "seconds": seconds, "phases": loop.phases}
            records.append(record | {"bytes": _bytes_sent(device) - sent})

    take_turns(Workload([], plan.steps, 1, plan.turns), step)
    if plan.kind == "pserver":
        loops[0].optimizer.close()
    np.save(f"{plan.output}.{rank}.npy", _weights(loops[0].model) - first)
    with open(f"{plan.output}.{rank}.json", "w") as file:
        json.dump({"records": records, "loss": task.held_out_loss(loops[0].model)}, file)


def _weights(model):
    return torch.cat([tensor.detach().flatten() for tensor in model.parameters()]).numpy()


def _bytes_sent(device):
    return psutil.net_io_counters(pernic=True)[device].bytes_sent


def main(device, plan):
    plan = Plan(**json.loads(plan))
    torch.set_num_threads(1)
    warnings.simplefilter("error", PServerWarning)  # such as that overlap has turned itself off
    if plan.kind == "ddp":
        distributed.init_process_group("gloo")
    train(device, plan)
    if plan.kind == "ddp":
        distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
