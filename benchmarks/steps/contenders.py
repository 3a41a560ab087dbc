"""The commands that start each contender."""

import atexit
import functools
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.steps.turns import Contender
from tests.support.certificates import Authority

ports = itertools.count(20_000)  # the namespace is our own, so these are free
TORCH_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    # Or glibc would map and unmap every piece that arrives.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(2 << 30),
    "MALLOC_TOP_PAD_": str(64 << 20),
}
_PEER_ENVIRONMENT = TORCH_ENVIRONMENT | {
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "TP_SOCKET_IFNAME": "lo",
}


def isolate():
    """Run this program again in a network namespace that has only loopback.

    PyTorch's peers listen on every interface and look their hosts up in DNS.
    """
    if not os.environ.get("BENCHMARK_ISOLATED"):
        os.environ["BENCHMARK_ISOLATED"] = "1"
        as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
        os.execvp("unshare", ["unshare", "--net", *as_root, *sys.orig_argv])
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def module(name):
    return [sys.executable, "-m", f"benchmarks.steps.{name}"]


def pserver(name, transport, trainers, shards, variables=None, flags=()):
    run = [sys.executable, "-m", "pserver", "run", f"--shards={shards}", f"--trainers={trainers}"]
    command = [*run, "--device=cpu", *flags, *module("ours"), name, transport]
    return Contender([(command, variables or {})], trainers)


@functools.cache
def tls_variables():
    """For mutual TLS, with one certificate for daemons and trainers."""
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp())
    tls = Authority(Path(folder), "benchmark").issue("any")
    files = vars(tls) | {"client_ca": tls.ca}
    return {f"PSERVER_TLS_{name.upper()}": str(path) for name, path in files.items()}


def _ranks(command, trainers, servers):
    shared = _PEER_ENVIRONMENT | {
        "MASTER_PORT": str(next(ports)),
        "WORLD_SIZE": str(trainers + servers),
        "TRAINERS": str(trainers),
    }
    ranks = range(trainers + servers)
    return Contender([(command, shared | {"RANK": str(rank)}) for rank in ranks], trainers)


def rpc(name, transport, trainers, shards, *options):
    return _ranks([*module("rpc_peer"), name, transport, *options], trainers, shards)


def gloo(name, trainers):
    return _ranks([*module("gloo_peer"), name], trainers, 0)
