"""What backups cost a step, and how long a takeover and a new backup's first copy hold one up."""

import argparse
import logging
import os
import signal
import statistics
import sys
import time
import warnings
from types import SimpleNamespace

import numpy as np

from benchmarks.link import two_hosts
from benchmarks.steps import contenders
from benchmarks.steps.turns import race
from benchmarks.steps.workloads import WORKLOADS
from benchmarks.whole_step.races import Races
from pserver_optimizers import Adagrad, Adam
from tests.support.copies import protected
from tests.support.harness import Cluster, join
from trainer_client import Client, PServerWarning, Rows

GIB, DIM, BATCH = 1 << 30, 32, 4096
ROWS = GIB // (2 * 4 * DIM + 56)  # with Adagrad's state, the index and the order of use
SIGNALS = {"is killed": signal.SIGKILL, "gets SIGTERM": signal.SIGTERM, "freezes": signal.SIGSTOP}


def _ratio(above, below):
    low, middle, high = statistics.quantiles(np.divide(above, below), method="inclusive")
    times = " and ".join(f"{1000 * statistics.median(each):.0f}" for each in (above, below))
    return f"{middle:.2f} ({low:.2f}–{high:.2f}) | {times}"


def cost():
    print("| a step with one backup over one with none | ratio (quartiles) | ms |\n|---|---|---|")
    field = {
        backups: contenders.pserver("big", "auto", 2, 2, flags=[f"--backups={backups}"])
        for backups in (1, 0)
    }
    times = race(field, WORKLOADS["big"].turns)
    print(f"| big, 2 × 2, one host | {_ratio(times[1], times[0])} |", flush=True)
    options = SimpleNamespace(turns=12, steps=2, warm_up=10, buckets=[])
    with two_hosts() as hosts:
        for link in ("none", "1gbit"):
            rows = Races(hosts, link, "transformer", options).with_backups()
            seconds = [rows[name]["seconds"] for name in ("backups", "plain")]
            print(f"| the whole transformer step, cap {link} | {_ratio(*seconds)} |", flush=True)


class _Job:
    """One shard that holds a small parameter, and a GiB of rows or weights or nothing more."""

    def __init__(self, ps, contents):
        self.ps, self._rng = ps, np.random.default_rng(0)
        values = {"w": np.zeros(100_000, np.float32)}
        if contents == "parameters":
            values["rest"] = np.ones(GIB // 12, np.float32)
        self._rows = ROWS if contents == "rows" else 10 * BATCH
        ps.init_table("t", DIM, Adagrad(), max_rows=self._rows)
        join(ps, values, Adam()).send_grads(values)
        for start in range(0, self._rows, 1 << 16):
            ps.get_rows("t", np.arange(start, min(start + (1 << 16), self._rows)))
        self._grads = {"w": np.ones(100_000, np.float32)}
        self._out, self._ones = ps.get_params("w"), np.ones((BATCH, DIM), np.float32)

    def longest_step(self, is_over):
        longest = next_question = 0
        while True:
            started, ids = time.perf_counter(), self._rng.integers(0, self._rows, BATCH)
            self.ps.get_rows("t", ids)
            self.ps.step(self._grads | {"t": Rows(ids, self._ones)}, out=self._out)
            longest = max(longest, time.perf_counter() - started)
            if started > next_question:
                next_question = started + 0.1
                if is_over(self.ps.status()["shards"][0]):
                    return longest

    def fail_over(self, number):
        """The longest step until the takeover and after it, and how long the new backup takes."""
        pid = protected(self.ps)[0]["pid"]
        os.kill(pid, number)
        takeover = self.longest_step(lambda shard: shard.get("pid", pid) != pid)
        started = time.perf_counter()
        if number == signal.SIGSTOP:
            os.kill(pid, signal.SIGKILL)
        copy = self.longest_step(lambda shard: any(b["in_sync"] for b in shard["backups"]))
        return takeover, copy, time.perf_counter() - started


def stalls():
    headings = [f"the primary {what}" for what in SIGNALS]
    print(
        "\n| the longest step, s, when", *headings, "a backup copies", "unprotected, s |", sep=" | "
    )
    print("|---" * 6 + "|")
    for contents in ("little", "parameters", "rows"):
        with Cluster(1, backups=1, device="cpu") as cluster, Client(cluster.address) as ps:
            job = _Job(ps, contents)
            found = np.array(
                [[job.fail_over(number) for number in SIGNALS.values()] for _ in range(2)]
            )
        figures = [*found[..., 0].max(axis=0), found[..., 1].max(), np.median(found[..., 2])]
        label = "4 MiB" if contents == "little" else f"1 GiB of {contents}"
        print(f"| {label}", *(f"{figure:.2f}" for figure in figures), sep=" | ", end=" |\n")
        sys.stdout.flush()


def main():
    parts = {"cost": cost, "stalls": stalls}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.backups", description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    contenders.isolate()
    logging.getLogger("pserver.cluster").setLevel(logging.ERROR)
    warnings.simplefilter("error", PServerWarning)
    for name, part in parts.items():
        if only in (None, name):
            part()


if __name__ == "__main__":
    main()
