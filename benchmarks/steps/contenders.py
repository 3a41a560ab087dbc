"""Starts each contender's processes, and collects what its trainers print."""

import itertools
import os
import subprocess
import sys
import time
from typing import NamedTuple

_ports = itertools.count(20_000)  # the namespace is our own, so these are free
_PEER_ENVIRONMENT = {
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "TP_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    # Or glibc would map and unmap every piece that arrives.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(2 << 30),
    "MALLOC_TOP_PAD_": str(64 << 20),
}


class Timing(NamedTuple):
    step: float  # seconds, for the slowest trainer
    since_launch: float  # until the last timed step ended


def isolate():
    """Run this program again in a network namespace that has only loopback.

    PyTorch's peers listen on every interface and look their hosts up in DNS.
    """
    if not os.environ.get("BENCHMARK_ISOLATED"):
        os.environ["BENCHMARK_ISOLATED"] = "1"
        as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
        os.execvp("unshare", ["unshare", "--net", *as_root, *sys.orig_argv])
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def collect(commands):
    """Run (command, environment) pairs at once. Returns a Timing by workload."""
    launched, timings = time.time(), {}
    processes = [
        subprocess.Popen(
            command,
            env=os.environ | more,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for command, more in commands
    ]
    try:
        for process in processes:
            output = process.communicate(timeout=600)[0]
            if process.returncode:
                raise RuntimeError(f"{process.args} failed:\n{output}")
            for line in output.splitlines():
                if "RESULT\t" in line:
                    _, name, step, ended = line.split("\t")
                    timing = Timing(float(step), float(ended) - launched)
                    timings[name] = max(timing, timings.get(name, timing))
    finally:
        for process in processes:
            process.kill()
            process.wait()
    return timings


def module(name):
    return [sys.executable, "-m", f"benchmarks.steps.{name}"]


def pserver(names, transport, trainers, shards):
    run = [sys.executable, "-m", "pserver", "run", f"--shards={shards}", f"--trainers={trainers}"]
    timings = {}
    for name in names:
        timings |= collect([([*run, "--device=cpu", *module("ours"), name, transport], {})])
    return timings


def _ranks(command, count, **more):
    shared = _PEER_ENVIRONMENT | {"MASTER_PORT": str(next(_ports)), "WORLD_SIZE": str(count)} | more
    return collect([(command, shared | {"RANK": str(rank)}) for rank in range(count)])


def rpc(names, transport, trainers, shards):
    return _ranks(
        [*module("rpc_peer"), transport, *names], trainers + shards, TRAINERS=str(trainers)
    )


def gloo(names, trainers):
    return _ranks([*module("gloo_peer"), *names], trainers)
