"""Embedding tables: memory and step time as one grows, under a cap, and during a checkpoint.

python -m benchmarks.tables [growth] [eviction] [step] [saving] [--rows 20000000]
"""

import argparse
import re
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from pserver_optimizers import Adagrad
from tests.support.harness import TRANSPORTS, Cluster, join
from trainer_client import Client, Rows

BATCH = 4096
FILL_BATCH = 32_768
TIMED_STEPS = 300
SCRAMBLE = np.uint64(0xD1342543DE82EF95)  # odd, so distinct numbers give distinct ids


def raw_ids(numbers):
    return numbers.astype(np.uint64) * SCRAMBLE


def memory(process, field):
    """VmRSS is what a process holds now, and VmHWM the most that it has held."""
    text = Path(f"/proc/{process}/status").read_text()
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", text)[1])


class Job:
    """One sync trainer with one Adagrad table."""

    def __init__(self, cluster, ps, dim):
        self.cluster, self.ps, self.dim = cluster, ps, dim
        self.rows = 0
        self.longest_step = 0.0
        self._gradient = np.random.default_rng(0).standard_normal((FILL_BATCH, dim), np.float32)
        self._rng = np.random.default_rng(1)

    def memory(self, field="VmRSS"):
        return sum(memory(shard.process.pid, field) for shard in self.cluster.shards)

    @property
    def raw_bytes(self):
        return self.rows * self.dim * 4 * 2

    def step(self, ids):
        started = time.perf_counter()
        self.ps.get_rows("t", ids)
        self.ps.send_grads({"t": Rows(ids, self._gradient[: len(ids)])})
        seconds = time.perf_counter() - started
        self.longest_step = max(self.longest_step, seconds)
        return seconds

    def grow_to(self, rows):
        for start in range(self.rows, rows, FILL_BATCH):
            self.step(raw_ids(np.arange(start, min(start + FILL_BATCH, rows))))
        self.rows = rows

    def random_step(self):
        return self.step(raw_ids(self._rng.integers(0, self.rows, BATCH)))

    def step_time(self):
        return statistics.median(self.random_step() for _ in range(TIMED_STEPS))


@contextmanager
def start(shards, dim, *, transport="auto", max_rows=None, **flags):
    with Cluster(shards, device="cpu", **flags) as cluster:
        with Client(cluster.address, transport=transport) as ps:
            join(ps, {}).init_table("t", dim, Adagrad(lr=0.1), max_rows=max_rows)
            yield Job(cluster, ps, dim)
        for index in range(shards):
            cluster.kill(index)  # a last checkpoint would only take time


def report(what, figure, target="", met=True):
    print(f"| {what} | {figure} | {target}{'' if met else ' MISSED'} |", flush=True)
    return met


def growth(rows):
    with start(2, 32) as job:
        idle = job.memory()
        job.grow_to(rows // 10)
        small, worst = job.step_time(), 0.0
        for twentieth in range(3, 21):
            job.grow_to(rows * twentieth // 20)
            worst = max(worst, (job.memory("VmHWM") - idle) / job.raw_bytes)
        large, peak = job.step_time(), job.memory("VmHWM") / job.raw_bytes
    return [
        report(
            f"Peak memory of 2 daemons with {rows:,} × 32, over raw bytes",
            f"{peak:.3f}",
            "≤ 1.25",
            peak <= 1.25,
        ),
        report(
            f"The same at its worst while growing, less their {idle / 2**20:.0f} MiB when empty",
            f"{worst:.3f}",
            "≤ 1.25",
            worst <= 1.25,
        ),
        report(
            f"A step at {rows:,} rows, over one at {rows // 10:,}",
            f"{large / small:.2f} ({1000 * large:.2f} and {1000 * small:.2f} ms)",
            "≤ 2",
            large <= 2 * small,
        ),
        report(
            f"The longest step, with {FILL_BATCH:,} new rows",
            f"{1000 * job.longest_step:.0f} ms",
            "≤ 1000 ms",
            job.longest_step <= 1,
        ),
    ]


def eviction(rows):
    cap, hot = rows // 20, -1 - np.arange(1000)
    with start(2, 32, max_rows=cap) as job:
        job.ps.set_rows("t", hot, np.ones((len(hot), 32)))
        marks = []
        for turn in range(1, 11):
            for quarter in range(3, -1, -1):
                job.grow_to(cap * turn - cap * quarter // 4)
                job.ps.get_rows("t", hot)
            marks.append(job.memory())
        kept = int((job.ps.get_rows("t", hot, create=False) == 1).all(axis=1).sum())
    ratio = max(marks) / marks[0]
    return [
        report(
            f"Memory after {10 * cap:,} ids, over that at max_rows={cap:,}",
            f"{ratio:.3f}",
            "≤ 1.05",
            ratio <= 1.05,
        ),
        report("Hot rows still in place", kept, len(hot), kept == len(hot)),
    ]


def step(rows):
    for transport in TRANSPORTS:
        with start(1, 64, transport=transport) as job:
            job.grow_to(rows // 20)
            what = f"A step of {BATCH:,} ids in {job.rows:,} × 64, one shard, {transport}"
            report(what, f"{1000 * job.step_time():.2f} ms")
    return []


def saving(rows):
    with tempfile.TemporaryDirectory() as folder, start(2, 32, checkpoint_dir=folder) as job:
        job.grow_to(rows // 5)
        usual, before, times = job.step_time(), job.memory("VmHWM"), []
        with Client(job.cluster.address) as other, ThreadPoolExecutor(1) as pool:
            saved, started = pool.submit(other.save_checkpoint), time.perf_counter()
            while not saved.done():
                times.append(job.random_step())
            saved.result()
            seconds = time.perf_counter() - started
        Path("/proc/self/clear_refs").write_text("5")  # forget this process's earlier peak
        shards, client = job.memory("VmHWM") - before, memory("self", "VmHWM")
        job.ps.save_model(Path(folder, "model"))
        job.ps.load_model(Path(folder, "model"))
        client = memory("self", "VmHWM") - client
    report(f"A checkpoint of {job.raw_bytes / 2**20:.0f} MiB, during training", f"{seconds:.1f} s")
    report(
        "Steps meanwhile: median and longest, and the median before",
        ", ".join(f"{1000 * t:.1f}" for t in (statistics.median(times), max(times), usual)) + " ms",
    )
    report("What it adds to the daemons' peak memory", f"{shards / 2**20:.0f} MiB")
    report("What save_model and load_model add to the client's", f"{client / 2**20:.0f} MiB")
    return []


def main():
    parts = {part.__name__: part for part in (growth, eviction, step, saving)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)} (default: all)")
    parser.add_argument("--rows", type=int, default=20_000_000, help="scales every part")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - parts.keys():
        parser.error(f"there is no part {unknown.pop()}")
    print("| Measure | Figure | Target |\n|---|---|---|")
    verdicts = [met for name in arguments.parts or parts for met in parts[name](arguments.rows)]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
