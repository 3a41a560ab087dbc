"""The bytes of incremental checkpoints, the cost of restoring, and the pause of a resize."""

import argparse
import gc
import logging
import re
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

from pserver.checkpoints.files import Checkpoint
from pserver.checkpoints.restore import restore
from pserver.shard.shard import Shard
from pserver.storage.memory import Budget
from pserver_optimizers import Adagrad, Adam
from pserver_optimizers.cpu import HOST
from pserver_proto.model.placement import Place
from tests.support.copies import protected
from tests.support.harness import Cluster, join
from trainer_client import Client, Rows

MIB, GIB, BATCH = 1 << 20, 1 << 30, 4096
DENSE = {"w": np.ones(100_000, np.float32)}


def fill(ps, rows, dim):
    join(ps, DENSE, Adam()).init_table("t", dim, Adagrad())
    for start in range(0, rows, 1 << 16):
        ps.get_rows("t", np.arange(start, min(start + (1 << 16), rows)))


def push(ps, ids, dim):
    ps.step(DENSE | {"t": Rows(ids, np.ones((len(ids), dim), np.float32))})


class Peak:
    """Of a process's resident memory, from now on."""

    def __init__(self, pid="self"):
        self._folder = Path(f"/proc/{pid}")
        (self._folder / "clear_refs").write_text("5")
        self._start = self._read("VmRSS")

    def _read(self, field):
        return int(re.search(rf"{field}:\s+(\d+)", (self._folder / "status").read_text())[1]) << 10

    def growth(self):
        return self._read("VmHWM") - self._start


def restored(folder, place):
    """The seconds, the bytes read, and the peak of memory beyond what the shard then stores."""
    gc.collect()
    shard = Shard(place, HOST, Budget(), boot_id="b", lease=1, cluster="")
    peak, read, started = Peak(), psutil.Process().io_counters().read_chars, time.perf_counter()
    restore(shard, Checkpoint.read(folder))
    seconds, read = time.perf_counter() - started, psutil.Process().io_counters().read_chars - read
    return seconds, read, peak.growth() - shard.budget.used


def _files(folder):
    return {*Checkpoint.read(folder).manifest.files()}


def _size(files):
    return sum(file.bytes for file in files)


def increments(root, rows=10_000_000, dim=16):
    rng = np.random.default_rng(0)
    with Cluster(1, device="cpu", checkpoint_dir=root, checkpoint_every=0, keep=100) as cluster:
        ps = Client(cluster.address)
        fill(ps, rows, dim)
        peak, started = Peak(cluster.shards[0].process.pid), time.perf_counter()
        whole = root / ps.save_checkpoint()
        print(f"| a whole checkpoint of 10 M rows | {_size(_files(whole)) / MIB:.0f} MiB | |")
        print(f"| saving it | {time.perf_counter() - started:.1f} s | |")
        print(f"| memory while saving it | +{peak.growth() / MIB:.0f} MiB | |")
        chain = [whole]
        while len(chain) < 2 or _files(whole) & _files(chain[-1]):
            share = 0.01 if len(chain) == 1 else 0.034  # so the chain ends at both of its bounds
            push(ps, rng.choice(rows, int(share * rows), replace=False), dim)
            chain.append(root / ps.save_checkpoint())
        ps.close()
        cluster.stop_at_once()
    added = _size(_files(chain[1]) - _files(whole))
    share = added / _size(_files(whole))
    print(f"| the next, after 1% changed | {added / MIB:.1f} MiB | {share:.2%} |")
    longest, place = chain[-2], Place(0, 1)
    restored(whole, place)  # which loads the kernels
    runs = [[restored(folder, place) for folder in (whole, longest)] for _ in range(3)]
    (alone, _, extra), (chained, _, more) = np.median(runs, axis=0)
    files = len(Checkpoint.read(longest).manifest.shards[0].rows)
    print(f"| restoring the whole one | {alone:.1f} s | |")
    label = f"restoring the longest chain, of {files} files"
    print(f"| {label} | {chained:.1f} s | {chained / alone:.2f} |")
    print(f"| memory beyond the rows, restoring either | +{max(extra, more) / MIB:.0f} MiB | |")


def own_files(root, shards=8):
    with (
        Cluster(shards, device="cpu", checkpoint_dir=root) as cluster,
        Client(cluster.address) as ps,
    ):
        join(ps, {"w": np.ones(16 << 20, np.float32)}, Adam()).init_table("t", 16, Adagrad())
        ps.get_rows("t", np.arange(1_000_000))
        folder = root / ps.save_checkpoint()
    entry = Checkpoint.read(folder).manifest.shards[3]
    read = min(restored(folder, Place(3, shards))[1] for _ in range(2))
    own = _size([*entry.dense, *entry.rows])
    print(f"| read by one of 8 shards to restore | {read / MIB:.1f} MiB | {read / own:.3f} |")


def checkpoints():
    print("| | | ratio |\n|---|---|---|")
    for part in increments, own_files:
        with tempfile.TemporaryDirectory() as folder:
            part(Path(folder))


def resize(dim, backups):
    rows, rng, steps = GIB // (8 * dim + 32), np.random.default_rng(0), []
    with Cluster(2, device="cpu", backups=backups) as cluster, Client(cluster.address) as ps:
        fill(ps, rows, dim)
        peak = Peak(protected(ps, backups)[1]["pid"])

        def step():
            started, ids = time.perf_counter(), rng.integers(0, rows, BATCH)
            ps.get_rows("t", ids)
            push(ps, ids, dim)
            return time.perf_counter() - started

        usual = statistics.median(step() for _ in range(50))
        with ThreadPoolExecutor() as pool:
            started, resizing = time.perf_counter(), pool.submit(cluster.resize, 3)
            while not resizing.done():
                steps.append(step())
            resizing.result()
        seconds, longest = time.perf_counter() - started, max(*steps, step())
        assert sum(shard["table_rows"]["t"] for shard in ps.status()["shards"]) == rows
        figures = f"{longest:.2f} | {usual:.3f} | {seconds:.0f} | {peak.growth() / MIB:.0f}"
        print(f"| {rows / 1e6:.1f} M × {dim} | {backups} | {figures} |", flush=True)


def resizes():
    headings = (
        "rows | backups | longest step, s | usual step, s | resize, s | growth of shard 1, MiB"
    )
    print(f"\n| {headings} |\n" + "|---" * 6 + "|")
    for dim, backups in (16, 0), (64, 0), (64, 1):
        resize(dim, backups)


def main():
    parts = {"checkpoints": checkpoints, "resizes": resizes}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.checkpoints", description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    logging.getLogger("pserver.cluster").setLevel(logging.ERROR)
    for name, part in parts.items():
        if only in (None, name):
            part()


if __name__ == "__main__":
    main()
