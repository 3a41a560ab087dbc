"""How cost grows with values, tensors and trainers; and how soon a job takes its first step."""

import multiprocessing
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np
import psutil

from benchmarks.capped_link import running
from benchmarks.steps import contenders
from benchmarks.steps.turns import race
from benchmarks.steps.workloads import WORKLOADS
from pserver_optimizers import Adam
from tests.support.harness import join
from trainer_client import Client

REPEATS = 3
PUSHES = 6400  # in all, however many trainers share them
VALUES = 65_536


def growth(*names):
    field = {name: contenders.pserver(name, "auto", 1, 1) for name in names}
    return [*map(statistics.median, race(field, WORKLOADS[names[0]].turns).values())]


def _push(address, trainers, barrier):
    with Client(address) as ps:
        join(ps, {"w": np.zeros(VALUES, "f4")}, Adam(), trainers=trainers)
        grads, params = {"w": np.ones(VALUES, "f4")}, ps.get_params()
        for steps in (10, PUSHES // trainers):
            for _ in range(steps):
                ps.step(grads, out=params)
            barrier.wait()  # the shard's CPU time is read between these two
            barrier.wait()
        assert np.allclose(params["w"], -1e-3 * params.version, rtol=1e-3)


@contextmanager
def shard_process(*, polls):
    """Yields its address and the process. Polling takes CPU time mostly when trainers are few."""
    code = "from pserver import cli; from pserver_proto.wire import waiting; "
    code += f"waiting._SPIN_SECONDS *= {polls}; cli.main()"
    command = [sys.executable, "-c", code, "serve", "--listen=127.0.0.1:0", "--device=cpu"]
    with running(command, stderr=subprocess.DEVNULL) as process:
        yield process.stdout.readline().split()[-1], psutil.Process(process.pid)


def cpu_per_push(trainers, polls):
    context = multiprocessing.get_context("spawn")
    with shard_process(polls=polls) as (address, shard):
        barrier = context.Barrier(trainers + 1)
        arguments = address, trainers, barrier
        workers = [
            context.Process(target=_push, args=arguments, daemon=True) for _ in range(trainers)
        ]
        for worker in workers:
            worker.start()
        marks = []
        for _ in range(2):
            barrier.wait(300)
            marks.append(sum(shard.cpu_times()[:2]))
            barrier.wait(300)
        for worker in workers:
            worker.join()
            assert worker.exitcode == 0
    return (marks[1] - marks[0]) / PUSHES


def until_first_step(contender):
    launched = time.perf_counter()
    with contender:
        contender.turn()
        seconds = time.perf_counter() - launched
        contender.finish()
    return seconds


def first_steps():
    return [
        until_first_step(contenders.rpc("first step", "default", 1, 1)),
        until_first_step(contenders.pserver("first step", "auto", 1, 1)),
    ]


def import_time():
    code = "from time import time; t = time(); import trainer_client; print(time() - t)"
    return float(subprocess.check_output([sys.executable, "-c", code]))


def main():
    contenders.isolate()
    print("| | from, ms | to, ms | ratio | target |\n|---|---|---|---|---|")
    for what, measure, target in [
        ("a step of 6.4 MiB, then 64 MiB", lambda: growth("big/10", "big"), "at most 12"),
        ("a step of 200 tensors, then 2,000", lambda: growth("small", "small*10"), "at most 12"),
        (
            "a shard's CPU per push: 2 trainers, then 32",
            lambda: [cpu_per_push(n, True) for n in (2, 32)],
            "at most 1.5",
        ),
        (
            "the same with no polling",
            lambda: [cpu_per_push(n, False) for n in (2, 32)],
            "at most 1.5",
        ),
        ("launch to first step: RPC, then `pserver run`", first_steps, "under 1"),
    ]:
        old, new = map(statistics.median, zip(*(measure() for _ in range(REPEATS)), strict=True))
        print(
            f"| {what} | {1e3 * old:.4g} | {1e3 * new:.4g} | {new / old:.2f} | {target} |",
            flush=True,
        )
    print(f"\n`import trainer_client`: {statistics.median(import_time() for _ in range(5)):.2f} s")


if __name__ == "__main__":
    main()
